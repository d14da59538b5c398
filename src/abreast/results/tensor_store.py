"""Tensors on disk, as safetensors."""

from pathlib import Path

import numpy as np
import safetensors

from abreast.common.errors import UsageError
from abreast.worker.protocol import Tensor

_DTYPES = {"BOOL": "bool", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "C64": "complex64"}
_DTYPES |= {
    f"{code}{bits}": f"{name}{bits}"
    for code, name in {"F": "float", "I": "int", "U": "uint"}.items()
    for bits in (8, 16, 32, 64)
}


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        found = safetensors.deserialize(path.read_bytes())  # type: ignore[no-untyped-call]
        return {name: Tensor(_DTYPES[own["dtype"]], tuple(own["shape"]), bytes(own["data"])) for name, own in found}
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(f"Cannot read {path}: {error}.") from None
    except KeyError as error:
        raise UsageError(f"{path} holds a tensor of the unknown dtype {error}.") from None


def serialise(tensor: Tensor) -> bytes:
    """A file of one tensor. A dtype that the format lacks is stored as its parts."""
    dtype, shape = tensor.dtype, tensor.shape
    if dtype not in _DTYPES.values():
        parts = {"complex128": "float64", "complex32": "float16"}
        dtype, shape = (parts[dtype], (*shape, 2)) if dtype in parts else ("uint8", (len(tensor.data),))
    held = np.frombuffer(tensor.data, np.uint8)
    described = safetensors.TensorSpec(dtype=dtype, shape=shape, data_ptr=held.ctypes.data, data_len=held.size)
    return bytes(safetensors.serialize({"tensor": described}))


def values(data: bytes) -> bytes:
    """Of a file of one tensor."""
    return bytes(safetensors.deserialize(data)[0][1]["data"])  # type: ignore[no-untyped-call]
