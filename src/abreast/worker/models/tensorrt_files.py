"""Opens TensorRT's engine files."""

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from abreast.common.errors import Unsupported, require
from abreast.worker.models.spec import TensorSpec

_DTYPES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16"}


class EngineFile(NamedTuple):
    engine: Any
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]


@cache
def shared_logger() -> Any:
    """Return TensorRT's logger for this process. It is kept, because it must outlive every engine."""
    require("tensorrt")
    import tensorrt

    logger = tensorrt.Logger(tensorrt.Logger.WARNING)
    tensorrt.init_libnvinfer_plugins(logger, "")  # Without this, an engine that uses a plugin cannot be opened.
    return logger


@cache
def _shared_runtime() -> Any:
    """Return TensorRT's runtime, which must outlive every engine too."""
    logger = shared_logger()
    import tensorrt

    return tensorrt.Runtime(logger)


def open_engine(path: str | Path) -> EngineFile:
    engine = _shared_runtime().deserialize_cuda_engine(Path(path).read_bytes())
    if engine is None:
        raise Unsupported("TensorRT cannot open the engine, which may be for another version or GPU.")
    specs: dict[str, list[TensorSpec]] = {"INPUT": [], "OUTPUT": []}
    for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
        dtype = engine.get_tensor_dtype(name).name
        shape = tuple(size if size >= 0 else None for size in engine.get_tensor_shape(name))
        specs[engine.get_tensor_mode(name).name].append(TensorSpec(name, _DTYPES.get(dtype, dtype.lower()), shape))
    return EngineFile(engine, tuple(specs["INPUT"]), tuple(specs["OUTPUT"]))
