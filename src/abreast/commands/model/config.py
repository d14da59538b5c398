"""Reads a YAML or TOML config of models, in abreast's format or in Torch-TensorRT's."""

import os
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from abreast.commands.model.matrix import ENGINE_ENDINGS, OPTION_NAMES, Matrix, read_matrix
from abreast.commands.shared.values import single_value
from abreast.common.errors import UsageError, suggest

_ENDINGS = (".yaml", ".yml", ".toml")
_RUN_SETTINGS = ("smoke", "threshold", "timeout", "max_time", "max_pairs", "one_at_a_time", "metadata", "timer", "l2")
_MAX_BYTES = 1 << 20
_MAX_VALUES = 200_000  # YAML's aliases of aliases can make a few lines stand for billions of values.
_TORCH_TENSORRT_KEYS = (
    "backend",
    "calibration_cache",
    "iterations",
    "batch",
    "input",
    "model",
    "model_torch",
    "runtime",
)


class ModelConfig(NamedTuple):
    matrices: list[Matrix]
    settings: dict[str, Any]  # for the whole run, as written in the file
    save_artifacts: Path | None = None


class _StrictLoader(yaml.SafeLoader):
    """A YAML loader that refuses a huge document, and a repeated key, of which YAML would silently keep the last."""

    def construct_document(self, node: yaml.Node) -> Any:
        unvisited = [node]
        visited_count = 0
        while unvisited:
            visited_count += 1
            if visited_count + len(unvisited) > _MAX_VALUES:
                raise yaml.YAMLError(
                    f"With its aliases written out, the config has more values than the limit, {_MAX_VALUES:,}."
                )
            current = unvisited.pop()
            if isinstance(current, yaml.MappingNode):
                unvisited += [child for key_and_value in current.value for child in key_and_value]
            elif isinstance(current, yaml.SequenceNode):
                unvisited += current.value
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"]
        if len(set(keys)) < len(keys):
            repeated = next(key for key in keys if keys.count(key) > 1)
            line = node.start_mark.line + 1
            raise yaml.YAMLError(f"The key {repeated!r} appears twice in the table that starts at line {line}.")
        return super().construct_mapping(node, deep)


def is_config(path: str | os.PathLike[str]) -> bool:
    return str(path).lower().endswith(_ENDINGS)


def read_config(path: Path, overrides: Mapping[str, Any]) -> ModelConfig:
    """Read and check a config. `overrides` outrank the options that it gives each model."""
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise UsageError("The file is larger than the limit for a config, 1 MiB.")
        text = path.read_text(encoding="utf-8-sig")
        document = tomllib.loads(text) if path.suffix.lower() == ".toml" else yaml.load(text, _StrictLoader)
        if _is_torch_tensorrt_format(document):
            return ModelConfig([_read_torch_tensorrt_format(document, path.parent, overrides)], {})
        return _read_abreast_format(document, path.parent, overrides)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply to be a config.") from None
    except (yaml.YAMLError, ValueError) as error:  # A UsageError is a ValueError too.
        raise UsageError(f"{path}: {' '.join(str(error).split())}") from None


def _checked_table(value: Any, known_keys: Collection[str], subject: str) -> dict[str, Any]:
    """Return the table with `_` for `-` in its keys, which must all be known."""
    if not isinstance(value, dict):
        raise UsageError(f"{subject} must be a table of keys and values.")
    table = {}
    for key, item in value.items():
        name = str(key).replace("-", "_")
        if name not in known_keys:
            raise UsageError(f"{subject} has no key {key!r}. {suggest(name, known_keys)}")
        if name in table:
            raise UsageError(f"{subject} has {name!r} twice.")
        table[name] = item
    return table


def _read_abreast_format(document: Any, folder: Path, overrides: Mapping[str, Any]) -> ModelConfig:
    defaults = _checked_table(document, (*OPTION_NAMES, "models", "save_artifacts", *_RUN_SETTINGS), "A config")
    settings = {name: defaults.pop(name) for name in _RUN_SETTINGS if name in defaults}
    save_artifacts = defaults.pop("save_artifacts", None)
    if save_artifacts is not None:
        save_artifacts = folder / Path(single_value(save_artifacts, "save_artifacts")).expanduser()
    if ("model" in defaults) == ("models" in defaults):
        raise UsageError("Give either `model`, or a list of `models`.")
    entries = defaults.pop("models", [{}])
    if not isinstance(entries, list) or not entries:
        raise UsageError("`models` must be a list.")
    tables = [
        _checked_table({"model": entry} if isinstance(entry, str) else entry, OPTION_NAMES, f"Model {number}")
        for number, entry in enumerate(entries, 1)
    ]
    matrices = [read_matrix({**defaults, **table, **overrides}, folder) for table in tables]
    return ModelConfig(matrices, settings, save_artifacts)


def _is_torch_tensorrt_format(document: Any) -> bool:
    return isinstance(document, dict) and any(isinstance(document.get(key), dict) for key in ("input", "model"))


def _read_torch_tensorrt_format(document: dict[Any, Any], folder: Path, overrides: Mapping[str, Any]) -> Matrix:
    top = _checked_table(document, _TORCH_TENSORRT_KEYS, "The config")

    def section(name: str, *known_keys: str) -> dict[str, Any]:
        return _checked_table(top.get(name, {}), known_keys, f"`{name}`")

    shape_keys = []
    if isinstance(top.get("input"), dict):
        shape_keys = [key for key in top["input"] if re.fullmatch(r"input\d+", str(key))]
    inputs = section("input", "num_inputs", "batch_size", *shape_keys)
    model = section("model", "filename", "name")
    torch_model = section("model_torch", "filename", "name")
    runtime = section("runtime", "device", "precision", "truncate_long_and_double", "iterations")

    file = str(model.get("filename") or torch_model.get("filename") or "")
    options = {
        "model": file or None,
        "name": model.get("name"),
        "backend": top.get("backend"),
        "precision": runtime.get("precision"),
        "device": runtime.get("device"),
        "batch_size": inputs.get("batch_size"),
        "inputs": _shapes_as_text(inputs, len(shape_keys)),
    }
    if file.endswith(ENGINE_ENDINGS):
        options["inputs"] = None  # An engine holds its own shapes.
        options["batch_size"] = inputs.get("batch_size", top.get("batch"))
    # Torch-TensorRT's tool is run from the folder above its configs, so the file may be relative to that.
    candidates = (Path.cwd(), folder, folder.absolute().parent)
    base = next((candidate for candidate in candidates if (candidate / file).is_file()), folder)
    return read_matrix(options | dict(overrides), base)


def _shapes_as_text(inputs: Mapping[str, Any], shape_count: int) -> str:
    """Return the shapes in Torch-TensorRT's table `input`, written as for `--inputs`."""
    count = inputs.get("num_inputs", 1)
    if not isinstance(count, int) or count > shape_count:
        raise UsageError(f"num_inputs is {count!r}, but `input` has {shape_count}.")
    shapes = [inputs.get(f"input{index}") for index in range(count)]
    if not all(isinstance(shape, list) and all(type(size) is int for size in shape) for shape in shapes):
        raise UsageError("input0, input1 and so on must be lists of whole numbers.")
    return ";".join(map(str, shapes))
