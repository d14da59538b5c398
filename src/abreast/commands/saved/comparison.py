"""Compares two saved runs, case by case, as the base and the head of one run."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from abreast.commands.load.points import failed_share, length_ratio
from abreast.commands.saved.result import CompareRun
from abreast.commands.saved.sides import CONFOUNDING_FACTS, SavedSide
from abreast.common.errors import UsageError
from abreast.common.names import CaseId
from abreast.results import drift, statistics
from abreast.results.facts import FactDifference
from abreast.results.metrics import judged_metrics
from abreast.results.row import Row, Samples, add_note, main_metric, new_row
from abreast.results.statistics import VerdictCriteria
from abreast.results.verdicts import row_verdict

logger = logging.getLogger(__name__)

_NOT_GIVEN = "not given"
_EXPECTED_TO_DIFFER = ("Started", "Commit", "commit_date")
_LENGTH_TOLERANCE = 0.05  # Lengths that are drawn at random differ a little by chance.
_LENGTH_EXPONENT = 2  # The cost of attention can grow with the square of a length.
_LENGTH_EFFECTS = (  # the metric of a length, what it is the length of, and the metrics that depend on it
    ("input_tokens", "prompts", ("ttft", "e2e", "output_throughput")),
    ("output_tokens", "replies", ("e2e", "output_throughput")),
)


class _Conditions(NamedTuple):
    """What applies to every case of a comparison."""

    risk: float  # each judged metric's share of the false alarm rate
    known_drift: float | None
    is_confounded: bool  # the runs differ in something that can explain any change, such as the CPU


def compare(base: SavedSide, head: SavedSide, known_drift: float | None) -> CompareRun:
    """Return a run that has a base row and a head row for each of the head's cases."""
    differences = _fact_differences(base, head)
    confounders = [difference["fact"] for difference in differences if _is_confounder(difference, base, head)]
    if confounders:
        logger.info("Every verdict is inconclusive, because the runs differ in %s.", ", ".join(confounders))
    conditions = _Conditions(_risk_per_metric(base, head), known_drift, bool(confounders))
    rows: list[Row] = []
    for case_id, head_repeats in head.cases.items():
        rows += _compare_case(case_id, base.cases.get(case_id, []), head_repeats, conditions)
    run = CompareRun(
        started=head.facts.get("Started", "").replace(" UTC", "+00:00").replace(" ", "T"),
        ending="complete",
        sides=[{"label": side.label, "facts": side.facts} for side in (base, head)],
        removed=[case_id for case_id in base.cases if case_id not in head.cases],
        differences=differences,
        rows=rows,
        samples=_samples(base, head),
    )
    if confounders:
        run.add_note("confounded", f"The runs differ in {' and '.join(confounders)}, so no case is judged.")
    for note in [*base.notes, *head.notes]:
        run.add_note(*note)
    most_repeats = max(map(len, [*base.cases.values(), *head.cases.values()]), default=0)
    if most_repeats > 1:
        run.add_note("pooled-repeats", f"Up to {most_repeats} repeated runs of a case are pooled.")
    return run


def _fact_differences(base: SavedSide, head: SavedSide) -> list[FactDifference]:
    """Return the facts that differ. One that only one side has counts only if a user gave it as metadata."""
    comparable = (base.facts.keys() & head.facts.keys()) | base.metadata_names | head.metadata_names
    return [
        FactDifference(fact=name, base=base.facts.get(name, _NOT_GIVEN), head=head.facts.get(name, _NOT_GIVEN))
        for name in base.facts | head.facts
        if name in comparable and name not in _EXPECTED_TO_DIFFER and base.facts.get(name) != head.facts.get(name)
    ]


def _is_confounder(difference: FactDifference, base: SavedSide, head: SavedSide) -> bool:
    """Return whether this difference can explain any change of speed."""
    if _NOT_GIVEN in (difference["base"], difference["head"]):
        return False
    # Google Benchmark names no CPU, so another host with another clock speed is taken for other hardware.
    if difference["fact"] == "Mhz per cpu":
        return base.facts.get("Host") != head.facts.get("Host")
    return difference["fact"] in CONFOUNDING_FACTS


def _risk_per_metric(base: SavedSide, head: SavedSide) -> float:
    """Share the false alarm rate of the whole run among the metrics that get a verdict."""
    shared_rows = [repeats[0] for case_id, repeats in head.cases.items() if case_id in base.cases]
    metric_count = sum(len(judged_metrics(row["metrics"])) for row in shared_rows)
    return statistics.FALSE_ALARM_RATE / max(1, metric_count)


def _samples(base: SavedSide, head: SavedSide) -> list[Samples]:
    all_samples = []
    for variant, side in (("base", base), ("head", head)):
        for case_id, columns in side.samples.items():
            if case_id in head.cases:
                samples: Samples = {**columns, "id": case_id, "variant": variant}
                samples.pop("source", None)
                all_samples.append(samples)
    return all_samples


def _compare_case(
    case_id: str, base_repeats: Sequence[Row], head_repeats: Sequence[Row], conditions: _Conditions
) -> tuple[Row, Row]:
    """Return the base's row and the head's row for one case."""
    base = _side_row(case_id, base_repeats or [_absent_row(case_id, head_repeats[0])], "base")
    head = _side_row(case_id, head_repeats, "head")
    base["threshold"] = head["threshold"]
    if base["status"] != "ok" or head["status"] != "ok":
        return base, head

    _require_same_timing_mode(case_id, [*base_repeats, *head_repeats])
    is_rewritten = "code" in base and "code" in head and base["code"] != head["code"]
    if is_rewritten:
        logger.info("%s is inconclusive, because the benchmark's own code changed.", case_id)
        add_note(head, "benchmark-changed", "The benchmark's own code differs between the runs.")
    shapes = _runtime_values("input_shapes", [*base_repeats, *head_repeats])
    if len(shapes) > 1:
        logger.info("%s is inconclusive, because its inputs have different shapes.", case_id)
        add_note(head, "inputs-differ", f"The runs have inputs of different shapes: {' and '.join(shapes)}.")
    can_judge = not (conditions.is_confounded or is_rewritten or len(shapes) > 1)
    _compare_metrics(base, head, base_repeats, head_repeats, conditions, can_judge)
    if "failed" in head["metrics"] and fmean(map(failed_share, head_repeats)) > fmean(map(failed_share, base_repeats)):
        logger.info("%s is worse, because a larger share of its requests or runs failed.", case_id)
        _mark_more_failures(head)

    main = head["metrics"].get(main_metric(head))
    if not main or (main["verdict"] is None and main["ratio"] is None):
        add_note(head, "no-common-figure", "The two runs have no figure of the same kind for this case.")
    head["verdict"] = row_verdict(head["metrics"]) or "inconclusive"
    return base, head


def _absent_row(case_id: str, head: Row) -> Row:
    """Return the base's row for a case that only the head has."""
    return new_row(
        case_id, {}, params=head["params"], status="skipped", reason="The base has no such case.", is_new=True
    )


def _side_row(case_id: str, repeats: Sequence[Row], variant: str) -> Row:
    """Return the row that stands for a case's repeats, without the ratios and verdicts of the run that it came from.

    If one repeat failed, that failure is the case's result.
    """
    failed = [row for row in repeats if row["status"] in ("failed", "timeout")]
    succeeded = [row for row in repeats if row["status"] == "ok"]
    original = (failed or succeeded or repeats)[0]
    is_wrong = original["outputs"] == "differ" and not original["accepted"]
    row: Row = {
        **original,
        "id": case_id,
        "case": CaseId.parse(case_id).name,
        "variant": variant,
        "metrics": {name: drift.without_comparison(metric) for name, metric in original["metrics"].items()},
        "verdict": None,
        "outputs": "differ" if is_wrong else "unchecked",
        "outputs_reason": original["outputs_reason"] if is_wrong else None,
        "comparison": case_id,
        "baseline": variant == "base",
        "accepted": None,
        "notes": list(original["notes"]),
    }
    row.pop("source", None)
    return row


def _runtime_values(key: str, rows: Sequence[Row]) -> list[str]:
    """Return the different values that the rows record under a key of their `runtime`."""
    return sorted({str(value) for row in rows if (value := row.get("runtime", {}).get(key))})


def _require_same_timing_mode(case_id: str, rows: Sequence[Row]) -> None:
    for option in ("timer", "l2"):
        modes = _runtime_values(option, rows)
        if len(modes) > 1:
            listed = " and with ".join(modes)
            raise UsageError(f"{case_id} was measured with --{option} {listed}. Measure both alike.")


def _compare_metrics(
    base: Row,
    head: Row,
    base_repeats: Sequence[Row],
    head_repeats: Sequence[Row],
    conditions: _Conditions,
    can_judge: bool,
) -> None:
    """Pool each metric that both rows have over its repeats, and give the head's a ratio and a verdict."""
    question = VerdictCriteria.for_ratios(head_repeats[0]["threshold"], conditions.risk)
    shared_names = [name for name in head["metrics"] if name in base["metrics"]]
    judged_names = judged_metrics(shared_names)
    slack = _allow_for_unequal_lengths(base, head)
    for name in shared_names:
        before = [row["metrics"][name] for row in base_repeats if name in row["metrics"]]
        after = [row["metrics"][name] for row in head_repeats if name in row["metrics"]]
        statistic = drift.common_statistic([*before, *after])
        if statistic is None:
            logger.info("The %s of %s is not compared: the runs share no unit or statistic.", name, head["id"])
            continue
        metric = drift.compare(name, before, after, statistic, question, conditions.known_drift, slack[name])
        if name not in judged_names:
            # A report folds away the rows that have no verdict, which must not hide a change of the main metric.
            metric["verdict"] = "inconclusive" if name == main_metric(head) else None
        elif not can_judge:
            metric["verdict"] = "inconclusive"
        logger.debug("The %s of %s has the interval %s: %s.", name, head["id"], metric["interval"], metric["verdict"])
        base["metrics"][name] = drift.pooled(before, statistic)
        head["metrics"][name] = metric


def _allow_for_unequal_lengths(base: Row, head: Row) -> defaultdict[str, float]:
    """Add a note if two load points did unequal work, and return how far that can move each metric's logarithm."""
    slack: defaultdict[str, float] = defaultdict(float)
    for length_name, noun, affected_metrics in _LENGTH_EFFECTS:
        ratio = length_ratio(base, head, length_name)
        if abs(ratio - 1) > _LENGTH_TOLERANCE:
            add_note(head, "unequal-lengths", f"The head's {noun} were {ratio:.2f} times as long as the base's.")
            for name in affected_metrics:
                slack[name] += _LENGTH_EXPONENT * abs(math.log(ratio))
    return slack


def _mark_more_failures(head: Row) -> None:
    """Make the row worse, and withdraw its improvements: a request that is refused takes almost no time."""
    for metric in head["metrics"].values():
        if metric["verdict"] == "better":
            metric["verdict"] = "inconclusive"
    head["metrics"]["failed"]["verdict"] = "worse"
