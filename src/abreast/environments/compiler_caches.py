"""Gives each side its own caches for the compilers that run inside Python.

Their keys leave out some of the source, such as a custom operator's backward pass. With one cache, the head could
therefore run what was compiled from the base.
"""

from collections.abc import Iterable
from pathlib import Path

from abreast.common.digests import digest, digest_bytes
from abreast.environments.cache import Cache
from abreast.environments.source import is_code, list_files

_FOLDER_BY_VARIABLE = {
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TRITON_CACHE_DIR": "triton",
    "TORCH_EXTENSIONS_DIR": "extensions",
    "NUMBA_CACHE_DIR": "numba",
    "JAX_COMPILATION_CACHE_DIR": "jax",
    "CUPY_CACHE_DIR": "cupy",
}


def cache_variables(cache: Cache, *inputs: object) -> dict[str, str]:
    """Return the variables that name the caches. Runs share them for as long as the `inputs` are the same."""
    folder = cache.growing_folder(f"compiled-{digest(*inputs)}")
    return {variable: str(folder / name) for variable, name in _FOLDER_BY_VARIABLE.items()}


def code_digests(paths: Iterable[Path]) -> list[str]:
    """Return a hash of each source file among these paths or below them."""
    files = [file for path in paths for file in [path, *(path / name for name in sorted(list_files(path)))]]
    return [digest_bytes(file.read_bytes()) for file in files if is_code(file.name) and file.is_file()]
