"""A side that is ready to start workers in, and the environment variables of those workers."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from abreast.environments.cache import Cache
from abreast.environments.interpreters import Interpreter
from abreast.environments.launcher import make_launcher, save_rules
from abreast.environments.suite import Suite
from abreast.results.sides import SideFacts
from abreast.worker.importing import module_name

_ABREAST_FOLDER = Path(__file__).resolve().parents[1]
RULES_VARIABLE = "ABREAST_SIDE"


class Side(NamedTuple):
    python: Path
    cwd: Path
    folder: Path  # the project's folder in this side's source
    variables: dict[str, str]
    facts: SideFacts
    lock_file: str | None = None  # the one that was applied, within the source

    @property
    def identity(self) -> tuple[Path, str]:
        """A value that is equal for sides with the same interpreter, packages and code."""
        return self.python, self.variables[RULES_VARIABLE]


class ImportRules(NamedTuple):
    """Where a side's modules come from. `worker/boot/sitecustomize.py` explains the fields."""

    tree: Path
    paths: list[Path]
    pins: dict[str, list[Path]]
    checkouts: list[Path]
    installed: dict[str, list[Path]]
    libraries: list[Path]  # for the dynamic loader
    sources: Sequence[Path] = ()
    exempt: Sequence[Path] = ()  # besides the environment
    redirects: Mapping[str, tuple[str, int]] = {}
    uses_launcher: bool = True


def worker_variables(
    interpreter: Interpreter, rules: ImportRules, suite: Suite, cache: Cache, bytecode: Path
) -> dict[str, str]:
    """Return the environment variables of a side's workers."""
    launcher = make_launcher(cache, interpreter, bytecode)
    variables = activated_variables(interpreter, rules.paths, os.environ) | suite.variables
    variables[RULES_VARIABLE] = str(save_rules(cache, _complete_rules(interpreter, rules, suite, cache.folder)))
    variables["PATH"] = _prepend([*_command_folders(rules.paths), launcher.bin], variables["PATH"])
    # `python -S` loads no rules, and follows only PYTHONPATH.
    entries = [_on_side(entry, rules, interpreter) for entry in variables.get("PYTHONPATH", "").split(os.pathsep)]
    variables["PYTHONPATH"] = _prepend([launcher.boot], os.pathsep.join(entries))
    if rules.libraries:
        variables["LD_LIBRARY_PATH"] = _prepend(rules.libraries, variables.get("LD_LIBRARY_PATH"))
    # Workers start dozens of times, so bytecode matters, and it must not land in the checkout or the environment.
    variables["PYTHONPYCACHEPREFIX"] = str(bytecode)
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    variables.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX would take 75% of the GPU for one side.
    return variables


def _on_side(folder: str, rules: ImportRules, interpreter: Interpreter) -> str:
    """Return the side's own copy of a folder in another checkout, if it has one."""
    path = Path(folder).resolve()
    if os.path.isabs(folder) and not any(map(path.is_relative_to, [*rules.exempt, interpreter.prefixes[0]])):
        for checkout in filter(path.is_relative_to, rules.checkouts):
            if (copy := rules.tree / path.relative_to(checkout)).exists():
                return str(copy)
    return folder


def _command_folders(paths: Sequence[Path]) -> list[Path]:
    return [path / "bin" for path in paths if path.name == "site-packages"]


def activated_variables(interpreter: Interpreter, paths: Sequence[Path], current: Mapping[str, str]) -> dict[str, str]:
    """Return `current`, changed so that commands come from `paths` and from the interpreter's environment."""
    variables = {name: value for name, value in current.items() if name != "VIRTUAL_ENV"}
    variables["PATH"] = _prepend([*_command_folders(paths), interpreter.path.parent], variables.get("PATH"))
    prefix = interpreter.prefixes[0]
    if (prefix / "pyvenv.cfg").exists():
        variables["VIRTUAL_ENV"] = str(prefix)
    elif (prefix / "conda-meta").exists():
        variables["CONDA_PREFIX"] = str(prefix)
    return variables


def _complete_rules(interpreter: Interpreter, rules: ImportRules, suite: Suite, cache: Path) -> dict[str, Any]:
    """Return the rules with plain strings, and with what every side shares: benchmarks, abreast and environment."""
    benchmarks = [*suite.code, *_conftests_in_packages(suite)]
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
    exempt = [*benchmarks, *rules.exempt, *filter(is_inside_checkout, shared)]
    complete = rules._asdict() | {"pins": pins, "exempt": exempt, "benchmarks": benchmarks}
    return dict(json.loads(json.dumps(complete, default=str)))


def _conftests_in_packages(suite: Suite) -> list[Path]:
    """Return the conftests that pytest imports by a dotted name, which would otherwise lead to the side's own."""
    folders = {folder for file in suite.files if file.suite_format == "pytest" for folder in Path(file.path).parents}
    packages = sorted(folder for folder in folders if (folder / "__init__.py").exists())
    return [file for package in packages if (file := package / "conftest.py").exists()]


def _prepend(folders: Iterable[Path], search_path: str | None) -> str:
    entries = [str(folder) for folder in folders]
    if search_path:
        entries.append(search_path)
    return os.pathsep.join(entries)
