"""OpenVINO, on the CPU or on the device that follows the colon."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from abreast.common.errors import Unsupported
from abreast.worker.models.model import Model
from abreast.worker.models.session import Session

PACKAGES = ("openvino",)
PRECISIONS = ("fp32", "fp16", "bf16", "int8")
DEVICES = ("cpu",)
_HINT_OF_PRECISION = {"fp32": "f32", "fp16": "f16", "bf16": "bf16", "int8": "f32"}
_PRECISION_OF_HINT = {"f16": "fp16", "f32": "fp32", "f64": "fp64"}


def build(model: Model) -> list[Path]:
    """Convert the ONNX file. OpenVINO takes int8 from the file, and fp16 and bf16 as hints when it loads."""
    source = model.onnx("int8" if model.precision == "int8" else "fp32")[0]

    def convert(folder: Path) -> None:
        import openvino

        openvino.save_model(openvino.Core().read_model(source), folder / "model.xml", compress_to_fp16=False)

    folder = model.artifact("openvino", convert, str(source))
    return [folder / "model.xml", folder / "model.bin"]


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
    compiled = core.compile_model(model.files[0], device, config)

    def bind(arrays: Sequence[Any]) -> Callable[[], Any]:
        request = compiled.create_infer_request()
        for port, array in zip(compiled.inputs, arrays, strict=True):
            request.set_tensor(port, openvino.Tensor(array.astype(port.get_element_type().to_dtype(), order="C")))
        return partial(request.infer, share_outputs=True)

    def read_back(_: Any) -> dict[str, Any]:
        hint = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        operators = compiled.get_runtime_model().get_ops()
        operator_types = {operator.get_rt_info()["runtimePrecision"].astype(str) for operator in operators}
        is_int8 = model.precision == "int8" and bool(operator_types & {"i8", "u8"})
        runtime = {
            "provider": f"OpenVINO {','.join(compiled.get_property('EXECUTION_DEVICES'))}",
            "precision": "int8" if is_int8 else _PRECISION_OF_HINT.get(hint, hint),
        }
        if device == "CPU":
            runtime |= {"device": "cpu", "threads": compiled.get_property("INFERENCE_NUM_THREADS")}
        return runtime

    return Session(bind, lambda result: [array.copy() for array in result.to_tuple()], read_back)
