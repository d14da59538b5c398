"""A case's samples, reduced to what a page can carry: their distribution, and some of them in time order."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from abreast.reporting import numbers
from abreast.reporting.layout import Report
from abreast.results.row import NO_VARIANT, Samples

_POINTS_PER_PAGE = 120_000  # More would make the page slow to open.
_MIN_POINTS_PER_ROW = 24
_MAX_POINTS_PER_ROW = 1500
_SLOWEST_ONE_IN = 10  # One in so many of a row's points is spent on its slowest samples.
_BINS = 40
_LOG_SPAN = 10  # The bins are logarithmic if the slowest time is more than so many times the fastest.
Array = np.ndarray[Any, np.dtype[Any]]


class SampleSeries(NamedTuple):
    """The samples of one variant."""

    name: str
    counts: list[int]  # of the kept samples in each bin
    total: int
    positions: list[int]  # of the drawn samples, in the order taken among all variants
    times: list[float]  # of the drawn samples
    discarded: list[int]  # the indices of those that are warm-up or disturbed


class SamplePlot(NamedTuple):
    """The samples of one case, as `page.js` draws them."""

    name: str
    unit: str
    low: float
    high: float
    logarithmic: bool
    taken: int
    series: list[SampleSeries]


def sample_plots(report: Report) -> Iterator[SamplePlot]:
    """Yield a plot for each case that has more than one sample."""
    by_row = {
        (samples.get("source"), samples["id"], samples["variant"]): samples
        for samples in report.run.samples
        if samples["seconds"]
    }
    max_points = min(max(_POINTS_PER_PAGE // max(len(by_row), 1), _MIN_POINTS_PER_ROW), _MAX_POINTS_PER_ROW)
    for group in report.groups:
        keys = [(row.get("source"), row["id"], row["variant"]) for row in group.rows]
        variants = [by_row[key] for key in keys if key in by_row]
        if sum(len(samples["seconds"]) for samples in variants) > 1:
            yield _plot(group.name, variants, max_points, alternated=not report.run.is_measured_apart)


def _plot(name: str, variants: list[Samples], max_points: int, alternated: bool) -> SamplePlot:
    times = [np.array(samples["seconds"], float) for samples in variants]
    is_kept = [_kept_mask(samples) for samples in variants]
    kept_times = [seconds[mask] if mask.any() else seconds for seconds, mask in zip(times, is_kept, strict=True)]
    ordered = np.sort(np.concatenate(kept_times))
    factor, unit = numbers.scale(ordered[len(ordered) // 2], "s")
    low, high = _with_some_width(float(ordered[0]), max(map(_right_edge, kept_times)))
    logarithmic = low > 0 and high > _LOG_SPAN * low
    edges = np.geomspace(low, high, _BINS + 1) if logarithmic else np.linspace(low, high, _BINS + 1)

    series = []
    for index, positions in enumerate(_positions(variants, alternated)):
        variant = variants[index]["variant"]
        drawn = _drawn_indices(times[index], max_points)
        series.append(
            SampleSeries(
                name="" if variant == NO_VARIANT and len(variants) == 1 else variant,
                counts=np.histogram(kept_times[index], edges)[0].tolist(),
                total=len(kept_times[index]),
                positions=positions[drawn].tolist(),
                times=np.round(times[index][drawn] / factor, 4).tolist(),
                discarded=np.flatnonzero(~is_kept[index][drawn]).tolist(),
            )
        )
    return SamplePlot(name, unit, low / factor, high / factor, logarithmic, sum(map(len, times)), series)


def _kept_mask(samples: Samples) -> Array:
    """Return which samples count. If every one after the warm-up was disturbed, those count."""
    mask = np.array([use == "kept" for use in samples["use"]])
    return mask if mask.any() else np.array([use != "warmup" for use in samples["use"]])


def _positions(variants: list[Samples], alternated: bool) -> list[Array]:
    """Return the position of each variant's samples in the order in which all were taken, from 1."""
    lengths = [len(samples["seconds"]) for samples in variants]
    positions = np.arange(1, sum(lengths) + 1)
    if alternated:
        order = np.lexsort([np.concatenate([samples[key] for samples in variants]) for key in ("round", "process")])
        positions[order] = positions.copy()
    return np.split(positions, np.cumsum(lengths)[:-1])


def _with_some_width(low: float, high: float) -> tuple[float, float]:
    """Widen a range by 1% at each end if it is nearly a single value, which could not be split into bins."""
    if high - low > abs(high) * 1e-3:
        return low, high
    return low - (abs(low) * 0.01 or 1e-9), high + (abs(high) * 0.01 or 1e-9)


def _right_edge(times: Array) -> float:
    """Return where the histogram ends. It cuts off a long tail, which would squeeze most samples into a few bins."""
    ordered = np.sort(times)
    p95, p99_5 = (ordered[math.ceil(share * (len(times) - 1))] for share in (0.95, 0.995))
    return float(min(p99_5, 2 * p95 - ordered[0]))


def _drawn_indices(times: Array, max_points: int) -> Array:
    """Return the indices of evenly spaced samples and of the slowest, which readers look for."""
    if len(times) <= max_points:
        return np.arange(len(times))
    slowest_count = max_points // _SLOWEST_ONE_IN
    slowest = np.argpartition(times, -slowest_count)[-slowest_count:]
    return np.union1d(np.linspace(0, len(times) - 1, max_points - slowest_count).astype(int), slowest)
