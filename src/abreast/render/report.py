"""What a report says, in any format: findings first, unchanged cases folded, and a closing sentence."""

import math
from collections import Counter
from typing import NamedTuple

from abreast.render import cases, culprits, goldens, models, points, sentences, tuning
from abreast.render.tables import TONES, Cell, Column, Line, Table, Tone, change
from abreast.results.combination import sections
from abreast.results.run import Row, Run
from abreast.results.score import Subscore, scores

_HEADINGS = {
    "ab": "Side-by-side comparison",
    "compare": "Comparison of saved runs",
    "load": "Load test",
    "model": "Backends and precisions",
    "tune": "Tuning",
    "bisect": "Bisection",
}
_HEADINGS |= dict.fromkeys(("golden", "golden diff", "golden prune", "golden coverage"), "Goldens")


class Group(NamedTuple):
    """Rows that were compared with each other, and the lines that tell of them."""

    name: str
    rows: list[Row]
    lines: list[Line]


class Report(NamedTuple):
    run: Run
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


def reports(run: Run) -> list[Report]:
    """One, unless runs of several kinds were combined."""
    every = [_report(section) for section in sections(run)]
    told = {note for said in every for note in said.run.notes}
    every[-1].notes.extend(note for note in run.notes if note not in told)
    return every


def _report(run: Run) -> Report:
    columns, groups = _groups(run)
    shown, folded, skipped = [], [], []
    for group in groups:
        if {row["status"] for row in group.rows} == {"skipped"}:
            skipped.append(group)
        elif (run.is_test or run.is_pair or (run.smoke and run.kind != "model")) and all(
            _is_unchanged(run, group, line) for line in group.lines
        ):
            folded.append(group)
        else:
            shown.append(group)
    if run.is_test or run.kind.startswith("golden"):
        shown.sort(key=_urgency)

    def table(some: list[Group]) -> Table:
        whole = Table(columns, [line for group in some for line in group.lines])
        return whole.only([]) if run.smoke else whole.trimmed()

    blocks = points.tables(run) if run.kind == "load" else []
    brief = blocks = blocks + (_by_group(columns, groups, "", "metric") if blocks else [])
    if run.kind == "model":
        blocks, brief = (_by_group(columns, groups, hidden, "variant") for hidden in ("", "unsupported"))
        skipped = []
    score_table, left_out = _scores(run)
    if run.culprits:
        brief, blocks = ([table(some), culprits.table(run)] for some in (shown, shown + folded + skipped))
    if run.kind == "tune":
        brief = blocks = [*tuning.tables(run), table(shown + skipped)._replace(title="Finalists" * bool(run.samples))]
        score_table, left_out = Table(), []
    if run.kind == "golden coverage":
        exercised, every, left_out = goldens.coverage(run)
        brief, blocks, folded = [exercised], [every], []
    return Report(
        run=run,
        heading=_HEADINGS.get(run.kind, "Benchmark results"),
        title=sentences.title(run),
        environment=sentences.environment(run),
        machine=sentences.machine(run),
        caveats=sentences.caveats(run),
        closing=sentences.closing(run, [group.rows for group in groups]),
        tone="bad" if run.rows and run.exit_status else "plain",
        tables=brief or [table(shown)],
        folded=table(folded),
        folded_summary=sentences.unchanged(run, [group.rows for group in folded]),
        whole=blocks or [table(shown + folded + skipped)],
        groups=shown + folded + skipped,
        scores=score_table,
        notes=left_out + sentences.notes(run, [group.rows[-1] for group in skipped]),
    )


def _groups(run: Run) -> tuple[list[Column], list[Group]]:
    """Where several runs hold a case, its lines stand together."""
    if run.kind == "load":
        return list(cases.PAIR_COLUMNS), [Group(*found) for found in points.changes(run)]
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
            if run.kind.startswith("golden"):
                lines = [goldens.line(name, row) for row in rows]
            elif run.kind == "model":
                lines = models.lines(run, f"{name} ({source})" if source else name, rows)
            elif run.is_pair:
                lines = list(cases.pair_lines(run, name, rows[0], rows[-1]))
            else:
                stand_in = next((row["variant"] for row in rows[1:] if row["baseline"]), None)
                lines = [cases.row_line(run, name, row, source, stand_in) for row in rows]
            groups.append(Group(f"{name} ({source})" if source else name, rows, lines))
    return list(models.COLUMNS) if run.kind == "model" else list(
        cases.PAIR_COLUMNS
    ) if run.is_pair else cases.row_columns(run), groups


def _by_group(columns: list[Column], groups: list[Group], hidden: str, subject: str) -> list[Table]:
    """A table for each, all with the same columns, less the lines whose verdict is `hidden`."""
    kept = [[line for line in group.lines if not hidden or line.verdict != hidden] for group in groups]
    whole = Table(columns, [line for lines in kept for line in lines], "", subject).trimmed()
    return whole.split({group.name: len(lines) for group, lines in zip(groups, kept, strict=True)})


def _is_unchanged(run: Run, group: Group, line: Line) -> bool:
    """Runs that were measured apart can seldom show `same`, so there it is enough that nothing stands out."""
    if line.details or (line.tone != "plain" and (run.kind, line.verdict) != ("compare", "inconclusive")):
        return False
    ratio = line.cells[-1] if line.cells else Cell()
    if line.tone == "plain" or not ratio.value:
        return line.tone == "plain"
    low, high = ratio.interval or (ratio.value, ratio.value)
    is_small = abs(ratio.value - 1) <= max(group.rows[-1]["threshold"], 0.05 if low <= 1 <= high else 0)
    return is_small and high < 2 * low


def _urgency(group: Group) -> tuple[int, bool, float]:
    """Faults that no ratio tells of come first, then the largest changes."""
    tone = min(TONES.index(line.tone) for line in group.lines)
    sizes = [abs(math.log(ratio)) for line in group.lines if line.cells and (ratio := line.cells[-1].value or 0) > 0]
    return tone, not any(line.verdict.isupper() for line in group.lines), -max(sizes, default=0)


def _scores(run: Run) -> tuple[Table, list[str]]:
    def line(name: str, score: Subscore, parent: str = "") -> Line:
        cells = [Cell(f"{score['cases']:,}", score["cases"], digits=0), change(score["ratio"], score["interval"])]
        return Line(name, cells, parent=parent)

    lines, notes, metric = [], [], ""
    for score in scores(run):
        if score["cases"] > 1 and (run.kind != "model" or len(score["groups"]) > 1):
            name, metric = (
                "all" if run.is_pair else f"{score['variant']} against {score['baseline']}",
                cases.NAMES.get(score["metric"], "time"),
            )
            name += f" ({score['source']})" if score["source"] else ""
            lines.append(line(name, score))
            if 1 < len(score["groups"]) < score["cases"]:
                parent = "" if run.is_pair else name
                lines += [line(f"  {group}", own, parent) for group, own in score["groups"].items()]
            notes += sentences.score_notes(score)
    return Table([Column("cases"), Column(f"change in {metric}")], lines, "", "suite score"), list(dict.fromkeys(notes))
