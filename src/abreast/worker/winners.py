"""The winners of past searches, each with a stamp of the source, toolchain and device that it holds for."""

import contextlib
import json
import os
import platform
import shutil
import sys
from collections.abc import Mapping
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from abreast.common.digests import digest, of_bytes
from abreast.common.errors import UsageError
from abreast.worker.knobs import Choice
from abreast.worker.system import kernel

FOLDER = Path(".abreast", "tuned")
FORMAT, VERSION = "abreast-winner", 1
_NATIVE = {".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh", ".hip", ".cl", ".ptx", ".mlir"}
_COMPILERS = {"CC": "cc", "CXX": "c++", "NVCC": "nvcc", "HIPCXX": "hipcc"}

device = cache(kernel.device)


def _stamp(home: Path, files: list[str], packages: list[str]) -> dict[str, Any]:
    found: dict[str, Any] = {"device": device(), "python": platform.python_version(), "files": {}, "packages": {}}
    compilers = (shutil.which(os.environ.get(variable, name)) for variable, name in _COMPILERS.items())
    found["compilers"] = [f"{Path(path).resolve().name} {os.stat(path).st_size}" for path in filter(None, compilers)]
    for file in files:
        with contextlib.suppress(OSError):
            found["files"][file] = of_bytes((home / file).read_bytes())
    for package in packages:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found["packages"][package] = metadata.version(package)
    return found


def stamp(folder: str) -> dict[str, Any]:
    """Of what this process has imported: the project's files, the kernel sources beside them, and its packages."""
    from abreast.worker.origins import without_own_folders

    home, modules = Path(folder), dict(sys.modules)
    files: set[Path] = set()
    for name, module in modules.items():
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and name.partition(".")[0] not in ("abreast", *sys.stdlib_module_names):
            path = Path(file)
            if not (path.is_relative_to(home) or (built := without_own_folders(file)) == file):
                path = next(filter(Path.exists, (home / built, home / "src" / built)), path)
            is_installed = path.is_relative_to(Path(os.__file__).parent) or {"site-packages", "dist-packages"} & {
                *path.parts
            }
            files |= {path} if path.is_absolute() and not is_installed and name != "sitecustomize" else set()
    files |= {own for place in {file.parent for file in files} for own in place.glob("*") if own.suffix in _NATIVE}
    owners = metadata.packages_distributions()
    packages = {package for name in modules.keys() - {"abreast"} for package in owners.get(name, ())}
    return _stamp(home, sorted(str(file).removeprefix(f"{home}/") for file in files), sorted(packages))


def prefix(benchmark: str, params: Mapping[str, Any], metric: str, on: Mapping[str, Any]) -> str:
    """Starts the name of the file of a case's winner."""
    return digest([benchmark, params, metric, on])


def read(file: Path) -> dict[str, Any]:
    """Empty for a damaged or foreign file."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        winner: dict[str, Any] = json.loads(file.read_bytes())
        if (winner["format"], winner["version"]) == (FORMAT, VERSION):
            return winner
    return {}


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def tuned(
    benchmark: str,
    params: Mapping[str, Any] | None = None,
    *,
    metric: str = "time",
    project: str | os.PathLike[str] | None = None,
) -> dict[str, Any] | None:
    """The winning knobs of a case, or None unless it was tuned for this source, toolchain and device.

    `benchmark` is the function's name, or `FILE::NAME`. `project` defaults to the current folder or one above it.
    """
    file, _, name = getattr(benchmark, "__name__", benchmark).rpartition("::")
    pattern = (
        prefix(name, {key: Choice([value]).first() for key, value in (params or {}).items()}, metric, device())
        + "-*.json"
    )
    start = Path(project or ".").resolve()
    for home in (start, *start.parents):
        found = [
            winner
            for winner in filter(None, map(read, (home / FOLDER).glob(pattern)))
            if winner["file"].endswith(file)
            and (own := winner["stamp"]) == _stamp(home, list(own["files"]), list(own["packages"]))
        ]
        if len(found) > 1:
            raise UsageError(f"Several files have a benchmark {name}. Ask for '{found[0]['file']}::{name}', say.")
        if found:
            return {key: _tuples(own) for key, own in found[0]["knobs"].items()}
    return None
