"""`abreast.measure`: time functions in this process, for notebooks."""

import math
import platform
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from abreast.commands.run.result import InProcessRun
from abreast.commands.shared.keywords import public
from abreast.commands.shared.measuring import measure_comparisons
from abreast.commands.shared.recorder import Recorder
from abreast.commands.shared.settings import DEFAULT_TIMEOUT, Settings, resolve, settings_among
from abreast.common.errors import UsageError
from abreast.engine.comparison import Comparison, Variant
from abreast.engine.in_process_pool import InProcessPool
from abreast.results.row import NO_VARIANT
from abreast.results.sides import SideFacts
from abreast.worker.api import Work
from abreast.worker.labels import label
from abreast.worker.protocol import CaseInfo
from abreast.worker.seeds import RandomState

Measurable = Callable[..., Any] | Work


@public
def measure(
    work: Measurable | Mapping[str, Measurable],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    flops: float | None = None,
    bytes: float | None = None,
    items: float | None = None,
    reference: Callable[..., Any] | None = None,
    grad: bool | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    threshold: float | str | None = None,
    max_time: float | str | None = None,
) -> InProcessRun:
    """Time one function, or several by name in alternation, with the first as the baseline.

    The arguments from `args` to `grad` are the fields of `Work`. They apply to each plain function, and not to a
    `Work` that is given. The functions' arguments and the random generators are left as they were. One process cannot
    average out its own bias, so confirm a difference of a few percent with `abreast.run`.

    >>> run = abreast.measure({"old": f, "new": g}, args=(x,))
    >>> run.rows[1]["verdict"]
    """
    settings = resolve(None, settings_among(locals()))

    def as_work(function: Measurable) -> Work:
        if isinstance(function, Work):
            return function
        return Work(function, args, kwargs or {}, flops=flops, bytes=bytes, items=items, reference=reference, grad=grad)

    def make_variant(slot: int, case_id: str, variant_name: str) -> Variant:
        return Variant(slot, CaseInfo(case_id, name, "", {}, name, rtol=rtol, atol=atol), name, variant_name)

    if not isinstance(work, Mapping):
        works = [as_work(work)]
        name = label(works[0].fn)
        variants = [make_variant(0, name, NO_VARIANT)]
    elif work:
        works = [as_work(function) for function in work.values()]
        name = "measure"
        variants = [make_variant(slot, f"{name}[{key}]", key) for slot, key in enumerate(map(str, work))]
    else:
        raise UsageError("There is nothing to measure. Give a function, or a dict of them by name.")
    return _measure_in_process(Comparison(name, variants, settings.threshold, DEFAULT_TIMEOUT), works, settings)


def _measure_in_process(comparison: Comparison, works: Sequence[Work], settings: Settings) -> InProcessRun:
    recorder = Recorder(InProcessRun, settings, None, None)
    side = SideFacts(label="this process", python=sys.executable, python_version=platform.python_version())
    recorder.run.sides.append(side)
    deadline = time.monotonic() + (settings.max_time or math.inf)
    pool = InProcessPool(works, deadline)
    with tempfile.TemporaryDirectory(prefix="abreast-") as scratch, RandomState():
        return measure_comparisons(recorder, [comparison], pool, Path(scratch))
