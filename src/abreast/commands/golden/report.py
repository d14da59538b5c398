"""The tables and sentences of `abreast golden`."""

from collections import Counter
from typing import NamedTuple

from abreast.reporting import cases, sentences, suites
from abreast.reporting.layout import Group, Report, base_report, group_rows
from abreast.reporting.numbers import count
from abreast.reporting.tables import Cell, Column, Line, Table, Tone
from abreast.results.row import GoldenState, Row
from abreast.results.run import RunRecord


class _StateStyle(NamedTuple):
    verdict: str  # in the table
    tone: Tone
    summary: str  # after a count, in the closing sentence


_STYLES: dict[GoldenState, _StateStyle] = {
    "differs": _StateStyle("DIFFERS", "bad", "differing"),
    "missing": _StateStyle("MISSING", "bad", "missing"),
    "refused": _StateStyle("REFUSED", "bad", "refused"),
    "unexplained": _StateStyle("CHANGED WITHOUT A REASON", "bad", "changed without a reason"),
    "replaced": _StateStyle("replaced", "unsure", "replaced"),
    "removed": _StateStyle("removed", "unsure", "removed"),
    "orphan": _StateStyle("orphan", "unsure", "without a benchmark or test"),
    "added": _StateStyle("added", "good", "added"),
    "recorded": _StateStyle("recorded", "good", "recorded"),
    "matches": _StateStyle("", "plain", "matching"),
    "unchanged": _StateStyle("", "plain", "unchanged"),
}
_MAX_LISTED_OPERATORS = 40


def check_report(run: RunRecord) -> Report:
    report = _report(run, "No case has a golden.")
    if matching := len(report.folded.lines):
        summary = count(matching, "case matches its golden", "cases match their goldens")
        return report._replace(folded_summary=f"{summary}.")
    return report


def diff_report(run: RunRecord) -> Report:
    return _report(run, "No golden has changed.")._replace(title=sentences.sides(run))


def prune_report(run: RunRecord) -> Report:
    return _report(run, "There are no orphans.")


def _report(run: RunRecord, closing_if_empty: str) -> Report:
    def lines(name: str, _source: str, rows: list[Row]) -> list[Line]:
        return [_line(name, row) for row in rows]

    def is_folded(group: Group) -> bool:
        return run.smoke and suites.is_unchanged(run, group)

    report = base_report(run, "Goldens", [], group_rows(run, lines), is_folded, by_urgency=True)
    return report._replace(closing=_closing(run) or closing_if_empty, notes=suites.notes(run))


def _line(name: str, row: Row) -> Line:
    if "golden" not in row:  # The case failed or was skipped.
        return cases.with_row_status(Line(name, []), row, [])
    style = _STYLES[row["golden"]]
    details = [text for text in (row["outputs_reason"], *row["notes"]) if text]
    return Line(name, [], style.verdict, style.tone, details)


def _closing(run: RunRecord) -> str:
    counts = Counter(row.get("golden") for row in run.rows)
    parts = [f"{counts[state]:,} {style.summary}" for state, style in _STYLES.items() if counts[state]]
    if failures := run.failures():
        parts.append(f"{len(failures):,} failed")
    if not parts:
        return ""
    closing = f"Goldens: {', '.join(parts)}."
    if counts["missing"]:
        closing += " Record the missing ones with `abreast golden record`."
    return closing


def coverage_report(run: RunRecord) -> Report:
    """Return a table of the operators that are exercised, and a note on the rest of each namespace."""
    exercised = [row for row in run.rows if _is_exercised(row)]
    forward = sum(1 for row in exercised if row["params"]["forward"])
    backward = sum(1 for row in exercised if row["params"]["backward"])
    total = count(len(run.rows), "operator")
    return base_report(run, "Goldens", [], [])._replace(
        closing=f"The goldens exercise {len(exercised):,} of {total}: {forward:,} forward and {backward:,} backward.",
        tables=[_operator_table(exercised)],
        full_tables=[_operator_table(run.rows)],
        notes=_unexercised_notes(run.rows) + run.notes,
    )


def _is_exercised(row: Row) -> bool:
    return any(row["params"].values())


def _operator_table(rows: list[Row]) -> Table:
    def cell(goldens: int) -> Cell:
        return Cell(f"{goldens:,}" if goldens else "", goldens or None, digits=0)

    lines = [Line(row["id"], [cell(row["params"]["forward"]), cell(row["params"]["backward"])]) for row in rows]
    return Table([Column("goldens, forward"), Column("backward")], lines, "", "operator")


def _unexercised_notes(rows: list[Row]) -> list[str]:
    by_namespace: dict[str, list[str]] = {}
    for row in rows:
        if not _is_exercised(row):
            namespace, _, name = row["id"].partition("::")
            by_namespace.setdefault(namespace, []).append(name)
    notes = []
    for namespace, names in by_namespace.items():
        listed = ", ".join(names) if len(names) <= _MAX_LISTED_OPERATORS else f"{len(names):,} operators"
        notes.append(f"Not exercised in {namespace}: {listed}.")
    if any(len(names) > _MAX_LISTED_OPERATORS for names in by_namespace.values()):
        notes.append("--format csv and -o list them all.")
    return notes
