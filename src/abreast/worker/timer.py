"""Times calls. The loop is generated for each work, so that nothing but the call stands between two clock readings."""

import keyword
import math
import time
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any, NamedTuple

from abreast.common.errors import UsageError
from abreast.worker import waiting
from abreast.worker.api import Timed, Work
from abreast.worker.protocol import Block
from abreast.worker.system import processor

UNROLL = 10
"""How many calls one turn of a batch's loop makes. A batch of more than one call is a multiple of this."""
_MIN_CALLS_FOR_WARMUP = 8  # A block of fewer calls has slow ones, for which an untimed call would cost too much.

_LOOP = """
{define} loop(samples, turns, wall_times, cpu_times, {variables}):
    for _ in repeat(None, samples):
        {before}
        cpu_start = cpu_clock()
        start = clock()
        {calls}
        end = clock()
        cpu_times.append(cpu_clock() - cpu_start)
        wall_times.append({seconds})
        {after}
"""


class CallStyle(NamedTuple):
    """How a work must be called, as its first call showed."""

    is_awaited: bool = False
    is_self_timed: bool = False  # it returns `Timed`
    waits: Sequence[waiting.Wait] = ()  # these must follow each call before the clock stops


def reported_seconds(result: Timed) -> float:
    """Check and return the time that self-timed work reports."""
    if not isinstance(result, Timed):
        raise UsageError("The work returned a Timed once, so it must return one every time.")
    seconds = float(result.seconds)
    if not 0 <= seconds < math.inf:
        raise UsageError(f"Timed.seconds cannot be {seconds}.")
    return seconds


def make_block(
    wall_times: list[float], cpu_times: list[float], batch: int, activity: processor.Activity, style: CallStyle
) -> Block:
    """Return the samples as a `Block`, without the time that other processes took, where that can be known."""
    if activity.is_one_busy_thread and not style.is_self_timed and not style.waits:
        sample_times = list(map(min, wall_times, cpu_times))
        total_seconds = activity.thread_cpu
        is_disturbed = False
    else:
        sample_times = wall_times
        total_seconds = activity.wall
        is_disturbed = activity.is_disturbed
    call_times = [seconds / batch for seconds in sample_times]
    return Block(call_times, batch, total_seconds / len(wall_times) / batch, is_disturbed)


class CallTimer:
    def __init__(
        self,
        work: Work,
        style: CallStyle,
        before: Callable[[], Work] | None = None,
        after: Callable[[], object] | None = None,
    ) -> None:
        """`before` prepares each call and returns its work, and `after` follows each call. Neither is timed."""
        self.batchable = not (before or after or style.is_self_timed)
        self._style = style
        self._loops: dict[bool, Callable[..., Any]] = {}  # by whether they time batches
        # These become the loop's parameters, because local variables are the quickest to read.
        self._variables = {"fn": work.fn, "clock": time.perf_counter, "cpu_clock": time.thread_time, "repeat": repeat}
        self._source = {"before": "pass", "after": "pass", "seconds": "end - start"}
        self._call_source = self._write_call(self._write_arguments(work, before))
        if after:
            self._variables["after"] = after
            self._source["after"] = "after()"
        if style.is_self_timed:
            self._variables["reported_seconds"] = reported_seconds
            self._source["seconds"] = "reported_seconds(result)"

    def compile_loop(self, batch: int) -> bool:
        """Compile the loop for batches of this size, unless that has been done. Return whether it is new."""
        is_batched = batch > 1
        if is_batched in self._loops:
            return False
        self._loops[is_batched] = self._compile(is_batched)
        return True

    def time(self, samples: int, batch: int) -> Block:
        if samples * batch >= _MIN_CALLS_FOR_WARMUP:
            # The other side has emptied the caches. In a short call that would show as the 99th percentile.
            self.run(1, batch)
        start = processor.activity()
        wall_times, cpu_times = self.run(samples, batch)
        return make_block(wall_times, cpu_times, batch, processor.activity().since(start), self._style)

    def run(self, samples: int, batch: int) -> tuple[list[float], list[float]]:
        """Run the loop, and return the wall time and the CPU time of each sample."""
        assert batch == 1 or batch % UNROLL == 0, batch
        wall_times: list[float] = []
        cpu_times: list[float] = []
        loop = self._loops[batch > 1]
        coroutine = loop(samples, batch // UNROLL, wall_times, cpu_times, *self._variables.values())
        if self._style.is_awaited:
            waiting.run_awaitable(coroutine)
        return wall_times, cpu_times

    def _write_arguments(self, work: Work, before: Callable[[], Work] | None) -> str:
        """Return the source of the call's arguments, and add the variables that it uses."""
        if before or not all(name.isidentifier() and not keyword.iskeyword(name) for name in work.kwargs):
            self._variables["before"] = before or (lambda: work)
            self._source["before"] = "work = before(); args = work.args; kwargs = work.kwargs"
            return "*args, **kwargs"
        arguments = []  # They are written out, because unpacking them would add to the time of each call.
        for index, value in enumerate(work.args):
            self._variables[f"arg{index}"] = value
            arguments.append(f"arg{index}")
        for index, (name, value) in enumerate(work.kwargs.items()):
            self._variables[f"kwarg{index}"] = value
            arguments.append(f"{name}=kwarg{index}")
        return ", ".join(arguments)

    def _write_call(self, arguments: str) -> str:
        """Return the source of one call and its waits, on one line, and add the variables that it uses."""
        style = self._style
        call = f"await fn({arguments})" if style.is_awaited else f"fn({arguments})"
        if not style.is_self_timed and not style.waits:
            return call
        statements = [f"result = {call}"]
        for index, wait in enumerate(style.waits):
            self._variables[f"wait{index}"] = wait
            statements.append(f"wait{index}(result)")
        if not style.is_self_timed:
            statements.append("del result")  # A plain call also frees its result before the clock stops.
        return "; ".join(statements)

    def _compile(self, is_batched: bool) -> Callable[..., Any]:
        calls = self._call_source
        if is_batched:
            calls = "for _ in repeat(None, turns): " + "; ".join([calls] * UNROLL)
        source = _LOOP.format(
            define="async def" if self._style.is_awaited else "def",
            variables=", ".join(self._variables),
            calls=calls,
            **self._source,
        )
        namespace: dict[str, Callable[..., Any]] = {}
        exec(compile(source, "<abreast timer>", "exec"), {}, namespace)
        return namespace["loop"]
