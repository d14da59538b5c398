"""The verdict of a row, and the choice of a winner among rows. Every command uses these two functions."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from abreast.results.metrics import MEMORY_METRICS, SIGNS, Rule, spec_of
from abreast.results.row import Metric, Row, main_metric_of, main_value
from abreast.results.statistics import Verdict

_PRECEDENCE: tuple[Verdict, ...] = ("better", "inconclusive", "same")


def row_verdict(metrics: Mapping[str, Metric]) -> Verdict | None:
    """Return a row's verdict from those of its metrics, or None if none has been judged.

    A row is worse if any metric is. Otherwise its main and primary metrics decide: it is better if one of them is,
    and the same only if all of them are.
    """
    if any(metric["verdict"] == "worse" for metric in metrics.values()):
        return "worse"
    main = main_metric_of(metrics)
    deciding = {
        metric["verdict"] for name, metric in metrics.items() if name == main or spec_of(name).rule is Rule.PRIMARY
    }
    return next((verdict for verdict in _PRECEDENCE if verdict in deciding), None)


class Winner(NamedTuple):
    row: Row
    ties: list[Row]  # the other correct rows whose intervals overlap the winner's, the best first


def choose_winner(rows: Sequence[Row], name: str = "time") -> Winner | None:
    """Return the best by one metric of rows that were measured side by side. A wrong output never wins."""
    correct = [row for row in rows if row["status"] == "ok" and row["outputs"] != "differ" and name in row["metrics"]]
    if not correct:
        return None
    sign = SIGNS[correct[0]["metrics"][name]["better"]]
    best, *others = sorted(correct, key=lambda row: sign * (main_value(row["metrics"][name]) or 0))
    low, high = _ratio_range(best, name)

    def overlaps(row: Row) -> bool:
        other_low, other_high = _ratio_range(row, name)
        return other_low <= high and low <= other_high

    return Winner(best, [row for row in others if overlaps(row)])


def _ratio_range(row: Row, name: str) -> tuple[float, float]:
    """Return the range in which the row's ratio to its baseline lies."""
    metric = row["metrics"][name]
    if interval := metric["interval"]:
        return interval[0], interval[1]
    if row["baseline"]:
        return 1.0, 1.0
    if name in MEMORY_METRICS and metric["ratio"]:  # One reading is enough, because memory does not depend on noise.
        return metric["ratio"], metric["ratio"]
    return 0.0, math.inf
