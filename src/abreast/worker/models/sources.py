"""Loads a model from wherever the user has it, and finds out what inputs it takes."""

import inspect
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from abreast.common.errors import Unsupported, UsageError, describe_error, require, suggest
from abreast.worker import seeds, tensors, trees
from abreast.worker.importing import import_file, module_name
from abreast.worker.models import onnx_files, tensorrt_files, torch_compat
from abreast.worker.models.spec import ModelSource, TensorSpec
from abreast.worker.signatures import signature_of

DEFAULT_SEQ_LEN = 128
_DEFAULT_IMAGE_SIDE = 224  # ImageNet's
_AUDIO_SAMPLES = 16_000  # one second, at the rate of most speech models
_TOKENIZER_EXTRAS = ("token_type_ids", "special_tokens_mask", "offset_mapping", "length", "overflow_to_sample_mapping")

CallArguments = tuple[tuple[Any, ...], dict[str, Any]]
"""The positional and keyword arguments of one call of a model."""


class LoadedModel(NamedTuple):
    module: Any = None  # a torch module, or None for a file that only its own runtime opens
    inputs: tuple[TensorSpec, ...] = ()
    example: CallArguments | None = None
    takes_batch_size: bool = False  # its factory does
    fixed_batch_size: int | None = None  # the only size that it takes
    output_names: tuple[str, ...] = ()  # where a file gives them
    make_image_transform: Callable[[], Callable[[Any], Any]] | None = None  # timm's or torchvision's own

    @property
    def config(self) -> Any:
        """The config of a Hugging Face model, also where a factory made it, or else None."""
        return self.module.config if hasattr(self.module, "main_input_name") else None


def load(
    source: ModelSource, batch_size: int | None = None, seq_len: int | None = None, online: bool = False
) -> LoadedModel:
    """Return a fresh copy of the model, with the same weights in every process."""
    if source.kind not in ("onnx", "engine"):
        require("torch")
    seeds.seed(0)
    match source.kind:
        case "hf":
            return _load_hugging_face(source, seq_len, online)
        case "timm":
            return _load_timm(source)
        case "torchvision":
            return _load_torchvision(source)
        case "factory":
            return _load_from_factory(source, batch_size)
        case "pt2":
            return _load_exported_program(source)
        case "torchscript":
            return _load_torchscript(source)
        case "onnx":
            return _described_file(onnx_files.input_specs(source.name), onnx_files.tensor_names(source.name).outputs)
        case "engine":
            file = tensorrt_files.open_engine(source.name)
            return _described_file(file.inputs, tuple(output.name for output in file.outputs))
        case "aoti":
            return LoadedModel()


def _load_hugging_face(source: ModelSource, seq_len: int | None, online: bool) -> LoadedModel:
    require("transformers")
    import torch
    import transformers

    options = {"local_files_only": not online, "trust_remote_code": False}
    try:
        config = transformers.AutoConfig.from_pretrained(source.name, **options)
        config.use_cache = False
        model_class = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
        if not source.random_weights:
            module = model_class.from_pretrained(source.name, config=config, dtype=torch.float32, **options)
        elif model_class is transformers.AutoModel:
            module = model_class.from_config(config)
        else:
            module = model_class(config)
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot load hf:{source.name}. {describe_error(error)}") from None
    loaded = LoadedModel(module)
    limit = max_seq_len(loaded)
    if seq_len and limit and seq_len > limit and _position_tables(module):
        raise UsageError(f"--seq-len is {seq_len:,}, but hf:{source.name} takes at most {limit:,} tokens.")
    default_seq_len = min(DEFAULT_SEQ_LEN, limit or DEFAULT_SEQ_LEN)
    return loaded._replace(inputs=_hugging_face_inputs(module, seq_len or default_seq_len))


def _position_tables(module: Any) -> list[Any]:
    """Return the model's tables of token positions. It cannot run past their ends."""
    return [
        layer
        for name, layer in module.named_modules()
        if name.endswith(("position_embeddings", "embed_positions", "wpe")) and hasattr(layer, "num_embeddings")
    ]


def max_seq_len(loaded: LoadedModel) -> int | None:
    """Return the most tokens that a Hugging Face model says it takes."""
    limits = [getattr(loaded.config, name, None) for name in ("max_position_embeddings", "max_target_positions")]
    # As in RoBERTa, a table with a padding index has its first position after that.
    padded_tables = [table for table in _position_tables(loaded.module) if table.padding_idx is not None]
    limits += [table.num_embeddings - table.padding_idx - 1 for table in padded_tables]
    return min((limit for limit in limits if limit and limit > 0), default=None)  # Some without a limit give -1.


def _hugging_face_inputs(module: Any, seq_len: int) -> tuple[TensorSpec, ...]:
    """Return the inputs that the model's config implies, or none if it does not tell."""
    config, name = module.config, module.main_input_name
    token_ids = (0, getattr(config, "vocab_size", 2))
    text_shape = (None, seq_len)
    if hasattr(config, "vision_config"):  # The model takes images and text together.
        return ()
    if name == "input_ids":
        inputs = [TensorSpec(name, "int64", text_shape, token_ids), TensorSpec("attention_mask", "int64", text_shape)]
    elif name == "pixel_values":
        size = getattr(config, "image_size", None) or _DEFAULT_IMAGE_SIDE
        sides = (size, size) if isinstance(size, int) else tuple(size)
        inputs = [TensorSpec(name, "float32", (None, getattr(config, "num_channels", 3), *sides))]
    elif name == "input_features" and hasattr(config, "num_mel_bins"):
        frames = 2 * config.max_source_positions  # Whisper's encoder has one position for every two frames.
        inputs = [TensorSpec(name, "float32", (None, config.num_mel_bins, frames))]
    elif name == "input_values":
        inputs = [TensorSpec(name, "float32", (None, _AUDIO_SAMPLES))]
    else:
        return ()
    if config.is_encoder_decoder:
        inputs.append(TensorSpec("decoder_input_ids", "int64", text_shape, token_ids))
    return tuple(inputs)


def _create_module(source: ModelSource, create: Callable[[], Any]) -> Any:
    """Return what `create` makes, and turn a failure to fetch the weights into advice."""
    try:
        return create()
    except (OSError, RuntimeError, ValueError) as error:
        hint = "" if source.random_weights else " If its weights cannot be fetched, give --random-weights."
        raise UsageError(f"Cannot load {source.kind}:{source.name}. {describe_error(error)}{hint}") from None


def _load_timm(source: ModelSource) -> LoadedModel:
    require("timm")
    import timm

    if ":" not in source.name and not timm.is_model(source.name):
        raise UsageError(f"timm has no model {source.name!r}. {suggest(source.name, timm.list_models())}")
    module = _create_module(source, lambda: timm.create_model(source.name, pretrained=not source.random_weights))
    return LoadedModel(
        module,
        (TensorSpec("", "float32", (None, *module.pretrained_cfg["input_size"])),),
        make_image_transform=lambda: timm.data.create_transform(**timm.data.resolve_model_data_config(module)),
    )


def _load_torchvision(source: ModelSource) -> LoadedModel:
    require("torchvision")
    from torchvision import models

    if source.name not in models.list_models():
        raise UsageError(f"torchvision has no model {source.name!r}. {suggest(source.name, models.list_models())}")
    weights = getattr(models.get_model_weights(source.name), "DEFAULT", None)
    options: dict[str, Any] = {"weights": None if source.random_weights else weights}
    if source.random_weights and "weights_backbone" in signature_of(models.get_model_builder(source.name)).parameters:
        options["weights_backbone"] = None
    module = _create_module(source, lambda: models.get_model(source.name, **options))
    if source.name in models.list_models(models.video):
        return LoadedModel(module)
    transforms = weights.transforms() if weights else None
    crop_size = getattr(transforms, "crop_size", [_DEFAULT_IMAGE_SIDE])
    inputs = (TensorSpec("", "float32", (None, 3, crop_size[0], crop_size[-1])),)
    return LoadedModel(module, inputs, make_image_transform=weights.transforms if weights else None)


def has_random_example(source: ModelSource, loaded: LoadedModel, batch_size: int | None) -> bool:
    """Return whether a factory draws its example at random, which shows as another example for another seed."""
    if source.kind != "factory":
        return False
    other = _load_from_factory(source, batch_size, seed=1)
    return trees.checksum(example_tensors(other)) != trees.checksum(example_tensors(loaded))


def _load_from_factory(source: ModelSource, requested_batch_size: int | None, seed: int = 0) -> LoadedModel:
    path, _, name = source.name.rpartition(":")
    factory = import_name(path, name)
    seeds.seed(seed)
    takes_batch_size = False
    batch_size = None
    if tensors.is_module(factory) or not callable(factory):
        result = factory
    elif parameter := signature_of(factory).parameters.get("batch_size"):
        takes_batch_size = True
        batch_size = requested_batch_size or (1 if parameter.default is inspect.Parameter.empty else parameter.default)
        result = factory(batch_size=batch_size)
    else:
        result = factory()

    module, *rest = result if isinstance(result, (tuple, list)) and result else [result]
    if not tensors.is_module(module) or len(rest) > 1:
        raise UsageError(
            f"{name} must return a torch module, or (module, example inputs), not {type(result).__name__}."
        )
    if not rest:
        return LoadedModel(module, takes_batch_size=takes_batch_size)
    example = _as_arguments(rest[0], module)
    return LoadedModel(module, example=example, takes_batch_size=takes_batch_size, fixed_batch_size=batch_size)


def import_name(path: str, name: str) -> Any:
    """Return what a Python file of the user's defines under this name."""
    dotted_name, folder = module_name(path)
    sys.path[:0] = [entry for entry in (folder, os.getcwd()) if entry not in sys.path]
    python_module = sys.modules.get(dotted_name)
    if python_module is None:
        python_module = import_file(dotted_name, path)
    elif python_module.__file__ != path:  # Another module has that name, and must stay in place.
        python_module = import_file(f"{dotted_name}_", path)
    if not hasattr(python_module, name):
        functions = [key for key, value in vars(python_module).items() if callable(value) and not key.startswith("_")]
        raise UsageError(f"{os.path.basename(path)} has no {name!r}. {suggest(name, functions)}")
    return getattr(python_module, name)


def _as_arguments(example: Any, module: Any) -> CallArguments:
    """Return the arguments that a factory's example stands for: a tensor, a sequence or a dict of keywords."""
    if isinstance(example, Mapping):
        # Numbered inputs and other tools' exports follow the order of the signature.
        names = parameter_names(LoadedModel(module))
        in_order = {name: example[name] for name in names if name in example}
        return (), in_order | without_tokenizer_extras(example, names)
    if isinstance(example, (tuple, list)):
        return tuple(example), {}
    return (example,), {}


def without_tokenizer_extras(inputs: Mapping[str, Any], accepted_names: Sequence[str]) -> dict[str, Any]:
    """Leave out what a tokenizer returns beside the tokens, where the model takes the tokens but not that."""
    if "input_ids" not in inputs or "input_ids" not in accepted_names:
        return dict(inputs)
    return {name: value for name, value in inputs.items() if name in accepted_names or name not in _TOKENIZER_EXTRAS}


def _load_exported_program(source: ModelSource) -> LoadedModel:
    import torch

    program = torch.export.load(source.name)
    loaded = LoadedModel(program.module(), example=program.example_inputs)
    shape = next((tensor.shape for _, tensor in example_tensors(loaded)), None)
    if shape and not program.range_constraints:
        return loaded._replace(fixed_batch_size=shape[0])
    return loaded


def _load_torchscript(source: ModelSource) -> LoadedModel:
    import torch

    try:
        with torch_compat.torchscript():
            return LoadedModel(torch.jit.load(source.name, map_location="cpu"))
    except Unsupported as error:
        raise UsageError(f"Cannot load {os.path.basename(source.name)}. {error}") from None


def _described_file(inputs: tuple[TensorSpec, ...], output_names: tuple[str, ...]) -> LoadedModel:
    """Return the description of a file that torch does not open."""
    batch_size = inputs[0].shape[0] if inputs and inputs[0].shape else None
    return LoadedModel(inputs=inputs, fixed_batch_size=batch_size, output_names=output_names)


def example_leaves(loaded: LoadedModel) -> list[tuple[str, Any]]:
    """Return each value in the model's example, with its argument's name, or with "" if it is nested in one."""
    if not loaded.example:
        return []
    from torch.utils import _pytree as pytree

    from abreast.worker.models.nested_tensors import flatten

    args, kwargs = loaded.example
    arguments = [*zip(padded_parameter_names(loaded, len(args)), args, strict=True), *kwargs.items()]
    return [
        (name if part is value else "", part)
        for name, value in arguments
        for leaf in pytree.tree_leaves(value)
        for part in flatten(leaf) or [leaf]
    ]


def example_tensors(loaded: LoadedModel) -> list[tuple[str, Any]]:
    return [(name, leaf) for name, leaf in example_leaves(loaded) if tensors.is_torch(leaf)]


def parameter_names(loaded: LoadedModel) -> list[str]:
    """Return the names by which the model's inputs can be given."""
    if loaded.module is None:
        return [spec.name for spec in loaded.inputs]
    forward = loaded.module.forward
    if hasattr(forward, "schema"):  # TorchScript
        return [argument.name for argument in forward.schema.arguments[1:]]
    named_kinds = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return [name for name, parameter in signature_of(forward).parameters.items() if parameter.kind in named_kinds]


def padded_parameter_names(loaded: LoadedModel, count: int) -> list[str]:
    """Return the names of the first `count` parameters, with "" for each that has none."""
    return (parameter_names(loaded) + [""] * count)[:count]
