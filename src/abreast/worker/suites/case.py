"""The `Case` that every format of suite produces, and how it is named."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from abreast.common.errors import UsageError
from abreast.worker.api import MAX_CASES, Timed
from abreast.worker.case_runner import Job
from abreast.worker.labels import ParameterValue, labelled_values
from abreast.worker.protocol import CaseInfo, Failure
from abreast.worker.signatures import signature_of
from abreast.worker.space import Config, Space

MeasureJob = Callable[[Job], Timed]
"""Measures a job for as long as the engine asks, and then returns its latest time and its first output."""


class Case(NamedTuple):
    info: CaseInfo
    run: Callable[[MeasureJob], object]  # sets up, calls its argument once with the job, and cleans up
    space: Space | None = None  # the possible values of its knobs
    run_with_knobs: Callable[[Config, MeasureJob], object] | None = None


ServeCases = Callable[[list[Case], dict[str, Failure]], None]
"""Answers the engine's requests. It takes the cases, and by label the files that could not be imported."""


def combinations(name: str, axes: Mapping[str, Sequence[Any]]) -> Iterator[dict[str, ParameterValue]]:
    """Yield each way to choose one value for every parameter of the benchmark `name`."""
    count = math.prod(map(len, axes.values()))
    if count > MAX_CASES:
        raise UsageError(f"{name} has {count:,} cases, and the limit is {MAX_CASES:,}. Give it fewer values.")
    for combination in itertools.product(*map(labelled_values, axes.values())):
        yield dict(zip(axes, combination, strict=True))


def needs_no_arguments(function: Callable[..., Any]) -> bool:
    try:
        signature_of(function).bind()
    except TypeError:
        return False
    except ValueError:  # A builtin may have no signature.
        pass
    return True


def case_name(name: str, combination: Mapping[str, ParameterValue]) -> str:
    """Return a name such as `attention[seq=128,impl=tiled]`."""
    if not combination:
        return name
    params = ",".join(f"{key}={choice.label}" for key, choice in combination.items())
    return f"{name}[{params}]"
