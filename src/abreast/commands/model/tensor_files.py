"""Converts the user's files of tensors to plain .npz files, which a worker can read with numpy alone."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from abreast.common.errors import UsageError
from abreast.results.outputs import decode
from abreast.results.tensor_store import read_tensors

_TENSOR_ENDINGS = (".npz", ".safetensors", ".npy")
SAMPLE_ENDINGS = (*_TENSOR_ENDINGS, ".txt")
_NUMERIC_KINDS = "biufc"  # numpy's codes for bool, int, unsigned, float and complex


def copy_for_workers(source: Path | dict[str, Any], target: Path) -> str:
    """Write the tensors to `target`, with floats in fp32, and return that path. Nothing is unpickled.

    A text file or a folder is left for the worker to read, and its own path is returned.
    """
    if isinstance(source, Path) and (source.is_dir() or source.suffix.lower() == ".txt"):
        return str(source)
    arrays = _read_arrays(source) if isinstance(source, Path) else _as_arrays(source)
    if not arrays or any(array.dtype.kind not in _NUMERIC_KINDS or not array.size for array in arrays.values()):
        subject = source if isinstance(source, Path) else "The inputs"
        raise UsageError(f"{subject} must hold tensors of numbers, none of them empty.")
    with zipfile.ZipFile(target, "w") as archive:  # np.savez would mistake some names for its own options.
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array.astype("float32" if array.dtype.kind == "f" else array.dtype.name, order="C"))
    return str(target)


def _as_arrays(tensors: dict[str, Any]) -> dict[str, Any]:
    try:
        return {name: np.asarray(tensor) for name, tensor in tensors.items()}
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(f"The inputs must be tensors on the CPU, padded to one length. {error}") from None


def _read_arrays(path: Path) -> dict[str, Any]:
    if path.suffix.lower() == ".safetensors":
        return {name: decode(tensor).reshape(tensor.shape) for name, tensor in read_tensors(path).items()}
    if path.suffix.lower() not in _TENSOR_ENDINGS:
        raise UsageError(f"{path} is not an .npz, .npy, .safetensors or .txt file, or a folder.")
    try:
        loaded = np.load(path)
        return {"input": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        cause = "it is damaged, or holds Python objects" if "pickle" in str(error) else error
        raise UsageError(f"Cannot read {path}: {cause}.") from None
