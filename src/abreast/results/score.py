"""The suite score: one ratio for a whole suite, the weighted geometric mean of its cases' ratios."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypedDict

from abreast.common.errors import UsageError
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
    for text in weights:
        if not any(text in case for case in ids):
            raise UsageError(f"A weight is given for {text!r}, which no case's id contains.")


def scores(run: RunRecord) -> list[Score]:
    """One for each variant that was compared with a baseline."""
    by_variant: dict[tuple[str, str, str], list[tuple[Row, Row]]] = {}
    comparisons = run.comparisons()
    has_repeats = len({rows[0]["comparison"] for rows in comparisons}) < len(comparisons)
    for first, *others in comparisons:
        for row in others:
            key = (row["variant"], first["variant"], row.get("source", "") * has_repeats)
            by_variant.setdefault(key, []).append((first, row))
    name = "output_throughput" if any("output_throughput" in row["metrics"] for row in run.rows) else "time"
    found = []
    for (variant, baseline, source), pairs in by_variant.items():
        missing = {row["id"]: cause for first, row in pairs if (cause := _why_missing(first, row, name))}
        if counted := [row for _, row in pairs if row["id"] not in missing]:
            groups = {group: _mean(own, name) for group, own in _groups(counted).items()}
            missing |= dict.fromkeys(run.removed_cases(), "removed")
            whole = _mean(counted, name)
            found.append(
                Score(
                    variant=variant,
                    baseline=baseline,
                    source=source,
                    metric=name,
                    **whole,
                    groups=groups,
                    missing=missing,
                )
            )
    return found


def _why_missing(first: Row, row: Row, name: str) -> str | None:
    metric = row["metrics"].get(name)
    causes = {
        {"timeout": "timed out"}.get(row["status"], row["status"]): row["status"] != "ok",
        "its baseline did not run": first["status"] != "ok",
        "wrong output": row["outputs"] == "differ",
        "more failures": "failed" in row["metrics"] and row["metrics"]["failed"]["verdict"] == "worse",
        "not timed": main_metric(row) != name or not (metric and metric["ratio"]),
        "weight 0": not row.get("weight", 1),
    }
    return next((cause for cause, holds in causes.items() if holds), None)


def _groups(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """As the benchmarks say; else by file or, where there is but one, by benchmark."""
    by_file = len({row["id"].partition("::")[0] for row in rows}) > 1
    groups: dict[str, list[Row]] = {}
    for row in rows:
        file, _, name = benchmark_of(row).partition("::")
        groups.setdefault(row.get("group") or (file if by_file else name or file), []).append(row)
    return groups


def _mean(rows: Sequence[Row], name: str) -> Subscore:
    """The interval's ends are the means of the cases' ends, which holds however their errors are correlated."""
    metrics: list[Metric] = [row["metrics"][name] for row in rows]
    weights = [row.get("weight", 1.0) for row in rows]

    def mean(ratios: Iterable[float]) -> float:
        return math.exp(math.fsum(w * math.log(r) for w, r in zip(weights, ratios, strict=True)) / math.fsum(weights))

    intervals = [interval for metric in metrics if (interval := metric["interval"]) and interval[0] > 0]
    ends = list(map(mean, zip(*intervals, strict=True))) if len(intervals) == len(rows) else None
    return Subscore(ratio=mean(metric["ratio"] or 1 for metric in metrics), interval=ends, cases=len(rows))
