"""Reads and saves ONNX files, and tells their inputs, outputs, weights and precision."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from abreast.common.errors import Unsupported, UsageError, describe_error, require
from abreast.worker.models.spec import TensorNames, TensorSpec

FILE_NAME = "model.onnx"
HEAVY_OPERATORS = ("Conv", "MatMul", "Gemm")
"""These do most of a model's work, so their precision counts as the model's."""


def load(path: str | Path, with_weights: bool = False) -> Any:
    """Return the file's `ModelProto`. Weights in other files are read only `with_weights`."""
    require("onnx")
    import onnx

    try:
        return onnx.load(path, load_external_data=with_weights)
    except Exception as error:  # protobuf and onnx share no base class for their errors.
        raise UsageError(f"{path} is not a whole ONNX file. {describe_error(error)}") from None


@contextlib.contextmanager
def working_in(folder: Path) -> Iterator[None]:
    """Change the current folder, because onnx refuses to save weights if that has a file of the same name."""
    previous = os.getcwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(previous)


def save(proto: Any, folder: Path) -> None:
    import onnx

    with working_in(folder):
        onnx.save(proto, FILE_NAME, save_as_external_data=True, location=f"{FILE_NAME}.data")


def graph_inputs(graph: Any) -> list[Any]:
    """Return the graph's inputs without its weights, which old files list among them."""
    weights = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def input_specs(path: str | Path) -> tuple[TensorSpec, ...]:
    graph = load(path).graph
    from onnx.helper import tensor_dtype_to_np_dtype

    specs = []
    for value in graph_inputs(graph):
        tensor_type = value.type.tensor_type
        shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor_type.shape.dim)
        specs.append(TensorSpec(value.name, tensor_dtype_to_np_dtype(tensor_type.elem_type).name, shape))
    return tuple(specs)


def tensor_names(path: str | Path) -> TensorNames:
    graph = load(path).graph
    inputs = graph_inputs(graph)
    for value in (*inputs, *graph.output):
        if value.type.WhichOneof("value") not in ("tensor_type", None):
            raise Unsupported(f"The file's {value.name!r} is a sequence, a map or the like, and not a tensor.")
    return TensorNames(tuple(value.name for value in inputs), tuple(value.name for value in graph.output))


def all_files(path: str | Path) -> list[Path]:
    """Return the file, followed by the files that hold its weights."""
    proto = load(path)
    from onnx.external_data_helper import _get_all_tensors  # It looks in constants, subgraphs and functions too.

    entries = [entry for tensor in _get_all_tensors(proto) for entry in tensor.external_data]
    locations = {entry.value for entry in entries if entry.key == "location"}
    files = [Path(path), *(Path(path).parent / location for location in sorted(locations))]
    for file in files:
        if not file.is_file():
            raise UsageError(f"{path} keeps its weights in {file.name}, which is not beside it.")
    return files


def operators(path: str | Path) -> list[str]:
    """Return the type of each node in the file's graph."""
    return [node.op_type for node in load(path).graph.node]


def is_convolutional(path: str | Path) -> bool:
    """Return whether the model is built of convolutions, unlike a transformer that only starts with a few."""
    counts = Counter(operators(path))
    has_attention = counts["Attention"] or (counts["Softmax"] and counts["MatMul"] > counts["Conv"])
    return bool(counts["Conv"] and not has_attention)


def precision(path: str | Path) -> str:
    """Return the precision of most of the file's weights or, if it has none, of its first float input."""
    from onnx import TensorProto

    graph = load(path).graph
    if any(_is_quantised(node.op_type) for node in graph.node):
        return "int8"
    precisions = {TensorProto.FLOAT: "fp32", TensorProto.FLOAT16: "fp16", TensorProto.BFLOAT16: "bf16"}
    sizes: Counter[str] = Counter()
    for tensor in graph.initializer:
        if tensor.data_type in precisions:
            sizes[precisions[tensor.data_type]] += max(tensor.dims, default=1)
    if any(sizes.values()):
        return sizes.most_common(1)[0][0]
    input_types = [value.type.tensor_type.elem_type for value in graph.input]
    return next((precisions[input_type] for input_type in input_types if input_type in precisions), "fp32")


def _is_quantised(operator: str) -> bool:
    return (
        operator.endswith(("QuantizeLinear", "Integer")) or operator.startswith("QLinear") or operator == "MatMulNBits"
    )


def feeds(specs: Sequence[TensorSpec], arrays: Sequence[Any]) -> dict[str, Any]:
    """Return the arrays under the names, and in the dtypes, that the model takes."""
    if len(arrays) != len(specs):
        names = ", ".join(spec.name for spec in specs)
        raise UsageError(f"The model takes {len(specs)} inputs ({names}), not {len(arrays)}.")
    return {spec.name: array.astype(spec.dtype, order="C") for spec, array in zip(specs, arrays, strict=True)}
