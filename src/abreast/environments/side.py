"""A side, ready to start workers in."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from abreast.environments.interpreters import Interpreter
from abreast.environments.suite import Suite
from abreast.results.sides import SideFacts
from abreast.worker.suites.case import module_name

_PACKAGE = Path(__file__).resolve().parents[1]


class Side(NamedTuple):
    python: Path
    cwd: Path
    folder: Path  # the project's folder in this side's source
    variables: dict[str, str]
    facts: SideFacts


class Imports(NamedTuple):
    """Where a side's modules come from. `worker/boot/sitecustomize.py` explains the fields."""

    tree: Path
    paths: list[Path]
    pins: dict[str, list[Path]]
    checkouts: list[Path]
    installed: dict[str, list[Path]]
    libraries: list[Path]  # for the dynamic loader


def variables(interpreter: Interpreter, imports: Imports, suite: Suite, cache: Path, bytecode: Path) -> dict[str, str]:
    """The environment variables of a side's workers."""
    benchmarks = suite.code
    pins = dict(imports.pins)
    for path in benchmarks:
        name, _ = module_name(str(path))
        pins[name] = [path.parent, *(pins.get(name, []) if name not in imports.pins else [])]
    pins |= {Path(file.package).name: [Path(file.package).parent] for file in suite.files if file.package}
    pins["abreast"] = [_PACKAGE.parent]

    def is_inside(folder: Path) -> bool:
        return any(folder.is_relative_to(checkout) and folder != checkout for checkout in imports.checkouts)

    shared = [*interpreter.prefixes, cache, _PACKAGE, imports.tree]
    exempt = [*benchmarks, *filter(is_inside, shared)]
    rules = imports._asdict() | {"pins": pins, "exempt": exempt, "benchmarks": benchmarks}
    found = activated(interpreter, imports.paths, os.environ) | suite.variables
    found["ABREAST_IMPORTS"] = json.dumps(rules, default=str)
    found["PYTHONPATH"] = _joined([_PACKAGE / "worker" / "boot"], found.get("PYTHONPATH"))
    if imports.libraries:
        found["LD_LIBRARY_PATH"] = _joined(imports.libraries, found.get("LD_LIBRARY_PATH"))
    # Workers start dozens of times, so bytecode matters, and it must not land in the checkout or the environment.
    found["PYTHONPYCACHEPREFIX"] = str(bytecode)
    found.pop("PYTHONDONTWRITEBYTECODE", None)
    return found


def activated(interpreter: Interpreter, paths: Sequence[Path], current: Mapping[str, str]) -> dict[str, str]:
    """`current`, with `python` and other commands taken from the interpreter's environment and from `paths`."""
    found = {name: value for name, value in current.items() if name != "VIRTUAL_ENV"}
    commands = [path / "bin" for path in paths if path.name == "site-packages"]
    found["PATH"] = _joined([*commands, interpreter.path.parent], found.get("PATH"))
    if (interpreter.prefixes[0] / "pyvenv.cfg").exists():
        found["VIRTUAL_ENV"] = str(interpreter.prefixes[0])
    elif (interpreter.prefixes[0] / "conda-meta").exists():
        found["CONDA_PREFIX"] = str(interpreter.prefixes[0])
    return found


def _joined(folders: Iterable[Path], rest: str | None) -> str:
    return os.pathsep.join([*map(str, folders), *([rest] if rest else [])])
