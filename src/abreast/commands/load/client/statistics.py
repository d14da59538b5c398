"""The statistics of a window's requests, in memory that does not grow with their number."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from abreast.commands.load import points
from abreast.commands.load.client.request_record import RequestRecord
from abreast.results import summaries
from abreast.results.row import Metric, TurnFigures, new_metric

_MAX_EXACT_VALUES = 50_000  # With more values, percentiles come from the histogram.
# Each bucket is 0.1% wider than the last, so these cover a microsecond to two days.
_SMALLEST_SECONDS = 1e-6
_LOG_BUCKET_WIDTH = math.log(1.001)
_BUCKETS = 26_000
_SKETCH_VALUES = 1000
_PERCENTILES = {"median": 50, "p25": 25, "p75": 75, "p90": 90, "p95": 95, "p99": 99, "p999": 99.9}
_TIMES = (*points.LATENCIES, "first_answer", "ttft_from_send", "e2e_from_send", "send_delay", "read_delay")

CountName = Literal[
    # Requests.
    "completed",
    "good",  # met every limit of goodput
    "stopped",  # the model ended the reply early
    "short",  # the reply was shorter than asked, for any reason
    "long",
    "empty",
    "buffered",  # the reply came all at once
    "without_usage",
    "lingered",  # the response stayed open after [DONE]
    "resent",
    "unsent",  # still waiting when --duration was over
    # Sums over the completed requests.
    "input_tokens",
    "asked_input_tokens",
    "asked_output_tokens",
    "cached_tokens",
    "output_tokens",
    "chunks",
    "shared_reads",  # chunks that came in the same read as an earlier one
    "open_ns",  # the time for which they were open
    # Client processes.
    "given_up",  # stopped sending, because its requests kept hanging
    "pauses",  # was itself held up, as by a stop signal or by swapping
    "clock_steps",  # saw the wall clock being set
]


class Sketch(NamedTuple):
    """Evenly spaced percentiles in rising order, which stand for a distribution of `total` values."""

    values: NDArray[np.float64]
    total: int


class Distribution:
    """A collection of times in seconds. Its mean is exact, and its percentiles are within 0.05%."""

    def __init__(self) -> None:
        self.values: list[float] = []  # those that are not in the histogram yet
        self._histogram: NDArray[np.int64] | None = None
        self._count = 0
        self._sum = 0.0
        self._sum_of_squares = 0.0
        self._min = math.inf
        self._max = 0.0

    def __len__(self) -> int:
        return self._count + len(self.values)

    def add(self, value: float) -> None:
        self.values.append(value)
        if len(self.values) > _MAX_EXACT_VALUES:
            self._update_histogram()

    def extend(self, values: NDArray[np.float64], zeros: int = 0) -> None:
        """Add these values, and this many zeros."""
        if self._histogram is None and len(self) + len(values) + zeros <= _MAX_EXACT_VALUES:
            self.values += values.tolist()
            self.values += [0.0] * zeros
        else:
            self._update_histogram(values, zeros)

    def _update_histogram(self, new_values: ArrayLike = (), zeros: int = 0) -> NDArray[np.int64]:
        """Move the kept values and the new ones into the histogram, and return it."""
        values = np.concatenate([self.values, new_values])
        self.values = []
        logarithms = np.log(np.maximum(values, _SMALLEST_SECONDS) / _SMALLEST_SECONDS)
        buckets = np.ceil(logarithms / _LOG_BUCKET_WIDTH).astype(int).clip(0, _BUCKETS - 1)
        if self._histogram is None:
            self._histogram = np.zeros(_BUCKETS, np.int64)
        np.add.at(self._histogram, buckets, 1)
        self._histogram[0] += zeros
        self._count += len(values) + zeros
        self._sum += float(values.sum())
        self._sum_of_squares += float(np.square(values).sum())
        self._min = float(values.min(initial=0.0 if zeros else self._min))
        self._max = float(values.max(initial=self._max))
        return self._histogram

    def merge(self, other: Distribution) -> None:
        self.extend(np.array(other.values))
        if other._histogram is not None:
            self._histogram = self._update_histogram() + other._histogram
            self._count += other._count
            self._sum += other._sum
            self._sum_of_squares += other._sum_of_squares
            self._min = min(self._min, other._min)
            self._max = max(self._max, other._max)

    def percentile(self, percent: float) -> float:
        if self._histogram is None:
            return float(np.percentile(self.values, percent))
        return float(self._histogram_quantiles(np.array([percent / 100]))[0])

    def _histogram_quantiles(self, shares: NDArray[np.float64]) -> NDArray[np.float64]:
        buckets = np.searchsorted(np.cumsum(self._update_histogram()), shares * self._count)
        middles = np.where(buckets > 0, _SMALLEST_SECONDS * np.exp((buckets - 0.5) * _LOG_BUCKET_WIDTH), 0.0)
        return middles.clip(self._min, self._max)

    def sketch(self) -> Sketch:
        size = min(len(self), _SKETCH_VALUES)
        shares = (np.arange(size) + 0.5) / size
        if self._histogram is None:
            return Sketch(np.sort(self.values)[(shares * len(self)).astype(int)], len(self))
        return Sketch(self._histogram_quantiles(shares), len(self))

    def metric(self, name: str) -> Metric:
        figures: dict[str, Any]
        if self._histogram is None:
            figures = {"mean": math.fsum(self.values) / len(self), **summaries.distribution(self.values)}
            figures["p999"] = self.percentile(99.9)
        else:
            self._update_histogram()
            mean = self._sum / self._count
            figures = {"mean": mean, "min": self._min, "max": self._max}
            figures["stdev"] = math.sqrt(max(0.0, self._sum_of_squares / self._count - mean**2))
            figures |= {key: self.percentile(percent) for key, percent in _PERCENTILES.items()}
        return new_metric(name, **figures, calls=len(self))


class TurnTotals:
    """The sums over the requests that were one turn of their conversations."""

    def __init__(self) -> None:
        self.requests = 0
        self._sums: Counter[str] = Counter()

    def add(self, input_tokens: int, cached_tokens: int, times: Mapping[str, float]) -> None:
        self.requests += 1
        self._sums.update(times, input_tokens=input_tokens, cached_tokens=cached_tokens, timed="ttft" in times)

    def merge(self, other: TurnTotals) -> None:
        self.requests += other.requests
        self._sums.update(other._sums)

    def figures(self, turn: int) -> TurnFigures:
        sums = self._sums
        return TurnFigures(
            turn=turn,
            requests=self.requests,
            input_tokens=sums["input_tokens"] / self.requests,
            cached_tokens=sums["cached_tokens"] / self.requests,
            ttft=sums["ttft"] / sums["timed"] if sums["timed"] else None,
            e2e=sums["e2e"] / self.requests,
        )


class RequestStatistics:
    """The statistics of a window's counted requests."""

    def __init__(self) -> None:
        self.times = {name: Distribution() for name in _TIMES}
        self.counts: Counter[CountName] = Counter()
        self.turns: defaultdict[int, TurnTotals] = defaultdict(TurnTotals)
        self.failures: Counter[str] = Counter()  # by cause
        self.uncounted_failures: Counter[str] = Counter()
        self.failure_details: dict[str, str] = {}  # of the first failure of each cause
        self.records: list[RequestRecord] = []  # of the uncounted requests too, if they were asked for
        self.first_sent = 0.0  # counted or not, in seconds on the wall clock
        self.began = math.inf  # when the first counted request started
        self.ended = -math.inf
        self.duration = 0.0  # that they took at the pace of the steady state; this, and the next two, are a schedule's
        self.weight = 0
        self.queue_growth = 0.0
        self.busy = 0.0  # the largest share of its time that a client process worked
        self.prompts_used = 0  # every prompt that was sent has a lower number
        self.reuses_connections: bool | None = None  # whether the server does; None until it is known

    def shift_clock(self, first_sent: float) -> None:
        """Move the times of another host onto this one's clock, on which the first request left at this time."""
        offset = first_sent - self.first_sent
        self.first_sent = first_sent
        self.began += offset
        self.ended += offset
        shift = round(offset * 1e9)
        self.records = [each._replace(start=each.start + shift, end=each.end + shift) for each in self.records]

    def add_uncounted(self, other: RequestStatistics) -> None:
        """Take what must not be lost of the requests that came before and after the counted ones."""
        self.records += other.records
        self.failure_details = other.failure_details | self.failure_details
        if self.counts["given_up"]:  # They may be the only sign of why.
            self.failures += other.failures
        else:
            self.uncounted_failures += other.failures

    def merge(self, other: RequestStatistics, is_simultaneous: bool) -> None:
        """Add another process's share of the same window or, if it is not simultaneous, a later window."""
        for name, distribution in self.times.items():
            distribution.merge(other.times[name])
        self.counts += other.counts
        for turn, totals in other.turns.items():
            self.turns[turn].merge(totals)
        self.failures += other.failures
        self.uncounted_failures += other.uncounted_failures
        self.failure_details = other.failure_details | self.failure_details
        self.records += other.records
        self.prompts_used = max(self.prompts_used, other.prompts_used)
        self.queue_growth += other.queue_growth
        if not is_simultaneous:
            self.duration += other.duration
        elif other.weight:
            self.weight += other.weight
            self.duration += (other.duration - self.duration) * other.weight / self.weight
        else:
            self.duration = max(self.duration, other.duration)
        self.began = min(self.began, other.began)
        self.ended = max(self.ended, other.ended)
        self.busy = max(self.busy, other.busy)
        if self.reuses_connections is None:
            self.reuses_connections = other.reuses_connections

    def latencies(self) -> dict[str, Metric]:
        return {name: distribution.metric(name) for name, distribution in self.times.items() if len(distribution)}

    def totals(self, has_goodput: bool) -> dict[str, float | None]:
        """Return the totals from which a point's throughputs are worked out."""
        return {
            "duration": self.duration,
            "completed": self.counts["completed"],
            "failed": self.failures.total(),
            "good": self.counts["good"] if has_goodput else None,
            "busy": self.counts["open_ns"] / 1e9,
            "input_tokens": self.counts["input_tokens"],
            "output_tokens": self.counts["output_tokens"],
        }
