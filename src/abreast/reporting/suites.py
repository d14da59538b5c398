"""The report of a suite's cases: measured alone, against a base, or in two saved runs."""

from collections.abc import Sequence
from functools import partial

from abreast.common.names import CaseId
from abreast.reporting import cases, sentences
from abreast.reporting.charts import suite_charts
from abreast.reporting.layout import Group, Report, base_report, group_rows, with_scores
from abreast.reporting.numbers import count
from abreast.reporting.tables import Cell, Line
from abreast.results.row import Row, main_metric
from abreast.results.run import RunRecord
from abreast.results.verdicts import choose_winner

# Between runs that were measured apart, a change up to this size is folded if its interval includes no change.
_DRIFT_BETWEEN_RUNS = 0.05
_MAX_FOLDED_SPAN = 2  # An interval whose ends differ by this factor could hide a large change, so it is shown.
# An inconclusive case is folded if its whole interval is within so many thresholds, and this close to one threshold.
_SMALL_THRESHOLDS = 2.5
_SMALL_EXCESS = 0.03


def report(
    run: RunRecord,
    heading: str = "Benchmark results",
    all_notes: list[str] | None = None,
    *,
    can_add_pairs: bool = True,
) -> Report:
    """Return the report of a suite. `all_notes` replaces the usual notes, and `can_add_pairs` allows that advice."""
    groups = group_rows(run, partial(_lines, run))
    compares_sides = run.is_test or run.is_two_sided

    def is_folded(group: Group) -> bool:
        return (compares_sides or run.smoke) and is_unchanged(run, group)

    columns = cases.PAIR_COLUMNS if run.is_two_sided else cases.row_columns(run)
    base = base_report(run, heading, columns, groups, is_folded, by_urgency=run.is_test)
    return with_scores(
        base._replace(
            title=sentences.sides(run) if compares_sides else base.title,
            closing=_closing(run, groups, can_add_pairs),
            notes=notes(run) if all_notes is None else all_notes,
            charts=suite_charts,
        )
    )


def _lines(run: RunRecord, name: str, source: str, rows: list[Row]) -> list[Line]:
    if run.is_two_sided:
        return list(cases.pair_lines(run, name, rows[0], rows[-1]))
    stand_in = next((row["variant"] for row in rows[1:] if row["baseline"]), None)
    return [cases.row_line(run, name, row, source, stand_in) for row in rows]


def is_unchanged(run: RunRecord, group: Group) -> bool:
    """Return whether a case has nothing to show, so that the report may fold it."""
    return all(_is_unchanged(run, group, line) for line in group.lines)


def _is_unchanged(run: RunRecord, group: Group, line: Line) -> bool:
    if line.details:
        return False
    if line.tone == "plain":
        return True
    ratio = line.cells[-1] if line.cells else Cell()
    if not (line.verdict == "inconclusive" and ratio.value):
        return False
    low, high = ratio.interval or (ratio.value, ratio.value)
    limit = group.rows[-1]["threshold"]
    if not run.is_measured_apart:
        small = min(_SMALL_THRESHOLDS * limit, limit + _SMALL_EXCESS)
        return run.ending == "complete" and bool(ratio.interval) and 1 - small <= low and high <= 1 + small
    # Runs that were measured apart can seldom show `same`, so for them it is enough that nothing stands out.
    if low <= 1 <= high:
        limit = max(limit, _DRIFT_BETWEEN_RUNS)
    return abs(ratio.value - 1) <= limit and high < _MAX_FOLDED_SPAN * low


def notes(run: RunRecord, suite_changes: Sequence[str] = ()) -> list[str]:
    """Return the run's notes, followed by advice, by `suite_changes`, and by what was skipped or not checked."""
    texts = list(run.notes)
    compared = [row for row in run.rows if row["status"] == "ok" and not row["baseline"]]
    has_python_cases = any(CaseId.parse(row["id"]).file != "command" for row in compared)
    if run.revisions and has_python_cases and not any(side.get("modules") for side in run.sides):
        texts.append("The benchmarks import none of the project's modules, so both sides may run the same code.")
    failure_codes = {row.get("reason_code") for row in run.rows if row["status"] == "failed"}
    if failure_codes & {"missing-package", "missing-module"}:
        texts.append("If the benchmarks need a package that the environment lacks, add it with --with PACKAGE.")
    texts += suite_changes
    skipped = [rows[-1] for rows in run.comparisons() if {row["status"] for row in rows} == {"skipped"}]
    texts += sentences.by_reason("Skipped", [(row["case"], row["reason"]) for row in skipped])
    return texts + _output_notes(run, compared)


def _output_notes(run: RunRecord, compared: list[Row]) -> list[str]:
    """Return the notes about outputs that were checked only in part, or not at all."""
    with_baseline = {row["comparison"] for row in run.rows if row["baseline"] and row["status"] == "ok"}
    matching = [(row["case"], row["outputs_reason"]) for row in compared if row["outputs"] == "match"]
    unchecked = [
        (row["case"], row["outputs_reason"])
        for row in compared
        if row["outputs"] == "unchecked" and row["comparison"] in with_baseline and "value" not in row["metrics"]
    ]
    return [
        *sentences.by_reason("Outputs checked only in part in", matching),
        *sentences.by_reason("Outputs unchecked in", unchecked),
    ]


def _closing(run: RunRecord, groups: list[Group], can_add_pairs: bool) -> str:
    counts = sentences.counts(run)
    accepted = {
        row["id"] for row in run.rows if row["accepted"] and (row["verdict"] == "worse" or row["outputs"] == "differ")
    }
    faults = [
        (counts["regression"], "regression"),
        (counts["outputs"], "wrong output"),
        (counts["failed"], "failure"),
        (len(accepted), "accepted change"),
    ]
    others = [
        (counts["improvement"] if run.is_test else 0, "improvement"),
        (counts["inconclusive"], "inconclusive case"),
        (counts["removed"], "dropped case"),
        (counts["loosened"], "loosened check"),
    ]
    lead = ""
    if run.is_test and not run.has_compared():
        lead = "No case ran on both sides, so nothing was compared."
    elif not (run.smoke or run.is_test) and len(groups) == 1:
        lead = _fastest(groups[0].rows)
    elif run.is_test and not (run.smoke or any(number for number, _ in faults)):
        is_in_doubt = counts["inconclusive"] or run.missing_shards() or run.cut_short()
        lead = "No regression was shown." if is_in_doubt else "No regressions."
    text = sentences.closing(run, lead, faults + others)
    if unanswered := run.cut_short():
        text += f" --max-time left {count(len(unanswered), 'case')} without an answer."
    if counts["inconclusive"] and run.is_measured_apart:
        if any(map(_lacks_interval, run.rows)):
            text += " A single figure has no spread to judge by: give --drift, or folders of repeated runs."
    elif counts["inconclusive"] and run.ending == "complete" and can_add_pairs:
        text += " More --max-pairs or a wider --threshold may decide the rest."
    return text


def _lacks_interval(row: Row) -> bool:
    main = row["metrics"].get(main_metric(row))
    return bool(main and main["verdict"] == "inconclusive" and main["ratio"] and not main["interval"])


def _fastest(rows: list[Row]) -> str:
    """Return a sentence that names the winner, if it surely beats the baseline, or is the baseline and beats all."""
    if len(rows) < 2 or not (winner := choose_winner(rows)):
        return ""
    best = winner.row
    time = best["metrics"]["time"]
    if time["verdict"] == "better":
        baseline = next(row for row in rows if row["baseline"])
        return f"{best['variant']} is {1 / (time['ratio'] or 1):.3g} times as fast as {baseline['variant']}."
    correct = [row for row in rows if "time" in row["metrics"] and row["outputs"] != "differ"]
    if best["baseline"] and all(row["metrics"]["time"]["verdict"] == "worse" for row in correct if not row["baseline"]):
        qualifier = "" if len(correct) == len(rows) else " that is right"
        return f"{best['variant']} is the fastest{qualifier}."
    return ""
