"""The Python that a side runs on, and what is installed for it."""

import json
import logging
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

logger = logging.getLogger(__name__)

_OLDEST = (3, 10)
_PROBE_TIMEOUT_SECONDS = 60  # The first start from a network file system can be slow.
_PROBE = """
import json, os, site, sys, sysconfig
site_folders = [*site.getsitepackages(), site.getusersitepackages()]
print("\\n" + json.dumps([
    sys.executable, sys.version_info[:3], sys.implementation.name, sysconfig.get_config_var("EXT_SUFFIX"),
    [sys.prefix, sys.base_prefix], [entry for entry in sys.path if entry],
    [entry for entry in sys.path if entry in site_folders],
    sysconfig.get_path("purelib", "posix_prefix", {"base": "."}),
]))
"""


class Interpreter(NamedTuple):
    path: Path
    chosen_as: str  # such as "the activated venv"
    version: str
    implementation: str
    abi: str
    prefixes: list[Path]  # its sys.prefix and sys.base_prefix
    search_path: list[Path]  # its sys.path
    prefix: str  # its sys.prefix, with any links in it
    site_folders: list[str]  # those whose `.pth` files it reads
    venv_site_packages: str  # where a venv of it has its packages, such as "lib/python3.14/site-packages"

    @property
    def markers(self) -> dict[str, str]:
        """The values for requirements' markers. Those about the machine are the same as abreast's own."""
        return {
            "python_version": self.version.rpartition(".")[0],
            "python_full_version": self.version,
            "implementation_name": self.implementation,
            "platform_python_implementation": "PyPy" if self.implementation == "pypy" else "CPython",
        }

    @property
    def packages(self) -> list[str]:
        """The names of its metadata folders, which change whenever a package does."""
        folders = filter(Path.is_dir, self.search_path)
        return sorted(name for folder in folders for name in os.listdir(folder) if name.endswith("-info"))


def find_distribution(name: str, folders: Sequence[Path]) -> Distribution | None:
    return next(iter(Distribution.discover(name=name, path=list(map(str, folders)))), None)


def editable_source(distribution: Distribution) -> Path | None:
    """Return the folder that an editable install points at, or None for an ordinary install."""
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    if origin.get("dir_info", {}).get("editable"):
        return Path(unquote(urlparse(origin["url"]).path)).resolve()
    # `setup.py develop` leaves the metadata in the source folder.
    folder = Path(str(distribution.locate_file(""))).resolve()
    return None if folder.name.endswith("-packages") else folder


def project_interpreter(folders: Sequence[Path]) -> Interpreter:
    """Return the interpreter of the activated environment, or of a `.venv` in the folders, or abreast's own."""
    candidates = [
        (os.environ.get("VIRTUAL_ENV"), "the activated venv"),
        (os.environ.get("CONDA_PREFIX"), "the activated conda environment"),
        *((str(folder / ".venv"), "the project's .venv") for folder in folders),
    ]
    for prefix, chosen_as in candidates:
        if prefix:
            python = Path(prefix, "bin", "python")
            if python.exists():
                return _probe(python.absolute(), chosen_as)
            logger.debug("Passing over %s, because %s was not found.", chosen_as, python)
    return _probe(Path(sys.executable), "abreast's own environment")


def named_interpreter(text: str) -> Interpreter:
    """Return the interpreter that is named by its path, by its environment's folder, or as a command."""
    path = Path(text).expanduser()
    executable = shutil.which(path / "bin" / "python" if path.is_dir() else path)
    if not executable:
        raise UsageError(f"--python {text}: there is no such interpreter. Give its path, or its environment's.")
    return _probe(Path(executable).absolute(), "--python")


def _probe(python: Path, chosen_as: str) -> Interpreter:
    """Start the interpreter, and return what it reports about itself."""
    remedy = "Name another with --python."
    try:
        result = subprocess.run(
            [python, "-B", "-c", _PROBE],
            capture_output=True,
            stdin=subprocess.DEVNULL,
            cwd="/",
            timeout=_PROBE_TIMEOUT_SECONDS,
        )
        facts = json.loads(result.stdout.splitlines()[-1])
        path, version_info, implementation, abi, prefixes, search_path, site_folders, venv_site_packages = facts
    except OSError, ValueError, IndexError, subprocess.TimeoutExpired:
        raise UsageError(f"{python} ({chosen_as}) does not run as Python 3.10 or later. {remedy}") from None
    version = ".".join(map(str, version_info))
    if tuple(version_info) < _OLDEST:
        raise UsageError(f"{python} ({chosen_as}) is Python {version}; 3.10 is the oldest. {remedy}")
    logger.info("Using Python %s at %s, from %s.", version, path, chosen_as)
    return Interpreter(
        path=Path(path),
        chosen_as=chosen_as,
        version=version,
        implementation=implementation,
        abi=abi,
        prefixes=[Path(prefix).resolve() for prefix in prefixes],
        search_path=[Path(entry) for entry in search_path],
        prefix=prefixes[0],
        site_folders=site_folders,
        venv_site_packages=venv_site_packages,
    )
