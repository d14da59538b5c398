"""Makes the folder through which every Python that a side starts gets that side's rules.

PYTHONPATH names its subfolder `boot`, which holds a `sitecustomize`. That fails under `python -I`, or if the work sets
its own variables. So the folder is also a venv that loads the same `sitecustomize`, and its `python` is what PATH and
`sys.executable` give. All sides of one interpreter share it, because outputs may hold `sys.executable`.
"""

import marshal
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from abreast.common.digests import digest
from abreast.environments.cache import Cache
from abreast.environments.interpreters import Interpreter

_BOOT_SOURCE = Path(__file__).resolve().parents[1] / "worker" / "boot" / "sitecustomize.py"
_MARSHAL_VERSION = 4  # Every Python from 3.4 on reads it.
# This is short, because a Python that may not write bytecode compiles it at every start.
_SITECUSTOMIZE = """\
import sys
from _frozen_importlib_external import SourceFileLoader
sys.pycache_prefix = {bytecode!a}
exec(SourceFileLoader(__name__, {source!a}).get_code(__name__))
install({environment!a})
"""


class Launcher(NamedTuple):
    folder: Path

    @property
    def boot(self) -> Path:
        """The folder for PYTHONPATH."""
        return self.folder / "boot"

    @property
    def bin(self) -> Path:
        """The folder for PATH."""
        return self.folder / "bin"


def save_rules(cache: Cache, rules: Mapping[str, object]) -> Path:
    """Return a file that holds the rules, in the one format that Python can read without importing anything."""

    def fill(folder: Path) -> None:
        (folder / "rules").write_bytes(marshal.dumps(dict(rules), _MARSHAL_VERSION))

    return cache.entry(f"rules-{digest(rules)}", fill, is_small=True) / "rules"


def make_launcher(cache: Cache, interpreter: Interpreter, bytecode: Path) -> Launcher:
    programs = sorted(os.listdir(interpreter.path.parent))

    def fill(folder: Path) -> None:
        launcher = Launcher(folder)
        environment = {
            "launcher": str(folder),
            "launcher_python": str(launcher.bin / "python"),
            "ancestors_source": str(_BOOT_SOURCE.parents[1] / "system" / "ancestors.py"),
            "prefix": interpreter.prefix,
            "site_folders": interpreter.site_folders,
        }
        launcher.boot.mkdir()
        (launcher.boot / "sitecustomize.py").write_text(
            _SITECUSTOMIZE.format(bytecode=str(bytecode), source=str(_BOOT_SOURCE), environment=environment)
        )
        _make_venv(launcher, interpreter, programs)

    key = digest(interpreter._replace(chosen_as=""), programs, bytecode, _BOOT_SOURCE, Path(__file__).read_text())
    return Launcher(cache.entry(f"launcher-{key}", fill, is_small=True))


def _make_venv(launcher: Launcher, interpreter: Interpreter, programs: list[str]) -> None:
    home = interpreter.prefixes[-1] / "bin"
    (launcher.folder / "pyvenv.cfg").write_text(f"home = {home}\ninclude-system-site-packages = false\n")
    site_packages = launcher.folder / interpreter.venv_site_packages
    site_packages.mkdir(parents=True)
    (site_packages / "abreast.pth").write_text(f"import sys; sys.path.insert(0, {str(launcher.boot)!a})\n")

    # Work may look for a program beside `sys.executable`. Another version of Python there must not use this venv.
    launcher.bin.mkdir()
    pythons = {"python", "python3", f"python{interpreter.markers['python_version']}", interpreter.path.name}
    for name in pythons:
        (launcher.bin / name).symlink_to(interpreter.path)
    for name in programs:
        if name not in pythons and not name.startswith(("python", "pypy")):
            (launcher.bin / name).symlink_to(interpreter.path.parent / name)
