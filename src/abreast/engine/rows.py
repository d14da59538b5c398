"""Turns comparisons, finished or not, into a run's rows and samples."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, cast

from abreast.common.notes import Note
from abreast.engine.comparison import Comparison, Variant
from abreast.results import summaries
from abreast.results.row import Agreement, Metric, Row, Samples, Use, new_row
from abreast.results.sides import SideFacts
from abreast.results.verdicts import row_verdict
from abreast.worker.protocol import Status


def rows(comparison: Comparison, smoke: bool, unmeasured_reason: str) -> list[Row]:
    """Return a row for each variant. `unmeasured_reason` is given for one that never got its turn."""
    return [_row(comparison, variant, smoke, unmeasured_reason) for variant in comparison.variants]


def samples(variant: Variant) -> Samples:
    columns = Samples(id=variant.case.id, variant=variant.label, seconds=[], calls=[], process=[], round=[], use=[])
    for process, round_number, use, block in variant.blocks:
        count = len(block.seconds)
        columns["seconds"] += block.seconds
        columns["calls"] += [block.batch] * count
        columns["process"] += [process] * count
        columns["round"] += [round_number] * count
        columns["use"] += [use] * count
    return columns


def merge_side_facts(side_facts: Sequence[SideFacts], comparisons: Iterable[Comparison]) -> list[SideFacts]:
    """Return each side's facts, with what its workers reported added."""
    merged: list[dict[str, Any]] = [dict(facts) for facts in side_facts]
    for comparison in comparisons:
        for variant in comparison.variants:
            side = merged[variant.slot % len(merged)]
            for name, fact in variant.facts.items():
                if isinstance(fact, dict):
                    side[name] = side.get(name, {}) | fact
                else:
                    side[name] = fact
    return cast(list[SideFacts], merged)


def _row(comparison: Comparison, variant: Variant, smoke: bool, unmeasured_reason: str) -> Row:
    metrics = {} if smoke or variant.failure else _metrics(comparison, variant)
    has_result = variant.has_run if smoke else comparison.metric in metrics
    status, reason = _status(comparison, variant, has_result, unmeasured_reason)
    metrics = metrics | variant.extra_metrics if status == "ok" else {}
    outputs, outputs_reason = _agreement(variant, status)
    row = new_row(
        variant.case.id,
        case=variant.name,
        params=variant.case.params,
        variant=variant.label,
        status=status,
        reason=reason,
        metrics=metrics,
        verdict=row_verdict(metrics),
        outputs=outputs,
        outputs_reason=outputs_reason,
        comparison=comparison.id,
        baseline=variant is (comparison.baseline or comparison.variants[0]),
        threshold=comparison.threshold,
        accepted=None,
        notes=[*variant.notes, *_notes(comparison, metrics.get("time"))],
    )
    if status != "ok":
        row["reason_code"] = variant.failure.code if variant.failure else "not-measured"
    if variant.case.group:
        row["group"] = variant.case.group
    if variant.case.weight is not None:
        row["weight"] = variant.case.weight
    if variant.runtime:
        row["runtime"] = variant.runtime.copy()
        row["runtime"].pop("uuid", None)
    if variant.case.knobs:
        row["knobs"] = variant.case.knobs
    if _is_base_of_new_case(comparison, variant):
        row["is_new"] = True
    if variant.is_lossy:
        row["lossy"] = True
    return row


def _status(
    comparison: Comparison, variant: Variant, has_result: bool, unmeasured_reason: str
) -> tuple[Status, str | None]:
    if failure := variant.failure:
        if all(other.failure and other.failure.code == "not-finite" for other in comparison.variants):
            return "skipped", failure.reason  # asv suites return NaN where a case does not apply.
        if _is_base_of_new_case(comparison, variant) and failure.code != "absent":
            return "skipped", f"The case does not run on the base. {failure.reason}"
        return failure.status, failure.reason
    if has_result:
        return "ok", None
    if variant.has_run and comparison.pairs and comparison.metric == "peak_memory":
        return "unsupported", "Peak memory can be read on Linux only."
    return "skipped", unmeasured_reason


def _agreement(variant: Variant, status: Status) -> tuple[Agreement, str | None]:
    if variant.outputs == "differ" and variant.may_be_random:
        reason = f"The run ended before randomness could be ruled out as the cause of: {variant.outputs_reason}"
        return "unchecked", reason
    if variant.outputs != "differ" and status != "ok":
        return "unchecked", None
    return variant.outputs, variant.outputs_reason


def _is_base_of_new_case(comparison: Comparison, variant: Variant) -> bool:
    """Return whether this is a base that lacks the case, or fails it as older code would."""
    failure = variant.failure
    if not variant.is_base or failure is None:
        return False
    if failure.code == "absent":
        return True
    lacks_package = variant.has_same_benchmark and failure.code == "missing-package"
    is_real_fault = failure.code == "origin" or lacks_package or variant.has_completed_visit
    return failure.status != "skipped" and bool(comparison.running) and not is_real_fault


def _metrics(comparison: Comparison, variant: Variant) -> dict[str, Metric]:
    metrics: dict[str, Metric] = {}
    baseline = comparison.baseline or variant
    for name in comparison.metric_names:
        judgement = comparison.judge(variant, name)
        estimate = judgement.estimate if judgement else None
        baseline_values = comparison.observations(baseline, name) if judgement else None
        values = comparison.observations(variant, name)
        if name != "time":
            if values:
                metrics[name] = summaries.value_metric(name, variant.units[name], values, baseline_values, estimate)
            continue

        uses: tuple[Use, ...] = comparison.counted_uses
        if not values:  # A run that was cut short may hold disturbed samples alone. They give a time, but no ratio.
            uses = ("kept", "disturbed")
            values = variant.mean_times(uses)
        if values:
            blocks = [timed.block for timed in variant.blocks if timed.use in uses]
            seconds = [sample for block in blocks for sample in block.seconds]
            calls = [len(block.seconds) * block.batch for block in blocks]
            time = summaries.time_metric(values, seconds, calls, baseline_values, estimate)
            if time["modes"] and _host_drifted(comparison, variant, time["modes"]):
                time["modes"] = None
            time["consecutive_calls"] = variant.consecutive_calls
            if baseline is not variant:
                time["verdict"] = time["verdict"] or "inconclusive"
            metrics["time"] = time
            metrics |= summaries.rate_metrics(time, variant.counts, baseline.counts)
    return metrics


def _host_drifted(comparison: Comparison, variant: Variant, modes: list[float]) -> bool:
    """Return whether another variant was slow in the same pairs, so that the two speeds are the host's."""
    fast, slow = modes
    times = summaries.logarithms(comparison.observations(variant, "time"))
    for other in comparison.running:
        other_times = summaries.logarithms(comparison.observations(other, "time"))
        if other is not variant and times and times.keys() <= other_times.keys():
            differences = summaries.paired_differences(other_times, times)
            if max(differences) - min(differences) < math.log(slow / fast) / 2:
                return True
    return False


def _notes(comparison: Comparison, time: Metric | None) -> list[Note]:
    notes = []
    if time and time["modes"]:
        notes.append(Note("two-modes", "The case has two modes: its speed flips from process to process."))
    if time and comparison.calibration.is_unsettled:
        notes.append(Note("unsettled", "The timings had not settled when warm-up ran out of time."))
    if time and comparison.calibration.is_never_quiet:
        notes.append(
            Note("never-quiet", "Other processes, perhaps the case's own, kept it waiting for a core throughout.")
        )
    if comparison.one_at_a_time and not comparison.measures_memory_alone:
        notes.append(Note("one-at-a-time", "The sides ran one at a time, each in a process of its own."))
    return notes
