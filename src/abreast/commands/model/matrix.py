"""What the user asks of one model, checked: the same names in the command, in Python and in a config."""

import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from abreast.commands.model.accuracy import TOLERANCES
from abreast.commands.shared.values import count, one, words
from abreast.common.errors import UsageError, suggest
from abreast.worker.api import amount
from abreast.worker.models.spec import PRECISIONS, Input, Kind, ModelSource

MAX_ROWS = 10_000
_BACKENDS = {
    "torch": "eager",
    "pytorch": "eager",
    "inductor": "compile",
    "ort": "onnxruntime",
    "onnx_trt": "tensorrt",
    **dict.fromkeys(("torch_tensorrt", "torch_trt", "dynamo", "fx2trt"), "torch-tensorrt"),
    "ts_trt": "torch-tensorrt:ts",
    "torch_compile": "torch-tensorrt:compile",
}
_PRECISIONS = {
    "half": "fp16",
    "float16": "fp16",
    "float": "fp32",
    "float32": "fp32",
    "bfloat16": "bf16",
    "amp": "autocast",
}
_DTYPES = {
    name: name
    for name in ("float16", "float32", "float64", "bfloat16", "int8", "uint8", "int16", "int32", "int64", "bool")
}
_DTYPES |= {"fp32": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp64": "float64"}
_FILES: dict[str, Kind] = {".onnx": "onnx", ".plan": "engine", ".engine": "engine", ".trt": "engine"}


class Matrix(NamedTuple):
    model: ModelSource
    name: str
    backend: list[str]  # each with its mode; "all" is resolved in the measured environment
    precision: list[str]
    batch_size: list[int]
    inputs: tuple[Input, ...] | Path
    calibration: Path | None
    reference: ModelSource | None
    onnx: Path | None
    seq_len: int | None
    device: str | None
    threads: int | None
    tolerance: dict[str, float]
    random_weights: bool
    min_block_size: int | None
    optimization_level: int | None


def matrix(given: Mapping[str, Any], folder: Path) -> Matrix:
    """Paths are relative to `folder`. None means not given."""
    values = {key: value for key, value in given.items() if value is not None}
    if not isinstance(model := values.get("model"), (str, Path)):
        raise UsageError("Name the model: hf:ID, timm:NAME, torchvision:NAME, file.py:factory, or a file.")
    if not isinstance(random_weights := values.get("random_weights", False), bool):
        raise UsageError("random_weights must be true or false.")

    def optional(key: str, read: Any) -> Any:
        return read(values[key]) if key in values else None

    backends = [_BACKENDS.get(word.lower(), word) for word in words(values.get("backend", "all"), "backend")]
    precisions = [_precision(word) for word in words(values.get("precision", "fp32"), "precision")]
    sizes = (
        [count(word, "batch size") for word in words(values["batch_size"], "batch size")]
        if "batch_size" in values
        else []
    )
    if len(backends) * len(precisions) * len(sizes) > MAX_ROWS:
        raise UsageError(f"That makes more rows than the limit, {MAX_ROWS:,}.")
    return Matrix(
        model=source(str(model), folder, random_weights),
        name=one(values["name"], "name") if "name" in values else _name(str(model)),
        backend=list(dict.fromkeys(backends)),
        precision=list(dict.fromkeys(precisions)),
        batch_size=list(dict.fromkeys(sizes)),
        inputs=optional("inputs", lambda text: _inputs(one(text, "inputs"), folder)) or (),
        calibration=optional("calibration", lambda text: _file(one(text, "calibration"), folder)),
        reference=optional("reference", lambda text: source(one(text, "reference"), folder, random_weights)),
        onnx=optional("onnx", lambda text: _file(one(text, "onnx"), folder)),
        seq_len=optional("seq_len", lambda text: count(text, "seq-len")),
        device=optional("device", lambda text: _device(one(text, "device"))),
        threads=optional("threads", lambda text: count(text, "threads")),
        tolerance=TOLERANCES | (optional("tolerance", _tolerances) or {}),
        random_weights=random_weights,
        min_block_size=optional("min_block_size", lambda text: count(text, "min_block_size")),
        optimization_level=optional("optimization_level", lambda text: count(text, "optimization_level", 0)),
    )


def _precision(word: str) -> str:
    if (name := _PRECISIONS.get(word.lower(), word.lower())) not in PRECISIONS:
        raise UsageError(f"There is no precision {word!r}. {suggest(word, PRECISIONS)}")
    return name


def _device(text: str) -> str | None:
    """A bare number is a GPU's, as in Torch-TensorRT, whose default of 0 is here the default device."""
    if text.isdigit():
        return f"cuda:{text}" if int(text) else None
    if not re.fullmatch(r"cpu|mps|(cuda|xpu)(:\d+)?", text.lower()):
        raise UsageError(f"There is no device {text!r}. Choose from: cpu, cuda, cuda:N, xpu, mps.")
    return text.lower()


def _tolerances(value: Any) -> dict[str, float]:
    """A bare number is for every lossy precision."""
    pairs = (
        value.items()
        if isinstance(value, Mapping)
        else (word.rpartition("=")[::2] for word in words(value, "tolerance"))
    )
    found: dict[str, float] = {}
    for name, given in pairs:
        try:
            number = float((text := one(given, "tolerance")).removesuffix("%")) / (100 if "%" in text else 1)
        except ValueError:
            raise UsageError(f"tolerance cannot be {given!r}. Write int8=0.05 or int8=5%.") from None
        found |= dict.fromkeys([_precision(str(name))] if name else PRECISIONS[1:], amount(number, "tolerance") or 0.0)
    return found


def _file(text: str, folder: Path) -> Path:
    if not (path := (folder / Path(text).expanduser()).absolute()).is_file():
        raise UsageError(f"There is no file {text}.")
    return path


def _name(model: str) -> str:
    """Without folders, which differ from machine to machine."""
    return model if re.match(r"(hf|timm|torchvision):(?![/.~])", model) else Path(model).name


def source(text: str, folder: Path, random_weights: bool) -> ModelSource:
    prefix, _, rest = text.partition(":")
    if prefix in ("hf", "timm", "torchvision") and rest:
        local = folder / Path(rest).expanduser()
        return ModelSource(prefix, str(local.absolute()) if prefix == "hf" and local.is_dir() else rest, random_weights)  # type: ignore[arg-type]
    file, _, function = text.rpartition(":")
    if file.endswith(".py"):
        return ModelSource("factory", f"{_file(file, folder)}:{function}")
    if text.endswith(".py") or not (folder / Path(text).expanduser()).is_file():
        raise UsageError(
            f"There is no model {text}. Give hf:ID, timm:NAME, torchvision:NAME, file.py:factory, or a file."
        )
    path = _file(text, folder)
    return ModelSource(_FILES.get(path.suffix.lower()) or _kind_of_archive(path), str(path))


def _kind_of_archive(path: Path) -> Kind:
    names = []
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    marks: dict[str, Kind] = {"/constants.pkl": "torchscript", "/aotinductor/": "aoti", "/models/": "pt2"}
    marks["serialized_exported_program"] = "pt2"  # before torch 2.8
    for mark, kind in marks.items():
        if any(mark in name for name in names):
            return kind
    raise UsageError(
        f"{path.name} is not a whole ONNX, TorchScript, .pt2 or TensorRT (.plan, .engine) file. "
        "If it holds weights or a pickled module, load it in a function and give file.py:function."
    )


def _inputs(text: str, folder: Path) -> tuple[Input, ...] | Path:
    if text.lower().endswith((".npz", ".safetensors", ".npy")):
        return _file(text, folder)
    inputs = []
    for part in filter(str.strip, text.split(";")):
        match = re.fullmatch(r"\s*[(\[]((?:\s*[1-9]\d{0,9}\s*(?:,|(?=[)\]])))*)\s*[)\]]\s*(?:@\s*(\w+)\s*)?", part)
        if not match:
            raise UsageError(f"inputs cannot be {part!r}. Write '(1,3,224,224)@fp32;(1,128)@int64', or name a file.")
        if match[2] and match[2].lower() not in _DTYPES:
            raise UsageError(f"There is no dtype {match[2]!r}. {suggest(match[2], _DTYPES)}")
        shape = tuple(map(int, re.findall(r"\d+", match[1])))
        inputs.append(Input("", _DTYPES[match[2].lower()] if match[2] else "", shape))
    return tuple(inputs)
