"""The Python that a side runs on, and what is installed for it."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from importlib.metadata import Distribution
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlparse

from abreast.common.errors import UsageError

_OLDEST = (3, 10)
_PROBE = """
import json, os, sys, sysconfig
print("\\n" + json.dumps([
    sys.executable, sys.version_info[:3], sys.implementation.name, sysconfig.get_config_var("EXT_SUFFIX"),
    [sys.prefix, sys.base_prefix], [entry for entry in sys.path if entry],
]))
"""


class Interpreter(NamedTuple):
    path: Path
    why: str  # it was chosen
    version: str
    implementation: str
    abi: str
    prefixes: list[Path]
    search: list[Path]  # its sys.path

    @property
    def markers(self) -> dict[str, str]:
        """For requirements' markers. Those about the machine are the same as abreast's own."""
        return {
            "python_version": self.version.rpartition(".")[0],
            "python_full_version": self.version,
            "implementation_name": self.implementation,
            "platform_python_implementation": {"pypy": "PyPy"}.get(self.implementation, "CPython"),
        }

    @property
    def packages(self) -> list[str]:
        """The names of its metadata folders, which change whenever a package does."""
        folders = filter(Path.is_dir, self.search)
        return sorted(name for folder in folders for name in os.listdir(folder) if name.endswith("-info"))


def installed(name: str, folders: Sequence[Path]) -> Distribution | None:
    return next(iter(Distribution.discover(name=name, path=list(map(str, folders)))), None)


def editable_source(distribution: Distribution) -> Path | None:
    """The folder that a development install points at."""
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    if origin.get("dir_info", {}).get("editable"):
        return Path(unquote(urlparse(origin["url"]).path)).resolve()
    home = Path(str(distribution.locate_file(""))).resolve()
    return None if home.name.endswith("-packages") else home


def project_interpreter(folders: Sequence[Path]) -> Interpreter:
    """The activated environment, else a `.venv` in one of the folders, else abreast's own."""
    candidates = [
        (os.environ.get("VIRTUAL_ENV"), "the activated venv"),
        (os.environ.get("CONDA_PREFIX"), "the activated conda environment"),
        *((str(folder / ".venv"), "the project's .venv") for folder in folders),
    ]
    for prefix, why in candidates:
        if prefix and (python := Path(prefix, "bin", "python")).exists():
            return _probe(python.absolute(), why)
    return _probe(Path(sys.executable), "abreast's own environment")


def named_interpreter(text: str) -> Interpreter:
    """From the path of an interpreter or of its environment, or a command's name."""
    path = Path(text).expanduser()
    found = shutil.which(path / "bin" / "python" if path.is_dir() else path)
    if not found:
        raise UsageError(f"--python {text}: there is no such interpreter. Give its path, or its environment's.")
    return _probe(Path(found).absolute(), "--python")


def _probe(python: Path, why: str) -> Interpreter:
    try:
        command = [str(python), "-B", "-c", _PROBE]
        done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, cwd="/", timeout=60)
        path, version, implementation, abi, prefixes, search = json.loads(done.stdout.splitlines()[-1])
    except OSError, ValueError, IndexError, subprocess.TimeoutExpired:
        raise UsageError(
            f"{python} ({why}) does not run as Python 3.10 or later. Name another with --python."
        ) from None
    text = ".".join(map(str, version))
    if tuple(version) < _OLDEST:
        raise UsageError(f"{python} ({why}) is Python {text}; 3.10 is the oldest. Name another with --python.")
    folders = [Path(prefix).resolve() for prefix in prefixes]
    return Interpreter(Path(path), why, text, implementation, abi, folders, list(map(Path, search)))
