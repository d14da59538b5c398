"""Quantises an ONNX file to int8 with ONNX Runtime's own tools."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from abreast.worker.models import onnx_files, samples

_WEIGHT_BLOCK_SIZE = 128  # weights that share a scale; ONNX Runtime's default
_COMPUTE_IN_INT8 = 4  # MatMulNBits' `accuracy_level`


def _quantise(path: Path, folder: Path, quantise: Callable[..., None], **options: Any) -> None:
    with onnx_files.working_in(folder):
        proto = onnx_files.load(path, with_weights=True)
        del proto.graph.value_info[:]  # The quantiser transposes weights, and would leave their stated shapes stale.
        quantise(proto, folder / onnx_files.FILE_NAME, per_channel=True, use_external_data_format=True, **options)


def quantise_dynamically(path: Path, reduce_range: bool, folder: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    operators = ["MatMul", "Gemm", "LSTM"]
    _quantise(path, folder, quantize_dynamic, op_types_to_quantize=operators, reduce_range=reduce_range)


def quantise_statically(path: Path, prefix: str, is_symmetric: bool, reduce_range: bool, folder: Path) -> None:
    from onnxruntime.quantization import QuantType, quantize_static

    options: dict[str, Any] = {"calibration_data_reader": _CalibrationReader(path, prefix)}
    if is_symmetric:
        options["extra_options"] = {"ActivationSymmetric": True, "QuantizeBias": False}
    else:
        options["activation_type"] = QuantType.QUInt8
    if is_symmetric or not onnx_files.is_convolutional(path):
        options["op_types_to_quantize"] = list(onnx_files.HEAVY_OPERATORS)
    _quantise(path, folder, quantize_static, reduce_range=reduce_range, **options)


def quantise_weights(path: Path, folder: Path) -> None:
    """Store the weights of matrix products in int8, with a scale for each block of them."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
    from onnxruntime.quantization.onnx_model import ONNXModel

    model = ONNXModel(onnx_files.load(path, with_weights=True))
    model.replace_gemm_with_matmul()  # The quantiser takes only MatMul.
    del model.model.graph.value_info[:]
    quantiser = MatMulNBitsQuantizer(
        model.model, bits=8, block_size=_WEIGHT_BLOCK_SIZE, is_symmetric=True, accuracy_level=_COMPUTE_IN_INT8
    )
    quantiser.process()
    quantiser.model.topological_sort()
    onnx_files.save(quantiser.model.model, folder)


class _CalibrationReader:
    """Gives saved batches to ONNX Runtime's quantiser."""

    def __init__(self, path: Path, prefix: str) -> None:
        self._specs = onnx_files.input_specs(path)
        self._batches = samples.read_batches(prefix)

    def get_next(self) -> dict[str, Any] | None:
        batch = next(self._batches, None)
        return None if batch is None else onnx_files.feeds(self._specs, batch)
