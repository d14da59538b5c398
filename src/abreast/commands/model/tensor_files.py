"""The user's files of tensors, as plain .npz files that a worker needs only numpy to read."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from abreast.common.errors import UsageError
from abreast.results.outputs import decode
from abreast.results.tensor_store import read_tensors


def copy_for_workers(path: Path, target: Path) -> str:
    """Floats become fp32. Nothing is unpickled."""
    arrays = _arrays(path)
    if not arrays or any(array.dtype.kind not in "biufc" or not array.size for array in arrays.values()):
        raise UsageError(f"{path} must hold tensors of numbers, none of them empty.")
    with zipfile.ZipFile(target, "w") as archive:  # np.savez would take some names for its own options
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array.astype("float32" if array.dtype.kind == "f" else array.dtype.name, order="C"))
    return str(target)


def _arrays(path: Path) -> dict[str, Any]:
    if path.suffix.lower() == ".safetensors":
        return {name: decode(tensor).reshape(tensor.shape) for name, tensor in read_tensors(path).items()}
    if path.suffix.lower() not in (".npz", ".npy"):
        raise UsageError(f"{path} is not an .npz or .safetensors file of inputs.")
    try:
        loaded = np.load(path)
        return {"input": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        cause = "it is damaged, or holds Python objects" if "pickle" in str(error) else error
        raise UsageError(f"Cannot read {path}: {cause}.") from None
