"""Tensors on disk, as safetensors."""

from pathlib import Path

import safetensors

from abreast.worker.errors import UsageError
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
