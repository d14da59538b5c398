"""Compares figures that come from separate runs.

Nothing cancels what the machine did between two runs, and more samples within a run do not shrink it. So a run
counts as a single observation. It is as uncertain as its own processes or samples are scattered, and never less
uncertain than a floor. `benchmarks/separate_runs.py` measures the false alarms that this leaves.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev
from typing import Any, Literal, NamedTuple

from abreast.results import statistics
from abreast.results.metrics import SIGNS, spec_of
from abreast.results.row import Metric, new_metric
from abreast.results.statistics import VerdictCriteria

Statistic = Literal["mean", "value", "median"]
_STATISTICS: tuple[Statistic, ...] = ("mean", "value", "median")  # in order of preference

# The least standard deviation of a ratio's logarithm.
_MIN_DEVIATION = 0.03  # for runs that have several processes each
_MIN_SINGLE_PROCESS_DEVIATION = 0.05  # for a run of one process, whose bias cannot be seen

_NORMAL = NormalDist()
_TAIL = 0.025  # on each side of a 95% interval
_DEVIATIONS_PER_MARGIN = 2  # half of a 95% interval is about two standard deviations
_DEVIATIONS_PER_IQR = 1.35  # the interquartile range of a normal distribution
_MAX_RATIO = 1e30  # Only a damaged file gives more. This limit and the next keep `math.exp` from overflowing.
_MAX_MARGIN = 100


class _Level(NamedTuple):
    """One side's figure. `error` and `scatter` are standard deviations of its logarithm."""

    figure: float
    error: float | None  # from its finite number of samples; None for a single number
    scatter: float  # how far the run as a whole may be off
    is_replicated: bool  # it comes from several processes or runs


def without_comparison(metric: Metric) -> Metric:
    """Return a copy of a metric that has no ratio, interval or verdict."""
    return {**metric, "ratio": None, "interval": None, "verdict": None}


def pooled(repeats: Sequence[Metric], statistic: Statistic) -> Metric:
    """Return one metric that stands for all the runs of a case."""
    if len(repeats) == 1:
        return without_comparison(repeats[0])
    level = _pooled_level(repeats, statistic, is_timing=False)
    figures: dict[str, Any] = {statistic: level.figure, "runs": len(repeats)}
    return new_metric("value", unit=repeats[0]["unit"], better=repeats[0]["better"], **figures)


def common_statistic(metrics: Sequence[Metric]) -> Statistic | None:
    """Return a statistic that all the metrics have in the same unit, so that a mean never meets a median."""
    if len({metric["unit"] for metric in metrics}) > 1:
        return None
    return next((name for name in _STATISTICS if all(name in metric for metric in metrics)), None)


def compare(
    name: str,
    base: Sequence[Metric],
    head: Sequence[Metric],
    statistic: Statistic,
    question: VerdictCriteria,
    known_drift: float | None,
    slack: float = 0.0,
) -> Metric:
    """Return the head's metric with its ratio, interval and verdict.

    `known_drift` is the most by which runs of identical code differ, if the user gave it. `slack` is the logarithm of
    the largest ratio that other known differences, such as longer prompts, can cause.
    """
    metric = pooled(head, statistic)
    metric["verdict"] = "inconclusive"
    old = _pooled_level(base, statistic, is_timing=name == "time")
    new = _pooled_level(head, statistic, is_timing=name == "time")
    if not (old.figure > 0 and 1 / _MAX_RATIO < new.figure / old.figure < _MAX_RATIO):
        return metric
    metric["ratio"] = new.figure / old.figure
    deviation = _deviation(old, new, is_size=metric["unit"] == "B", is_drift_known=known_drift is not None)
    if deviation is None:
        return metric

    change = math.log(new.figure / old.figure)
    allowance = slack + math.log1p(known_drift or 0) + math.log1p(spec_of(name).floor / min(old.figure, new.figure))
    margin = min(allowance + _NORMAL.inv_cdf(1 - _TAIL) * deviation, _MAX_MARGIN)
    metric["interval"] = [math.exp(change - margin), math.exp(change + margin)]
    is_significant = abs(change) > allowance + _NORMAL.inv_cdf(1 - question.risk / 2) * deviation
    if question.low <= change - margin and change + margin <= question.high:
        metric["verdict"] = "same"
    elif is_significant and not question.low <= change <= question.high:
        metric["verdict"] = "worse" if SIGNS[metric["better"]] * change > 0 else "better"
    return metric


def _deviation(old: _Level, new: _Level, is_size: bool, is_drift_known: bool) -> float | None:
    """Return the standard deviation of the ratio's logarithm, or None if the runs give nothing to estimate it from."""
    sampling_error = math.hypot(old.error or 0, new.error or 0)
    if is_drift_known:
        return sampling_error
    if is_size:  # A size does not depend on how busy the machine was, so a single reading is enough.
        floor = _MIN_DEVIATION
    elif old.error is None or new.error is None:
        return None
    elif old.is_replicated and new.is_replicated:
        floor = _MIN_DEVIATION
    else:
        floor = _MIN_SINGLE_PROCESS_DEVIATION
    return math.hypot(sampling_error, old.scatter, new.scatter, floor)


def _pooled_level(repeats: Sequence[Metric], statistic: Statistic, is_timing: bool) -> _Level:
    levels = [_run_level(metric, statistic, is_timing) for metric in repeats]
    if len(levels) == 1 or min(level.figure for level in levels) <= 0:
        return levels[0]._replace(figure=fmean(level.figure for level in levels))
    # Repeated runs show the drift itself. Student's t allows for estimating it from so few.
    logarithms = [math.log(level.figure) for level in levels]
    scatter = stdev(logarithms)
    margin = scatter / math.sqrt(len(levels)) * statistics.t_critical_value(len(levels) - 1, _TAIL)
    return _Level(math.exp(fmean(logarithms)), margin / _DEVIATIONS_PER_MARGIN, scatter, is_replicated=True)


def _run_level(metric: Metric, statistic: Statistic, is_timing: bool) -> _Level:
    """Return the level of a single run, from whichever statistics its file has."""
    figure = metric[statistic]
    if figure <= 0:
        return _Level(figure, None, 0.0, is_replicated=False)
    count = metric.get("calls", 1)
    median = metric.get("median") or figure
    spread = error = None
    if "stdev" in metric and count > 1:
        spread = metric["stdev"] / figure
        error = spread / math.sqrt(count)
    if "p25" in metric and "p75" in metric and count > 1:
        spread = (metric["p75"] - metric["p25"]) / _DEVIATIONS_PER_IQR / median
        if error is None:
            error = spread / math.sqrt(count)

    scatter = 0.0  # A server's latencies vary by nature, so their spread says nothing about the machine.
    if is_timing:
        outlier_effect = math.log(figure / median) if median > 0 else 0  # which the machine may have caused
        scatter = math.hypot(spread or 0, outlier_effect)

    interval = metric.get("mean_interval")
    processes = metric.get("processes", 1)
    if not interval or processes < 2 or interval[0] <= 0:
        return _Level(figure, error, scatter, is_replicated=False)
    margin = math.log(interval[1] / interval[0]) / 2
    tail = metric.get("interval_tail", statistics.INTERVAL_TAIL)
    process_scatter = margin * math.sqrt(processes) / statistics.t_critical_value(processes - 1, tail)
    return _Level(figure, margin / _DEVIATIONS_PER_MARGIN, max(scatter, process_scatter), is_replicated=True)
