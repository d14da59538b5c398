"""The report of `abreast history`: its steps, the latest first, and each case's level."""

import statistics
from collections import Counter
from functools import partial

from abreast.commands.history import trend_charts
from abreast.commands.history.details import Change, History, Trend, when
from abreast.commands.history.steps import SHORTEST
from abreast.reporting import cases, numbers, sentences
from abreast.reporting.layout import Report, base_report
from abreast.reporting.numbers import count
from abreast.reporting.tables import Cell, Column, Line, Table, change
from abreast.results.metrics import Direction, spec_of
from abreast.results.row import Row, main_metric
from abreast.results.run import RunRecord

_MOST_LINES = 30  # of a table, where it is not given whole
_BARS, _SPARK = "▁▂▃▄▅▆▇█", 12


def report(run: RunRecord, history: History) -> Report:
    machines = list(dict.fromkeys(row["variant"] for row in run.rows))
    shared = Counter(case for _, case in {(row["id"], row["case"]) for row in run.rows})
    names = {row["id"]: row["id"] if shared[row["case"]] > 1 else row["case"] for row in run.rows}
    trends = {(trend["machine"], trend["id"], trend["metric"]): trend for trend in history.trends}
    brief, whole = [], []
    for machine in machines:
        on = f" on {machine}" * (len(machines) > 1)
        lines = [_change(names[own["id"]], own) for own in history.changes if own["machine"] == machine]
        columns = [Column("from"), Column("before", rank=1), Column("after", rank=1), Column("change")]
        steps = Table(columns, lines, f"Steps{on}, the latest first")
        rows = [row for row in run.rows if row["variant"] == machine]
        lines = [_level(names[row["id"]], row, trends.get((machine, row["id"], main_metric(row)))) for row in rows]
        levels = Table(
            [Column("runs"), Column("trend", rank=1), Column("now"), Column("since the first")], lines, f"Cases{on}"
        )
        whole += [steps, levels] if steps.lines else [levels]
        brief += [steps._replace(lines=steps.lines[:_MOST_LINES]), *[levels] * (len(rows) <= _MOST_LINES)]
    is_cut = any(len(table.lines) > _MOST_LINES for table in whole)
    days = sorted(moment["started"][:10] for moment in history.timeline if moment["started"])
    about = [
        count(len({moment["file"] for moment in history.timeline}), "run"),
        " to ".join(dict.fromkeys(days[:1] + days[-1:])),
    ]
    return base_report(run, "History", [], [])._replace(
        title=run.label or "Saved runs",
        environment=", ".join(filter(None, [*about, f"on {sentences.named(machines, 'machine', 1)}"])),
        machine="",
        closing=_closing(history),
        trends=partial(trend_charts.drawn, history),
        advice=_way_to_the_commit(run, history),
        tables=brief,
        whole=whole,
        notes=run.notes + ["-k selects cases. A page or a workbook lists them all."] * is_cut,
    )


def _change(name: str, own: Change) -> Line:
    levels = (Cell(numbers.quantity(value, own["unit"]), value, own["unit"]) for value in (own["before"], own["after"]))
    details = [f"{found['fact']} went from {found['base']} to {found['head']}." for found in own["differences"]]
    if own["good"] and own["good"] == own["bad"]:
        details.insert(0, "The commit is the same before and after it.")
    name += f", {spec_of(own['metric']).label}" if own["metric"] not in ("time", "value") else ""
    better: Direction = "lower" if (own["ratio"] > 1) == (own["verdict"] == "worse") else "higher"
    cells = [Cell(when(own)), *levels, change(own["ratio"], own["interval"])]
    return Line(name, cells, *cases.verdict_words(own["metric"], better, own["verdict"], True), details)


def _level(name: str, row: Row, trend: Trend | None) -> Line:
    metric = row["metrics"][main_metric(row)]
    overall = change(metric["ratio"], None)
    cells = [
        Cell(f"{metric['runs']:,}", metric["runs"], digits=0),
        Cell(_spark(trend["values"]) if trend else ""),
        cases.figure_cell(row["metrics"], main_metric(row)),
        overall._replace(text=overall.text.removesuffix(" ±?")),
    ]
    return Line(name, cells, details=row["notes"])


def _spark(values: list[float]) -> str:
    """Its height stands for a tenth of the level at least, so that noise looks small."""
    size = -(-len(values) // _SPARK)
    parts = [statistics.median(values[start : start + size : 1 + size // 15]) for start in range(0, len(values), size)]
    parts[-1] = statistics.median(values[-min(size, SHORTEST) :])  # the present level
    span = max(max(parts) - min(parts), abs(min(parts)) / 10) or 1
    return "".join(_BARS[round((part - min(parts)) / span * (len(_BARS) - 1))] for part in parts)


def _closing(history: History) -> str:
    if not history.changes:
        is_short = all(len(trend["values"]) < 2 * SHORTEST for trend in history.trends)
        return "There are too few runs to look for steps." if is_short else "No case shows a step."
    verdicts = Counter(own["verdict"] for own in history.changes)
    text = " and ".join(f"{count(number, 'step')} for the {verdict}" for verdict, number in verdicts.items())
    return f"{text}. The runs were not side by side, so the machine may be the cause."


def _way_to_the_commit(run: RunRecord, history: History) -> str:
    for own in history.changes if run.revisions else ():  # in the order of time, the commits may be in any
        if own["verdict"] == "worse" and own["good"] and own["bad"] and own["good"] != own["bad"] and "::" in own["id"]:
            return sentences.bisection(own["good"], own["bad"], own["case"])
    return ""
