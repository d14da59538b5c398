"""Finds the steps in a series of figures from separate runs.

A least-squares segmentation proposes positions. A position is kept if the runs just before it surely differ from those
just after it, so that no outlier, slow creep or wandering noise is blamed on a commit. `tuning.py` explains the
constants.
"""

import functools
import itertools
import logging
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from abreast.commands.history import tuning
from abreast.results import statistics

logger = logging.getLogger(__name__)

Series = NDArray[np.float64]

_ENDS_PER_BLOCK = 32  # so that a block's arrays stay in the processor's cache
_STDEVS_PER_MAD = 1.4826  # for normal noise, whose median absolute deviation is 0.6745 standard deviations
_INTERVAL_TAIL = 0.025  # on each side of a 95% interval
_ALMOST_A_STEP = 0.99  # the strength of a large change that is no step, so that weaker neighbours are dropped first


class ChangePoint(NamedTuple):
    """A step. Its positions are those of the first run after it."""

    position: int
    earliest: int  # and `latest`: the range of plausible positions
    latest: int
    before: float
    after: float
    interval: list[float]  # of after / before


class _Candidate(NamedTuple):
    strength: float  # its size over the smallest size that would count, so a step has 1 or more
    step: ChangePoint | None


def find(values: Series, threshold: float, risk: float) -> list[ChangePoint]:
    """Return the steps that are larger than `threshold`, with at most this `risk` of a false alarm in the series.

    A series with a figure of zero or less has no ratios, and so no steps.
    """
    if len(values) < 2 * tuning.MIN_LEVEL_RUNS or values.min() <= 0 or values.max() <= values.min() * (1 + threshold):
        return []
    test = _StepTest(np.log(values), threshold, risk)
    bounds = [0, *_propose_positions(test.clipped, test.noise), len(values)]
    while True:
        candidates = [test.examine(*bounds[index : index + 3]) for index in range(len(bounds) - 2)]
        rejected = _weakest(candidates) or _duplicates(candidates)
        if not rejected:
            return [candidate.step for candidate in candidates if candidate.step]
        for index in reversed(rejected):
            del bounds[index + 1]


def _weakest(candidates: list[_Candidate]) -> list[int]:
    """Return the indexes of the candidates that are no steps, and are no stronger than their neighbours.

    The other weak ones get another chance, because dropping a candidate gives its neighbours more runs.
    """
    weakest = []
    for index, candidate in enumerate(candidates):
        neighbours = candidates[max(0, index - 1) : index + 2]
        if candidate.strength < 1 and candidate.strength <= min(neighbour.strength for neighbour in neighbours):
            weakest.append(index)
    return weakest


def _duplicates(candidates: list[_Candidate]) -> list[int]:
    """Return the index of the weaker of the first two neighbours that have found the same step, if there are any.

    A search in blocks can propose both ends of the block that a large step lies inside.
    """
    for index, (first, second) in enumerate(itertools.pairwise(candidates)):
        if first.step and second.step and second.step.position - first.step.position < tuning.MIN_LEVEL_RUNS:
            return [index if first.strength < second.strength else index + 1]
    return []


def _scatter(values: Series) -> float:
    """Return a standard deviation from the differences between neighbours, which a few steps do not change."""
    return _STDEVS_PER_MAD * float(np.median(np.abs(np.diff(values)))) / math.sqrt(2)


def _running_median(values: Series) -> Series:
    half = tuning.MEDIAN_WINDOW // 2
    mirrored = np.concatenate([values[half:0:-1], values, values[-2 : -2 - half : -1]])
    return np.sort(np.lib.stride_tricks.sliding_window_view(mirrored, tuning.MEDIAN_WINDOW))[:, half]


def _block_means(values: Series, size: int) -> Series:
    """Return the mean of each whole block of `size` values."""
    means: Series = values[: len(values) // size * size].reshape(-1, size).mean(axis=1)
    return means


def _noise(values: Series) -> float:
    """Return the standard deviation that independent runs would need to scatter as much as these do."""
    sizes = [size for size in tuning.NOISE_BLOCK_SIZES if len(values) >= tuning.MIN_NOISE_BLOCKS * size]
    from_blocks = [_scatter(_block_means(values, size)) * math.sqrt(size) for size in sizes]
    return max(tuning.MIN_NOISE, _scatter(values), *from_blocks)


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


def _propose_positions(values: Series, noise: float) -> list[int]:
    """Return where steps may be. The latest runs are searched one by one, and a longer series also in blocks."""
    penalty = tuning.CUT_PENALTY * math.log(len(values))

    def search(points: Series, shortest: int, deviation: float) -> list[int]:
        return segment((points - points.mean()) / deviation, shortest, penalty)

    start = max(0, len(values) - tuning.MAX_POINTS)
    positions = [start + cut for cut in search(values[start:], tuning.MIN_LEVEL_RUNS, noise)]
    if start:
        size = math.ceil(len(values) / tuning.MAX_POINTS)
        cuts = search(_block_means(values, size), tuning.MIN_LEVEL_BLOCKS, noise / math.sqrt(size))
        positions += [size * cut for cut in cuts]
    kept = [0]
    for position in sorted(positions):
        if min(position - kept[-1], len(values) - position) >= tuning.MIN_LEVEL_RUNS:
            kept.append(position)
    return kept[1:]


class _StepTest:
    """Tests the proposed steps of one series. All values here are logarithms."""

    def __init__(self, values: Series, threshold: float, risk: float) -> None:
        median = _running_median(values)
        limit = tuning.OUTLIER_DEVIATIONS * _scatter(values)
        self.clipped = np.clip(values, median - limit, median + limit)
        self.noise = _noise(self.clipped)
        self._unclipped = values
        self._jumps = values - median
        self._threshold = threshold
        self._tail = risk / 2 / len(values)  # the risk in one direction at one position

    def examine(self, start: int, proposed: int, end: int) -> _Candidate:
        """Test for a step near a proposed position, between the neighbouring proposals at `start` and `end`."""
        first, stretch = start, self.clipped[start:end]
        reach = self._window_runs(start, proposed, end)
        start = max(start, proposed - reach)
        end = min(end, proposed + reach)
        position, earliest, latest = self._locate(start, proposed, end)
        before, after = self.clipped[start:position], self.clipped[position:end]
        if min(len(before), len(after)) < tuning.MIN_LEVEL_RUNS:
            return _Candidate(0.0, None)
        size = float(after.mean() - before.mean())
        error, freedom = self._standard_error(before, after)
        strength = abs(size) / max(
            math.log1p(self._threshold), error * statistics.t_critical_value(freedom, self._tail)
        )
        if strength >= 1 and _is_creep(before, after):
            logger.debug("The change at run %d is no step, because a slow creep fits it better.", position + 1)
            return _Candidate(_ALMOST_A_STEP, None)
        if strength >= 1 and self._may_be_outliers(start, position, end, size):
            logger.debug("The change at run %d is no step, because outliers can explain it.", position + 1)
            return _Candidate(_ALMOST_A_STEP, None)
        if strength >= 1 and self._may_be_wander(stretch, position - first):
            logger.debug("The change at run %d is no step, because noise that wanders can explain it.", position + 1)
            return _Candidate(_ALMOST_A_STEP, None)
        margin = error * statistics.t_critical_value(freedom, _INTERVAL_TAIL)
        interval = [math.exp(size - margin), math.exp(size + margin)]
        step = ChangePoint(position, earliest, latest, math.exp(before.mean()), math.exp(after.mean()), interval)
        return _Candidate(strength, step)

    def _window_runs(self, start: int, position: int, end: int) -> int:
        """Return how many runs to look at on each side of a position."""
        rough_size = abs(float(self.clipped[position:end].mean() - self.clipped[start:position].mean()))
        # With n runs on each side, the standard error of the step is noise * sqrt(2 / n).
        for_noise = 2 * (tuning.WINDOW_STANDARD_ERRORS * self.noise / max(rough_size, self._threshold)) ** 2
        for_blocks = len(self.clipped) // tuning.MAX_POINTS * tuning.WINDOW_BLOCKS
        return max(tuning.WINDOW_RUNS, for_blocks, math.ceil(for_noise))

    def _locate(self, start: int, proposed: int, end: int) -> tuple[int, int, int]:
        """Return the position that best divides a window into two levels, and the first and last plausible ones."""
        old_level = float(np.median(self.clipped[start:proposed]))
        new_level = float(np.median(self.clipped[proposed:end]))
        low, high = sorted((old_level, new_level))
        window = self.clipped[start:end].clip(low - self.noise, high + self.noise)
        squared_errors = np.cumsum((window - old_level) ** 2 - (window - new_level) ** 2)[:-1]
        plausible = np.flatnonzero(squared_errors <= squared_errors.min() + tuning.POSITION_TOLERANCE * self.noise**2)
        first = start + 1
        return first + int(squared_errors.argmin()), first + int(plausible[0]), first + int(plausible[-1])

    def _standard_error(self, before: Series, after: Series) -> tuple[float, int]:
        """Return the standard error of the difference between two means, and its degrees of freedom."""
        residuals = np.concatenate([before - before.mean(), after - after.mean()])
        freedom = len(residuals) - 2
        squares = float(residuals @ residuals)
        correlation = float(residuals[1:] @ residuals[:-1]) / (squares or 1)
        correlation += tuning.AUTOCORRELATION_BIAS / len(residuals)
        correlation = min(max(correlation, tuning.MIN_AUTOCORRELATION), tuning.MAX_AUTOCORRELATION)
        variance = max(self.noise**2, squares / freedom * (1 + correlation) / (1 - correlation))
        pooled_freedom = freedom + tuning.PRIOR_RUNS
        variance = (freedom * variance + tuning.PRIOR_RUNS * tuning.PRIOR_NOISE**2) / pooled_freedom
        return math.sqrt(variance * (1 / len(before) + 1 / len(after))), min(pooled_freedom, len(self.clipped))

    def _may_be_wander(self, values: Series, position: int) -> bool:
        """Return whether correlated noise alone fits the runs nearly as well as correlated noise with a step.

        A step that is fitted to a slow swing removes the very correlation that would show it to be one. So here each
        explanation chooses its own correlation, and their likelihoods are compared in the form of a t statistic.
        """
        without_step, with_step = _least_squares_with_correlation(values, position)
        freedom = len(values) - 2
        critical = tuning.WANDER_MARGIN * statistics.t_critical_value(freedom, self._tail)
        return freedom * (without_step - with_step) < critical**2 * with_step

    def _may_be_outliers(self, start: int, position: int, end: int, size: float) -> bool:
        """Return whether outliers are so common in the series that the shorter side may consist of them by chance."""
        from scipy.special import bdtrc

        if position - start <= end - position:
            shorter_side = self._unclipped[start:position]
            other_level = self.clipped[position:end].mean()
            jump = -size
        else:
            shorter_side = self._unclipped[position:end]
            other_level = self.clipped[start:position].mean()
            jump = size
        # A run counts as having jumped if it is more than halfway to the other level.
        jumped_runs = int(((shorter_side - other_level) / jump > 0.5).sum())
        outlier_rate = min(1.0, tuning.OUTLIER_RATE_MARGIN * (self._jumps / jump > 0.5).mean())
        return bool(bdtrc(jumped_runs - 1, len(shorter_side), outlier_rate) > self._tail)


def _least_squares_with_correlation(values: Series, position: int) -> tuple[float, float]:
    """Return the least squared errors of one level and of two, each at the correlation that suits it best.

    The noise is taken to be AR(1), and the Prais-Winsten transformation makes it independent.
    """
    correlations = np.array(tuning.WANDER_CORRELATIONS)[:, None]
    first_weight = np.sqrt(1 - correlations**2)

    def transformed(series: Series) -> Series:
        return np.hstack([first_weight * series[0], series[1:] - correlations * series[:-1]])

    def residuals(series: Series, predictor: Series) -> Series:
        slopes: Series = np.vecdot(series, predictor) / np.vecdot(predictor, predictor)
        return series - slopes[:, None] * predictor

    level = transformed(np.ones(len(values)))
    step = transformed(np.heaviside(np.arange(len(values)) - position, 1))
    around_one = residuals(transformed(values), level)
    around_two = residuals(around_one, residuals(step, level))
    jacobian = first_weight[:, 0] ** (-2 / len(values))  # With it, the least error is the greatest likelihood.
    one, two = (float((np.vecdot(errors, errors) * jacobian).min()) for errors in (around_one, around_two))
    return one, two


def _is_creep(before: Series, after: Series) -> bool:
    """Return whether a straight line fits the runs better than a step between `before` and `after` does."""
    values = np.concatenate([before, after])
    positions = np.arange(len(values))
    line = np.polyval(np.polyfit(positions, values, 1), positions)
    return bool(np.square(values - line).sum() < before.var() * len(before) + after.var() * len(after))
