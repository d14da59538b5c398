"""From one side's observations, and its baseline's, to the metrics of a row."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from abreast.results import statistics
from abreast.results.metrics import RATES
from abreast.results.row import Metric, new_metric
from abreast.results.statistics import Estimate, Question

ByProcess = Mapping[int, float]
_SHORTEST = 1e-12  # keeps the logarithm of self-timed work that reports zero finite
_PERCENTILES = {"median": 50, "min": 0, "p25": 25, "p75": 75, "p90": 90, "p95": 95, "p99": 99, "max": 100}


def logarithms(times: ByProcess) -> dict[int, float]:
    return {process: math.log(max(seconds, _SHORTEST)) for process, seconds in times.items()}


def paired(baseline: ByProcess, own: ByProcess) -> list[float]:
    return [own[process] - value for process, value in baseline.items() if process in own]


def value_question(baseline: ByProcess, threshold: float, floor: float, risk: float) -> Question:
    band = max(threshold * abs(statistics.center(list(baseline.values()))), floor)
    return Question(-band, band, risk)


def _exponentials(low: float, high: float) -> list[float] | None:
    return [math.exp(low), math.exp(high)] if high - low < 200 else None


def time_metric(
    times: ByProcess,
    seconds: Sequence[float],
    calls: Sequence[int],
    baseline: ByProcess | None,
    estimate: Estimate | None,
) -> Metric:
    """`times` holds each process's mean, and `seconds` the samples behind them, each the mean of `calls`."""
    level, low, high = statistics.interval(list(logarithms(times).values()))
    if baseline and estimate:
        # The paired estimate of the mean, from which the machine's drift cancels as it does from the ratio.
        shift = statistics.center(list(logarithms(baseline).values())) + estimate.center - level
        level, low, high = level + shift, low + shift, high + shift
    two = statistics.modes(list(times.values()))
    metric = new_metric("time", mean=math.exp(level), **distribution(seconds), calls=sum(calls), processes=len(times))
    metric["mean_interval"] = _exponentials(low, high)
    metric["modes"] = [statistics.center(mode) for mode in two] if two and min(map(len, two)) > 1 else None
    if estimate:
        metric["ratio"], metric["verdict"] = math.exp(estimate.center), estimate.verdict
        metric["interval"] = _exponentials(estimate.low, estimate.high)
    return metric


def distribution(values: ArrayLike) -> dict[str, Any]:
    """The percentiles and the standard deviation, by their names in a Metric."""
    array = np.asarray(values, float)
    found = dict(zip(_PERCENTILES, np.percentile(array, list(_PERCENTILES.values())).tolist(), strict=True))
    return found | {"stdev": float(np.std(array, ddof=array.size > 1))}


def value_metric(unit: str, values: ByProcess, baseline: ByProcess | None, estimate: Estimate | None) -> Metric:
    """A figure that each process gives once. A baseline of zero or less has a verdict but no ratio."""
    value = statistics.center(list(values.values()))
    ratio = interval = None
    if baseline and estimate and (level := statistics.center(list(baseline.values()))) > 0:
        ratio = value / level
        if math.isfinite(margin := (estimate.high - estimate.center) / level):
            interval = [max(ratio - margin, min(ratio, 0.0)), ratio + margin]
    verdict = estimate.verdict if estimate else None
    return Metric(unit=unit, better="lower", value=value, ratio=ratio, interval=interval, verdict=verdict)


def rate_metrics(time: Metric, counts: Mapping[str, float], baseline: Mapping[str, float]) -> dict[str, Metric]:
    """Work over total time. They restate the time, so they carry no verdict of their own."""
    rates = {}
    for count, amount in counts.items():
        name, per = RATES[count]
        ratio = interval = None
        if time["ratio"] and baseline.get(count):
            more = amount / baseline[count]
            ratio = more / time["ratio"]
            interval = [more / end for end in reversed(time["interval"])] if time["interval"] else None
        value = amount / per / time["mean"]
        rates[name] = new_metric(name, value=value) | {"ratio": ratio, "interval": interval}
    return rates
