"""The suite score: one ratio for a whole suite, the weighted geometric mean of its cases' ratios."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypedDict

from abreast.common.errors import UsageError
from abreast.common.names import CaseId
from abreast.results.row import Metric, Row, benchmark_of, main_metric
from abreast.results.run import RunRecord


class Subscore(TypedDict):
    ratio: float
    interval: list[float] | None
    cases: int


class Score(Subscore):
    variant: str
    baseline: str
    source: str  # where several runs hold the same cases
    metric: str
    groups: dict[str, Subscore]
    missing: dict[str, str]  # the cause, by id


def apply_weights(rows: Iterable[Row], weights: Mapping[str, float]) -> None:
    """Give each row the weight of the longest text that its id contains."""
    for row in rows:
        if texts := [text for text in weights if text in row["id"]]:
            row["weight"] = weights[max(texts, key=len)]


def check_weights(weights: Mapping[str, float], ids: Collection[str]) -> None:
    """Raise a UsageError for a weight that applies to no case, which is probably a typing mistake."""
    for text in weights:
        if not any(text in case for case in ids):
            raise UsageError(f"A weight is given for {text!r}, which no case's id contains.")


class _ScoreKey(NamedTuple):
    variant: str
    baseline: str
    source: str


def scores(run: RunRecord) -> list[Score]:
    """Return a score for each variant that was compared with a baseline."""
    metric = "output_throughput" if any("output_throughput" in row["metrics"] for row in run.rows) else "time"
    variant_scores = []
    for key, pairs in _pairs_by_variant(run).items():
        missing = {row["id"]: cause for baseline, row in pairs if (cause := _why_missing(baseline, row, metric))}
        counted = [row for _, row in pairs if row["id"] not in missing]
        if counted:
            variant_scores.append(
                Score(
                    variant=key.variant,
                    baseline=key.baseline,
                    source=key.source,
                    metric=metric,
                    **_subscore(counted, metric),
                    groups={group: _subscore(rows, metric) for group, rows in _groups(counted).items()},
                    missing=missing | dict.fromkeys(run.removed_cases(), "removed"),
                )
            )
    return variant_scores


def _pairs_by_variant(run: RunRecord) -> dict[_ScoreKey, list[tuple[Row, Row]]]:
    """Return each compared row after its baseline's row, grouped by the score that it belongs to."""
    comparisons = run.comparisons()
    has_repeats = len({rows[0]["comparison"] for rows in comparisons}) < len(comparisons)
    pairs: dict[_ScoreKey, list[tuple[Row, Row]]] = {}
    for baseline, *others in comparisons:
        for row in others:
            source = row.get("source", "") if has_repeats else ""
            pairs.setdefault(_ScoreKey(row["variant"], baseline["variant"], source), []).append((baseline, row))
    return pairs


def _why_missing(baseline: Row, row: Row, metric: str) -> str | None:
    """Return why a row is left out of the score, or None if it counts."""
    metrics = row["metrics"]
    if row["status"] != "ok":
        return "timed out" if row["status"] == "timeout" else row["status"]
    if baseline["status"] != "ok":
        return "its baseline did not run"
    if row["outputs"] == "differ":
        return "wrong output"
    if "failed" in metrics and metrics["failed"]["verdict"] == "worse":
        return "more failures"
    if main_metric(row) != metric or metric not in metrics or not metrics[metric]["ratio"]:
        return "not timed"
    if not row.get("weight", 1):
        return "weight 0"
    return None


def _groups(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """Group the rows by their `group`. Those without one go by file or, if there is only one file, by benchmark."""
    has_several_files = len({_file_or_name(row["id"]) for row in rows}) > 1
    groups: dict[str, list[Row]] = {}
    for row in rows:
        benchmark = benchmark_of(row)
        default = _file_or_name(benchmark) if has_several_files else CaseId.parse(benchmark).name
        groups.setdefault(row.get("group") or default, []).append(row)
    return groups


def _file_or_name(case_id: str) -> str:
    file, name = CaseId.parse(case_id)
    return file or name


def _subscore(rows: Sequence[Row], name: str) -> Subscore:
    """Return the weighted geometric mean of one metric's ratios.

    The interval's ends are the means of the cases' ends, which holds however their errors are correlated.
    """
    metrics: list[Metric] = [row["metrics"][name] for row in rows]
    weights = [row.get("weight", 1.0) for row in rows]

    def geometric_mean(ratios: Iterable[float]) -> float:
        total = math.fsum(weight * math.log(ratio) for weight, ratio in zip(weights, ratios, strict=True))
        return math.exp(total / math.fsum(weights))

    intervals = [interval for metric in metrics if (interval := metric["interval"]) and interval[0] > 0]
    ends = list(map(geometric_mean, zip(*intervals, strict=True))) if len(intervals) == len(rows) else None
    return Subscore(ratio=geometric_mean(metric["ratio"] or 1 for metric in metrics), interval=ends, cases=len(rows))
