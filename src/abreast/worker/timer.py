"""Times calls. The loop is generated for each work, so that nothing but the call stands between two readings."""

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
"""A batch of more than one call is a multiple of this."""
_LEAD_IN_FROM = 8

_LOOP = """
{define} loop(samples, turns, walls, cpus, {names}):
    for _ in repeat(None, samples):
        {before}
        cpu_start = cpu()
        start = clock()
        {calls}
        end = clock()
        cpus.append(cpu() - cpu_start)
        walls.append({reading})
        {after}
"""


class Shape(NamedTuple):
    """How a work must be called, as its first call showed."""

    awaited: bool = False
    self_timed: bool = False
    waits: Sequence[waiting.Wait] = ()


def own_reading(result: Timed) -> float:
    if not isinstance(result, Timed):
        raise UsageError("The work returned a Timed once, so it must return one every time.")
    if not 0 <= (seconds := float(result.seconds)) < math.inf:
        raise UsageError(f"Timed.seconds cannot be {seconds}.")
    return seconds


def block(walls: list[float], cpus: list[float], batch: int, spent: processor.Activity, shape: Shape) -> Block:
    """Readings as a Block, less the time that the scheduler gave to others where that can be known."""
    subtract = spent.alone and not shape.self_timed and not shape.waits
    readings = map(min, walls, cpus) if subtract else walls
    wall = spent.own_cpu if subtract else spent.wall
    seconds = [reading / batch for reading in readings]
    return Block(seconds, batch, wall / len(walls) / batch, not subtract and spent.disturbed)


class Timer:
    def __init__(
        self,
        work: Work,
        shape: Shape,
        before: Callable[[], Work] | None = None,
        after: Callable[[], object] | None = None,
    ) -> None:
        """`before` readies each call and returns its work; `after` follows each. Neither is timed."""
        self.batchable = not (before or after or shape.self_timed)
        self._shape = shape
        self._loops: dict[bool, Callable[..., Any]] = {}
        self._values = {"fn": work.fn, "clock": time.perf_counter, "cpu": time.thread_time, "repeat": repeat}
        self._values |= {f"wait{place}": wait for place, wait in enumerate(shape.waits)}
        self._lines = {"before": "pass", "after": "pass", "reading": "end - start"}
        if before or not all(name.isidentifier() and not keyword.iskeyword(name) for name in work.kwargs):
            self._values["before"] = before or (lambda: work)
            self._lines["before"] = "work = before(); args = work.args; kwargs = work.kwargs"
            arguments = ["*args", "**kwargs"]
        else:
            values = [*work.args, *work.kwargs.values()]
            prefixes = [""] * len(work.args) + [f"{name}=" for name in work.kwargs]
            self._values |= {f"arg{place}": value for place, value in enumerate(values)}
            arguments = [f"{prefix}arg{place}" for place, prefix in enumerate(prefixes)]
        if after:
            self._values["after"] = after
            self._lines["after"] = "after()"
        self._call = f"{'await ' if shape.awaited else ''}fn({', '.join(arguments)})"
        if shape.self_timed:
            self._values["own_reading"] = own_reading
            self._lines["reading"] = "own_reading(result)"
        if shape.self_timed or shape.waits:
            waits = "".join(f"; wait{place}(result)" for place in range(len(shape.waits)))
            self._call = f"result = {self._call}{waits}{'' if shape.self_timed else '; del result'}"

    def prepare(self, batch: int) -> bool:
        """Make the loop for batches of this size. Returns whether it is new."""
        if is_new := (batch > 1) not in self._loops:
            self._loops[batch > 1] = self._compile(batch > 1)
        return is_new

    def time(self, samples: int, batch: int) -> Block:
        if samples * batch >= _LEAD_IN_FROM:
            # The other side has emptied the caches. In a short call that would show as the 99th percentile.
            self.run(1, batch)
        start = processor.activity()
        walls, cpus = self.run(samples, batch)
        return block(walls, cpus, batch, processor.activity().since(start), self._shape)

    def run(self, samples: int, batch: int) -> tuple[list[float], list[float]]:
        assert batch == 1 or not batch % UNROLL, batch
        walls: list[float] = []
        cpus: list[float] = []
        running = self._loops[batch > 1](samples, batch // UNROLL, walls, cpus, *self._values.values())
        if self._shape.awaited:
            waiting.finish(running)
        return walls, cpus

    def _compile(self, batched: bool) -> Callable[..., Any]:
        unrolled = f"for _ in repeat(None, turns): {'; '.join([self._call] * UNROLL)}"
        source = _LOOP.format(
            define="async def" if self._shape.awaited else "def",
            names=", ".join(self._values),
            calls=unrolled if batched else self._call,
            **self._lines,
        )
        namespace: dict[str, Callable[..., Any]] = {}
        exec(compile(source, "<abreast timer>", "exec"), {}, namespace)
        return namespace["loop"]
