"""TensorRT, from ONNX or from an engine file. torch holds its buffers and its stream."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from abreast.common.errors import AbreastError, Unsupported, require
from abreast.common.notes import Note
from abreast.worker.backends import Session
from abreast.worker.models.model import Model
from abreast.worker.models.spec import Input

PACKAGES = ("tensorrt", "torch")
PRECISIONS = ("fp32", "tf32", "fp16", "bf16", "int8")
DEVICES = ("cuda",)
_DTYPES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16"}


@cache
def _runtime() -> tuple[Any, Any]:
    """The logger and the runtime, which must outlive every engine."""
    require("tensorrt")
    import tensorrt

    logger = tensorrt.Logger(tensorrt.Logger.WARNING)
    return logger, tensorrt.Runtime(logger)


def build(model: Model) -> list[Path]:
    if model.kind == "engine":
        return [Path(model.problem.source.name)]
    from abreast.worker.models import torch_models

    torch_models.configure(model.device, model.precision, model.threads)
    source = model.onnx(static=True, quantiser="symmetric")[0]

    def make(folder: Path) -> None:
        import tensorrt

        logger, _ = _runtime()
        builder = tensorrt.Builder(logger)
        # A strongly typed network takes its precision from the file.
        network = builder.create_network(1 << int(tensorrt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = tensorrt.OnnxParser(network, logger)
        if not parser.parse_from_file(str(source)):
            raise AbreastError(f"TensorRT cannot read the ONNX file: {parser.get_error(0)}")
        config = builder.create_builder_config()
        config.builder_optimization_level = model.options.get("optimization_level", 3)
        if model.precision != "tf32":
            config.clear_flag(tensorrt.BuilderFlag.TF32)
        if (engine := builder.build_serialized_network(network, config)) is None:
            raise AbreastError("TensorRT could not build an engine.")
        (folder / "model.plan").write_bytes(engine)

    return [model.own_artifact("tensorrt", make, str(source)) / "model.plan"]


def open_engine(path: str | Path) -> tuple[Any, list[Input], list[Input]]:
    if (engine := _runtime()[1].deserialize_cuda_engine(Path(path).read_bytes())) is None:
        raise Unsupported("TensorRT cannot open the engine, which may be for another version or GPU.")
    ports: dict[str, list[Input]] = {"INPUT": [], "OUTPUT": []}
    for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
        kind = engine.get_tensor_dtype(name).name
        shape = tuple(size if size >= 0 else None for size in engine.get_tensor_shape(name))
        ports[engine.get_tensor_mode(name).name].append(Input(name, _DTYPES.get(kind, kind.lower()), shape))
    return engine, ports["INPUT"], ports["OUTPUT"]


def load(model: Model) -> Session:
    import torch

    from abreast.worker.models import torch_models

    torch_models.configure(model.device, model.precision, model.threads)
    torch.cuda.set_stream(torch.cuda.Stream())  # on the default one, TensorRT adds waits of its own
    engine, given, made = open_engine(model.files[0])
    context = engine.create_execution_context()

    def bind(arrays: Sequence[Any]) -> Callable[[], Any]:
        buffers = []
        for port, array in zip(given, arrays, strict=True):
            buffers.append(torch.tensor(array, dtype=getattr(torch, port.dtype), device=model.device).contiguous())
            if not context.set_input_shape(port.name, array.shape):
                raise Unsupported(f"The engine does not take the shape {array.shape} for {port.name!r}.")
        for port in made:
            if min(shape := tuple(context.get_tensor_shape(port.name)), default=0) < 0:
                raise Unsupported(f"The size of the output {port.name!r} depends on the data.")
            buffers.append(torch.empty(shape, dtype=getattr(torch, port.dtype), device=model.device))
        for port, buffer in zip([*given, *made], buffers, strict=True):
            context.set_tensor_address(port.name, buffer.data_ptr())

        def call(engine: object = engine) -> Any:
            if not context.execute_async_v3(torch.cuda.current_stream().cuda_stream):
                raise AbreastError("TensorRT could not run the engine.")
            return buffers[len(given) :]

        return call

    def read_back(result: Any) -> dict[str, Any]:
        if model.kind == "engine":
            model.notes.append(
                Note(
                    "precision-not-read",
                    "An engine keeps the precision that it was built with, which is not read back.",
                )
            )
        return {"device": str(result[0].device), "provider": "TensorRT"}

    return Session(bind, torch_models.to_arrays, read_back)
