"""The engine's loop. Each pair of fresh processes visits every comparison that is still undecided."""

import itertools
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from abreast.common.progress import Progress
from abreast.engine.comparison import Comparison
from abreast.engine.output_check import OutputCheck
from abreast.engine.pool import WorkerFailed, WorkerPool
from abreast.engine.schedule import Span
from abreast.engine.visit import NotEnoughMemory, Visit
from abreast.engine.visit_queue import VisitQueue
from abreast.results import statistics
from abreast.results.metrics import MEMORY_METRICS

_VISIT_SECONDS = 0.004
_LOOK_SECONDS = (0.3, 0.6)  # for one case at most, and for the whole suite
_LIMIT_SECONDS = 5.0
_MAX_VISITS = 4  # to one comparison in one pair


class Budget(NamedTuple):
    smoke: bool = False
    max_pairs: int = statistics.MAX_PAIRS
    seconds: float | None = None  # for measuring; the pool enforces it
    risk: float = statistics.FALSE_ALARM_RATE
    pairs: int = 0  # to be timed whatever the verdict, where an estimate is all that is wanted
    start_seconds: float = 0.0  # that a pair is known to take to start


class Engine:
    def __init__(
        self,
        comparisons: Sequence[Comparison],
        pool: WorkerPool,
        budget: Budget,
        scratch: Path,
        draw: random.Random | None = None,
    ) -> None:
        self._comparisons, self._pool, self._budget = comparisons, pool, budget
        self._draw = draw or random.Random()
        self._checks = {
            c: OutputCheck(c, scratch / f"case{place}", budget.smoke) for place, c in enumerate(comparisons)
        }
        self._undecided = {c for c in comparisons if c.running and not (c.is_checked and budget.smoke)}
        self._agenda = VisitQueue(pool)
        self._start_seconds = budget.start_seconds
        self._visit_seconds: dict[Comparison, float] = {}
        judged = sum(max(0, len(comparison.running) - 1) for comparison in comparisons)
        for comparison in comparisons:
            comparison.risk = budget.risk / max(1, judged)

    def measure(self, observe: Callable[[Progress], None]) -> None:
        """Fill the comparisons with observations until each is decided. `observe` is called between visits."""
        for process in itertools.count():
            if not self._undecided:
                return
            self._measure_pair(process, observe)
            self._pool.stop()

    def _measure_pair(self, process: int, observe: Callable[[Progress], None]) -> None:
        comparisons = list(self._in_random_order())
        together = [comparison for comparison in comparisons if not comparison.one_at_a_time]
        began = self._pool.now()
        self._start(together)
        if process:
            took = self._pool.now() - began
            self._start_seconds = min(took, self._start_seconds or took)
        # Measure for about as long as the processes took to start. Where time is to spare, set a case up again:
        # much of a process's bias lies in where the data happens to be allocated.
        share = 1.5 * self._start_seconds / len(comparisons)
        spent = dict.fromkeys(comparisons, 0.0)
        agenda = self._agenda
        agenda.add(together, visit=1)
        apart = deque((comparison, 1) for comparison in comparisons if comparison.one_at_a_time)
        while agenda or apart:
            comparison, number = agenda.next() if agenda else apart.popleft()
            observe(self._progress(comparison))
            began = self._pool.now()
            timed, quiet = self._attempt(comparison, process, number == 1, share)
            took = self._visit_seconds[comparison] = self._pool.now() - began
            spent[comparison] += took
            comparison.seconds += took
            if comparison.one_at_a_time and comparison in together:
                together.remove(comparison)
                self._start(together if agenda else [])
                apart.append((comparison, 1))
            elif (
                timed
                and comparison in together
                and number < _MAX_VISITS
                and (spent[comparison] + took / 2 < share or (not quiet and number == 1 and took < 1))
            ):
                agenda.add([comparison], number + 1)
            else:
                comparison.pairs += 1
                if not self._is_undecided(comparison):
                    self._undecided.remove(comparison)

    def _in_random_order(self) -> Iterator[Comparison]:
        """So that no case always follows the same other. A file's cases stay together, for their fixtures."""
        comparisons = [comparison for comparison in self._comparisons if comparison in self._undecided]
        self._draw.shuffle(comparisons)
        files = {comparison.variants[-1].case.file: self._draw.random() for comparison in comparisons}
        # What only some sides run comes last, where it cannot leave a trace in their processes alone.
        widest = max(len(comparison.running) for comparison in comparisons)
        yield from sorted(comparisons, key=lambda c: (widest - len(c.running), files[c.variants[-1].case.file]))

    def _start(self, comparisons: Sequence[Comparison]) -> None:
        variants = [variant for comparison in comparisons for variant in comparison.visited]
        slots = sorted({variant.slot for variant in variants})
        self._draw.shuffle(slots)
        if slots:
            self._pool.start(slots, {variant.case.file for variant in variants})

    def _is_undecided(self, comparison: Comparison) -> bool:
        if not comparison.running:
            return False
        metrics = () if self._budget.smoke else {comparison.metric, *MEMORY_METRICS}
        if self._checks[comparison].wanted:
            return True
        if wanted := self._budget.pairs:
            judged = comparison.judge(comparison.variants[-1], comparison.metric)
            return (
                (judged.pairs if judged else 0) < wanted
                and comparison.pairs < wanted + 12
                and len(comparison.running) > 1
            )
        if metrics:
            comparison.weigh_apart_if_in_doubt(self._budget.max_pairs)
        comparison.settle(self._budget.max_pairs)
        return any(comparison.needs_more(m, self._budget.max_pairs) for m in metrics)

    def _attempt(self, comparison: Comparison, process: int, fresh: bool, share: float) -> tuple[bool, bool]:
        """Visit until the variants that are left get through. Returns whether they were timed, and quietly."""
        while comparison.running:
            visit = Visit(comparison, self._pool, process, self._draw)
            try:
                return self._visit(visit, fresh, share)
            except NotEnoughMemory:
                comparison.one_at_a_time = True
                self._pool.stop()
                break
            except WorkerFailed as failed:
                if not comparison.retreat():
                    next(
                        variant for variant in comparison.running if variant.slot == failed.slot
                    ).failure = failed.failure
                visit.recover(failed.slot)
        return False, True

    def _visit(self, visit: Visit, fresh: bool, share: float) -> tuple[bool, bool]:
        comparison, began = visit.comparison, self._pool.now()
        timed = not self._budget.smoke and comparison.metric == "time"
        timed = timed and (
            not fresh
            or not comparison.pairs
            or self._budget.pairs > 0
            or comparison.needs_more("time", self._budget.max_pairs)
        )
        variants = comparison.visited
        if fresh and self._checks[comparison].wanted:
            timed &= self._checks[comparison].run(visit)
            if comparison.one_at_a_time and not timed:
                variants = []
            elif comparison.one_at_a_time:
                variants.reverse()  # the last is still open
        else:
            self._draw.shuffle(variants)
        quiet = True
        weighed = min(len(variant.figures.get("peak_memory", ())) for variant in comparison.running)
        is_in_doubt = any(comparison.needs_more(memory, self._budget.max_pairs) for memory in MEMORY_METRICS)
        weigh = fresh and not comparison.is_checked and (weighed < statistics.MIN_PAIRS or is_in_doubt)
        for group in [[variant] for variant in variants] if comparison.one_at_a_time else [variants]:
            for variant in group:
                if not visit.is_open(variant):
                    visit.open(variant, measure_memory=weigh)
            if timed:
                # Time for at least half as long as setting up took, or most of the run would go to set-ups.
                comparison.open_seconds = min(comparison.open_seconds, self._pool.now() - began)
                opening = comparison.open_seconds if comparison.pairs > 1 else 0.0  # the first pairs also check outputs
                seconds = max(share / _MAX_VISITS, opening / 2) / len(variants)
                quiet &= visit.time(group, self._span(comparison, seconds), fresh)
            began = self._pool.now()
        visit.close()
        for variant in comparison.running:
            variant.completed = True
        return timed, quiet

    def _span(self, comparison: Comparison, seconds: float) -> Span:
        limit = min(_LIMIT_SECONDS, comparison.timeout / 5)
        if self._budget.seconds:
            limit = min(limit, self._budget.seconds / len(self._comparisons) / len(comparison.running) / 3)
        look = min(_LOOK_SECONDS[0], _LOOK_SECONDS[1] / len(self._comparisons))
        return Span(min(max(seconds, _VISIT_SECONDS), limit / 5), look, limit)

    def _progress(self, comparison: Comparison) -> Progress:
        """The time left assumes that a typical case is decided in its eighth pair, and any other soon."""
        left = None
        if known := self._visit_seconds:
            pairs = max(1, 1 if self._budget.smoke else 8 - comparison.pairs, comparison.pairs // 4)
            recent = [known[c] for c in itertools.islice(self._undecided, 50) if c in known] or [0.0]
            left = pairs * (self._start_seconds + len(self._undecided) * sum(recent) / len(recent))
        total = len(self._comparisons)
        return Progress(comparison.variants[-1].name, total - len(self._undecided), total, left)
