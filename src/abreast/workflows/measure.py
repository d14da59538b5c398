"""`abreast.measure`: time functions in this process, for notebooks."""

import platform
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from abreast.engine.contest import Contest, Lane
from abreast.engine.local import LocalCrew
from abreast.results.run import Run
from abreast.worker.api import Work
from abreast.worker.errors import UsageError
from abreast.worker.protocol import CaseInfo
from abreast.worker.seeds import RandomState
from abreast.worker.suites.case import label
from abreast.workflows.journal import DEFAULT_TIMEOUT
from abreast.workflows.recorder import Recorder
from abreast.workflows.settings import resolve

Measurable = Callable[..., Any] | Work


def measure(
    work: Measurable | Mapping[str, Measurable],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    threshold: float | str | None = None,
    max_time: float | str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    **about: Any,
) -> Run:
    """Time one function, or several by name in alternation, with the first as the baseline.

    `args`, `kwargs` and the rest of `Work`'s fields apply to each plain function. The arguments and the random
    generators are left as they were. One process cannot average out its own bias, so confirm a difference of a
    few percent with `abreast.run`.
    """
    named = work if isinstance(work, Mapping) else {"default": work}
    if not named:
        raise UsageError("There is nothing to measure. Give a function, or a dict of them by name.")
    works = [one if isinstance(one, Work) else Work(one, args, kwargs or {}, **about) for one in named.values()]
    name = "measure" if isinstance(work, Mapping) else label(works[0].fn)
    settings = resolve(None, {"threshold": threshold, "max_time": max_time})
    lanes = []
    for slot, variant in enumerate(map(str, named)):
        case = CaseInfo(f"{name}[{variant}]" if named is work else name, name, "", {}, name, rtol=rtol, atol=atol)
        lanes.append(Lane(slot, case, name, variant))

    recorder = Recorder("measure", settings, None, None)
    side = {"label": "this process", "python": sys.executable, "python_version": platform.python_version()}
    recorder.heading.sides.append(side)
    crew = LocalCrew(works, time.monotonic() + (settings.max_time or float("inf")))
    with tempfile.TemporaryDirectory(prefix="abreast-") as scratch, RandomState():
        return recorder.measure([Contest(name, lanes, settings.threshold, DEFAULT_TIMEOUT)], crew, Path(scratch))
