"""The ONNX file that several runtimes start from: exported or given, converted to a precision, and cached."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from abreast.common.errors import Unsupported, UsageError, describe, require
from abreast.common.notes import Note
from abreast.worker.models.spec import TORCH_KINDS, Input, Ports, by_name

if TYPE_CHECKING:
    from abreast.worker.models.model import Model

NAME = "model.onnx"
HEAVY = ("Conv", "MatMul", "Gemm")
"""In the names of the operators whose precision is a model's."""
_RECURRENT = ("LSTM", "GRU", "RNN")


def _graph(path: str | Path, weights: bool = False) -> Any:
    require("onnx")
    import onnx

    try:
        return onnx.load(path, load_external_data=weights)
    except Exception as error:  # protobuf's, or onnx's own
        raise UsageError(f"{path} is not a whole ONNX file. {describe(error)}") from None


def _fed(graph: Any) -> list[Any]:
    """Old files list their weights among the inputs."""
    weights = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def inputs(path: str | Path) -> tuple[Input, ...]:
    fed = _fed(_graph(path).graph)
    from onnx.helper import tensor_dtype_to_np_dtype

    return tuple(
        Input(
            value.name,
            tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type).name,
            tuple(size.dim_value if size.dim_value > 0 else None for size in value.type.tensor_type.shape.dim),
        )
        for value in fed
    )


def ports(path: str | Path) -> Ports:
    graph = _graph(path).graph
    for value in (*_fed(graph), *graph.output):
        if value.type.WhichOneof("value") not in ("tensor_type", None):
            raise Unsupported(f"The file's {value.name!r} is a sequence, a map or the like, and not a tensor.")
    return Ports(*(tuple(value.name for value in values) for values in (_fed(graph), graph.output)))


def files(path: str | Path) -> list[Path]:
    """The file, and those that hold its weights."""
    model = _graph(path)
    from onnx.external_data_helper import _get_all_tensors  # in constants, subgraphs and functions too

    named = {entry.value for own in _get_all_tensors(model) for entry in own.external_data if entry.key == "location"}
    found = [Path(path), *(Path(path).parent / name for name in sorted(named))]
    for file in found:
        if not file.is_file():
            raise UsageError(f"{path} keeps its weights in {file.name}, which is not beside it.")
    return found


def precision(path: str | Path) -> str:
    """That of most of its weights."""
    from onnx import TensorProto

    graph = _graph(path).graph
    if any(
        node.op_type.endswith(("QuantizeLinear", "Integer")) or node.op_type.startswith("QLinear")
        for node in graph.node
    ):
        return "int8"
    names = {TensorProto.FLOAT: "fp32", TensorProto.FLOAT16: "fp16", TensorProto.BFLOAT16: "bf16"}
    sizes: Counter[str] = Counter()
    for tensor in graph.initializer:
        sizes[names.get(tensor.data_type, "")] += max(tensor.dims, default=1) * (tensor.data_type in names)
    floats = [names[kind] for value in graph.input if (kind := value.type.tensor_type.elem_type) in names]
    return max(sizes, key=sizes.__getitem__) if any(sizes.values()) else next(iter(floats), "fp32")


def at(model: "Model", wanted: str, static: bool = False, quantiser: str = "static") -> Path:
    """The file at a precision. Its inputs and outputs keep their types. `static` fixes the sizes of its inputs."""
    wanted = "fp32" if wanted == "tf32" else wanted
    given = model.problem.onnx or (model.problem.source.name if model.kind == "onnx" else None)
    if given is None and model.kind not in TORCH_KINDS:
        raise Unsupported("A compiled file runs only on its own runtime.")
    if given is None:
        exported = "fp32" if wanted == "int8" else wanted
        path = model.artifact("onnx", lambda folder: _export(model, exported, folder), exported) / NAME
    else:
        path = _in_order(model, Path(given))
        if static:
            path = model.artifact("onnx-static", partial(_fix_sizes, model, path)) / NAME
    has = precision(path)
    if has == wanted or (given is None and wanted != "int8"):
        return path
    if has != "fp32" or wanted == "bf16":
        raise Unsupported(f"The ONNX file is in {has}, and cannot be converted to {wanted}.")
    require("onnxruntime")
    if wanted == "fp16":
        return model.artifact("onnx-fp16", lambda folder: _halve(path, folder), static) / NAME
    return _int8(model, path, quantiser)


def _in_order(model: "Model", path: Path) -> Path:
    """The file, with its inputs and outputs in the model's order where they have the model's names."""
    own = ports(path)
    wanted = Ports(
        *(tuple(by_name(names, names, theirs)) for names, theirs in zip(own, model.problem.ports, strict=True))
    )

    def fill(folder: Path) -> None:
        whole = _graph(path, weights=True)
        for values, names in zip((whole.graph.input, whole.graph.output), wanted, strict=True):
            _sort(values, names)
        _save(whole, folder)

    return path if wanted == own else model.artifact("onnx-ordered", fill) / NAME


def _sort(values: Any, names: Sequence[str]) -> None:
    values.sort(key=lambda value: names.index(value.name) if value.name in names else len(names))


@contextlib.contextmanager
def _inside(folder: Path) -> Iterator[None]:
    """onnx refuses to save if the current folder, where the user's own may lie, has a file of the same name."""
    before = os.getcwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


def _save(graph: Any, folder: Path) -> None:
    import onnx

    with _inside(folder):
        onnx.save(graph, NAME, save_as_external_data=True, location=f"{NAME}.data")


def _export(model: "Model", wanted: str, folder: Path) -> None:
    require("onnx", "onnxscript")
    import torch

    from abreast.worker.models import torch_compat, torch_models

    network = model.network(wanted, "cpu" if wanted == "fp32" else model.device)
    example = torch_models.to_tensors(model.inputs, network.device, "fp32")
    names = [name or f"input_{place}" for place, name in enumerate(model.problem.keywords or [""] * len(example))]
    flat = network.flat(in_fp32=True)
    if isinstance(network.module, torch.jit.ScriptModule):
        with torch_compat.torchscript():
            traced = torch.jit.trace(flat, example, check_trace=False)
            torch.onnx.export(traced, example, folder / NAME, input_names=names, dynamo=False, verbose=False)
        _restore_inputs(folder / NAME, dict(zip(names, model.inputs, strict=True)))
    else:
        torch.onnx.export(flat, example, folder / NAME, input_names=names, dynamo=True, verbose=False)


def _restore_inputs(path: Path, arrays: dict[str, Any]) -> None:
    """The exporter drops those that the model does not use, but every runtime is fed them all."""
    import onnx

    whole = _graph(path)
    present = {value.name for value in whole.graph.input}
    if dropped := {name: array for name, array in arrays.items() if name not in present}:
        for name, array in dropped.items():
            kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            whole.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, array.shape))
        _sort(whole.graph.input, list(arrays))
        path.write_bytes(whole.SerializeToString())


def _fix_sizes(model: "Model", path: Path, folder: Path) -> None:
    graph = _graph(path, weights=True)
    for value, array in zip(_fed(graph.graph), model.inputs, strict=True):
        for size, known in zip(value.type.tensor_type.shape.dim, array.shape, strict=True):
            size.dim_value = known
    del graph.graph.value_info[:]
    _save(graph, folder)


def _halve(path: Path, folder: Path) -> None:
    from onnxruntime.transformers.onnx_model import OnnxModel

    whole = OnnxModel(_graph(path, weights=True))
    whole.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    whole.topological_sort()
    _save(whole.model, folder)


def _int8(model: "Model", path: Path, quantiser: str) -> Path:
    """With `auto`, a model without convolutions or calibration data finds its activations' ranges as it runs."""
    has_convolutions = any(node.op_type == "Conv" for node in _graph(path).graph.node)
    calibration = model.problem.calibration
    if quantiser == "auto":
        quantiser = "static" if has_convolutions or calibration else "dynamic"
    if quantiser != "dynamic" and not calibration:
        model.notes.append(
            Note(
                "calibrated-on-test-inputs",
                "int8 was calibrated on the inputs that it is judged on. Give --calibration.",
            )
        )

    def fill(folder: Path) -> None:
        with _inside(folder):
            quantise(folder)

    def quantise(folder: Path) -> None:
        from onnxruntime import quantization

        source = _graph(path, weights=True)
        del source.graph.value_info[:]  # the quantiser transposes weights, and leaves their stated shapes behind
        options: dict[str, Any] = {"per_channel": True, "use_external_data_format": True}
        if quantiser == "dynamic":
            quantization.quantize_dynamic(source, folder / NAME, ["MatMul", "Gemm", "LSTM"], **options)
            return
        if quantiser == "symmetric":  # all that TensorRT takes
            options["extra_options"] = {"ActivationSymmetric": True, "QuantizeBias": False}
        else:
            options["activation_type"] = quantization.QuantType.QUInt8
        kinds = None if has_convolutions and quantiser == "static" else list(HEAVY)
        quantization.quantize_static(
            source, folder / NAME, _Feeder(path, model.calibration()), op_types_to_quantize=kinds, **options
        )

    key = [] if quantiser == "dynamic" else [model.calibration_key()]
    made = model.artifact("onnx-int8", fill, quantiser, str(path), *key) / NAME
    if left := next((node.op_type for node in _graph(made).graph.node if node.op_type in _RECURRENT), None):
        raise Unsupported(f"Quantisation leaves the model's {left} layers in fp32.")
    return made


def feeds(expected: tuple[Input, ...], arrays: list[Any]) -> dict[str, Any]:
    if len(arrays) != len(expected):
        raise UsageError(
            f"The model takes {len(expected)} inputs ({', '.join(one.name for one in expected)}), not {len(arrays)}."
        )
    return {one.name: array.astype(one.dtype, order="C") for one, array in zip(expected, arrays, strict=True)}


class _Feeder:
    """The quantiser's source of calibration data."""

    def __init__(self, path: Path, batches: Iterator[list[Any]]) -> None:
        self._expected, self._batches = inputs(path), batches

    def get_next(self) -> dict[str, Any] | None:
        return None if (batch := next(self._batches, None)) is None else feeds(self._expected, batch)
