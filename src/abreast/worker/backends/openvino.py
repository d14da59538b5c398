"""OpenVINO, on the CPU or on the device that follows the colon."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from abreast.common.errors import Unsupported, require
from abreast.worker.models import calibration, onnx_files, samples
from abreast.worker.models.model import Model
from abreast.worker.models.session import Session

PACKAGES = ("openvino",)
PRECISIONS = ("fp32", "fp16", "bf16", "int8")
RECIPES = ("static", "weights")
DEVICES = ("cpu",)
_HINT_OF_PRECISION = {"fp32": "f32", "fp16": "f16", "bf16": "bf16", "int8": "f32"}
_PRECISION_OF_HINT = {"f16": "fp16", "f32": "fp32", "f64": "fp64"}


def build(model: Model) -> list[Path]:
    """Convert the ONNX file. OpenVINO takes int8 from the file, and fp16 and bf16 as hints when it loads."""
    given_file = model.case.onnx or (model.case.source.name if model.kind == "onnx" else None)
    is_quantised = model.precision == "int8" and given_file and onnx_files.precision(given_file) == "int8"
    source = model.onnx("int8" if is_quantised else "fp32")[0]
    if model.precision == "int8" and not is_quantised:
        folder = _quantised(model, source)
    else:
        folder = model.artifact("openvino", partial(_convert, source, lambda graph: graph), str(source))
    return [folder / "model.xml", folder / "model.bin"]


def _convert(source: Path, transform: Callable[[Any], Any], folder: Path) -> None:
    import openvino

    openvino.save_model(transform(openvino.Core().read_model(source)), folder / "model.xml", compress_to_fp16=False)


def _quantised(model: Model, source: Path) -> Path:
    """Return the folder of the model that NNCF, which is OpenVINO's own quantiser, has made."""
    require("nncf")
    if model.recipe == "weights":
        if onnx_files.is_convolutional(source):
            raise Unsupported("int8:weights would leave the model's convolutions in fp32. Give int8:static.")
        model.quantiser = "NNCF, weights"
        return model.artifact("openvino-int8", partial(_convert, source, _compress_weights), str(source))
    data = calibration.calibration_data(model.case, model.add_note)
    has_7_bits = not model.mode and calibration.needs_7_bit_weights(model.device)
    model.quantiser = f"NNCF, static{', 7-bit weights' if has_7_bits else ''}"
    convert = partial(_convert, source, partial(_quantise_statically, source, data.prefix, has_7_bits))
    return model.artifact("openvino-int8", convert, str(source), data.digest, has_7_bits)


def _compress_weights(graph: Any) -> Any:
    import nncf

    return nncf.compress_weights(graph)


def _quantise_statically(source: Path, prefix: str, has_7_bits: bool, graph: Any) -> Any:
    import nncf

    specs = onnx_files.input_specs(source)
    batches = [list(onnx_files.feeds(specs, batch).values()) for batch in samples.read_batches(prefix)]
    overflow_fix = nncf.OverflowFix.ENABLE if has_7_bits else nncf.OverflowFix.DISABLE
    return nncf.quantize(
        graph,
        nncf.Dataset(batches),
        subset_size=len(batches),
        # For a transformer, NNCF moves the activations' outliers into the weights, and leaves attention in floats.
        model_type=None if onnx_files.is_convolutional(source) else nncf.ModelType.TRANSFORMER,
        advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=overflow_fix, batchwise_statistics=False),
    )


def _computes_in_int8(compiled: Any) -> bool:
    """Return whether the compiled model has int8 layers or weights, and no recurrent layer that stayed in floats."""
    details = [operator.get_rt_info() for operator in compiled.get_runtime_model().get_ops()]
    layers = [(info["layerType"].astype(str), info["runtimePrecision"].astype(str) in ("i8", "u8")) for info in details]
    has_float_recurrence = any(kind.startswith("RNN") and not is_int8 for kind, is_int8 in layers)
    return any(is_int8 for _, is_int8 in layers) and not has_float_recurrence


def load(model: Model) -> Session:
    import openvino

    core = openvino.Core()
    device = model.mode.upper() or "CPU"
    if not any(name.startswith(device) for name in core.available_devices):
        raise Unsupported(f"OpenVINO finds no device {device}.")
    # By default, OpenVINO would choose bf16 and pin its threads.
    config: dict[str, Any] = {
        "INFERENCE_PRECISION_HINT": _HINT_OF_PRECISION[model.precision],
        "PERFORMANCE_HINT": "LATENCY",
    }
    if device == "CPU":
        config |= {"ENABLE_CPU_PINNING": False, "INFERENCE_NUM_THREADS": model.threads}
    compiled = core.compile_model(model.files[0], device, config | model.options)

    def bind(arrays: Sequence[Any]) -> Callable[[], Any]:
        request = compiled.create_infer_request()
        for port, array in zip(compiled.inputs, arrays, strict=True):
            request.set_tensor(port, openvino.Tensor(array.astype(port.get_element_type().to_dtype(), order="C")))
        return partial(request.infer, share_outputs=True)

    def read_back(_: Any) -> dict[str, Any]:
        hint = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        is_int8 = model.precision == "int8" and _computes_in_int8(compiled)
        runtime = {
            "provider": f"OpenVINO {','.join(compiled.get_property('EXECUTION_DEVICES'))}",
            "precision": "int8" if is_int8 else _PRECISION_OF_HINT.get(hint, hint),
        }
        if device == "CPU":
            runtime |= {"device": "cpu", "threads": compiled.get_property("INFERENCE_NUM_THREADS")}
        return runtime

    return Session(bind, lambda result: [array.copy() for array in result.to_tuple()], read_back)
