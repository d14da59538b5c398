"""The engine's loop, which measures comparisons until each is decided.

Every process has a bias of its own, so only fresh processes give a fresh observation. The loop has four levels:

    for each pair:                      One fresh worker in each slot. `Engine.measure`
        for each visit:                 One undecided comparison, in random order. `Engine._measure_pair`
            set the variants up         `Visit.open`. In the first pairs, `OutputCheck.run` does this. It compares
                                        their outputs, and leaves them open.
            for each round:             Until `Schedule` has enough calls after warm-up. `Visit.time`
                for each variant:       In the order A B, then B A.
                    time one block      A few milliseconds of calls, while the other workers are paused.
            clean up                    `Visit.close`
            drop it if it is decided    After its last visit in this pair. `Engine._needs_another_pair`

It is called a pair even where there is one variant, or more than two. A pair gives one observation of each variant's
mean time, and `Comparison.needs_more` asks the statistics whether there are enough. A pair with time to spare visits a
comparison several times. Each comparison's very first visit is a long one, which finds its warm-up and its occasional
slow calls. `Calibration` keeps those findings for later visits.

A variant that fails is left out, and the visit starts again with the others. Variants that do not fit in memory
together run one at a time, each in a new process, after the pair's other visits.

The engine writes what it observes into the comparisons, so `rows.py` can make rows of them at any moment. It reaches
the workers and the clock only through a `WorkerPool`. Its numbers are in `constants.py`.
"""

import itertools
import logging
import math
import random
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from abreast.common.progress import Progress
from abreast.engine import constants
from abreast.engine.comparison import Comparison, Variant
from abreast.engine.output_check import OutputCheck
from abreast.engine.pool import WorkerFailed, WorkerPool
from abreast.engine.schedule import VisitLengths
from abreast.engine.visit import NotEnoughMemory, Visit
from abreast.engine.visit_queue import PlannedVisit, VisitQueue
from abreast.results import statistics
from abreast.results.metrics import GUARD_METRICS

logger = logging.getLogger(__name__)


class Budget(NamedTuple):
    smoke: bool = False  # check each case, without timing it
    max_pairs: int = statistics.MAX_PAIRS
    seconds: float | None = None  # for all the measuring; the pool enforces it
    risk: float = statistics.FALSE_ALARM_RATE  # of a false alarm, for all the comparisons together
    fixed_pairs: int = 0  # if set, exactly this many are timed, because an estimate is wanted and no verdict
    start_seconds: float = 0.0  # how long a pair is known to take to start


class _VisitResult(NamedTuple):
    was_timed: bool
    was_quiet: bool


class Engine:
    def __init__(
        self,
        comparisons: Sequence[Comparison],
        pool: WorkerPool,
        budget: Budget,
        scratch: Path,
        rng: random.Random | None = None,
    ) -> None:
        self._comparisons = comparisons
        self._pool = pool
        self._budget = budget
        self._rng = rng or random.Random()
        self._output_checks = {
            comparison: OutputCheck(comparison, scratch / f"case{index}", budget.smoke)
            for index, comparison in enumerate(comparisons)
        }
        self._undecided = {
            comparison
            for comparison in comparisons
            if comparison.running and not (comparison.only_needs_timing and budget.smoke)
        }
        self._queue = VisitQueue(pool)
        self._start_seconds = budget.start_seconds
        self._last_visit_seconds: dict[Comparison, float] = {}
        verdict_count = sum(max(0, len(comparison.running) - 1) for comparison in comparisons)
        for comparison in comparisons:
            comparison.risk = budget.risk / max(1, verdict_count)

    def measure(self, observe: Callable[[Progress], None]) -> None:
        """Fill the comparisons with observations until each is decided. `observe` is called between visits."""
        pair = 0
        while self._undecided:
            self._measure_pair(pair, observe)
            self._pool.stop()
            pair += 1

    # A pair.

    def _measure_pair(self, pair: int, observe: Callable[[Progress], None]) -> None:
        """Start fresh workers, and visit every undecided comparison at least once."""
        comparisons = self._undecided_in_random_order()
        together = [comparison for comparison in comparisons if not comparison.one_at_a_time]
        one_at_a_time = deque(PlannedVisit(comparison) for comparison in comparisons if comparison.one_at_a_time)
        self._start_pair(pair, together)
        time_slice = constants.MEASURING_PER_START * self._start_seconds / len(comparisons)
        seconds_spent = dict.fromkeys(comparisons, 0.0)
        for comparison in together:
            self._queue.add(PlannedVisit(comparison))

        while self._queue or one_at_a_time:
            planned = self._queue.pop() if self._queue else one_at_a_time.popleft()
            comparison = planned.comparison
            observe(self._progress(comparison))
            began = self._pool.now()
            result = self._visit_despite_failures(planned, pair, time_slice)
            seconds = self._pool.now() - began
            self._last_visit_seconds[comparison] = seconds
            seconds_spent[comparison] += seconds
            comparison.seconds += seconds

            has_time_left = seconds_spent[comparison] + seconds / 2 < time_slice
            if comparison.one_at_a_time and comparison in together:  # It has just run out of memory.
                together.remove(comparison)
                one_at_a_time.append(PlannedVisit(comparison))
                if self._queue:
                    self._start_workers(together)
            elif _deserves_another_visit(planned, result, seconds, has_time_left):
                self._queue.add(PlannedVisit(comparison, planned.number + 1))
            else:
                comparison.pairs += 1
                if not self._needs_another_pair(comparison):
                    self._undecided.remove(comparison)

    def _undecided_in_random_order(self) -> list[Comparison]:
        """Shuffle, so that no case always follows the same other. A file's cases stay together, for their fixtures."""
        comparisons = [comparison for comparison in self._comparisons if comparison in self._undecided]
        self._rng.shuffle(comparisons)
        file_order = {comparison.variants[-1].case.file: self._rng.random() for comparison in comparisons}

        def position(comparison: Comparison) -> tuple[int, float]:
            # A case that only some sides run comes last, where it cannot leave a trace in their processes alone.
            return -len(comparison.running), file_order[comparison.variants[-1].case.file]

        return sorted(comparisons, key=position)

    def _start_pair(self, pair: int, comparisons: Sequence[Comparison]) -> None:
        """Start the workers, and keep the shortest time that this has taken."""
        began = self._pool.now()
        self._start_workers(comparisons)
        seconds = self._pool.now() - began
        if pair > 0:  # The first pair's workers may be running already, because they listed the cases.
            self._start_seconds = min(seconds, self._start_seconds or seconds)
        logger.debug("Pair %d started in %.2f s, with %d undecided.", pair + 1, seconds, len(self._undecided))

    def _start_workers(self, comparisons: Sequence[Comparison]) -> None:
        variants = [variant for comparison in comparisons for variant in comparison.to_visit]
        slots = sorted({variant.slot for variant in variants})
        self._rng.shuffle(slots)
        if slots:
            self._pool.start(slots, {variant.case.file for variant in variants})

    # A visit.

    def _visit_despite_failures(self, planned: PlannedVisit, pair: int, time_slice: float) -> _VisitResult:
        """Repeat the visit until the variants that are left get through it, or memory runs out."""
        comparison = planned.comparison
        while comparison.running:
            visit = Visit(comparison, self._pool, pair, self._rng)
            try:
                return self._visit(visit, planned.is_first, time_slice)
            except NotEnoughMemory as error:
                logger.info("%s runs one at a time from now on, because %s.", comparison.id, error)
                comparison.one_at_a_time = True
                self._pool.stop()
                break
            except WorkerFailed as error:
                if not comparison.restart_without_shortcut():
                    variant = next(variant for variant in comparison.running if variant.slot == error.slot)
                    variant.failure = error.failure
                    logger.info("%s goes on without %s (%s).", comparison.id, variant.label, error.failure.code)
                visit.recover(error.slot)
        return _VisitResult(was_timed=False, was_quiet=True)

    def _visit(self, visit: Visit, is_first_in_pair: bool, time_slice: float) -> _VisitResult:
        """Set the variants up, with a check of their outputs if one is due, time them, and clean up."""
        comparison = visit.comparison
        setup_began = self._pool.now()
        should_time = self._should_time(comparison, is_first_in_pair)
        variants = comparison.to_visit

        output_check = self._output_checks[comparison]
        if is_first_in_pair and output_check.is_needed:  # The check opens the variants, and leaves them open.
            is_fit_for_timing = output_check.run(visit)
            should_time = should_time and is_fit_for_timing
            if comparison.one_at_a_time:
                # The check left the last variant open. The others would be set up again only to be timed.
                variants = variants[::-1] if should_time else []
        else:
            self._rng.shuffle(variants)

        measure_memory = is_first_in_pair and self._should_read_guards(comparison)
        was_quiet = True
        for group in _groups_in_memory_together(comparison, variants):
            for variant in group:
                if not visit.is_open(variant):
                    visit.open(variant, measure_memory=measure_memory)
            if should_time:
                comparison.setup_seconds = min(comparison.setup_seconds, self._pool.now() - setup_began)
                lengths = self._visit_lengths(comparison, time_slice, len(variants))
                was_quiet &= visit.time(group, lengths, is_first_in_pair)
            setup_began = self._pool.now()

        visit.close()
        for variant in comparison.running:
            variant.has_completed_visit = True
        return _VisitResult(should_time, was_quiet)

    def _should_time(self, comparison: Comparison, is_first_in_pair: bool) -> bool:
        """Return False for a visit that is only for outputs, memory or a value that the benchmark returns."""
        if self._budget.smoke or comparison.metric != "time":
            return False
        if not is_first_in_pair or comparison.pairs == 0 or self._budget.fixed_pairs > 0:
            return True
        return comparison.needs_more("time", self._budget.max_pairs)

    def _should_read_guards(self, comparison: Comparison) -> bool:
        """Return whether memory, or another guard, has too few readings for a verdict, or seems to have changed."""
        if comparison.only_needs_timing:
            return False
        reading_count = min(len(variant.readings.get("peak_memory", ())) for variant in comparison.running)
        if reading_count < statistics.MIN_PAIRS:
            return True
        return any(comparison.needs_more(metric, self._budget.max_pairs) for metric in GUARD_METRICS)

    def _visit_lengths(self, comparison: Comparison, time_slice: float, variant_count: int) -> VisitLengths:
        """Return how long to time each variant. `time_slice` is the comparison's share of this pair."""
        limit = min(constants.MAX_VISIT_SECONDS, comparison.timeout / constants.VISITS_PER_TIMEOUT)
        if self._budget.seconds:
            variant_seconds = self._budget.seconds / len(self._comparisons) / len(comparison.running)
            limit = min(limit, variant_seconds / constants.VISITS_PER_MAX_TIME)

        seconds = time_slice / constants.MAX_VISITS
        if comparison.pairs >= constants.OUTPUT_CHECK_PAIRS:  # Until then, the set-up time includes the check.
            seconds = max(seconds, constants.TIMING_PER_SETUP * comparison.setup_seconds)
        seconds = max(seconds / variant_count, constants.MIN_VISIT_SECONDS)
        return VisitLengths(
            ordinary=min(seconds, limit / constants.ORDINARY_VISITS_PER_LIMIT),
            long=min(constants.LONG_VISIT_SECONDS, constants.LONG_VISITS_TOTAL_SECONDS / len(self._comparisons)),
            limit=limit,
        )

    # Stopping.

    def _needs_another_pair(self, comparison: Comparison) -> bool:
        """Decide whether the comparison goes on, and log why."""
        if not comparison.running:
            return _stop(comparison, "no variant runs")
        if self._output_checks[comparison].is_needed:
            return _go_on(comparison, "its outputs must be checked again under another seed")
        if self._budget.fixed_pairs:
            return self._lacks_requested_pairs(comparison)
        if self._budget.smoke:
            return _stop(comparison, "a smoke test times nothing")

        max_pairs = self._budget.max_pairs
        comparison.isolate_if_memory_is_undecided(max_pairs)
        comparison.set_aside_decided_variants(max_pairs)
        for metric in comparison.metric_names:
            if comparison.needs_more(metric, max_pairs):
                return _go_on(comparison, f"its {metric} is still uncertain", metric)
        if comparison.has_used_timeout:
            return _stop(comparison, "each variant has had as long as --timeout", comparison.metric)
        if comparison.pairs >= comparison.pair_limit(max_pairs):
            return _stop(comparison, "it has reached the limit on pairs", comparison.metric)
        return _stop(comparison, "it is decided, or more pairs would not decide it", comparison.metric)

    def _lacks_requested_pairs(self, comparison: Comparison) -> bool:
        requested = self._budget.fixed_pairs
        judgement = comparison.judge(comparison.variants[-1], comparison.metric)
        if judgement and judgement.pairs >= requested:
            return _stop(comparison, "it has the pairs that were asked for", comparison.metric)
        if len(comparison.running) < 2:
            return _stop(comparison, "only one variant runs")
        if comparison.pairs >= requested + constants.SPARE_PAIRS:
            return _stop(comparison, "too many of its pairs were disturbed", comparison.metric)
        return _go_on(comparison, f"{requested} timed pairs were asked for", comparison.metric)

    def _progress(self, comparison: Comparison) -> Progress:
        total = len(self._comparisons)
        decided = total - len(self._undecided)
        return Progress(comparison.variants[-1].name, decided, total, self._seconds_left(comparison.pairs))

    def _seconds_left(self, pairs_done: int) -> float | None:
        """Estimate the time left. A case that has outlasted a typical one is assumed to need a quarter more pairs."""
        if not self._last_visit_seconds:
            return None
        typical_pairs_left = 1 if self._budget.smoke else constants.TYPICAL_PAIRS - pairs_done
        pairs_left = max(1, typical_pairs_left, pairs_done // 4)
        sample = itertools.islice(self._undecided, constants.PROGRESS_SAMPLE_SIZE)
        durations = [self._last_visit_seconds[case] for case in sample if case in self._last_visit_seconds]
        visit_seconds = sum(durations) / len(durations) if durations else 0.0
        return pairs_left * (self._start_seconds + len(self._undecided) * visit_seconds)


def _groups_in_memory_together(comparison: Comparison, variants: list[Variant]) -> list[list[Variant]]:
    if comparison.one_at_a_time:
        return [[variant] for variant in variants]
    return [variants]


def _deserves_another_visit(planned: PlannedVisit, result: _VisitResult, seconds: float, has_time_left: bool) -> bool:
    """Return whether to set the comparison up again in the same pair, after a visit that took `seconds`.

    That is better than one longer visit, because much of a process's bias lies in where the data is allocated.
    """
    if not result.was_timed or planned.comparison.one_at_a_time or planned.number >= constants.MAX_VISITS:
        return False
    is_cheap_to_repeat = planned.is_first and seconds < constants.MAX_REPEATED_VISIT_SECONDS
    return has_time_left or (not result.was_quiet and is_cheap_to_repeat)


def _go_on(comparison: Comparison, reason: str, metric: str | None = None) -> bool:
    _log_decision(comparison, "needs another pair", reason, metric)
    return True


def _stop(comparison: Comparison, reason: str, metric: str | None = None) -> bool:
    _log_decision(comparison, "stops", reason, metric)
    return False


def _log_decision(comparison: Comparison, decision: str, reason: str, metric: str | None) -> None:
    if logger.isEnabledFor(logging.INFO):
        details = f" ({_describe_estimates(comparison, metric)})" if metric else ""
        logger.info("%s %s after pair %d, because %s%s.", comparison.id, decision, comparison.pairs, reason, details)


def _describe_estimates(comparison: Comparison, metric: str) -> str:
    """Return a text such as `head: inconclusive, +1.2%, from -0.8% to +3.1%, in 6 pairs`."""
    descriptions = []
    for variant in comparison.running:
        if judgement := comparison.judge(variant, metric):
            center, low, high, verdict = judgement.estimate
            if judgement.pairs < statistics.MIN_PAIRS:
                description = f"{judgement.pairs} of the {statistics.MIN_PAIRS} pairs that a verdict needs"
            elif metric == "time":
                change = f"{math.expm1(center):+.1%}, from {math.expm1(low):+.1%} to {math.expm1(high):+.1%}"
                description = f"{verdict}, {change}, in {judgement.pairs} pairs"
            else:
                description = f"{verdict}, {center:+.3g}, from {low:+.3g} to {high:+.3g}, in {judgement.pairs} pairs"
            descriptions.append(f"{variant.label}: {description}")
    return "; ".join(descriptions) or "no variant has been compared with a baseline"
