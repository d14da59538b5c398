"""Reads and writes tensors in the safetensors format."""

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
_COMPLEX_PARTS = {"complex128": "float64", "complex32": "float16"}


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Return the tensors in a file, by name."""
    try:
        entries = safetensors.deserialize(path.read_bytes())  # type: ignore[no-untyped-call]
        return {
            name: Tensor(_DTYPES[entry["dtype"]], tuple(entry["shape"]), bytes(entry["data"]))
            for name, entry in entries
        }
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(f"Cannot read {path}: {error}.") from None
    except KeyError as error:
        raise UsageError(f"{path} holds a tensor of the unknown dtype {error}.") from None


def serialise(tensor: Tensor) -> bytes:
    """Return the content of a file that holds one tensor. A dtype that the format lacks is stored as its parts."""
    dtype, shape = tensor.dtype, tensor.shape
    if dtype in _COMPLEX_PARTS:
        dtype = _COMPLEX_PARTS[dtype]
        shape = (*shape, 2)
    elif dtype not in _DTYPES.values():
        dtype = "uint8"
        shape = (len(tensor.data),)
    buffer = np.frombuffer(tensor.data, np.uint8)
    spec = safetensors.TensorSpec(dtype=dtype, shape=shape, data_ptr=buffer.ctypes.data, data_len=buffer.size)
    return bytes(safetensors.serialize({"tensor": spec}))


def tensor_bytes(data: bytes) -> bytes:
    """Return the tensor's raw bytes from the content of a file that `serialise` made."""
    return bytes(safetensors.deserialize(data)[0][1]["data"])  # type: ignore[no-untyped-call]
