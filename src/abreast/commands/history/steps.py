"""The steps in a series of figures from separate runs.

A least-squares segmentation proposes places. One is kept if the runs just before it surely differ from those just
after, so that neither an outlier nor a slow creep is put down to a commit.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from abreast.results import statistics

Series = NDArray[np.float64]

SHORTEST = 3
"""Runs that a level must last."""

_MOST_POINTS = 500  # for `segment`, whose time and memory grow with their square
_ENDS_PER_BLOCK = 32  # so that a block's arrays stay in the processor's cache
_USUAL_SCATTER, _ITS_WEIGHT = 0.02, 4  # a few runs may agree by chance, so they are pooled with so many of these
_LEAST_MEMORY = 0.3  # the correlation of a run with the next
_NEAR = 30  # runs on each side, unless the noise calls for more


class ChangePoint(NamedTuple):
    place: int  # of the first run after it
    earliest: int
    latest: int
    before: float
    after: float
    interval: list[float]  # of their ratio


def find(values: Series, threshold: float, risk: float) -> list[ChangePoint]:
    """`risk` is of a false alarm in this series. Figures of zero or less have no ratios, and get no steps."""
    if len(values) < 2 * SHORTEST or values.min() <= 0 or values.max() <= values.min() * (1 + threshold):
        return []
    around = _running_median(raw := np.log(values))
    reach = 3 * _scatter(raw)
    clipped = np.clip(raw, around - reach, around + reach)
    series = _Judge(clipped, raw, raw - around, _noise(clipped), threshold, risk / 2 / len(values))
    bounds = [0, *_proposals(clipped, series.noise), len(values)]
    while True:
        judged = [series.step(*bounds[n : n + 3]) for n in range(len(bounds) - 2)]
        weak = [n for n, (strength, _) in enumerate(judged) if strength < 1]
        if not weak:
            return [step for _, step in judged if step]
        # A neighbour may gain by a merge, so only the weakest around goes.
        for n in reversed(weak):
            if judged[n][0] <= min(strength for strength, _ in judged[max(0, n - 1) : n + 2]):
                del bounds[n + 1]


def _scatter(values: Series) -> float:
    """A standard deviation from the differences of neighbours, which a few steps do not change."""
    return 1.4826 * float(np.median(np.abs(np.diff(values)))) / math.sqrt(2)


def _running_median(values: Series) -> Series:
    padded = np.concatenate([values[2:0:-1], values, values[-2:-4:-1]])
    return np.sort(np.lib.stride_tricks.sliding_window_view(padded, 5))[:, 2]


def _means(values: Series, size: int) -> Series:
    """Of whole blocks."""
    means: Series = values[: len(values) // size * size].reshape(-1, size).mean(axis=1)
    return means


def _noise(values: Series) -> float:
    """Of one run, if runs were independent. A machine's moods last, and show in the means of several."""
    sizes = [size for size in (1, 4, 16) if size == 1 or len(values) >= 16 * size]
    return max(1e-4, *(_scatter(_means(values, size)) * math.sqrt(size) for size in sizes))


def segment(points: Series, shortest: int, penalty: float) -> list[int]:
    """Return the cuts that minimize the squared error around the segments' means, plus `penalty` for each cut.

    This is the exact optimum, which PELT also finds. PELT loops over single points, which is slow in Python, so this
    takes a block of segment ends at a time and improves them together until none changes.
    """
    sums = np.concatenate([[0.0], np.cumsum(points)])
    weights, barriers = _segment_tables(len(sums), shortest)
    # Costs leave out the points' sum of squares, which is the same for all cuts. That leaves -sum² / length a segment.
    best = sums**2 * weights[:, 0] + barriers[:, 0]  # for each end, the lowest cost of the points before it
    last_cut = np.zeros(len(sums), int)
    for first in range(0, len(sums), _ENDS_PER_BLOCK):
        stop = first + _ENDS_PER_BLOCK
        ends = slice(first, stop)
        costs = np.subtract.outer(sums[ends], sums[:stop]) ** 2 * weights[ends, :stop] + barriers[ends, :stop]
        while True:
            totals = costs + (best[:stop] + penalty)
            lowest = totals.min(axis=1)
            improved = lowest < best[ends]
            if not improved.any():
                break
            best[ends][improved] = lowest[improved]
            last_cut[ends][improved] = totals.argmin(axis=1)[improved]
    cuts = [len(points)]
    while cut := int(last_cut[cuts[-1]]):
        cuts.append(cut)
    return cuts[:0:-1]


@functools.lru_cache(maxsize=2)  # a long series is searched in two sizes
def _segment_tables(size: int, shortest: int) -> tuple[Series, Series]:
    """Return, for each end and start, -1 / length, and a cost that is infinite if the segment is too short."""
    lengths = np.subtract.outer(np.arange(size), np.arange(size))
    return -1 / np.maximum(lengths, 1), np.where(lengths < shortest, np.inf, 0.0)


def _proposals(values: Series, noise: float) -> list[int]:
    """The latest runs are searched one by one, and a longer history also in blocks."""

    def search(points: Series, least: int, spread: float) -> list[int]:
        penalty = 3 * math.log(len(values))
        scaled = (points - points.mean()) / spread
        return segment(scaled, least, penalty)

    start, size = max(0, len(values) - _MOST_POINTS), math.ceil(len(values) / _MOST_POINTS)
    places = [start + place for place in search(values[start:], SHORTEST, noise)]
    if start:
        places += [size * place for place in search(_means(values, size), 2, noise / math.sqrt(size))]
    kept: list[int] = []
    for place in sorted(places):
        if place - (kept[-1] if kept else 0) >= SHORTEST and len(values) - place >= SHORTEST:
            kept.append(place)
    return kept


class _Judge(NamedTuple):
    """Of one series' logarithms."""

    values: Series  # with outliers clipped
    raw: Series
    jumps: Series  # of each run from those around it
    noise: float
    threshold: float
    tail: float  # the risk at one place

    def step(self, start: int, place: int, end: int) -> tuple[float, ChangePoint | None]:
        """The step near a place, with its size over the least that would count."""
        values, noise = self.values, self.noise
        rough = abs(float(values[place:end].mean() - values[start:place].mean()))
        near = max(
            _NEAR, len(values) // _MOST_POINTS * 3, math.ceil(2 * (14 * noise / max(rough, self.threshold)) ** 2)
        )
        start, end = max(start, place - near), min(end, place + near)
        old, new = float(np.median(values[start:place])), float(np.median(values[place:end]))
        window = values[start:end].clip(min(old, new) - noise, max(old, new) + noise)
        misfit = np.cumsum((window - old) ** 2 - (window - new) ** 2)[:-1]
        likely = start + 1 + np.flatnonzero(misfit <= misfit.min() + 8 * noise**2)
        place = start + 1 + int(misfit.argmin())
        before, after = values[start:place], values[place:end]
        if min(len(before), len(after)) < SHORTEST:
            return 0.0, None
        size, (error, freedom) = float(after.mean() - before.mean()), self._error(before, after)
        strength = abs(size) / max(math.log1p(self.threshold), error * statistics.student(freedom, self.tail))
        if strength >= 1 and (_is_creep(before, after) or self._may_be_outliers(start, place, end, size)):
            return 0.99, None
        margin = error * statistics.student(freedom, 0.025)
        interval = [math.exp(size - margin), math.exp(size + margin)]
        return strength, ChangePoint(
            place, int(likely[0]), int(likely[-1]), math.exp(before.mean()), math.exp(after.mean()), interval
        )

    def _error(self, before: Series, after: Series) -> tuple[float, int]:
        """Of the difference of their means, with its degrees of freedom."""
        rest = np.concatenate([before - before.mean(), after - after.mean()])
        freedom, squares = len(rest) - 2, float(rest @ rest)
        memory = min(max(float(rest[1:] @ rest[:-1]) / (squares or 1) + 4 / len(rest), _LEAST_MEMORY), 0.7)
        variance = max(self.noise**2, squares / freedom * (1 + memory) / (1 - memory))
        variance = (freedom * variance + _ITS_WEIGHT * _USUAL_SCATTER**2) / (freedom + _ITS_WEIGHT)
        return math.sqrt(variance * (1 / len(before) + 1 / len(after))), min(freedom + _ITS_WEIGHT, len(self.values))

    def _may_be_outliers(self, start: int, place: int, end: int, size: float) -> bool:
        """Whether single runs jump so far so often that the shorter side's could have met by chance."""
        from scipy.special import bdtrc

        sides = [
            (self.raw[start:place], -size, self.values[place:end]),
            (self.raw[place:end], size, self.values[start:place]),
        ]
        own, jump, other = min(sides, key=lambda side: len(side[0]))
        beyond = int(((own - other.mean()) / jump > 0.5).sum())
        return bool(bdtrc(beyond - 1, len(own), min(1.0, 1.3 * (self.jumps / jump > 0.5).mean())) > self.tail)


def _is_creep(before: Series, after: Series) -> bool:
    """Whether a straight line fits them better than a step."""
    both = np.concatenate([before, after])
    line = np.polyval(np.polyfit(places := np.arange(len(both)), both, 1), places)
    return bool(np.square(both - line).sum() < before.var() * len(before) + after.var() * len(after))
