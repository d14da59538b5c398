"""A case's samples, reduced to what a page can carry: their distribution, and some of them in time order."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from abreast.reporting import numbers
from abreast.reporting.layout import Group, Report
from abreast.results.row import NO_VARIANT, Samples

_POINTS = 120_000  # for a page, however many cases it has
_BINS = 40
Array = np.ndarray[Any, np.dtype[Any]]


class SampleSeries(NamedTuple):
    name: str
    counts: list[int]  # of the samples that count, in each bin
    total: int
    places: list[int]  # in the order taken, among all lanes
    times: list[float]
    aside: list[int]  # which of those are warm-up or disturbed


class Plots(NamedTuple):
    name: str
    unit: str
    low: float
    high: float
    logarithmic: bool
    taken: int
    lanes: list[SampleSeries]


def plots(said: Report) -> Iterator[tuple[Group, Plots]]:
    by_row = {(own.get("source"), own["id"], own["variant"]): own for own in said.run.samples if own["seconds"]}
    most = min(max(_POINTS // max(len(by_row), 1), 24), 1500)
    for group in said.groups:
        lanes = [own for row in group.rows if (own := by_row.get((row.get("source"), row["id"], row["variant"])))]
        if sum(len(own["seconds"]) for own in lanes) > 1:
            yield group, _plots(group.name, lanes, most, not said.run.is_measured_apart)


def _plots(name: str, lanes: list[Samples], most: int, alternated: bool) -> Plots:
    times = [np.array(lane["seconds"], float) for lane in lanes]
    kept = [np.array([use == "kept" for use in lane["use"]]) for lane in lanes]
    kept = [
        mask if mask.any() else np.array([use != "warmup" for use in lane["use"]])
        for mask, lane in zip(kept, lanes, strict=True)
    ]
    counted = [own[mask] if mask.any() else own for own, mask in zip(times, kept, strict=True)]
    ordered = np.sort(np.concatenate(counted))
    factor, unit = numbers.scale(ordered[len(ordered) // 2], "s")
    low, high = float(ordered[0]), max(map(_right_edge, counted))
    if high - low <= abs(high) * 1e-3:
        low, high = low - (abs(low) * 0.01 or 1e-9), high + (abs(high) * 0.01 or 1e-9)
    logarithmic = low > 0 and high > 10 * low
    edges = np.geomspace(low, high, _BINS + 1) if logarithmic else np.linspace(low, high, _BINS + 1)

    places = np.arange(sum(map(len, times)))
    if alternated:
        order = np.lexsort([np.concatenate([lane[key] for lane in lanes]) for key in ("round", "process")])
        places[order] = places.copy()
    made = []
    for place, own in enumerate(np.split(places + 1, np.cumsum(list(map(len, times)))[:-1])):
        chosen = _chosen(times[place], most)
        made.append(
            SampleSeries(
                "" if lanes[place]["variant"] == NO_VARIANT and len(lanes) == 1 else lanes[place]["variant"],
                np.histogram(counted[place], edges)[0].tolist(),
                len(counted[place]),
                own[chosen].tolist(),
                np.round(times[place][chosen] / factor, 4).tolist(),
                np.flatnonzero(~kept[place][chosen]).tolist(),
            )
        )
    return Plots(name, unit, low / factor, high / factor, logarithmic, len(places), made)


def _right_edge(times: Array) -> float:
    """A long tail would squeeze the bulk into a few bins."""
    ordered = np.sort(times)
    bulk, tail = (ordered[math.ceil(share * (len(times) - 1))] for share in (0.95, 0.995))
    return float(min(tail, 2 * bulk - ordered[0]))


def _chosen(times: Array, most: int) -> Array:
    """Evenly spaced samples, and the slowest, which are what one looks for."""
    if len(times) <= most:
        return np.arange(len(times))
    slowest = np.argpartition(times, -(most // 10))[-(most // 10) :]
    return np.union1d(np.linspace(0, len(times) - 1, most - most // 10).astype(int), slowest)
