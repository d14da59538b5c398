"""`abreast.measure`: time functions in this process, for notebooks."""

import platform
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from abreast.commands.run.result import InProcessRun
from abreast.commands.shared.measuring import measure_comparisons
from abreast.commands.shared.recorder import Recorder
from abreast.commands.shared.settings import DEFAULT_TIMEOUT, resolve
from abreast.common.errors import UsageError
from abreast.engine.comparison import Comparison, Variant
from abreast.engine.in_process_pool import InProcessPool
from abreast.results.sides import SideFacts
from abreast.worker.api import Work
from abreast.worker.protocol import CaseInfo
from abreast.worker.seeds import RandomState
from abreast.worker.suites.case import label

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
) -> InProcessRun:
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
    variants = []
    for slot, variant_name in enumerate(map(str, named)):
        case = CaseInfo(f"{name}[{variant_name}]" if named is work else name, name, "", {}, name, rtol=rtol, atol=atol)
        variants.append(Variant(slot, case, name, variant_name))

    recorder = Recorder(InProcessRun, settings, None, None)
    side = SideFacts(label="this process", python=sys.executable, python_version=platform.python_version())
    recorder.run.sides.append(side)
    pool = InProcessPool(works, time.monotonic() + (settings.max_time or float("inf")))
    with tempfile.TemporaryDirectory(prefix="abreast-") as scratch, RandomState():
        return measure_comparisons(
            recorder, [Comparison(name, variants, settings.threshold, DEFAULT_TIMEOUT)], pool, Path(scratch)
        )
