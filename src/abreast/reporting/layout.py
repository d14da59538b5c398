"""What a report says, in any format: findings first, unchanged cases folded, and a closing sentence."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from abreast.reporting import sentences
from abreast.reporting.chart_types import Chart
from abreast.reporting.tables import TONES, Cell, Column, Line, Table, Tone, change
from abreast.results.metrics import spec_of
from abreast.results.row import Row
from abreast.results.run import RunRecord
from abreast.results.score import Subscore, scores


class Group(NamedTuple):
    """Rows that were compared with each other, and the lines that tell of them."""

    name: str
    rows: list[Row]
    lines: list[Line]


class Report(NamedTuple):
    run: RunRecord
    heading: str  # what kind of report it is
    title: str
    environment: str
    machine: str
    caveats: list[str]
    closing: str
    tone: Tone
    tables: list[Table]
    folded: Table  # the unchanged cases
    folded_summary: str
    whole: list[Table]  # with the unchanged and the skipped cases too
    groups: list[Group]  # in the order of `whole`
    scores: Table
    notes: list[str]
    advice: str = ""  # ends in a command, which must not be broken over lines
    charts: Callable[[Report], list[Chart]] = lambda _: []  # called only by the formats that draw
    trends: Callable[[], dict[str, Any] | None] = lambda: None  # a history's series, as the page draws them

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
    """What is the same for every kind of run. Each kind replaces what it tells otherwise."""
    shown: list[Group] = []
    folded: list[Group] = []
    skipped: list[Group] = []
    for group in groups:
        is_skipped = {row["status"] for row in group.rows} == {"skipped"}
        (skipped if is_skipped else folded if is_folded(group) else shown).append(group)

    if by_urgency:
        shown.sort(key=urgency)

    def table(some: list[Group]) -> Table:
        whole = Table(columns, [line for group in some for line in group.lines])
        return whole.only([]) if run.smoke else whole.trimmed()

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
        whole=[table(shown + folded + skipped)],
        groups=shown + folded + skipped,
        scores=Table(),
        notes=list(run.notes),
    )


def grouped(run: RunRecord, lines: Callable[[str, str, list[Row]], Iterable[Line]]) -> list[Group]:
    """`lines` gets a case's name and its rows, and between them their source if several runs hold a case."""
    by_case: dict[str, list[list[Row]]] = {}
    for rows in run.comparisons():
        by_case.setdefault(rows[0]["comparison"], []).append(rows)
    shared_names = Counter(repeats[0][-1]["case"] for repeats in by_case.values())
    has_repeats = any(len(repeats) > 1 for repeats in by_case.values())
    groups = []
    for key, repeats in by_case.items():
        name = key if shared_names[repeats[0][-1]["case"]] > 1 else repeats[0][-1]["case"]
        for rows in repeats:
            source = rows[0].get("source", "") if has_repeats else ""
            groups.append(Group(f"{name} ({source})" if source else name, rows, list(lines(name, source, rows))))
    return groups


def by_group(columns: Sequence[Column], groups: list[Group], subject: str, hidden: str | None = None) -> list[Table]:
    """A table for each, all with the same columns, less the lines whose verdict is `hidden`."""
    kept = [[line for line in group.lines if line.verdict != hidden] for group in groups]
    whole = Table(columns, [line for lines in kept for line in lines], "", subject).trimmed()
    return whole.split({group.name: len(lines) for group, lines in zip(groups, kept, strict=True)})


def urgency(group: Group) -> tuple[int, bool, float]:
    """Faults that no ratio tells of come first, then the largest changes."""
    tone = min(TONES.index(line.tone) for line in group.lines)
    sizes = [abs(math.log(ratio)) for line in group.lines if line.cells and (ratio := line.cells[-1].value or 0) > 0]
    return tone, not any(line.verdict.isupper() for line in group.lines), -max(sizes, default=0)


def with_scores(said: Report, needs_groups: bool = False) -> Report:
    run = said.run

    def line(name: str, score: Subscore, parent: str = "") -> Line:
        cells = [Cell(f"{score['cases']:,}", score["cases"], digits=0), change(score["ratio"], score["interval"])]
        return Line(name, cells, parent=parent)

    lines, notes, metric = [], [], ""
    for score in scores(run):
        if score["cases"] > 1 and (not needs_groups or len(score["groups"]) > 1):
            name, metric = (
                "all" if run.is_pair else f"{score['variant']} against {score['baseline']}",
                spec_of(score["metric"]).label,
            )
            name += f" ({score['source']})" if score["source"] else ""
            lines.append(line(name, score))
            if 1 < len(score["groups"]) < score["cases"]:
                parent = "" if run.is_pair else name
                lines += [line(f"  {group}", own, parent) for group, own in score["groups"].items()]
            notes += sentences.score_notes(score)
    table = Table([Column("cases"), Column(f"change in {metric}")], lines, "", "suite score")
    return said._replace(scores=table, notes=[*dict.fromkeys(notes), *said.notes])
