"""The report of `abreast history`: its steps, the latest first, and each case's present level."""

import math
import statistics
from collections import Counter
from functools import partial

from abreast.commands.history import trend_charts
from abreast.commands.history.details import Change, History, Trend, commit_or_date, date_of
from abreast.commands.history.tuning import MIN_LEVEL_RUNS
from abreast.common.names import CaseId
from abreast.reporting import cases, numbers, sentences
from abreast.reporting.layout import Report, base_report
from abreast.reporting.numbers import count
from abreast.reporting.tables import Cell, Column, Line, Table, change
from abreast.results.metrics import Direction, spec_of
from abreast.results.row import Row, main_metric
from abreast.results.run import RunRecord

_MAX_LINES = 30  # of a table in a terminal or a comment; a page or a workbook has them all
_BARS = "▁▂▃▄▅▆▇█"
_SPARKLINE_WIDTH = 12
_RUNS_PER_BAR = 15  # A bar is the median of at most so many of its runs, to keep a long history quick.
_MIN_SPARKLINE_RANGE = 0.1  # The full height is at least this fraction of the level, so that noise looks small.


def report(run: RunRecord, history: History) -> Report:
    machines = list(dict.fromkeys(row["variant"] for row in run.rows))
    names = _display_names(run.rows)
    brief_tables = []
    whole_tables = []
    for machine in machines:
        suffix = f" on {machine}" if len(machines) > 1 else ""
        steps = _steps_table(history, machine, names, f"Steps{suffix}, the latest first")
        levels = _levels_table(run, history, machine, names, f"Cases{suffix}")
        if steps.lines:
            whole_tables.append(steps)
        whole_tables.append(levels)
        brief_tables.append(steps._replace(lines=steps.lines[:_MAX_LINES]))
        if len(levels.lines) <= _MAX_LINES:
            brief_tables.append(levels)
    notes = list(run.notes)
    if any(len(table.lines) > _MAX_LINES for table in whole_tables):
        notes.append("-k selects cases. A page or a workbook lists them all.")
    return base_report(run, "History", [], [])._replace(
        title=run.label or "Saved runs",
        environment=_overview(history, machines),
        machine="",
        closing=_closing(history),
        trends=partial(trend_charts.chart_data, history),
        advice=_bisect_advice(run, history),
        tables=brief_tables,
        full_tables=whole_tables,
        notes=notes,
    )


def _display_names(rows: list[Row]) -> dict[str, str]:
    """Return each id's name in a table: its case alone, unless several files have a case of that name."""
    case_counts = Counter(case for _, case in {(row["id"], row["case"]) for row in rows})
    return {row["id"]: row["id"] if case_counts[row["case"]] > 1 else row["case"] for row in rows}


def _overview(history: History, machines: list[str]) -> str:
    """Return a line such as `40 runs, 2026-01-01 to 2026-03-01, on 2 machines`."""
    parts = [count(len({point["file"] for point in history.timeline}), "run")]
    if dates := sorted({date_of(point) for point in history.timeline if point["started"]}):
        parts.append(dates[0] if len(dates) == 1 else f"{dates[0]} to {dates[-1]}")
    parts.append(f"on {sentences.names_or_count(machines, 'machine', 1)}")
    return ", ".join(parts)


def _steps_table(history: History, machine: str, names: dict[str, str], title: str) -> Table:
    lines = [_step_line(names[step["id"]], step) for step in history.changes if step["machine"] == machine]
    return Table([Column("from"), Column("before", rank=1), Column("after", rank=1), Column("change")], lines, title)


def _step_line(name: str, step: Change) -> Line:
    if step["metric"] not in ("time", "value"):
        name += f", {spec_of(step['metric']).label}"
    unit = step["unit"]
    levels = [Cell(numbers.quantity(value, unit), value, unit) for value in (step["before"], step["after"])]
    cells = [Cell(commit_or_date(step)), *levels, change(step["ratio"], step["interval"])]
    details = [
        f"{version['fact']} went from {version['base']} to {version['head']}." for version in step["differences"]
    ]
    if step["good"] and step["good"] == step["bad"]:
        details.insert(0, "The commit is the same before and after this step.")
    rose = step["ratio"] > 1
    better: Direction = "lower" if rose == (step["verdict"] == "worse") else "higher"
    return Line(name, cells, *cases.verdict_words(step["metric"], better, step["verdict"], True), details)


def _levels_table(run: RunRecord, history: History, machine: str, names: dict[str, str], title: str) -> Table:
    trends = {(trend["id"], trend["metric"]): trend for trend in history.trends if trend["machine"] == machine}
    rows = [row for row in run.rows if row["variant"] == machine]
    lines = [_level_line(names[row["id"]], row, trends.get((row["id"], main_metric(row)))) for row in rows]
    return Table([Column("runs"), Column("trend", rank=1), Column("now"), Column("since the first")], lines, title)


def _level_line(name: str, row: Row, trend: Trend | None) -> Line:
    metric = row["metrics"][main_metric(row)]
    overall = change(metric["ratio"], None)
    cells = [
        Cell(f"{metric['runs']:,}", metric["runs"], digits=0),
        Cell(_sparkline(trend["values"]) if trend else ""),
        cases.figure_cell(row["metrics"], main_metric(row)),
        overall._replace(text=overall.text.removesuffix(" ±?")),
    ]
    return Line(name, cells, details=row["notes"])


def _sparkline(values: list[float]) -> str:
    size = math.ceil(len(values) / _SPARKLINE_WIDTH)
    stride = 1 + size // _RUNS_PER_BAR
    levels = [statistics.median(values[start : start + size : stride]) for start in range(0, len(values), size)]
    levels[-1] = statistics.median(values[-min(size, MIN_LEVEL_RUNS) :])  # The last bar shows the present level.
    lowest = min(levels)
    span = max(max(levels) - lowest, abs(lowest) * _MIN_SPARKLINE_RANGE) or 1
    return "".join(_BARS[round((level - lowest) / span * (len(_BARS) - 1))] for level in levels)


def _closing(history: History) -> str:
    if not history.changes:
        is_short = all(len(trend["values"]) < 2 * MIN_LEVEL_RUNS for trend in history.trends)
        return "There are too few runs to look for steps." if is_short else "No case shows a step."
    verdicts = Counter(step["verdict"] for step in history.changes)
    text = " and ".join(f"{count(number, 'step')} for the {verdict}" for verdict, number in verdicts.items())
    return f"{text}. The runs were not side by side, so the machine may be the cause."


def _bisect_advice(run: RunRecord, history: History) -> str:
    """Return the command that finds the commit behind the latest regression, if there is one."""
    if not run.revisions:  # The runs are ordered by date, so `good` need not be an ancestor of `bad`.
        return ""
    for step in history.changes:
        good, bad = step["good"], step["bad"]
        if step["verdict"] == "worse" and good and bad and good != bad and CaseId.parse(step["id"]).file:
            return sentences.bisect_advice(good, bad, step["case"])
    return ""
