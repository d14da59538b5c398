"""Decides when a point of `--until-stable` has gone on for long enough."""

import itertools
from collections.abc import Sequence

from abreast.commands.load.client.driver import Tick
from abreast.commands.load.plan import LoadLevel
from abreast.results import statistics

_PARTS = 6  # The first lacks its slow requests, which have not ended yet. That leaves five means for an interval.
_MIN_TICKS = 2 * _PARTS
_MIN_REQUESTS_PER_PART = 5
_TTFT_THRESHOLD_FACTOR = 5  # TTFT varies much more than the whole latency.
_MAX_SECONDS = 600.0
_MAX_FAILURES_WITHOUT_SUCCESS = 100


class StabilityCheck:
    def __init__(self, load: LoadLevel, threshold: float, duration: float | None, min_total: int) -> None:
        """`min_total` is the number of requests that the SLO needs."""
        self._min_total = min_total
        self._min_requests = max(load.concurrency or 0, _MIN_REQUESTS_PER_PART)
        self._threshold = threshold
        self._max_seconds = duration or _MAX_SECONDS
        self._ticks: list[Tick] = []
        self.has_been_stable = False

    def should_stop(self, tick: Tick) -> bool:
        if self._ticks and tick.seconds < self._ticks[-1].seconds:  # The window has started again.
            self._ticks.clear()
            self.has_been_stable = False
        if not tick.counting_seconds or tick.completed + tick.failed < self._min_total:
            return False
        self._ticks.append(tick)
        if is_stable(self._ticks, self._min_requests, self._threshold):
            self.has_been_stable = True
            return True
        is_hopeless = tick.failed > _MAX_FAILURES_WITHOUT_SUCCESS and not tick.completed
        return is_hopeless or tick.counting_seconds > self._max_seconds


def is_stable(ticks: Sequence[Tick], min_requests: int, threshold: float) -> bool:
    """Return whether the mean latency and the mean TTFT are known closely enough.

    The time so far is cut into equal parts, each of which must have `min_requests`, and their means are compared.
    """
    if len(ticks) < _MIN_TICKS:
        return False
    part_ends = [ticks[len(ticks) * part // _PARTS - 1] for part in range(1, _PARTS + 1)]
    e2e_means, ttft_means = [], []
    for start, end in itertools.pairwise(part_ends):
        requests = end.completed - start.completed
        if requests < min_requests:
            return False
        e2e_means.append((end.e2e_sum - start.e2e_sum) / requests)
        ttft_means.append((end.ttft_sum - start.ttft_sum) / requests)
    return _is_precise(e2e_means, threshold) and _is_precise(ttft_means, _TTFT_THRESHOLD_FACTOR * threshold)


def _is_precise(means: Sequence[float], threshold: float) -> bool:
    center, _, high = statistics.interval(means)
    return high - center <= threshold * center
