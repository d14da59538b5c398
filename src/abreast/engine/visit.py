"""One visit to a comparison: set its variants up, time them in alternation, and clean up."""

import contextlib
import math
import random
from collections.abc import Sequence
from typing import Any, cast

from abreast.common.notes import Note
from abreast.engine import gpus
from abreast.engine.comparison import Comparison, TimedBlock, Variant
from abreast.engine.pool import WorkerFailed, WorkerPool
from abreast.engine.schedule import Round, Schedule, Span
from abreast.results.metrics import MEMORY_METRICS
from abreast.results.row import Use
from abreast.results.sides import SideFacts
from abreast.worker.protocol import CloseCase, OpenCase, OpenedCase, TimeCalls


class NotEnoughMemory(Exception):
    """The variants do not fit in memory together."""


class Visit:
    def __init__(self, comparison: Comparison, pool: WorkerPool, process: int, draw: random.Random) -> None:
        self.comparison, self._pool, self._process, self._draw = comparison, pool, process, draw
        self._layout = draw.getrandbits(32)
        self._open: dict[Variant, OpenedCase] = {}

    def open(self, variant: Variant, **options: Any) -> OpenedCase:
        """Set the variant up afresh. Where variants cannot share memory, that takes a new process, alone."""
        comparison = self.comparison
        if comparison.one_at_a_time:
            self.close()
            self._pool.stop()
            self._pool.start([variant.slot], [variant.case.file])
        elif self._open.pop(variant, None):
            self._ask(variant.slot, CloseCase())
        request = OpenCase(
            variant.case.id,
            self._layout,
            overwritten=variant.overwritten,
            sharing=comparison.sharing,
            meter=comparison.meter,
        )
        opened: OpenedCase = self._ask(variant.slot, request._replace(knobs=variant.case.knobs, **options))
        self._open[variant] = opened._replace(captured=None)
        variant.ran, variant.counts, variant.dtype = True, opened.counts or {}, opened.dtype
        variant.renewal_is_needless |= opened.renewal_is_needless
        variant.notes |= dict.fromkeys(opened.notes)
        if opened.captured:
            variant.overwritten = tuple({*variant.overwritten, *opened.captured.overwritten})
            variant.facts = cast(SideFacts, opened.captured.facts)
        variant.runtime = (opened.runtime or {}) | variant.runtime
        for name, size in zip(MEMORY_METRICS, (opened.peak_memory, opened.device_memory), strict=True):
            if size is not None:
                variant.units[name] = "B"
                variant.figures.setdefault(name, {})[self._process] = size
        if opened.value:
            variant.figures.setdefault("value", {})[self._process], variant.units["value"] = opened.value
        waiting = len(comparison.visited) - len(self._open)
        if (
            not comparison.one_at_a_time
            and waiting
            and self._pool.is_crowded(opened.peak_memory or variant.weight, waiting)
        ):
            raise NotEnoughMemory
        return opened

    def is_open(self, variant: Variant) -> bool:
        return variant in self._open

    def close(self) -> None:
        while self._open:
            self._ask(self._open.popitem()[0].slot, CloseCase())

    def recover(self, failed_slot: int) -> None:
        """Clean up after the variants that did not fail, and replace the workers if one has died."""
        self._open = {variant: opened for variant, opened in self._open.items() if variant.slot != failed_slot}
        while self._open:
            with contextlib.suppress(
                WorkerFailed, NotEnoughMemory
            ):  # it will fail again in its own visit, and be recorded then
                self.close()
        self._pool.revive()

    def time(self, variants: Sequence[Variant], span: Span, fresh: bool) -> bool:
        """Time open variants, given in the order in which they were opened. False if neighbours spoilt it."""
        pace = self.comparison.pace
        opened = [self._open[variant] for variant in variants]
        firsts = [one.first for one in opened]
        costs = [pace.costs.get(variant.slot, math.inf) for variant in variants]
        pace.was_disturbed |= any(
            first.disturbed and first.wall > 3 * cost for first, cost in zip(firsts, costs, strict=True)
        )
        warm = pace.warm_from_the_start.issuperset(variant.slot for variant in self.comparison.running)
        if warm or not all(one.repeatable for one in opened):
            pace.looked.update(variant.slot for variant in variants)
            quiet = not any(block.disturbed for block in firsts)
            pace.count_visit(quiet, max(block.wall for block in firsts))
            self._record(variants, [firsts], ["kept" if quiet else "disturbed"])
            return quiet

        slots = [variant.slot for variant in variants]
        schedule = Schedule(pace, span, self.comparison.threshold, slots, opened, self.comparison.renews, self._draw)
        rounds: list[Round] = [firsts]
        while not schedule.is_over():
            # A B, B A, A B: a steady drift, and following oneself, then fall on all variants alike.
            order = range(len(variants))[:: -1 if len(rounds) % 2 else 1]
            requests, blocks, cpu = schedule.requests(), {}, None
            for place in order:
                # Cores differ in speed from moment to moment. The kernel picks one, and the other variants follow.
                blocks[place] = self._ask(slots[place], requests[place]._replace(cpu=cpu, renew=self.comparison.renews))
                cpu = blocks[place].cpu
            rounds.append([blocks[place] for place in range(len(variants))])
            schedule.add(rounds[-1])
        for variant in variants:
            _watch_clock(variant)
        uses = schedule.finish(fresh)
        self._record(variants, rounds, ["warmup", *uses])
        return "kept" in uses

    def _ask(self, slot: int, request: OpenCase | TimeCalls | CloseCase) -> Any:
        comparison = self.comparison
        try:
            return self._pool.ask(slot, request, comparison.timeout)
        except WorkerFailed as failed:
            if failed.failure.code == "memory" and len(comparison.running) > 1 and not comparison.one_at_a_time:
                raise NotEnoughMemory from None
            raise

    def _record(self, variants: Sequence[Variant], rounds: Sequence[Round], uses: Sequence[Use]) -> None:
        for place, variant in enumerate(variants):
            start = variant.blocks[-1].round + 1 if variant.blocks else 0
            taken = [
                TimedBlock(self._process, start + number, use, blocks[place])
                for number, (blocks, use) in enumerate(zip(rounds, uses, strict=True))
            ]
            variant.blocks += taken
            calls = sum(len(block.seconds) * block.batch for _, _, use, block in taken if use in self.comparison.uses)
            variant.consecutive_calls = max(variant.consecutive_calls, calls)


def _watch_clock(variant: Variant) -> None:
    """While the card is still at work's speed."""
    if "uuid" in variant.runtime and (clock := gpus.clock(variant.runtime["uuid"])):
        seen = [clock.megahertz, *variant.runtime.get("sm_clock_mhz", [])]
        variant.runtime["sm_clock_mhz"] = [min(seen), max(seen)]
        variant.notes |= dict.fromkeys(
            Note("throttled", f"The GPU was throttled: {reason}.") for reason in sorted(clock.throttles)
        )
