"""Checks the options of one model, which have the same names on the command line, in Python and in a config."""

import math
import os
import re
import reprlib
import zipfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from abreast.commands.model import decisions
from abreast.commands.model.limits import Limit, read_limit
from abreast.commands.model.tensor_files import SAMPLE_ENDINGS
from abreast.commands.shared.values import count, single_value, words
from abreast.common.errors import UsageError, suggest
from abreast.worker.api import non_negative
from abreast.worker.models.spec import (
    INT8_RECIPES,
    LOSSY_PRECISIONS,
    PRECISIONS,
    ModelKind,
    ModelSource,
    Task,
    TensorSpec,
)

MAX_ROWS = 10_000
ENGINE_ENDINGS = (".plan", ".engine", ".trt")
_MAX_COUNT = 10**9
_MODEL_FORMS = "hf:ID, timm:NAME, torchvision:NAME, file.py:factory, or a file"
_LIBRARY_PREFIXES: tuple[ModelKind, ...] = ("hf", "timm", "torchvision")
_BACKEND_ALIASES = {
    "torch": "eager",
    "pytorch": "eager",
    "inductor": "compile",
    "ort": "onnxruntime",
    "onnx_trt": "tensorrt",
    **dict.fromkeys(("torch_tensorrt", "torch_trt", "dynamo", "fx2trt"), "torch-tensorrt"),
    "ts_trt": "torch-tensorrt:ts",
    "torch_compile": "torch-tensorrt:compile",
}
_PRECISION_ALIASES = {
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
_KIND_BY_ARCHIVE_MEMBER: dict[str, ModelKind] = {
    "/constants.pkl": "torchscript",
    "/aotinductor/": "aoti",
    "/models/": "pt2",
    "serialized_exported_program": "pt2",  # before torch 2.8
}
_SHAPE_AND_DTYPE = re.compile(  # such as (1,3,224,224)@fp32
    r"""\s* [(\[] (?P<sizes> (?: \s* [1-9]\d{0,9} \s* (?: , | (?=[)\]]) ) )* ) \s* [)\]]
        \s* (?: @ \s* (?P<dtype> \w+ ) \s* )?""",
    re.VERBOSE,
)

# Each description is the advice that follows a value which msgspec refuses.
_Text = Annotated[str | None, Meta(description="Give one value, as text.")]
_TextOrNumber = Annotated[str | int | float | None, Meta(description="Give one value.")]
_Tensors = Annotated[str | dict[str, Any] | None, Meta(description="Give one value, as text.")]
_Task = Annotated[
    Literal["classes", "tokens", "embeddings", "values"] | None,
    Meta(description="Choose from: classes, tokens, embeddings, values."),
]
_Flag = Annotated[bool, Meta(description="Give true or false.")]
_Count = Annotated[
    Annotated[int, Meta(ge=1, le=_MAX_COUNT)] | None, Meta(description=f"Give a whole number from 1 to {_MAX_COUNT:,}.")
]
_Counts = Annotated[
    Annotated[list[Annotated[int, Meta(ge=1, le=_MAX_COUNT)]], Meta(min_length=1)] | None,
    Meta(description=f"Give a whole number from 1 to {_MAX_COUNT:,}, or several."),
]
_Level = Annotated[
    Annotated[int, Meta(ge=0, le=_MAX_COUNT)] | None, Meta(description=f"Give a whole number from 0 to {_MAX_COUNT:,}.")
]


class _Options(msgspec.Struct, kw_only=True):
    """The options as the user writes them. Those of type `Any` may be a value, a list, or text with commas."""

    model: _Text = None
    name: _TextOrNumber = None
    backend: Any = "all"
    precision: Any = "fp32"
    batch_size: Any = None
    inputs: _Tensors = None
    calibration: _Tensors = None
    max_samples: _Count = None
    labels: _Text = None
    metric: _Text = None
    task: _Task = None
    require: Any = None
    reference: _Text = None
    onnx: _Text = None
    seq_len: _Counts = None
    device: _TextOrNumber = None
    threads: _Counts = None
    tolerance: Any = None
    random_weights: _Flag = False
    min_block_size: _Count = None
    optimization_level: _Level = None


OPTION_NAMES = _Options.__struct_fields__

type Samples = Path | dict[str, Any]
"""A file or a folder of inputs, or tensors by name."""


class Matrix(NamedTuple):
    """One model, with a row to measure for each combination of backend, precision and batch size."""

    source: ModelSource
    name: str
    backends: list[str]  # each with its mode; "all" is resolved in the measured environment
    precisions: list[str]  # each with its recipe
    batch_sizes: list[int]
    inputs: tuple[TensorSpec, ...] | Samples
    calibration: Samples | None
    max_samples: int | None
    labels: Path | None
    metric: str | None  # `path:function`
    task: Task | None
    required: list[Limit]
    reference: ModelSource | None
    onnx: Path | None
    seq_lens: list[int]
    device: str | None
    thread_counts: list[int]
    tolerances: dict[str, float]  # those that the user gave, by precision
    min_block_size: int | None
    optimization_level: int | None


def read_matrix(values: Mapping[str, Any], folder: Path) -> Matrix:
    """Check a model's options and return its matrix. Paths are relative to `folder`, and None means not given."""
    options = _validate(values)
    if options.model is None:
        raise UsageError(f"Name the model: {_MODEL_FORMS}.")
    backends = _read_list(options.backend, "backend", lambda word: _BACKEND_ALIASES.get(word.lower(), word))
    precisions = _read_list(options.precision, "precision", _precision_and_recipe)
    batch_sizes = _read_list(options.batch_size, "batch size", lambda word: count(word, "batch size"))
    required = _read_list(options.require, "requirement", read_limit)
    seq_lens = list(dict.fromkeys(options.seq_len or ()))
    thread_counts = list(dict.fromkeys(options.threads or ()))
    if (
        math.prod(len(values) or 1 for values in (backends, precisions, batch_sizes, seq_lens, thread_counts))
        > MAX_ROWS
    ):
        raise UsageError(f"These backends, precisions and sizes make more rows than the limit, {MAX_ROWS:,}.")
    return Matrix(
        source=_source(options.model, folder, options.random_weights),
        name=_default_name(options.model) if options.name is None else str(options.name),
        backends=backends,
        precisions=precisions,
        batch_sizes=batch_sizes,
        inputs=() if options.inputs is None else _inputs(options.inputs, folder),
        calibration=None if options.calibration is None else _samples(options.calibration, folder),
        max_samples=options.max_samples,
        labels=None if options.labels is None else _existing_file(options.labels, folder),
        metric=None if options.metric is None else _metric(options.metric, folder),
        task=options.task or _implied_task(required),
        required=required,
        reference=None if options.reference is None else _source(options.reference, folder, options.random_weights),
        onnx=None if options.onnx is None else _existing_file(options.onnx, folder),
        seq_lens=seq_lens,
        device=None if options.device is None else _device(str(options.device)),
        thread_counts=thread_counts,
        tolerances={} if options.tolerance is None else _tolerances(options.tolerance),
        min_block_size=options.min_block_size,
        optimization_level=options.optimization_level,
    )


def _validate(values: Mapping[str, Any]) -> _Options:
    """Convert the options one at a time, so that a refusal can quote the value and give advice."""
    converted = {}
    for field in msgspec.structs.fields(_Options):
        value = values.get(field.name)
        if value is None:
            continue
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        elif isinstance(value, Mapping):  # such as what a tokenizer returns
            value = dict(value)
        try:
            converted[field.name] = msgspec.convert(
                _as_list(value) if field.type == _Counts else value, field.type, strict=False
            )
        except msgspec.ValidationError:
            advice = field.type.__metadata__[0].description
            raise UsageError(f"{field.name} cannot be {reprlib.repr(value)}. {advice}") from None
    return _Options(**converted)


def _as_list(value: Any) -> list[Any]:
    """Return the items of a value, of a list, or of a text with commas."""
    items = value if isinstance(value, (list, tuple)) else [value]
    return [part for item in items for part in (item.replace(" ", "").split(",") if isinstance(item, str) else [item])]


def _read_list[T](value: Any, name: str, read_word: Callable[[str], T]) -> list[T]:
    """Return the distinct items of an option that takes a list."""
    if value is None:
        return []
    return list(dict.fromkeys(map(read_word, words(value, name))))


def _precision(word: str) -> str:
    precision = _PRECISION_ALIASES.get(word.lower(), word.lower())
    if precision not in PRECISIONS:
        raise UsageError(f"There is no precision {word!r}. {suggest(word, PRECISIONS)}")
    return precision


def _precision_and_recipe(word: str) -> str:
    name, _, recipe = word.lower().partition(":")
    precision = _precision(name)
    if not recipe:
        return precision
    if precision != "int8":
        raise UsageError(f"Only int8 has recipes. Write {name!r} in place of {word!r}.")
    if recipe not in INT8_RECIPES:
        raise UsageError(f"There is no int8 recipe {recipe!r}. {suggest(recipe, INT8_RECIPES)}")
    return f"{precision}:{recipe}"


def _implied_task(required: list[Limit]) -> Task | None:
    """Return what the first output must be, for the metric that is required first."""
    for limit in required:
        if limit.metric in decisions.SCORE_METRICS:
            return "classes"
        if limit.metric in decisions.EMBEDDING_METRICS:
            return "embeddings"
    return None


def _metric(text: str, folder: Path) -> str:
    file, _, function = text.rpartition(":")
    if not file.endswith(".py") or not function.isidentifier():
        raise UsageError(f"metric cannot be {text!r}. Write file.py:function.")
    return f"{_existing_file(file, folder)}:{function}"


def _device(text: str) -> str | None:
    """Return the device's name. As in Torch-TensorRT, a bare number is a GPU, and 0 is the default device."""
    if text.isdigit():
        return f"cuda:{text}" if int(text) else None
    if not re.fullmatch(r"cpu|mps|(cuda|xpu)(:\d+)?", text.lower()):
        raise UsageError(f"There is no device {text!r}. Choose from: cpu, cuda, cuda:N, xpu, mps.")
    return text.lower()


def _tolerances(value: Any) -> dict[str, float]:
    """Return the given tolerances by precision. A bare number is for every lossy precision."""
    pairs: Iterable[tuple[Any, Any]]
    if isinstance(value, Mapping):
        pairs = value.items()
    else:
        pairs = [(name, number) for name, _, number in (word.rpartition("=") for word in words(value, "tolerance"))]
    tolerances: dict[str, float] = {}
    for name, number in pairs:
        tolerance = _tolerance(number)
        for precision in [_precision(str(name))] if name else LOSSY_PRECISIONS:
            tolerances[precision] = tolerance
    return tolerances


def _tolerance(value: Any) -> float:
    try:
        text = single_value(value, "tolerance")
        number = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        raise UsageError(f"tolerance cannot be {value!r}. Write int8=0.05 or int8=5%.") from None
    return non_negative(number, "tolerance") or 0.0


def _existing_file(text: str, folder: Path) -> Path:
    path = (folder / Path(text).expanduser()).absolute()
    if not path.is_file():
        raise UsageError(f"There is no file {text}.")
    return path


def _default_name(model: str) -> str:
    """Return the model's name without folders, which differ from machine to machine."""
    is_library_name = re.match(r"(hf|timm|torchvision):(?![/.~])", model)
    return model if is_library_name else Path(model).name


def _source(text: str, folder: Path, random_weights: bool) -> ModelSource:
    prefix, _, name = text.partition(":")
    if prefix in _LIBRARY_PREFIXES and name:
        local_folder = folder / Path(name).expanduser()
        if prefix == "hf" and local_folder.is_dir():
            name = str(local_folder.absolute())
        return ModelSource(prefix, name, random_weights)
    file, _, function = text.rpartition(":")
    if file.endswith(".py"):
        return ModelSource("factory", f"{_existing_file(file, folder)}:{function}")
    if text.endswith(".py") or not (folder / Path(text).expanduser()).is_file():
        raise UsageError(f"There is no model {text}. Give {_MODEL_FORMS}.")
    path = _existing_file(text, folder)
    return ModelSource(_kind_of_file(path), str(path))


def _kind_of_file(path: Path) -> ModelKind:
    if path.suffix.lower() == ".onnx":
        return "onnx"
    if path.suffix.lower() in ENGINE_ENDINGS:
        return "engine"
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            members = archive.namelist()
        for marker, kind in _KIND_BY_ARCHIVE_MEMBER.items():
            if any(marker in member for member in members):
                return kind
    raise UsageError(
        f"{path.name} is not a whole ONNX, TorchScript, .pt2 or TensorRT (.plan, .engine) file. "
        "If it holds weights or a pickled module, load it in a function and give file.py:function."
    )


def _inputs(value: str | dict[str, Any], folder: Path) -> tuple[TensorSpec, ...] | Samples:
    if isinstance(value, str) and not _is_file_or_folder_name(value, folder):
        return tuple(_input_spec(part) for part in value.split(";") if part.strip())
    return _samples(value, folder)


def _is_file_or_folder_name(text: str, folder: Path) -> bool:
    return text.lower().endswith(SAMPLE_ENDINGS) or (bool(text) and os.path.exists(folder / Path(text).expanduser()))


def _samples(value: str | dict[str, Any], folder: Path) -> Samples:
    if isinstance(value, dict):
        return value
    path = (folder / Path(value).expanduser()).absolute()
    return path if path.is_dir() else _existing_file(value, folder)


def _input_spec(text: str) -> TensorSpec:
    match = _SHAPE_AND_DTYPE.fullmatch(text)
    if not match:
        raise UsageError(
            f"inputs cannot be {text!r}. Write '(1,3,224,224)@fp32;(1,128)@int64', or name a file or a folder."
        )
    dtype = match["dtype"]
    if dtype and dtype.lower() not in _DTYPES:
        raise UsageError(f"There is no dtype {dtype!r}. {suggest(dtype, _DTYPES)}")
    shape = tuple(int(size) for size in re.findall(r"\d+", match["sizes"]))
    return TensorSpec("", _DTYPES[dtype.lower()] if dtype else "", shape)
