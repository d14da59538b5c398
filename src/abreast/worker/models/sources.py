"""Loads a model from wherever the user has it, and finds out what inputs it takes."""

import inspect
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from abreast.common.errors import Unsupported, UsageError, describe, require, suggest
from abreast.worker import seeds, tensors
from abreast.worker.models import torch_compat
from abreast.worker.models.spec import Input, ModelSource
from abreast.worker.signatures import signature_of
from abreast.worker.suites.case import import_file, module_name

SEQ_LEN = 128
Example = tuple[tuple[Any, ...], dict[str, Any]]


class Loaded(NamedTuple):
    module: Any = None  # torch's; None for a file that only its own runtime opens
    inputs: tuple[Input, ...] = ()
    example: Example | None = None
    is_classifier: bool | None = None  # None: its output will have to tell
    takes_batch_size: bool = False
    fixed_batch: int | None = None  # the only size that it takes
    outputs: tuple[str, ...] = ()  # their names, where a file gives them


def load(
    source: ModelSource, batch_size: int | None = None, seq_len: int | None = None, online: bool = False
) -> Loaded:
    """A fresh copy each time, with the same weights in every process."""
    if source.kind not in ("onnx", "engine"):
        require("torch")
    seeds.seed(0)
    if source.kind == "hf":
        return _hugging_face(source, seq_len, online)
    if source.kind == "factory":
        return _factory(source, batch_size)
    loaders: dict[str, Callable[[ModelSource], Loaded]] = {
        "timm": _timm,
        "torchvision": _torchvision,
        "pt2": _exported,
        "torchscript": _script,
        "onnx": _onnx,
        "engine": _engine,
    }
    return loaders[source.kind](source) if source.kind in loaders else Loaded()


def _hugging_face(source: ModelSource, seq_len: int | None, online: bool) -> Loaded:
    require("transformers")
    import torch
    import transformers

    options = {"local_files_only": not online, "trust_remote_code": False}
    try:
        config = transformers.AutoConfig.from_pretrained(source.name, **options)
        config.use_cache = False
        kind = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
        if source.random_weights:
            module = kind.from_config(config) if kind is transformers.AutoModel else kind(config)
        else:
            module = kind.from_pretrained(source.name, config=config, dtype=torch.float32, **options)
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot load hf:{source.name}. {describe(error)}") from None
    seq_len = seq_len or min(SEQ_LEN, max(0, getattr(config, "max_position_embeddings", None) or 0) or SEQ_LEN)
    return Loaded(module, _hugging_face_inputs(module, seq_len), None, type(module).__name__.endswith("Classification"))


def _hugging_face_inputs(module: Any, seq_len: int) -> tuple[Input, ...]:
    config, main = module.config, module.main_input_name
    tokens = (0, getattr(config, "vocab_size", 2))
    if hasattr(config, "vision_config"):  # it takes images and text together
        return ()
    if main == "input_ids":
        inputs = [Input(main, "int64", (None, seq_len), tokens), Input("attention_mask", "int64", (None, seq_len))]
    elif main == "pixel_values":
        size = getattr(config, "image_size", None) or 224
        sides = (size, size) if isinstance(size, int) else tuple(size)
        inputs = [Input(main, "float32", (None, getattr(config, "num_channels", 3), *sides))]
    elif main == "input_features" and hasattr(config, "num_mel_bins"):
        inputs = [Input(main, "float32", (None, config.num_mel_bins, 2 * config.max_source_positions))]
    elif main == "input_values":
        inputs = [Input(main, "float32", (None, 16_000))]
    else:
        return ()
    return (*inputs, *[Input("decoder_input_ids", "int64", (None, seq_len), tokens)] * config.is_encoder_decoder)


def _with_weights(source: ModelSource, make: Callable[[], Any]) -> Any:
    try:
        return make()
    except (OSError, RuntimeError, ValueError) as error:
        hint = "" if source.random_weights else " If its weights cannot be fetched, give --random-weights."
        raise UsageError(f"Cannot load {source.kind}:{source.name}. {describe(error)}{hint}") from None


def _timm(source: ModelSource) -> Loaded:
    require("timm")
    import timm

    if ":" not in source.name and not timm.is_model(source.name):
        raise UsageError(f"timm has no model {source.name!r}. {suggest(source.name, timm.list_models())}")
    module = _with_weights(source, lambda: timm.create_model(source.name, pretrained=not source.random_weights))
    return Loaded(module, (Input("", "float32", (None, *module.pretrained_cfg["input_size"])),))


def _torchvision(source: ModelSource) -> Loaded:
    require("torchvision")
    from torchvision import models

    if source.name not in models.list_models():
        raise UsageError(f"torchvision has no model {source.name!r}. {suggest(source.name, models.list_models())}")
    weights = getattr(models.get_model_weights(source.name), "DEFAULT", None)
    options: dict[str, Any] = {"weights": None if source.random_weights else weights}
    if source.random_weights and "weights_backbone" in signature_of(models.get_model_builder(source.name)).parameters:
        options["weights_backbone"] = None
    module = _with_weights(source, lambda: models.get_model(source.name, **options))
    crop = getattr(weights.transforms(), "crop_size", [224]) if weights else [224]
    is_video = source.name in models.list_models(models.video)
    return Loaded(module, () if is_video else (Input("", "float32", (None, 3, crop[0], crop[-1])),))


def _factory(source: ModelSource, batch_size: int | None) -> Loaded:
    path, _, name = source.name.rpartition(":")
    dotted, folder = module_name(path)
    sys.path[:0] = [entry for entry in (folder, os.getcwd()) if entry not in sys.path]
    known = sys.modules.get(dotted)
    home = known if known and known.__file__ == path else import_file(dotted + "_" * bool(known), path)
    if not hasattr(home, name):
        names = [key for key, value in vars(home).items() if callable(value) and not key.startswith("_")]
        raise UsageError(f"{os.path.basename(path)} has no {name!r}. {suggest(name, names)}")
    seeds.seed(0)
    made, takes_batch_size, size = getattr(home, name), False, None
    if callable(made) and not tensors.is_module(made):
        takes_batch_size = "batch_size" in (parameters := signature_of(made).parameters)
        if takes_batch_size:
            default = parameters["batch_size"].default
            size = batch_size or (1 if default is inspect.Parameter.empty else default)
        made = made(batch_size=size) if takes_batch_size else made()
    module, *rest = made if isinstance(made, (tuple, list)) and made else [made]
    if not tensors.is_module(module) or len(rest) > 1:
        raise UsageError(f"{name} must return a torch module, or (module, example inputs), not {type(made).__name__}.")
    if not rest:
        return Loaded(module, takes_batch_size=takes_batch_size)
    given = rest[0]
    args = () if isinstance(given, Mapping) else tuple(given) if isinstance(given, (tuple, list)) else (given,)
    kwargs = dict(given) if isinstance(given, Mapping) else {}
    # In the order of the signature, which is that of numbered inputs and of other tools' exports.
    kwargs = {key: kwargs[key] for key in parameter_names(Loaded(module)) if key in kwargs} | kwargs
    return Loaded(module, (), (args, kwargs), None, takes_batch_size, size)


def _exported(source: ModelSource) -> Loaded:
    import torch

    program = torch.export.load(source.name)
    loaded = Loaded(program.module(), (), program.example_inputs)
    shape = next((value.shape for _, value in example_leaves(loaded) if tensors.is_torch(value)), ())
    return loaded._replace(fixed_batch=shape[0] if shape and not program.range_constraints else None)


def _script(source: ModelSource) -> Loaded:
    import torch

    try:
        with torch_compat.torchscript():
            return Loaded(torch.jit.load(source.name, map_location="cpu"))
    except Unsupported as error:
        raise UsageError(f"Cannot load {os.path.basename(source.name)}. {error}") from None


def _onnx(source: ModelSource) -> Loaded:
    from abreast.worker.models import onnx_files

    return _compiled(onnx_files.inputs(source.name), onnx_files.ports(source.name).outputs)


def _engine(source: ModelSource) -> Loaded:
    from abreast.worker.backends import tensorrt

    _, given, made = tensorrt.open_engine(source.name)
    return _compiled(tuple(given), tuple(port.name for port in made))


def _compiled(inputs: tuple[Input, ...], outputs: tuple[str, ...]) -> Loaded:
    return Loaded(None, inputs, fixed_batch=inputs[0].shape[0] if inputs and inputs[0].shape else None, outputs=outputs)


def example_leaves(loaded: Loaded) -> list[tuple[str, Any]]:
    """All that its example holds, in order. What is an argument by itself has that argument's name."""
    if not loaded.example:
        return []
    from torch.utils import _pytree as pytree

    args, kwargs = loaded.example
    pairs = [*zip([*parameter_names(loaded), *[""] * len(args)], args, strict=False), *kwargs.items()]
    return [(name if leaf is value else "", leaf) for name, value in pairs for leaf in pytree.tree_leaves(value)]


def parameter_names(loaded: Loaded) -> list[str]:
    """The names by which inputs can be given."""
    if loaded.module is None:
        return [given.name for given in loaded.inputs]
    forward = loaded.module.forward
    if hasattr(forward, "schema"):  # TorchScript
        return [argument.name for argument in forward.schema.arguments[1:]]
    parameters = signature_of(forward).parameters.values()
    return [one.name for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]
