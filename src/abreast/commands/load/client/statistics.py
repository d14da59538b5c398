"""What a point's requests came to, in a space that does not grow with their number."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from abreast.commands.load import points
from abreast.results import summaries
from abreast.results.row import Metric, new_metric

_EXACT = 50_000  # values, past which percentiles come from the histogram
_STEP, _LEAST, _BUCKETS = math.log(1.001), 1e-6, 26_000
_PERCENTILES = {"median": 50, "p25": 25, "p75": 75, "p90": 90, "p95": 95, "p99": 99, "p999": 99.9}


class Distribution:
    """Of seconds. Its mean is exact, and its percentiles within 0.05%."""

    def __init__(self) -> None:
        self.values: list[float] = []
        self._buckets: Any = None
        self._count, self._sum, self._squares, self._least, self._most = 0, 0.0, 0.0, math.inf, 0.0

    def __len__(self) -> int:
        return self._count + len(self.values)

    def add(self, value: float) -> None:
        self.values.append(value)
        if len(self.values) > _EXACT:
            self._fold()

    def extend(self, values: Any, zeros: int = 0) -> None:
        if self._buckets is None and len(self) + len(values) + zeros <= _EXACT:
            self.values += [*values.tolist(), *[0.0] * zeros]
        else:
            self._fold(values, zeros)

    def _fold(self, more: Any = (), zeros: int = 0) -> None:
        values, self.values = np.concatenate([self.values, more]), []
        places = np.ceil(np.log(np.maximum(values, _LEAST) / _LEAST) / _STEP).astype(int).clip(0, _BUCKETS - 1)
        if self._buckets is None:
            self._buckets = np.zeros(_BUCKETS, np.int64)
        np.add.at(self._buckets, places, 1)
        self._buckets[0] += zeros
        self._count += len(values) + zeros
        self._sum += float(values.sum())
        self._squares += float(np.square(values).sum())
        self._least = float(values.min(initial=0.0 if zeros else self._least))
        self._most = float(values.max(initial=self._most))

    def merge(self, other: Distribution) -> None:
        self.extend(np.array(other.values))
        if other._buckets is not None:
            self._fold()
            self._buckets += other._buckets
            self._count, self._sum = self._count + other._count, self._sum + other._sum
            self._squares += other._squares
            self._least, self._most = min(self._least, other._least), max(self._most, other._most)

    def percentile(self, percent: float) -> float:
        if self._buckets is None:
            return float(np.percentile(self.values, percent))
        self._fold()
        place = int(np.searchsorted(np.cumsum(self._buckets), percent / 100 * self._count))
        return min(max(_LEAST * math.exp((place - 0.5) * _STEP) * bool(place), self._least), self._most)

    def metric(self) -> Metric:
        figures: dict[str, Any]
        if self._buckets is None:
            figures = {"mean": math.fsum(self.values) / len(self), **summaries.distribution(self.values)}
            figures["p999"] = self.percentile(99.9)
        else:
            self._fold()
            mean = self._sum / self._count
            figures = {"mean": mean, "min": self._least, "max": self._most}
            figures["stdev"] = math.sqrt(max(0.0, self._squares / self._count - mean**2))
            figures |= {name: self.percentile(percent) for name, percent in _PERCENTILES.items()}
        return new_metric("time", **figures, calls=len(self))


class RequestStatistics:
    def __init__(self) -> None:
        self.times = {name: Distribution() for name in (*points.LATENCIES, "first_answer", "send_delay", "read_delay")}
        self.counts: Counter[str] = Counter()
        self.failures: Counter[str] = Counter()
        self.details: dict[str, str] = {}  # the first of each cause
        self.began, self.ended = math.inf, -math.inf  # seconds on the wall clock
        self.paused = 0.0  # between windows that were merged
        self.busy = 0.0  # the largest share of its time that a process of the client worked
        self.drawn = 0  # every prompt that was sent has a lower number
        self.reuses: bool | None = None  # whether the server keeps connections open

    @property
    def duration(self) -> float:
        return max(0.0, self.ended - self.began - self.paused)

    def merge(self, other: RequestStatistics, at_once: bool) -> None:
        """`at_once`: it is another process's share of the same window, not a later window."""
        for name, own in self.times.items():
            own.merge(other.times[name])
        self.counts += other.counts
        self.failures += other.failures
        self.drawn = max(self.drawn, other.drawn)
        self.details = other.details | self.details
        if not at_once and self.began < self.ended < other.began < other.ended:
            self.paused += other.began - self.ended
        self.began, self.ended = min(self.began, other.began), max(self.ended, other.ended)
        self.busy, self.reuses = max(self.busy, other.busy), other.reuses if self.reuses is None else self.reuses

    def latencies(self) -> dict[str, Metric]:
        return {name: own.metric() for name, own in self.times.items() if len(own)}

    def totals(self, limits: Mapping[str, float]) -> dict[str, float | None]:
        """As `points.point` takes them."""
        counts = self.counts
        return {
            "duration": self.duration,
            "failed": self.failures.total(),
            "good": counts["good"] if limits else None,
            "busy": counts["open_ns"] / 1e9,
            **{name: counts[name] for name in ("completed", "input_tokens", "output_tokens")},
        }
