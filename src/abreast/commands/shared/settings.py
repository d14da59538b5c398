"""A run's settings: the defaults, then `[tool.abreast]` in pyproject.toml, then the caller's."""

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from abreast.commands.shared.values import count, words
from abreast.common import units
from abreast.common.errors import UsageError, suggest
from abreast.common.units import cores
from abreast.environments.cache import DEFAULT_SIZE, default_folder
from abreast.environments.project import read_pyproject
from abreast.environments.suite import BUILTIN
from abreast.results import statistics
from abreast.results.findings import DEFAULT_FAIL_ON, Finding
from abreast.results.row import DEFAULT_THRESHOLD
from abreast.worker.api import amount

DEFAULT_TIMEOUT = 600.0
Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None


class Settings(NamedTuple):
    path: Sequence[str] = ()
    select: Sequence[str] = ()
    command: Sequence[str] = ()
    smoke: bool = False
    threshold: float = DEFAULT_THRESHOLD
    timeout: float | None = None
    max_time: float | None = None
    max_pairs: int = statistics.MAX_PAIRS
    one_at_a_time: bool = False
    cpus: Sequence[int] = ()
    threads: int | None = None
    timer: Literal["wall", "events", "graph"] = "wall"
    l2: Literal["warm", "cold"] = "warm"
    set: Mapping[str, Any] = {}
    device: str | None = None
    metadata: Mapping[str, Any] = {}
    fail_on: Sequence[Finding] = DEFAULT_FAIL_ON
    weights: Mapping[str, float] = {}
    pytest_args: Sequence[str] = ()
    build: str | bool = True
    project: str | None = None
    pythonpath: Sequence[str] = ()
    extras: Sequence[str] = ()
    requirements: Sequence[str] = ()
    goldens: str | None = None
    golden_size: int = 2 * 10**6
    goldens_size: int = 50 * 10**6
    store: str | None = None
    cache_dir: str = ""
    cache_size: int = DEFAULT_SIZE


def settings_among(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a public function's arguments that are settings and were given.

    A public function starts with `settings = settings_among(locals())`. Each setting defaults to None there, which
    leaves it to `[tool.abreast]` and then to the default above.
    """
    return {name: value for name, value in arguments.items() if name in Settings._fields and value is not None}


def resolve(home: Path | None, given: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> Settings:
    """Paths in the file are relative to it, and the caller's to the current folder. None means not given."""
    values: dict[str, Any] = {"cache_dir": default_folder(), **(defaults or {})}
    if home:
        file = home / "pyproject.toml"
        try:
            values |= _checked(read_pyproject(home).tool.get("abreast", {}), home, "-")
        except UsageError as error:
            raise UsageError(str(error) if str(file) in str(error) else f"[tool.abreast] in {file}: {error}") from None
    return Settings(**values | _checked(given, Path.cwd(), "_"))


def _checked(given: Mapping[str, Any], folder: Path, joiner: str) -> dict[str, Any]:
    values = {}
    for key, value in given.items():
        name = key.replace("-", "_")
        if name not in Settings._fields:
            known = [field.replace("_", joiner) for field in Settings._fields]
            raise UsageError(f"There is no setting {key!r}. {suggest(key, known)}")
        if value is not None:
            values[name] = _READERS[name](value, key.replace("_", "-"))
    if "path" in values:
        values["path"] = [
            path if path.startswith(BUILTIN) else str((folder / path).resolve()) for path in values["path"]
        ]
    for name in values.keys() & {"project", "cache_dir", "goldens", "store"}:
        if name != "store" or (values[name] and "://" not in values[name]):
            values[name] = str((folder / os.path.expanduser(values[name])).resolve())
    return values


def texts(value: Any, name: str) -> list[str]:
    """One text or path, or a list of them."""
    return [_text(item, name) for item in (value if isinstance(value, (list, tuple)) else [value])]


def _text(value: Any, name: str) -> str:
    if not isinstance(value, (str, os.PathLike)):
        raise UsageError(f"{name} must be text, not {value!r}.")
    return str(value)


def _of_type(*kinds: type, wanted: str) -> Callable[[Any, str], Any]:
    def read(value: Any, name: str) -> Any:
        if not isinstance(value, kinds):
            raise UsageError(f"{name} must be {wanted}, not {value!r}.")
        return value

    return read


def _one_of(*words: str) -> Callable[[Any, str], str]:
    def read(value: Any, name: str) -> str:
        if value not in words:
            raise UsageError(f"{name} cannot be {value!r}. Choose from: {', '.join(words)}.")
        return str(value)

    return read


def _words(value: Any, name: str) -> list[str]:
    try:
        return [word for text in texts(value, name) for word in shlex.split(text)]
    except ValueError as error:
        raise UsageError(f"{name} cannot be {value!r}: {error}.") from None


def _pairs(value: Any, name: str) -> int:
    if type(value) is not int or value < statistics.MIN_PAIRS:
        raise UsageError(f"{name} must be a whole number, {statistics.MIN_PAIRS} or more, not {value!r}.")
    return value


def _findings(value: Any, name: str) -> list[str]:
    kinds = [word.strip() for text in texts(value, name) for word in text.split(",")]
    for word in kinds:
        if word not in (known := (*get_args(Finding), "none")):
            raise UsageError(f"{name} has no {word!r}. {suggest(word, known)}")
    return [word for word in kinds if word != "none"]


_FLAG = _of_type(bool, wanted="true or false")
_TABLE = _of_type(Mapping, wanted="a table of names and values")
_READERS: dict[str, Callable[[Any, str], Any]] = {
    **dict.fromkeys(("path", "select", "command", "pythonpath", "extras", "requirements"), texts),
    "pytest_args": _words,
    "smoke": _FLAG,
    "threshold": units.fraction,
    "timeout": units.duration,
    "max_time": units.duration,
    "max_pairs": _pairs,
    "one_at_a_time": _FLAG,
    "cpus": lambda value, name: cores(",".join(words(value, name)), name),
    "threads": lambda value, name: count(value, name, most=4096),
    "timer": _one_of("wall", "events", "graph"),
    "l2": _one_of("warm", "cold"),
    "set": _TABLE,
    "device": _text,
    "metadata": _TABLE,
    "fail_on": _findings,
    "weights": lambda value, name: {str(text): amount(weight, name) for text, weight in _TABLE(value, name).items()},
    "build": _of_type(str, bool, wanted="a command, or false"),
    "project": _text,
    **dict.fromkeys(("cache_dir", "goldens", "store"), _text),
    **dict.fromkeys(("cache_size", "golden_size", "goldens_size"), units.size),
}
