"""What every form of suite produces, and how its cases are named."""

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
from abreast.worker.protocol import CaseInfo, Failure, FailureCode
from abreast.worker.space import Config, Space

_MAX_LABEL = 60

Hold = Callable[[Job], Timed]
"""Measures a job for as long as the engine wants, then returns its latest time and its first output."""


class Case(NamedTuple):
    info: CaseInfo
    run: Callable[[Hold], object]  # sets up, calls its argument once, cleans up
    space: Space | None = None  # of its knobs
    with_knobs: Callable[[Config, Hold], object] | None = None


class ParameterValue(NamedTuple):
    """One value of a parameter."""

    value: Any
    label: str  # the same in every process

    @property
    def plain(self) -> Any:
        """The value as JSON holds it."""
        return plain(self.value, self.label)


class Ended(Exception):
    """Carries a failure that a suite has already put into words."""

    def __init__(self, outcome: Failure) -> None:
        self.outcome = outcome


def failure(error: BaseException) -> Failure:
    if isinstance(error, Ended):
        return error.outcome
    if isinstance(error, Unsupported):
        return Failure("unsupported", str(error) or "It cannot run here.", "skipped")
    if isinstance(error, Skip) or type(error).__name__ in ("Skipped", "SkipTest"):
        return Failure("skipped", str(error) or "The benchmark skips itself.", "skipped")
    if isinstance(error, WrongOrigin):
        return Failure("failed", str(error), "origin")
    reason = describe(error)
    if isinstance(error, MemoryError) or re.search("out of memory|allocate memory", reason, re.IGNORECASE):
        return Failure("failed", reason, "memory")
    return Failure("failed", reason, "usage" if isinstance(error, UsageError) else import_failure_code(reason))


def import_failure_code(message: str) -> FailureCode:
    """Tell a failed import from other errors by Python's own message, which is all that pytest or a command leaves."""
    if re.search(r"No module named '\w+'(?! in this side)", message):
        return "missing-package"
    if "No module named" in message:
        return "missing-module"
    return "missing-name" if "cannot import name" in message else "error"


def plain(value: Any, otherwise: str) -> Any:
    if tensors.is_a(value, "numpy", "number"):
        value = value.item()
    if type(value) in (tuple, list) and len(value) <= 16:
        return [plain(item, label(item)) for item in value]
    fits = value is None or type(value) in (bool, int) or (type(value) is float and math.isfinite(value))
    return value if fits else otherwise


def label(value: Any) -> str:
    if type(value) in (tuple, list) and len(value) <= 16:
        text = f"({','.join(map(label, value))})"
    elif isinstance(value, (set, frozenset)):
        text = f"{{{','.join(sorted(map(label, value)))}}}"
    elif tensors.is_tensor(value) and value.shape:
        text = "x".join(map(str, value.shape))
    else:
        text = without_own_folders(str(getattr(value, "__name__", value)))
    text = re.sub(r" (object )?at 0x[0-9a-fA-F]+", "", " ".join(text.split()))
    text = text.encode(errors="backslashreplace").decode()
    return text if len(text) <= _MAX_LABEL else text[: _MAX_LABEL - 1] + "…"


def choices(values: Sequence[Any]) -> list[ParameterValue]:
    """The values with labels that tell them apart."""
    return list(map(ParameterValue, values, distinct(map(label, values))))


def combinations(name: str, axes: Mapping[str, Sequence[Any]]) -> Iterator[dict[str, ParameterValue]]:
    if (count := math.prod(map(len, axes.values()))) > MAX_CASES:
        raise UsageError(f"{name} has {count:,} cases, and the limit is {MAX_CASES:,}. Give it fewer values.")
    for combination in itertools.product(*map(choices, axes.values())):
        yield dict(zip(axes, combination, strict=True))


def case_name(name: str, chosen: Mapping[str, ParameterValue]) -> str:
    return f"{name}[{','.join(f'{key}={choice.label}' for key, choice in chosen.items())}]" if chosen else name


def module_name(path: str) -> tuple[str, str]:
    """The dotted name of a file or folder, and the folder from which that name is imported."""
    folder, name = os.path.split(path.removesuffix(".py"))
    while os.path.exists(os.path.join(folder, "__init__.py")):
        folder, package = os.path.split(folder)
        name = f"{package}.{name}"
    return name, folder


def import_file(name: str, path: str) -> Any:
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
