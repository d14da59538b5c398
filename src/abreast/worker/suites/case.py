"""The `Case` that every format of suite produces, how it is named, and how its exceptions become failures."""

import itertools
import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from abreast.common.errors import Skip, Unsupported, UsageError, describe
from abreast.common.names import distinct
from abreast.worker import tensors
from abreast.worker.api import MAX_CASES, Timed
from abreast.worker.case_runner import Job
from abreast.worker.origins import WrongOrigin, without_own_folders
from abreast.worker.protocol import CaseInfo, Failure
from abreast.worker.space import Config, Space
from abreast.worker.suites.import_failures import import_failure_code

_MAX_LABEL_LENGTH = 60  # A longer label would not fit in a table.
_MAX_LISTED_ITEMS = 16  # A longer list or tuple is data, so it is not written out item by item.
_OUT_OF_MEMORY = re.compile("out of memory|allocate memory", re.IGNORECASE)  # Libraries raise RuntimeError for this.
_OBJECT_ADDRESS = re.compile(r" (object )?at 0x[0-9a-fA-F]+")

MeasureJob = Callable[[Job], Timed]
"""Measures a job for as long as the engine asks, and then returns its latest time and its first output."""


class Case(NamedTuple):
    info: CaseInfo
    run: Callable[[MeasureJob], object]  # sets up, calls its argument once with the job, and cleans up
    space: Space | None = None  # the possible values of its knobs
    run_with_knobs: Callable[[Config, MeasureJob], object] | None = None


ServeCases = Callable[[list[Case], dict[str, Failure]], None]
"""Answers the engine's requests. It takes the cases, and by label the files that could not be imported."""


class ParameterValue(NamedTuple):
    """One value of a parameter."""

    value: Any
    label: str  # the same in every process

    @property
    def plain(self) -> Any:
        """The value as JSON holds it."""
        return json_value(self.value, self.label)


class CaseEnded(Exception):
    """Ends a case with a failure that its suite has already worded."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def failure(error: BaseException) -> Failure:
    """Return the status, reason and code of a case that raised this exception."""
    if isinstance(error, CaseEnded):
        return error.failure
    if isinstance(error, Unsupported):
        return Failure("unsupported", str(error) or "The benchmark cannot run here.", "skipped")
    if isinstance(error, Skip) or type(error).__name__ in ("Skipped", "SkipTest"):  # pytest's and unittest's
        return Failure("skipped", str(error) or "The benchmark skips itself.", "skipped")
    if isinstance(error, WrongOrigin):
        return Failure("failed", str(error), "origin")
    reason = describe(error)
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(reason):
        return Failure("failed", reason, "memory")
    if isinstance(error, UsageError):
        return Failure("failed", reason, "usage")
    return Failure("failed", reason, import_failure_code(error))


def json_value(value: Any, fallback: str) -> Any:
    """Return the value if JSON can hold it as a number, a boolean, null or a short list, and else `fallback`."""
    if tensors.is_a(value, "numpy", "number"):
        value = value.item()
    if type(value) in (tuple, list) and len(value) <= _MAX_LISTED_ITEMS:
        return [json_value(item, label(item)) for item in value]
    if value is None or type(value) in (bool, int) or (type(value) is float and math.isfinite(value)):
        return value
    return fallback


def label(value: Any) -> str:
    """Return a short text for a value, which is the same in every process and on every side."""
    if type(value) in (tuple, list) and len(value) <= _MAX_LISTED_ITEMS:
        text = "(" + ",".join(map(label, value)) + ")"
    elif isinstance(value, (set, frozenset)):
        text = "{" + ",".join(sorted(map(label, value))) + "}"
    elif tensors.is_tensor(value) and value.shape:
        text = "x".join(map(str, value.shape))
    else:
        text = without_own_folders(str(getattr(value, "__name__", value)))
    text = _OBJECT_ADDRESS.sub("", " ".join(text.split()))
    text = text.encode(errors="backslashreplace").decode()  # JSON cannot hold a lone surrogate.
    return text if len(text) <= _MAX_LABEL_LENGTH else text[: _MAX_LABEL_LENGTH - 1] + "…"


def choices(values: Sequence[Any]) -> list[ParameterValue]:
    """Return the values with labels that tell them apart."""
    return list(map(ParameterValue, values, distinct(map(label, values))))


def combinations(name: str, axes: Mapping[str, Sequence[Any]]) -> Iterator[dict[str, ParameterValue]]:
    """Yield each way to choose one value for every parameter of the benchmark `name`."""
    count = math.prod(map(len, axes.values()))
    if count > MAX_CASES:
        raise UsageError(f"{name} has {count:,} cases, and the limit is {MAX_CASES:,}. Give it fewer values.")
    for combination in itertools.product(*map(choices, axes.values())):
        yield dict(zip(axes, combination, strict=True))


def case_name(name: str, combination: Mapping[str, ParameterValue]) -> str:
    """Return a name such as `attention[seq=128,impl=tiled]`."""
    if not combination:
        return name
    params = ",".join(f"{key}={choice.label}" for key, choice in combination.items())
    return f"{name}[{params}]"


def module_name(path: str) -> tuple[str, str]:
    """Return the dotted name of a file or folder, and the folder from which that name is imported."""
    folder, name = os.path.split(path.removesuffix(".py"))
    while os.path.exists(os.path.join(folder, "__init__.py")):
        folder, package = os.path.split(folder)
        name = f"{package}.{name}"
    return name, folder


def import_file(name: str, path: str) -> Any:
    """Import a file as the module `name`, and return that module."""
    from importlib.util import module_from_spec, spec_from_file_location

    spec = spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
