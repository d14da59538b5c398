"""Turns the observations of a variant and of its baseline into the metrics of a row."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from abreast.results import statistics
from abreast.results.metrics import RATES
from abreast.results.row import Metric, new_metric
from abreast.results.statistics import Estimate, VerdictCriteria

ByProcess = Mapping[int, float]
_MIN_SECONDS = 1e-12  # Work that times itself may report zero, which has no logarithm.
_MAX_LOG_WIDTH = 200  # A wider interval of logarithms says nothing, and its ends could overflow.
_PERCENTILES = {"median": 50, "min": 0, "p25": 25, "p75": 75, "p90": 90, "p95": 95, "p99": 99, "max": 100}


def logarithms(times: ByProcess) -> dict[int, float]:
    return {process: math.log(max(seconds, _MIN_SECONDS)) for process, seconds in times.items()}


def paired_differences(baseline: ByProcess, candidate: ByProcess) -> list[float]:
    """Return the difference from the baseline in each pair of processes that has both values."""
    return [candidate[process] - value for process, value in baseline.items() if process in candidate]


def value_criteria(baseline: ByProcess, threshold: float, floor: float, risk: float) -> VerdictCriteria:
    """Return the criteria for plain differences. `floor` is the smallest one that can be measured."""
    band = max(threshold * abs(statistics.trimmed_mean(list(baseline.values()))), floor)
    return VerdictCriteria(-band, band, risk)


def _interval_from_logs(low: float, high: float) -> list[float] | None:
    return [math.exp(low), math.exp(high)] if high - low < _MAX_LOG_WIDTH else None


def time_metric(
    times: ByProcess,
    seconds: Sequence[float],
    calls: Sequence[int],
    baseline: ByProcess | None,
    estimate: Estimate | None,
) -> Metric:
    """Return the metric `time`.

    `times` holds each process's mean, and `seconds` the samples behind them, each the mean of so many `calls`.
    """
    level, low, high = statistics.interval(list(logarithms(times).values()))
    if baseline and estimate:
        # The paired estimate of the mean, from which the machine's drift cancels as it does from the ratio.
        shift = statistics.trimmed_mean(list(logarithms(baseline).values())) + estimate.center - level
        level, low, high = level + shift, low + shift, high + shift
    metric = new_metric("time", mean=math.exp(level), **distribution(seconds), calls=sum(calls), processes=len(times))
    metric["mean_interval"] = _interval_from_logs(low, high)
    metric["modes"] = _two_speeds(times)
    if estimate:
        metric["ratio"] = math.exp(estimate.center)
        metric["verdict"] = estimate.verdict
        metric["interval"] = _interval_from_logs(estimate.low, estimate.high)
    return metric


def _two_speeds(times: ByProcess) -> list[float] | None:
    """Return the fast and the slow time, if the processes have two speeds. A single process is only an outlier."""
    modes = statistics.modes(list(times.values()))
    if modes is None or min(map(len, modes)) < 2:
        return None
    return [statistics.trimmed_mean(mode) for mode in modes]


def distribution(values: ArrayLike) -> dict[str, Any]:
    """Return the percentiles and the standard deviation, by their names in a Metric."""
    array = np.asarray(values, float)
    percentiles = dict(zip(_PERCENTILES, np.percentile(array, list(_PERCENTILES.values())).tolist(), strict=True))
    return percentiles | {"stdev": float(np.std(array, ddof=array.size > 1))}


def value_metric(
    name: str, unit: str, values: ByProcess, baseline: ByProcess | None, estimate: Estimate | None
) -> Metric:
    """Return a metric that each process gives once. A baseline of zero or less gives a verdict but no ratio."""
    value = statistics.trimmed_mean(list(values.values()))
    ratio = interval = None
    if baseline and estimate and (level := statistics.trimmed_mean(list(baseline.values()))) > 0:
        ratio = value / level
        if math.isfinite(margin := (estimate.high - estimate.center) / level):
            interval = [max(ratio - margin, min(ratio, 0.0)), ratio + margin]
    verdict = estimate.verdict if estimate else None
    return new_metric(name, unit=unit, value=value) | {"ratio": ratio, "interval": interval, "verdict": verdict}


def rate_metrics(time: Metric, counts: Mapping[str, float], baseline: Mapping[str, float]) -> dict[str, Metric]:
    """Return the rates, such as items per second. They restate the time, so they get no verdict."""
    rates = {}
    for count, amount in counts.items():
        name, per = RATES[count]
        ratio = interval = None
        if time["ratio"] and baseline.get(count):
            work_ratio = amount / baseline[count]
            ratio = work_ratio / time["ratio"]
            interval = [work_ratio / end for end in reversed(time["interval"])] if time["interval"] else None
        value = amount / per / time["mean"]
        rates[name] = new_metric(name, value=value) | {"ratio": ratio, "interval": interval}
    return rates
