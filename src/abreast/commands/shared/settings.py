"""A run's settings: the defaults, then `[tool.abreast]` in pyproject.toml, then the caller's.

To add a setting, add a field to `Settings`. msgspec checks each value against the field's type. A setting that people
write in another form, such as `20m` for seconds, gets a line in `_PARSERS` instead.
"""

import logging
import os
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

import msgspec

from abreast.commands.shared.values import count, words
from abreast.common import units
from abreast.common.errors import UsageError, suggest
from abreast.environments.cache import DEFAULT_SIZE, default_folder
from abreast.environments.project import read_pyproject
from abreast.environments.suite import BUILTIN_PREFIX
from abreast.results import statistics
from abreast.results.findings import DEFAULT_FAIL_ON, Finding
from abreast.results.row import DEFAULT_THRESHOLD

logger = logging.getLogger(__name__)

DEFAULT_TIMEOUT = 600.0
Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None

_MAX_THREADS = 4096  # A larger number is surely a mistake, and could exhaust the machine.

# Each description completes the message "NAME must be ...".
_Text = Annotated[str, msgspec.Meta(description="text")]
_OptionalText = Annotated[str | None, msgspec.Meta(description="text")]
_Flag = Annotated[bool, msgspec.Meta(description="true or false")]
_Table = Annotated[Mapping[Any, Any], msgspec.Meta(description="a table of names and values")]
_Weight = Annotated[float, msgspec.Meta(ge=0, le=sys.float_info.max, description="numbers that are zero or more")]
_BuildCommand = Annotated[str | bool, msgspec.Meta(description="a command, or false")]
_PairCount = Annotated[
    int, msgspec.Meta(ge=statistics.MIN_PAIRS, description=f"a whole number, {statistics.MIN_PAIRS} or more")
]


class Settings(NamedTuple):
    """The settings, with their defaults. docs/commands.md describes each one."""

    path: Sequence[str] = ()
    select: Sequence[str] = ()
    command: Sequence[str] = ()
    smoke: _Flag = False
    threshold: float = DEFAULT_THRESHOLD
    timeout: float | None = None
    max_time: float | None = None
    max_pairs: _PairCount = statistics.MAX_PAIRS
    one_at_a_time: _Flag = False
    cpus: Sequence[int] = ()
    threads: int | None = None
    timer: Literal["wall", "events", "graph"] = "wall"
    l2: Literal["warm", "cold"] = "warm"
    set: _Table = {}  # noqa: RUF012 (a Mapping is never changed)
    device: _OptionalText = None
    metadata: _Table = {}  # noqa: RUF012 (a Mapping is never changed)
    fail_on: Sequence[Finding] = DEFAULT_FAIL_ON
    weights: Mapping[str, float] = {}
    pytest_args: Sequence[str] = ()
    build: _BuildCommand = True
    project: _OptionalText = None
    pythonpath: Sequence[str] = ()
    extras: Sequence[str] = ()
    requirements: Sequence[str] = ()
    goldens: _OptionalText = None
    golden_size: int = 2 * 10**6
    goldens_size: int = 50 * 10**6
    store: _OptionalText = None
    cache_dir: _Text = ""
    cache_size: int = DEFAULT_SIZE


_TYPES = get_type_hints(Settings, include_extras=True)


def settings_among(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a public function's arguments that are settings and were given.

    A public function starts with `settings = settings_among(locals())`. Each setting defaults to None there, which
    leaves it to `[tool.abreast]` and then to the default above.
    """
    return {name: value for name, value in arguments.items() if name in Settings._fields and value is not None}


def resolve(home: Path | None, given: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> Settings:
    """Return the settings of the project in `home`, with the caller's on top. A value of None counts as not given.

    Paths in the file are relative to the file, and the caller's are relative to the current folder.
    """
    from_file = _read_file(home) if home else {}
    from_caller = _parse_all(given, Path.cwd(), separator="_")
    for name in from_file:  # Values are not logged, since a build command or a store's URL may hold a credential.
        if name in from_caller:
            logger.info("The setting %s in %s/pyproject.toml is overridden for this run.", name, home)
        else:
            logger.info("The setting %s comes from %s/pyproject.toml.", name, home)
    values: dict[str, Any] = {"cache_dir": default_folder(), **(defaults or {}), **from_file, **from_caller}
    return Settings(**values)


def _read_file(home: Path) -> dict[str, Any]:
    table = read_pyproject(home).tool.get("abreast", {})
    try:
        return _parse_all(table, home, separator="-")
    except UsageError as error:
        raise UsageError(f"[tool.abreast] in {home / 'pyproject.toml'}: {error}") from None


def _parse_all(given: Mapping[str, Any], folder: Path, separator: str) -> dict[str, Any]:
    """Return the checked values by field name. `separator` joins the words of a name that an error suggests."""
    values = {}
    for key, value in given.items():
        field = key.replace("-", "_")
        if field not in Settings._fields:
            known = [name.replace("_", separator) for name in Settings._fields]
            raise UsageError(f"There is no setting {key!r}. {suggest(key, known)}")
        if value is None:
            continue
        name = field.replace("_", "-")
        if field in _PARSERS:
            values[field] = _PARSERS[field](value, name)
        else:
            values[field] = _check_type(value, _TYPES[field], name)
    return values | _absolute_paths(values, folder)


def _absolute_paths(values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Return those of the settings that hold local paths, with each path made absolute."""
    paths: dict[str, Any] = {}
    if "path" in values:
        paths["path"] = [
            path if path.startswith(BUILTIN_PREFIX) else str((folder / path).resolve()) for path in values["path"]
        ]
    folder_fields = values.keys() & {"project", "cache_dir", "goldens"}
    if values.get("store") and "://" not in values["store"]:
        folder_fields.add("store")
    for field in folder_fields:
        paths[field] = str((folder / os.path.expanduser(values[field])).resolve())
    return paths


def _check_type(value: Any, expected: Any, name: str) -> Any:
    """Return the value if it fits a `Literal`, or a type that is annotated with a description. A path is text."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif isinstance(value, float):
        value = float(value)  # msgspec refuses subclasses, such as NumPy's float64.
    try:
        return msgspec.convert(value, expected)
    except msgspec.ValidationError:
        if get_origin(expected) is Literal:
            raise UsageError(f"{name} cannot be {value!r}. Choose from: {', '.join(get_args(expected))}.") from None
        _, meta = get_args(expected)
        raise UsageError(f"{name} must be {meta.description}, not {value!r}.") from None


def texts(value: Any, name: str) -> list[str]:
    """Return a list of texts, from one text or path or from a list of them."""
    items = value if isinstance(value, (list, tuple)) else [value]
    return [_check_type(item, _Text, name) for item in items]


def _parse_shell_words(value: Any, name: str) -> list[str]:
    all_texts = texts(value, name)
    try:
        return [word for text in all_texts for word in shlex.split(text)]
    except ValueError as error:
        raise UsageError(f"{name} cannot be {value!r}: {error}.") from None


def _parse_findings(value: Any, name: str) -> list[str]:
    known = (*get_args(Finding), "none")
    kinds = [word.strip() for text in texts(value, name) for word in text.split(",")]
    for kind in kinds:
        if kind not in known:
            raise UsageError(f"{name} has no {kind!r}. {suggest(kind, known)}")
    return [kind for kind in kinds if kind != "none"]


def _parse_weights(value: Any, name: str) -> dict[str, float]:
    return {str(text): _check_type(weight, _Weight, name) for text, weight in _check_type(value, _Table, name).items()}


_PARSERS: dict[str, Callable[[Any, str], Any]] = {
    **dict.fromkeys(("path", "select", "command", "pythonpath", "extras", "requirements"), texts),
    **dict.fromkeys(("timeout", "max_time"), units.parse_duration),
    **dict.fromkeys(("cache_size", "golden_size", "goldens_size"), units.parse_size),
    "threshold": units.parse_fraction,
    "cpus": lambda value, name: units.parse_cores(",".join(words(value, name)), name),
    "threads": lambda value, name: count(value, name, most=_MAX_THREADS),
    "pytest_args": _parse_shell_words,
    "fail_on": _parse_findings,
    "weights": _parse_weights,
}
