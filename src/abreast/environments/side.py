"""A side that is ready to start workers in, and the environment variables of those workers."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from abreast.environments.interpreters import Interpreter
from abreast.environments.suite import Suite
from abreast.results.sides import SideFacts
from abreast.worker.importing import module_name

_ABREAST_FOLDER = Path(__file__).resolve().parents[1]


class Side(NamedTuple):
    python: Path
    cwd: Path
    folder: Path  # the project's folder in this side's source
    variables: dict[str, str]
    facts: SideFacts


class ImportRules(NamedTuple):
    """Where a side's modules come from. `worker/boot/sitecustomize.py` explains the fields."""

    tree: Path
    paths: list[Path]
    pins: dict[str, list[Path]]
    checkouts: list[Path]
    installed: dict[str, list[Path]]
    libraries: list[Path]  # for the dynamic loader


def worker_variables(
    interpreter: Interpreter, rules: ImportRules, suite: Suite, cache: Path, bytecode: Path
) -> dict[str, str]:
    """Return the environment variables of a side's workers."""
    variables = activated_variables(interpreter, rules.paths, os.environ) | suite.variables
    variables["ABREAST_IMPORTS"] = _encode_rules(interpreter, rules, suite, cache)
    variables["PYTHONPATH"] = _prepend([_ABREAST_FOLDER / "worker" / "boot"], variables.get("PYTHONPATH"))
    if rules.libraries:
        variables["LD_LIBRARY_PATH"] = _prepend(rules.libraries, variables.get("LD_LIBRARY_PATH"))
    # Workers start dozens of times, so bytecode matters, and it must not land in the checkout or the environment.
    variables["PYTHONPYCACHEPREFIX"] = str(bytecode)
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    return variables


def activated_variables(interpreter: Interpreter, paths: Sequence[Path], current: Mapping[str, str]) -> dict[str, str]:
    """Return `current`, changed so that commands come from `paths` and from the interpreter's environment."""
    variables = {name: value for name, value in current.items() if name != "VIRTUAL_ENV"}
    command_folders = [path / "bin" for path in paths if path.name == "site-packages"]
    variables["PATH"] = _prepend([*command_folders, interpreter.path.parent], variables.get("PATH"))
    prefix = interpreter.prefixes[0]
    if (prefix / "pyvenv.cfg").exists():
        variables["VIRTUAL_ENV"] = str(prefix)
    elif (prefix / "conda-meta").exists():
        variables["CONDA_PREFIX"] = str(prefix)
    return variables


def _encode_rules(interpreter: Interpreter, rules: ImportRules, suite: Suite, cache: Path) -> str:
    """Return the rules as JSON, with what every side shares added: the benchmarks, abreast and the environment."""
    benchmarks = suite.code
    pins = dict(rules.pins)
    for path in benchmarks:
        name, _ = module_name(str(path))
        # Benchmark code replaces the side's own module of that name, but not other benchmark code.
        other_folders = [] if name in rules.pins else pins.get(name, [])
        pins[name] = [path.parent, *other_folders]
    pins |= {Path(file.package).name: [Path(file.package).parent] for file in suite.files if file.package}
    pins["abreast"] = [_ABREAST_FOLDER.parent]

    def is_inside_checkout(folder: Path) -> bool:
        return any(checkout in folder.parents for checkout in rules.checkouts)

    shared = [*interpreter.prefixes, cache, _ABREAST_FOLDER, rules.tree]
    exempt = [*benchmarks, *filter(is_inside_checkout, shared)]
    return json.dumps(rules._asdict() | {"pins": pins, "exempt": exempt, "benchmarks": benchmarks}, default=str)


def _prepend(folders: Iterable[Path], search_path: str | None) -> str:
    entries = [str(folder) for folder in folders]
    if search_path:
        entries.append(search_path)
    return os.pathsep.join(entries)
