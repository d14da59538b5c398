"""A YAML or TOML file of models and matrices, in abreast's own form or in Torch-TensorRT's."""

import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import yaml

from abreast.commands.model.matrix import Matrix, matrix
from abreast.commands.shared.values import one
from abreast.common.errors import UsageError, suggest

ENDINGS = (".yaml", ".yml", ".toml")
SETTINGS = ("smoke", "threshold", "timeout", "max_time", "max_pairs", "one_at_a_time", "metadata", "timer", "l2")
_MAX_BYTES = 1 << 20
_MAX_VALUES = 200_000
_THEIR_KEYS = {
    "input": ("num_inputs", "batch_size"),
    "model": ("filename", "name"),
    "model_torch": ("filename", "name"),
    "runtime": ("device", "precision", "truncate_long_and_double", "iterations"),
}


class _Strict(yaml.SafeLoader):
    """YAML would keep the last of two equal keys without a word."""

    def construct_document(self, node: yaml.Node) -> Any:
        """Aliases of aliases can make a few lines stand for billions of values."""
        waiting, count = [node], 0
        while waiting:
            if (count := count + 1) + len(waiting) > _MAX_VALUES:
                raise yaml.YAMLError(
                    f"With its aliases written out, it has more values than the limit, {_MAX_VALUES:,}."
                )
            if not isinstance(own := waiting.pop(), yaml.ScalarNode):
                waiting += [part for item in own.value for part in (item if isinstance(item, tuple) else [item])]
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"]
        if len(set(keys)) < len(keys):
            twice = next(key for key in keys if keys.count(key) > 1)
            raise yaml.YAMLError(f"{twice!r} stands twice in the table that starts at line {node.start_mark.line + 1}")
        return super().construct_mapping(node, deep)


def read(path: Path, overrides: Mapping[str, Any]) -> tuple[list[Matrix], dict[str, Any]]:
    """Its matrices, and its settings for the run. `overrides` outrank what it says of each model."""
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise UsageError("It is larger than the limit for a config, 1 MiB.")
        text = path.read_text(encoding="utf-8-sig")
        document = tomllib.loads(text) if path.suffix.lower() == ".toml" else yaml.load(text, _Strict)
        if isinstance(document, dict) and any(isinstance(document.get(key), dict) for key in ("input", "model")):
            return [_theirs(document, path.parent, overrides)], {}
        return _ours(document, path.parent, overrides)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply to be a config.") from None
    except (yaml.YAMLError, ValueError) as error:  # a UsageError among them
        raise UsageError(f"{path}: {' '.join(str(error).split())}") from None


def _table(given: Any, known: Collection[str], where: str) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise UsageError(f"{where} must be a table of keys and values.")
    table = {}
    for key, value in given.items():
        if (name := str(key).replace("-", "_")) not in known:
            raise UsageError(f"{where} has no key {key!r}. {suggest(name, known)}")
        if name in table:
            raise UsageError(f"{where} has {name!r} twice.")
        table[name] = value
    return table


def _ours(document: Any, folder: Path, overrides: Mapping[str, Any]) -> tuple[list[Matrix], dict[str, Any]]:
    shared = _table(document, (*Matrix._fields, "models", "save_artifacts", *SETTINGS), "A config")
    settings = {name: shared.pop(name) for name in SETTINGS if name in shared}
    if (artifacts := shared.pop("save_artifacts", None)) is not None:
        settings["save_artifacts"] = folder / Path(one(artifacts, "save_artifacts")).expanduser()
    if ("model" in shared) == ("models" in shared):
        raise UsageError("Give either `model`, or a list of `models`.")
    if not isinstance(entries := shared.pop("models", [{}]), list) or not entries:
        raise UsageError("`models` must be a list.")
    tables = [{"model": entry} if isinstance(entry, str) else entry for entry in entries]
    own = [_table(table, Matrix._fields, f"Model {place}") for place, table in enumerate(tables, 1)]
    return [matrix({**shared, **table, **overrides}, folder) for table in own], settings


def _theirs(document: dict[Any, Any], folder: Path, overrides: Mapping[str, Any]) -> Matrix:
    top = _table(document, ("backend", "calibration_cache", "iterations", "batch", *_THEIR_KEYS), "The config")
    shapes = (
        [key for key in top["input"] if re.fullmatch(r"input\d+", str(key))]
        if isinstance(top.get("input"), dict)
        else []
    )
    given, model, module, runtime = (
        _table(top.get(name, {}), [*keys, *shapes * (name == "input")], f"`{name}`")
        for name, keys in _THEIR_KEYS.items()
    )
    if not isinstance(count := given.get("num_inputs", 1), int) or count > len(shapes):
        raise UsageError(f"num_inputs is {count!r}, but `input` has {len(shapes)}.")
    lists = [given.get(f"input{place}") for place in range(count)]
    if not all(isinstance(shape, list) and all(type(size) is int for size in shape) for shape in lists):
        raise UsageError("input0, input1 and so on must be lists of whole numbers.")
    file = str(model.get("filename") or module.get("filename") or "")
    is_engine = file.endswith((".plan", ".engine", ".trt"))
    fields = {
        "model": file or None,
        "name": model.get("name"),
        "backend": top.get("backend"),
        "precision": runtime.get("precision"),
        "device": runtime.get("device"),
        "batch_size": given.get("batch_size", top.get("batch") if is_engine else None),
        "inputs": None if is_engine else ";".join(map(str, lists)),  # an engine knows its own
    }
    # Their tool is run from the folder above its configs.
    folders = [place for place in (Path.cwd(), folder, folder.absolute().parent) if (place / file).is_file()]
    return matrix(fields | dict(overrides), (folders or [folder])[0])
