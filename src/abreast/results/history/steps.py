"""The steps in a series of figures from separate runs.

ruptures proposes places, by PELT. One is kept if the runs just before it surely differ from those just after, so
that neither an outlier nor a slow creep is put down to a commit.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from abreast.results import statistics

Series = NDArray[np.float64]

SHORTEST = 3
"""Runs that a level must last."""

_MOST_POINTS = 500  # for PELT, whose time grows with their square
_USUAL_SCATTER, _ITS_WEIGHT = 0.02, 4  # a few runs may agree by chance, so they are pooled with so many of these
_LEAST_MEMORY = 0.3  # the correlation of a run with the next
_NEAR = 30  # runs on each side, unless the noise calls for more


class Step(NamedTuple):
    place: int  # of the first run after it
    earliest: int
    latest: int
    before: float
    after: float
    interval: list[float]  # of their ratio


def find(values: Series, threshold: float, risk: float) -> list[Step]:
    """`risk` is of a false alarm in this series. Figures of zero or less have no ratios, and get no steps."""
    if len(values) < 2 * SHORTEST or values.min() <= 0 or values.max() <= values.min() * (1 + threshold):
        return []
    logarithms = _without_outliers(np.log(values))
    noise = _noise(logarithms)
    bounds = [0, *_proposals(logarithms, noise), len(values)]
    while True:
        judged = [_judge(logarithms, bounds[n : n + 3], noise, threshold, risk) for n in range(len(bounds) - 2)]
        weak = [n for n, (strength, _) in enumerate(judged) if strength < 1]
        if not weak:
            return [step for _, step in judged]
        # A neighbour may gain by a merge, so only the weakest around goes.
        for n in reversed(weak):
            if judged[n][0] <= min(strength for strength, _ in judged[max(0, n - 1) : n + 2]):
                del bounds[n + 1]


def _scatter(values: Series) -> float:
    """A standard deviation from the differences of neighbours, which a few steps do not change."""
    return 1.4826 * float(np.median(np.abs(np.diff(values)))) / math.sqrt(2)


def _without_outliers(values: Series) -> Series:
    padded = np.concatenate([values[2:0:-1], values, values[-2:-4:-1]])
    around = np.sort(np.lib.stride_tricks.sliding_window_view(padded, 5))[:, 2]
    reach = 3 * _scatter(values)
    return np.clip(values, around - reach, around + reach)


def _means(values: Series, size: int) -> Series:
    """Of whole blocks."""
    means: Series = values[: len(values) // size * size].reshape(-1, size).mean(axis=1)
    return means


def _noise(values: Series) -> float:
    """Of one run, if runs were independent. A machine's moods last, and show in the means of several."""
    sizes = [size for size in (1, 4, 16) if size == 1 or len(values) >= 16 * size]
    return max(1e-4, *(_scatter(_means(values, size)) * math.sqrt(size) for size in sizes))


def _proposals(values: Series, noise: float) -> list[int]:
    """The latest runs are searched one by one, and a longer history also in blocks."""
    from ruptures import KernelCPD

    def search(points: Series, least: int, spread: float) -> list[int]:
        penalty = 3 * math.log(len(values))
        scaled = (points - points.mean()) / spread
        return [int(place) for place in KernelCPD("linear", min_size=least).fit(scaled).predict(pen=penalty)[:-1]]

    start, size = max(0, len(values) - _MOST_POINTS), math.ceil(len(values) / _MOST_POINTS)
    places = [start + place for place in search(values[start:], SHORTEST, noise)]
    if start:
        places += [size * place for place in search(_means(values, size), 2, noise / math.sqrt(size))]
    kept: list[int] = []
    for place in sorted(places):
        if place - (kept[-1] if kept else 0) >= SHORTEST and len(values) - place >= SHORTEST:
            kept.append(place)
    return kept


def _judge(values: Series, bounds: list[int], noise: float, threshold: float, risk: float) -> tuple[float, Step]:
    """The step, and its size over the least that would count."""
    start, place, end = bounds
    rough = abs(float(values[place:end].mean() - values[start:place].mean()))
    near = max(_NEAR, len(values) // _MOST_POINTS * 3, math.ceil(2 * (14 * noise / max(rough, threshold)) ** 2))
    start, end = max(start, place - near), min(end, place + near)
    old, new = float(np.median(values[start:place])), float(np.median(values[place:end]))
    window = values[start:end].clip(min(old, new) - noise, max(old, new) + noise)
    misfit = np.cumsum((window - old) ** 2 - (window - new) ** 2)[SHORTEST - 1 : len(window) - SHORTEST]
    likely = start + SHORTEST + np.flatnonzero(misfit <= misfit.min() + 8 * noise**2)
    place = start + SHORTEST + int(misfit.argmin())

    before, after = values[start:place], values[place:end]
    freedom = len(window) - 2
    rest = np.concatenate([before - before.mean(), after - after.mean()])
    variance = float(rest @ rest) / freedom
    memory = min(max(float(rest[1:] @ rest[:-1]) / (float(rest @ rest) or 1) + 4 / len(rest), _LEAST_MEMORY), 0.7)
    variance = max(noise**2, variance * (1 + memory) / (1 - memory))
    variance = (freedom * variance + _ITS_WEIGHT * _USUAL_SCATTER**2) / (freedom + _ITS_WEIGHT)
    error, size = math.sqrt(variance * (1 / len(before) + 1 / len(after))), float(after.mean() - before.mean())
    freedom = min(freedom + _ITS_WEIGHT, len(values))
    least = max(math.log1p(threshold), error * statistics.student(freedom, risk / 2 / len(values)))
    margin = error * statistics.student(freedom, 0.025)
    levels = math.exp(before.mean()), math.exp(after.mean())
    interval = [math.exp(size - margin), math.exp(size + margin)]
    return abs(size) / least, Step(place, int(likely[0]), int(likely[-1]), *levels, interval)
