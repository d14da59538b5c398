"""Turns comparisons, finished or not, into a run's rows and samples."""

from collections.abc import Iterable, Sequence
from typing import Any, cast

from abreast.common.notes import Note
from abreast.engine.comparison import Comparison, Variant
from abreast.results import summaries
from abreast.results.metrics import MEMORY_METRICS
from abreast.results.row import Metric, Row, Samples, new_row
from abreast.results.sides import SideFacts
from abreast.results.verdicts import row_verdict
from abreast.worker.protocol import Runtime, Status


def rows(comparison: Comparison, smoke: bool, unreached: str) -> list[Row]:
    """`unreached` is the reason given for a variant that never got its turn."""
    return [_row(comparison, variant, smoke, unreached) for variant in comparison.variants]


def samples(variant: Variant) -> Samples:
    columns = Samples(id=variant.case.id, variant=variant.label, seconds=[], calls=[], process=[], round=[], use=[])
    for process, number, use, block in variant.blocks:
        count = len(block.seconds)
        columns["seconds"] += block.seconds
        columns["calls"] += [block.batch] * count
        columns["process"] += [process] * count
        columns["round"] += [number] * count
        columns["use"] += [use] * count
    return columns


def sides(known: Sequence[SideFacts], comparisons: Iterable[Comparison]) -> list[SideFacts]:
    """With what their workers told of themselves."""
    found: list[Any] = list(map(dict, known))
    for variant in (variant for comparison in comparisons for variant in comparison.variants):
        side = found[variant.slot % len(found)]
        for name, fact in variant.facts.items():
            side[name] = side.get(name, {}) | fact if isinstance(fact, dict) else fact
    return found


def _row(comparison: Comparison, variant: Variant, smoke: bool, unreached: str) -> Row:
    measured = {} if smoke or variant.failure else _metrics(comparison, variant)
    status, reason = _status(
        comparison, variant, bool(variant.ran if smoke else comparison.metric in measured), unreached
    )
    measured = measured | variant.known if status == "ok" else {}
    outputs, why = variant.outputs, variant.outputs_reason
    if outputs == "differ" and variant.may_be_random:
        outputs, why = "unchecked", f"The run ended before randomness could be ruled out as the cause of: {why}"
    elif outputs != "differ" and status != "ok":
        outputs, why = "unchecked", None
    row = new_row(
        variant.case.id,
        case=variant.name,
        params=variant.case.params,
        variant=variant.label,
        status=status,
        reason=reason,
        metrics=measured,
        verdict=row_verdict(measured),
        outputs=outputs,
        outputs_reason=why,
        comparison=comparison.id,
        baseline=variant is (comparison.baseline or comparison.variants[0]),
        threshold=comparison.threshold,
        accepted=None,
        notes=[*variant.notes, *_notes(comparison, measured.get("time"))],
    )
    if status != "ok":
        row["reason_code"] = variant.failure.code if variant.failure else "not-measured"
    if variant.case.group:
        row["group"] = variant.case.group
    if variant.case.weight is not None:
        row["weight"] = variant.case.weight
    if variant.runtime:
        row["runtime"] = cast(Runtime, {name: fact for name, fact in variant.runtime.items() if name != "uuid"})
    if variant.case.knobs:
        row["knobs"] = variant.case.knobs
    if _is_new(comparison, variant):
        row["is_new"] = True
    if variant.lossy:
        row["lossy"] = True
    return row


def _status(comparison: Comparison, variant: Variant, measured: bool, unreached: str) -> tuple[Status, str | None]:
    if variant.failure is None:
        if variant.ran and comparison.pairs and comparison.metric == "peak_memory" and not measured:
            return "unsupported", "Peak memory can be read on Linux only."
        return ("ok", None) if measured else ("skipped", unreached)
    if _is_new(comparison, variant) and variant.failure.code != "absent":
        return "skipped", f"It does not run on the base. {variant.failure.reason}"
    return variant.failure.status, variant.failure.reason


def _is_new(comparison: Comparison, variant: Variant) -> bool:
    """Whether this is a base that lacks the case, or fails it as older code would."""
    if not (variant.optional and variant.failure):
        return False
    status, _, cause = variant.failure
    lacks_package = variant.should_run and cause == "missing-package"
    is_fault = cause == "origin" or lacks_package or variant.completed
    return cause == "absent" or (status != "skipped" and bool(comparison.running) and not is_fault)


def _metrics(comparison: Comparison, variant: Variant) -> dict[str, Metric]:
    found: dict[str, Metric] = {}
    first = comparison.baseline or variant
    for name in dict.fromkeys([comparison.metric, *MEMORY_METRICS]):
        judged = comparison.judge(variant, name)
        estimate = judged.estimate if judged else None
        baseline = comparison.observations(first, name) if judged else None
        own = comparison.observations(variant, name)
        if name != "time":
            if own:
                found[name] = summaries.value_metric(variant.units[name], own, baseline, estimate)
            continue
        # A run that was cut short may hold disturbed samples alone. They give a time, but no comparison.
        uses = comparison.uses if own else ("kept", "disturbed")
        if own := own or variant.times(uses):
            blocks = [taken.block for taken in variant.blocks if taken.use in uses]
            seconds = [sample for block in blocks for sample in block.seconds]
            calls = [len(block.seconds) * block.batch for block in blocks]
            time = found["time"] = summaries.time_metric(own, seconds, calls, baseline, estimate)
            time["consecutive_calls"] = variant.consecutive_calls
            if comparison.baseline not in (None, variant):
                time["verdict"] = time["verdict"] or "inconclusive"
            found |= summaries.rate_metrics(time, variant.counts, first.counts)
    return found


def _notes(comparison: Comparison, time: Metric | None) -> list[Note]:
    pace = comparison.pace
    notes = {
        Note("two-modes", "It has two modes: its speed flips from process to process."): time and time["modes"],
        Note("unsettled", "Its timings had not settled when warm-up ran out of time."): time and pace.unsettled,
        Note("never-quiet", "Other processes, perhaps its own, kept it waiting for a core throughout."): time
        and pace.never_quiet,
        Note("one-at-a-time", "The sides ran one at a time, each in a process of its own."): (
            comparison.one_at_a_time and not comparison.is_weighed_apart
        ),
    }
    return [note for note, holds in notes.items() if holds]
