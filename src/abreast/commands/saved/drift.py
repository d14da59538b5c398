"""The comparison of figures that were measured apart.

Nothing cancels what the machine did between two runs, and more samples within a run do not shrink it. So a run
counts as a single observation, as uncertain as its own processes or samples are scattered, and never less so than
a floor. `benchmarks/separate_runs.py` measures the false alarms that this leaves.
"""

import math
import statistics as plain
from collections.abc import Sequence
from typing import Any, NamedTuple

from abreast.results import statistics
from abreast.results.metrics import MEMORY_FLOOR
from abreast.results.row import Metric, new_metric
from abreast.results.statistics import Question, Verdict

_FLOOR = 0.03  # the standard deviation of the logarithm of a ratio, for runs of several processes each
_LONE_FLOOR = 0.05  # with one process, whose own bias is unseen
_STATISTICS = ("mean", "value", "median")
_NORMAL = plain.NormalDist()


class Level(NamedTuple):
    """A side's figure. The rest are standard deviations of its logarithm."""

    figure: float
    error: float | None  # from its finite number of samples; None for a bare number
    scatter: float  # how far the run as a whole may be off
    replicated: bool


def pooled(repeats: Sequence[Metric], statistic: str) -> Metric:
    """The metric of a case that was run several times."""
    if len(repeats) == 1:
        return {**repeats[0], "ratio": None, "interval": None, "verdict": None}
    level = _level(repeats, statistic, False)
    figures: dict[str, Any] = {statistic: level.figure, "runs": len(repeats)}
    return new_metric("value", unit=repeats[0]["unit"], better=repeats[0]["better"], **figures)


def common_statistic(metrics: Sequence[Metric]) -> str | None:
    """Like is compared with like: never a mean with a median, nor one unit with another."""
    if len({metric["unit"] for metric in metrics}) > 1:
        return None
    return next((name for name in _STATISTICS if all(name in metric for metric in metrics)), None)


def compare(
    name: str,
    base: Sequence[Metric],
    head: Sequence[Metric],
    statistic: str,
    question: Question,
    drift: float | None,
    slack: float = 0.0,
) -> Metric:
    """The head's metric with its ratio. `drift`, where the user knows it, bounds what runs of the same code do.

    `slack` is the logarithm of the most that other known differences can do.
    """
    metric = pooled(head, statistic)
    old, new = (_level(side, statistic, name == "time") for side in (base, head))
    metric["verdict"] = "inconclusive"
    if not (old.figure > 0 and 1e-30 < new.figure / old.figure < 1e30):
        return metric
    metric["ratio"] = new.figure / old.figure
    bound = slack + math.log1p(drift or 0)
    if is_size := metric["unit"] == "B":  # which does not depend on how busy the machine was
        bound += math.log1p(MEMORY_FLOOR / min(old.figure, new.figure)) if name == "peak_memory" else 0.0
    deviation = math.hypot(old.error or 0, new.error or 0)
    if drift is None:
        if not is_size and None in (old.error, new.error):
            return metric
        floor = _FLOOR if is_size or (old.replicated and new.replicated) else _LONE_FLOOR
        deviation = math.hypot(deviation, old.scatter, new.scatter, floor)
    change = math.log(new.figure / old.figure)
    margin = min(bound + _NORMAL.inv_cdf(0.975) * deviation, 100)
    metric["interval"] = [math.exp(change - margin), math.exp(change + margin)]
    sure = abs(change) > bound + _NORMAL.inv_cdf(1 - question.risk / 2) * deviation
    if question.low <= change - margin and change + margin <= question.high:
        metric["verdict"] = "same"
    elif sure and not question.low <= change <= question.high:
        verdict: Verdict = "worse" if (change > 0) == (metric["better"] == "lower") else "better"
        metric["verdict"] = verdict
    return metric


def _level(repeats: Sequence[Metric], statistic: str, is_timing: bool) -> Level:
    each = [_one_level(metric, statistic, is_timing) for metric in repeats]
    if len(each) == 1 or min(level.figure for level in each) <= 0:
        return each[0]._replace(figure=plain.fmean(level.figure for level in each))
    # Repeated runs show the drift itself. Student's t pays for knowing it from so few.
    logarithms = [math.log(level.figure) for level in each]
    scatter = plain.stdev(logarithms)
    error = scatter / math.sqrt(len(each)) * statistics.student(len(each) - 1, 0.025) / 2
    return Level(math.exp(plain.fmean(logarithms)), error, scatter, True)


def _one_level(metric: Metric, statistic: str, is_timing: bool) -> Level:
    figure: float = metric[statistic]  # type: ignore[literal-required]
    if figure <= 0:
        return Level(figure, None, 0.0, False)
    count, median = metric.get("calls", 1), metric.get("median", figure) or figure
    spread = error = None
    if "stdev" in metric and count > 1:
        spread = metric["stdev"] / figure
        error = spread / math.sqrt(count)
    if "p25" in metric and "p75" in metric and count > 1:
        spread = (metric["p75"] - metric["p25"]) / 1.35 / median
        error = spread / math.sqrt(count) if error is None else error
    # What outliers add to a mean may be the machine's doing. A server's latencies are spread by nature.
    scatter = math.hypot(spread or 0, math.log(figure / median) if median > 0 else 0) if is_timing else 0.0
    interval, processes = metric.get("mean_interval"), metric.get("processes", 1)
    if not interval or processes < 2 or interval[0] <= 0:
        return Level(figure, error, scatter, False)
    margin = math.log(interval[1] / interval[0]) / 2
    between = margin * math.sqrt(processes) / statistics.student(processes - 1, statistics.INTERVAL_TAIL)
    return Level(figure, margin / 2, max(scatter, between), True)
