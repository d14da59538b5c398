"""The winners of past searches, each with a stamp of the source, toolchain and device that it holds for."""

import contextlib
import json
import math
import os
import platform
import shutil
import sys
from collections.abc import Mapping
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, TypedDict, cast

from abreast.common.digests import digest, digest_bytes
from abreast.common.errors import UsageError
from abreast.worker.origins import without_side_folders
from abreast.worker.system import kernel

FOLDER = Path(".abreast", "tuned")
FORMAT = "abreast-winner"
VERSION = 1
EXPORT_FORMAT = "abreast-winners"
EXPORT_VERSION = 1
_KERNEL_SUFFIXES = {".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh", ".hip", ".cl", ".ptx", ".mlir"}
_DEFAULT_COMPILERS = {"CC": "cc", "CXX": "c++", "NVCC": "nvcc", "HIPCXX": "hipcc"}  # by the variable that overrides it

device = cache(kernel.hardware_facts)


class Stamp(TypedDict):
    """All that a tuned configuration depends on."""

    device: dict[str, Any]
    python: str
    files: dict[str, str]  # a digest of each
    packages: dict[str, str]  # the version of each
    compilers: list[str]


class SearchRecord(TypedDict):
    format: str
    version: int
    id: str
    file: str
    benchmark: str
    params: dict[str, Any]
    metric: str
    good: list[dict[str, Any]]  # its best trials, from which the searches of similar cases start


class StoredWinner(SearchRecord):
    knobs: dict[str, Any]
    stamp: Stamp


class ExportedWinner(TypedDict):
    """A winner in a file that is shipped with a program. It holds wherever the hardware is the same."""

    file: str
    benchmark: str
    params: dict[str, Any]
    metric: str
    device: dict[str, Any]  # those of the facts from `device()` that must match
    knobs: dict[str, Any]


def stamp_of_imports(folder: str) -> Stamp:
    """Return the stamp of what this process has imported, with the kernel sources beside the project's files."""
    home = Path(folder)
    modules = dict(sys.modules)
    files = {file for name, module in modules.items() if (file := _project_file(name, module, home))}
    for parent in {file.parent for file in files}:
        files.update(file for file in parent.glob("*") if file.suffix in _KERNEL_SUFFIXES)
    packages_by_module = metadata.packages_distributions()
    packages = {package for name in modules.keys() - {"abreast"} for package in packages_by_module.get(name, ())}
    return _current_stamp(home, sorted(str(file).removeprefix(f"{home}/") for file in files), sorted(packages))


def _project_file(name: str, module: object, home: Path) -> Path | None:
    """Return a module's source file, or None if it is part of Python, abreast or an installed package."""
    file = getattr(module, "__dict__", {}).get("__file__")
    package = name.partition(".")[0]
    if (
        not isinstance(file, str)
        or name == "sitecustomize"
        or package == "abreast"
        or package in sys.stdlib_module_names
    ):
        return None
    path = Path(file)
    if not path.is_relative_to(home) and (relative := without_side_folders(file)) != file:
        # The module was imported from a build of the project, but it is the source that the user edits.
        path = next(filter(Path.exists, (home / relative, home / "src" / relative)), path)
    is_in_python = path.is_relative_to(Path(os.__file__).parent)
    is_installed = "site-packages" in path.parts or "dist-packages" in path.parts
    return path if path.is_absolute() and not is_in_python and not is_installed else None


def _current_stamp(home: Path, files: list[str], packages: list[str]) -> Stamp:
    """Return the stamp of these files and packages as they are now, without those that are missing."""
    stamp = Stamp(device=device(), python=platform.python_version(), files={}, packages={}, compilers=[])
    for variable, default in _DEFAULT_COMPILERS.items():
        if path := shutil.which(os.environ.get(variable, default)):
            stamp["compilers"].append(f"{Path(path).resolve().name} {os.stat(path).st_size}")
    for file in files:
        with contextlib.suppress(OSError):
            stamp["files"][file] = digest_bytes((home / file).read_bytes())
    for package in packages:
        with contextlib.suppress(metadata.PackageNotFoundError):
            stamp["packages"][package] = metadata.version(package)
    return stamp


def file_prefix(benchmark: str, params: Mapping[str, Any], metric: str, device_facts: Mapping[str, Any]) -> str:
    """Return the start of the name of the file that holds a case's winner."""
    return digest([benchmark, params, metric, device_facts])


def read(file: Path) -> StoredWinner | None:
    """Return the winner in a file, or None if the file is damaged or of another format."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        winner: StoredWinner = json.loads(file.read_bytes())
        if winner["format"] == FORMAT and winner["version"] == VERSION:
            return winner
    return None


def stale_parts(stamp: Stamp, home: Path) -> list[str]:
    """Return the names of the files, packages and other parts of a stamp that have changed since it was made."""
    current = _current_stamp(home, list(stamp["files"]), list(stamp["packages"]))
    changed = [name for name, content in stamp["files"].items() if current["files"].get(name) != content]
    changed += [name for name, version in stamp["packages"].items() if current["packages"].get(name) != version]
    if stamp["python"] != current["python"]:
        changed.append("the version of Python")
    if stamp["compilers"] != current["compilers"]:
        changed.append("the compilers")
    return changed


def distance(first: Any, second: Any, unlike: float = math.inf) -> float:
    """Return how many doublings lie between two parameter values, or two lists of them.

    Values that are not positive numbers are either equal, or `unlike` apart.
    """
    if isinstance(first, list) and isinstance(second, list) and len(first) == len(second):
        return sum(distance(one, other, unlike) for one, other in zip(first, second, strict=True))
    if all(type(value) in (int, float) and value > 0 for value in (first, second)):
        return abs(math.log2(first) - math.log2(second))
    return 0 if first == second else unlike


def read_export(file: Path) -> list[ExportedWinner]:
    """Return the winners in a file that `abreast tune --export` wrote."""
    try:
        document = json.loads(file.read_bytes())
        if document["format"] != EXPORT_FORMAT:
            raise ValueError
        if document["version"] != EXPORT_VERSION:
            raise UsageError(f"{file} has format version {document['version']}. Upgrade abreast to read it.")
        return [_checked(winner) for winner in document["winners"]]
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}.") from None
    except UsageError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError):
        raise UsageError(f"{file} is not a file of winners, as `abreast tune --export` writes it.") from None


def _checked(winner: Any) -> ExportedWinner:
    has_texts = all(isinstance(winner[name], str) for name in ("file", "benchmark", "metric"))
    if not has_texts or not all(isinstance(winner[name], dict) for name in ("params", "device", "knobs")):
        raise TypeError
    return cast(ExportedWinner, winner)
