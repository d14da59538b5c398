"""What a report says, in any format: findings first, unchanged cases folded, and a closing sentence."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from abreast.reporting import sentences
from abreast.reporting.chart_types import Chart, View
from abreast.reporting.tables import TONES, Cell, Column, Line, Table, Tone, change, with_full_digits
from abreast.results.metrics import spec_of
from abreast.results.row import Row
from abreast.results.run import RunRecord
from abreast.results.score import Score, Subscore, scores

_MIN_CASES_FOR_SCORE = 6  # Fewer are read at a glance.


class Group(NamedTuple):
    """Rows that were compared with each other, and their lines in the table."""

    name: str
    rows: list[Row]
    lines: list[Line]


class Report(NamedTuple):
    """The content of a report, which each format's writer lays out in its own way."""

    run: RunRecord
    heading: str  # what kind of report it is
    title: str
    environment: str
    machine: str
    caveats: list[str]
    closing: str
    tone: Tone
    tables: list[Table]  # the cases that are worth reading
    folded: Table  # the unchanged cases
    folded_summary: str
    full_tables: list[Table]  # with the unchanged and the skipped cases too
    groups: list[Group]  # in the order of `whole`
    scores: Table
    notes: list[str]
    advice: str = ""  # ends in a command, which must not be broken over lines
    charts: Callable[[Report], list[Chart]] = lambda _: []  # called only by the formats that draw
    trends: Callable[[], dict[str, Any] | None] = lambda: None  # a history's series, as the page draws them
    views: Callable[[], list[View]] = list  # charts of single lines, which only the page has
    sheets: Callable[[], list[Table]] = list  # long tables that only the workbook has

    def drawn_charts(self) -> list[Chart]:
        return [] if self.run.smoke else self.charts(self)

    @property
    def conclusion(self) -> str:
        return f"{self.closing} {self.advice}".strip()


def base_report(
    run: RunRecord,
    heading: str,
    columns: Sequence[Column],
    groups: list[Group],
    is_folded: Callable[[Group], bool] = lambda _: False,
    by_urgency: bool = False,
) -> Report:
    """Return a report with what every kind of run has. A command replaces the fields that it needs to."""
    shown: list[Group] = []
    folded: list[Group] = []
    skipped: list[Group] = []
    for group in groups:
        if {row["status"] for row in group.rows} == {"skipped"}:
            skipped.append(group)
        elif is_folded(group):
            folded.append(group)
        else:
            shown.append(group)
    if by_urgency:
        shown.sort(key=urgency)

    def table(members: list[Group]) -> Table:
        all_columns = Table(columns, [line for group in members for line in group.lines])
        return all_columns.select_columns([]) if run.smoke else all_columns.without_empty_columns()

    return Report(
        run=run,
        heading=heading,
        title=sentences.title(run),
        environment=sentences.environment(run),
        machine=sentences.machine(run),
        caveats=sentences.caveats(run),
        closing="",
        tone="bad" if run.rows and run.exit_status else "plain",
        tables=[table(shown)],
        folded=table(folded),
        folded_summary=sentences.unchanged(run, [group.rows for group in folded]),
        full_tables=[table(shown + folded + skipped)],
        groups=shown + folded + skipped,
        scores=Table(),
        notes=list(run.notes),
    )


def group_rows(run: RunRecord, lines: Callable[[str, str, list[Row]], Iterable[Line]]) -> list[Group]:
    """Return a group for each comparison.

    `lines` makes a group's lines from its case's name, its source and its rows. The source is empty unless several
    runs hold the same case.
    """
    by_case: dict[str, list[list[Row]]] = {}
    for rows in run.comparisons():
        by_case.setdefault(rows[0]["comparison"], []).append(rows)
    case_names = {key: repeats[0][-1]["case"] for key, repeats in by_case.items()}
    name_counts = Counter(case_names.values())
    has_repeats = any(len(repeats) > 1 for repeats in by_case.values())
    groups = []
    for key, repeats in by_case.items():
        name = key if name_counts[case_names[key]] > 1 else case_names[key]
        for rows in repeats:
            source = rows[0].get("source", "") if has_repeats else ""
            label = f"{name} ({source})" if source else name
            group_lines = [line._replace(view=label) for line in lines(name, source, rows)]
            groups.append(Group(label, rows, with_full_digits(group_lines)))
    return groups


def tables_by_group(
    columns: Sequence[Column], groups: list[Group], subject: str, hidden: str | None = None
) -> list[Table]:
    """Return a table for each group, all with the same columns, without the lines whose verdict is `hidden`."""
    kept = [[line for line in group.lines if line.verdict != hidden] for group in groups]
    combined = Table(columns, [line for lines in kept for line in lines], "", subject).without_empty_columns()
    return combined.split({group.name: len(lines) for group, lines in zip(groups, kept, strict=True)})


def urgency(group: Group) -> tuple[int, bool, float]:
    """Return a sort key that puts failures and wrong outputs first, and then the largest changes."""
    tone = min(TONES.index(line.tone) for line in group.lines)
    sizes = [abs(math.log(ratio)) for line in group.lines if line.cells and (ratio := line.cells[-1].value or 0) > 0]
    return tone, not any(line.is_fault for line in group.lines), -max(sizes, default=0)


def with_scores(report: Report, needs_groups: bool = False) -> Report:
    """Return the report with its table of suite scores. With `needs_groups`, a score of one group is left out.

    A small run gets a score only if it has groups or weights, which its user gave for that purpose.
    """
    is_asked_for = any("group" in row or row.get("weight", 1) != 1 for row in report.run.rows)
    min_cases = 2 if is_asked_for else _MIN_CASES_FOR_SCORE
    lines: list[Line] = []
    notes: list[str] = []
    metric_label = ""
    for score in scores(report.run):
        if score["cases"] >= min_cases and (not needs_groups or len(score["groups"]) > 1):
            metric_label = spec_of(score["metric"]).label
            lines += _score_lines(score, report.run.is_two_sided)
            notes += sentences.score_notes(score)
    table = Table([Column("cases"), Column(f"change in {metric_label}")], lines, "", "suite score")
    return report._replace(scores=table, notes=[*dict.fromkeys(notes), *report.notes])


def _score_lines(score: Score, is_two_sided: bool) -> list[Line]:
    """Return the line of a score, and those of its groups unless they would repeat it or the cases."""

    def line(name: str, subscore: Subscore, parent: str = "") -> Line:
        case_count = Cell(f"{subscore['cases']:,}", subscore["cases"], digits=0)
        return Line(name, [case_count, change(subscore["ratio"], subscore["interval"])], parent=parent)

    name = "all" if is_two_sided else f"{score['variant']} against {score['baseline']}"
    if score["source"]:
        name += f" ({score['source']})"
    lines = [line(name, score)]
    if 1 < len(score["groups"]) < score["cases"]:
        parent = "" if is_two_sided else name
        lines += [line(f"  {group}", subscore, parent) for group, subscore in score["groups"].items()]
    return lines
