"""Turns contests, finished or not, into a run's rows and samples."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from abreast.engine.contest import MEMORIES, Contest, Lane
from abreast.results import metrics
from abreast.results.row import Metric, Row, Samples
from abreast.results.statistics import Verdict
from abreast.worker.protocol import Status
from abreast.worker.redaction import redact


def rows(contest: Contest, smoke: bool, unreached: str) -> list[Row]:
    """`unreached` is the reason given for a lane that never got its turn."""
    return [_row(contest, lane, smoke, unreached) for lane in contest.lanes]


def samples(lane: Lane) -> Samples:
    columns = Samples(id=lane.case.id, variant=lane.variant, seconds=[], calls=[], process=[], round=[], use=[])
    for process, number, use, block in lane.blocks:
        count = len(block.seconds)
        columns["seconds"] += block.seconds
        columns["calls"] += [block.batch] * count
        columns["process"] += [process] * count
        columns["round"] += [number] * count
        columns["use"] += [use] * count
    return columns


def sides(known: Sequence[dict[str, Any]], contests: Iterable[Contest]) -> list[dict[str, Any]]:
    """With what their workers told of themselves."""
    found = list(map(dict, known))
    for lane in (lane for contest in contests for lane in contest.lanes):
        side = found[lane.slot % len(found)]
        for name, fact in lane.facts.items():
            side[name] = side.get(name, {}) | fact if isinstance(fact, dict) else fact
    return found


def told(reason: str) -> str:
    """Free of credentials, and of what could not be saved."""
    return redact(reason).encode(errors="backslashreplace").decode()


def _row(contest: Contest, lane: Lane, smoke: bool, unreached: str) -> Row:
    measured = {} if smoke or lane.failure else _metrics(contest, lane)
    status, reason = _status(contest, lane, bool(lane.ran if smoke else contest.metric in measured), unreached)
    measured = measured | lane.known if status == "ok" else {}
    verdicts: list[Verdict | None] = [metric["verdict"] for metric in measured.values()]
    outputs, why = lane.outputs, lane.outputs_reason
    if outputs == "differ" and lane.may_be_random:
        outputs, why = "unchecked", f"The run ended before randomness could be ruled out as the cause of: {why}"
    elif outputs != "differ" and status != "ok":
        outputs, why = "unchecked", None
    row = Row(
        id=lane.case.id,
        case=lane.name,
        params=lane.case.params,
        variant=lane.variant,
        status=status,
        reason=reason and told(reason),
        metrics=measured,
        verdict="worse" if "worse" in verdicts else next(iter(verdicts), None),
        outputs=outputs,
        outputs_reason=why,
        comparison=contest.id,
        baseline=lane is (contest.baseline or contest.lanes[0]),
        threshold=contest.threshold,
        accepted=None,
        notes=[*lane.notes, *_notes(contest, measured.get("time"))],
    )
    if lane.case.group:
        row["group"] = lane.case.group
    if lane.case.weight is not None:
        row["weight"] = lane.case.weight
    if lane.runtime:
        row["runtime"] = {name: fact for name, fact in lane.runtime.items() if name != "uuid"}
    if lane.case.knobs:
        row["knobs"] = lane.case.knobs
    if _is_new(contest, lane):
        row["is_new"] = True
    if lane.lossy:
        row["lossy"] = True
    return row


def _status(contest: Contest, lane: Lane, measured: bool, unreached: str) -> tuple[Status, str | None]:
    if lane.failure is None:
        if lane.ran and contest.pairs and contest.metric == "peak_memory" and not measured:
            return "unsupported", "Peak memory can be read on Linux only."
        return ("ok", None) if measured else ("skipped", unreached)
    if _is_new(contest, lane) and lane.failure.cause != "absent":
        return "skipped", f"It does not run on the base. {lane.failure.reason}"
    return lane.failure.status, lane.failure.reason


def _is_new(contest: Contest, lane: Lane) -> bool:
    """Whether this is a base that lacks the case, or fails it as older code would."""
    if not (lane.optional and lane.failure):
        return False
    status, reason, cause = lane.failure
    lacks_package = lane.should_run and re.search(r"No module named '\w+'(?! in this side)", reason)
    is_fault = cause == "origin" or lacks_package or lane.completed
    return cause == "absent" or (status != "skipped" and bool(contest.running) and not is_fault)


def _metrics(contest: Contest, lane: Lane) -> dict[str, Metric]:
    found: dict[str, Metric] = {}
    first = contest.baseline or lane
    for name in dict.fromkeys([contest.metric, *MEMORIES]):
        judged = contest.judge(lane, name)
        estimate = judged.estimate if judged else None
        baseline = contest.observations(first, name) if judged else None
        own = contest.observations(lane, name)
        if name != "time":
            if own:
                found[name] = metrics.value_metric(lane.units[name], own, baseline, estimate)
            continue
        # A run that was cut short may hold disturbed samples alone. They give a time, but no comparison.
        uses = contest.uses if own else ("kept", "disturbed")
        if own := own or lane.times(uses):
            blocks = [taken.block for taken in lane.blocks if taken.use in uses]
            seconds = [sample for block in blocks for sample in block.seconds]
            calls = [len(block.seconds) * block.batch for block in blocks]
            time = found["time"] = metrics.time_metric(own, seconds, calls, baseline, estimate)
            time["consecutive_calls"] = lane.consecutive_calls
            if contest.baseline not in (None, lane):
                time["verdict"] = time["verdict"] or "inconclusive"
            found |= metrics.rate_metrics(time, lane.counts, first.counts)
    return found


def _notes(contest: Contest, time: Metric | None) -> list[str]:
    pace = contest.pace
    notes = {
        "It has two modes: its speed flips from process to process.": time and time["modes"],
        "Its timings had not settled when warm-up ran out of time.": time and pace.unsettled,
        "Other processes, perhaps its own, kept it waiting for a core throughout.": time and pace.never_quiet,
        "The sides ran one at a time, each in a process of its own.": (
            contest.one_at_a_time and not contest.is_weighed_apart
        ),
    }
    return [note for note, holds in notes.items() if holds]
