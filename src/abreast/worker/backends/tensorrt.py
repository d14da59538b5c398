"""TensorRT, from ONNX or from an engine file. torch holds its buffers and its stream."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from abreast.common.errors import AbreastError, Unsupported
from abreast.worker.models import tensorrt_files
from abreast.worker.models.model import Model
from abreast.worker.models.session import Session

PACKAGES = ("tensorrt", "torch")
PRECISIONS = ("fp32", "tf32", "fp16", "bf16", "int8")
RECIPES = ("static",)
DEVICES = ("cuda",)
_DEFAULT_OPTIMIZATION_LEVEL = 3  # TensorRT's own default


def build(model: Model) -> list[Path]:
    if model.kind == "engine":
        return [Path(model.case.source.name)]
    from abreast.worker.models import torch_models

    torch_models.configure(model.device, model.precision, model.threads)
    source = model.onnx(static=True, quantiser="symmetric")[0]

    def build_engine(folder: Path) -> None:
        import tensorrt

        logger = tensorrt_files.shared_logger()
        builder = tensorrt.Builder(logger)
        # A strongly typed network takes its precision from the file.
        network = builder.create_network(1 << int(tensorrt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = tensorrt.OnnxParser(network, logger)
        if not parser.parse_from_file(str(source)):
            raise AbreastError(f"TensorRT cannot read the ONNX file: {parser.get_error(0)}")
        config = builder.create_builder_config()
        config.builder_optimization_level = model.options.get("optimization_level", _DEFAULT_OPTIMIZATION_LEVEL)
        if model.precision != "tf32":
            config.clear_flag(tensorrt.BuilderFlag.TF32)
        engine = builder.build_serialized_network(network, config)
        if engine is None:
            raise AbreastError("TensorRT could not build an engine.")
        (folder / "model.plan").write_bytes(engine)

    return [model.row_artifact("tensorrt", build_engine, str(source)) / "model.plan"]


def load(model: Model) -> Session:
    import torch

    from abreast.worker.models import torch_models

    torch_models.configure(model.device, model.precision, model.threads)
    torch.cuda.set_stream(torch.cuda.Stream())  # On the default stream, TensorRT adds waits of its own.
    engine, input_specs, output_specs = tensorrt_files.open_engine(model.files[0])
    context = engine.create_execution_context()
    if context is None:
        raise AbreastError("TensorRT could not create an execution context. The GPU may be out of memory.")

    def bind(arrays: Sequence[Any]) -> Callable[[], Any]:
        buffers = []
        for spec, array in zip(input_specs, arrays, strict=True):
            buffers.append(torch.tensor(array, dtype=getattr(torch, spec.dtype), device=model.device).contiguous())
            if not context.set_input_shape(spec.name, array.shape):
                raise Unsupported(f"The engine does not take the shape {array.shape} for {spec.name!r}.")
        for spec in output_specs:
            shape = tuple(context.get_tensor_shape(spec.name))
            if any(size < 0 for size in shape):
                raise Unsupported(f"The size of the output {spec.name!r} depends on the data.")
            buffers.append(torch.empty(shape, dtype=getattr(torch, spec.dtype), device=model.device))
        for spec, buffer in zip([*input_specs, *output_specs], buffers, strict=True):
            context.set_tensor_address(spec.name, buffer.data_ptr())

        def call(_kept_alive: object = engine) -> Any:
            if not context.execute_async_v3(torch.cuda.current_stream().cuda_stream):
                raise AbreastError("TensorRT could not run the engine.")
            return buffers[len(input_specs) :]

        return call

    def read_back(result: Any) -> dict[str, Any]:
        if model.kind == "engine":
            model.add_note(
                "precision-not-read", "An engine keeps the precision that it was built with, which is not read back."
            )
        return {"device": str(result[0].device), "provider": "TensorRT"}

    return Session(bind, torch_models.to_arrays, read_back)
