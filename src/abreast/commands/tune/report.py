"""The tables and sentences of `abreast tune`."""

import re
from collections import Counter
from functools import partial
from typing import Any

from abreast.commands.tune.details import SearchSummary, Trial
from abreast.reporting import charts, numbers, suites
from abreast.reporting.chart_types import Axis, Chart, Point, Series
from abreast.reporting.layout import Report
from abreast.reporting.numbers import count
from abreast.reporting.tables import SHARE, Cell, Column, Line, Table
from abreast.results.metrics import SIGNS
from abreast.results.row import NO_VARIANT, Row, main_value
from abreast.results.run import RunRecord
from abreast.results.verdicts import choose_winner
from abreast.worker.labels import label
from abreast.worker.space import Config

_MAX_CASES_IN_CLOSING = 5
_MAX_EXACT_INTEGER = 10**15  # in a spreadsheet
_MAX_CAUSES = 5  # for one outcome
_LOG_AXIS_RANGE = 16  # Values that span more than this factor are drawn on a logarithmic axis.
_OUTCOME_LABELS = {"ok": "measured", "dropped": "dropped as clearly slower"}


def report(run: RunRecord, searches: list[SearchSummary], winners: dict[str, Config]) -> Report:
    suite_report = suites.report(run)
    tables = []
    for search in searches:
        if search["trials"]:
            tables.append(_outcome_table(search))
        if len(search["importance"]) > 1:
            tables.append(_importance_table(search))
    tables.append(suite_report.full_tables[0]._replace(title="Finalists" if run.samples else ""))
    return suite_report._replace(
        heading="Tuning",
        closing=_closing(run, searches, winners),
        charts=partial(_charts, searches),
        tables=tables,
        full_tables=tables,
        sheets=lambda: [_trial_table(searches)] if searches else [],
        scores=Table(),
        notes=suites.notes(run),
    )


def _knobs_text(config: Config) -> str:
    return ", ".join(f"{name}={label(value)}" for name, value in config.items())


def _outcome_table(search: SearchSummary) -> Table:
    lines = []
    for outcome, number in Counter(trial["outcome"] for trial in search["trials"]).most_common():
        details = _causes([trial for trial in search["trials"] if trial["outcome"] == outcome])
        name = _OUTCOME_LABELS.get(outcome, outcome)
        lines.append(Line(name, [Cell(f"{number:,}", number, digits=0)], details=details))
    title = f"{search['case']}: {count(len(search['trials']), 'trial')} by {search['strategy']}"
    if search["resumed"]:
        title += f", {search['resumed']:,} of them from an earlier run"
    return Table([Column("trials")], lines, title, "outcome")


def _causes(trials: list[Trial]) -> list[str]:
    """Return a line for each of the most common reasons among these trials, with an example."""
    by_cause: dict[str, list[Trial]] = {}
    for trial in trials:
        if trial["reason"]:  # Reasons that differ only in their numbers have one cause.
            by_cause.setdefault(re.sub(r"[-+]?\d[\d.,e+-]*", "", trial["reason"]), []).append(trial)
    lines = []
    for alike in sorted(by_cause.values(), key=len, reverse=True)[:_MAX_CAUSES]:
        example = f"{_knobs_text(alike[0]['knobs'])}: {alike[0]['reason']}"
        lines.append(f"{len(alike):,} such as {example}" if len(alike) > 1 else example)
    if len(by_cause) > _MAX_CAUSES:
        lines.append(f"The workbook and the JSON have {count(len(by_cause) - _MAX_CAUSES, 'more cause')}.")
    return lines


def _trial_table(searches: list[SearchSummary]) -> Table:
    """Return a line for every trial, with a column for each knob."""
    names = list(dict.fromkeys(name for search in searches for trial in search["trials"] for name in trial["knobs"]))
    lines = []
    for search in searches:
        for number, trial in enumerate(search["trials"], 1):
            knobs = [_value_cell(trial["knobs"].get(name, "")) for name in names]
            value = Cell() if trial["value"] is None else _value_cell(trial["value"])
            result = [Cell(trial["outcome"]), value, Cell(search["unit"]), Cell(trial["reason"] or "")]
            lines.append(Line(search["case"], [_value_cell(number), *knobs, *result]))
    columns = [Column(name) for name in ("trial", *names, "outcome", "estimate", "unit", "reason")]
    return Table(columns, lines, "Trials", "case")


def _value_cell(value: Any) -> Cell:
    if type(value) is float:
        return Cell(label(value), value)
    if type(value) is int and abs(value) < _MAX_EXACT_INTEGER:
        return Cell(label(value), value, digits=0)
    return Cell(label(value))


def _importance_table(search: SearchSummary) -> Table:
    lines = [Line(name, [Cell(f"{share:.0%}", share, SHARE)]) for name, share in search["importance"].items()]
    return Table([Column("importance")], lines, f"{search['case']}: which knobs mattered", "knob")


def _closing(run: RunRecord, searches: list[SearchSummary], winners: dict[str, Config]) -> str:
    if not searches:
        return "Nothing was tuned."
    sentences = [_conclusion(run, search, winners) for search in searches[:_MAX_CASES_IN_CLOSING]]
    if len(searches) > _MAX_CASES_IN_CLOSING:
        sentences.append(f"The table has {count(len(searches) - _MAX_CASES_IN_CLOSING, 'more case')}.")
    if run.ending != "complete" and run.sides:  # A plain objective has no sides, and saves nothing unless asked.
        sentences.append("The trials are saved, and the same command goes on from them.")
    return " ".join(sentences)


def _conclusion(run: RunRecord, search: SearchSummary, winners: dict[str, Config]) -> str:
    case = search["case"]
    rows = [row for row in run.rows if row["case"] == case]
    winner = next((row for row in rows if case in winners and row.get("knobs") == winners[case]), None)
    if winner is None:
        return _conclusion_without_winner(run, search)
    if winner["variant"] == NO_VARIANT:
        return f"Nothing surely beat the default of {case}, {_knobs_text(winners[case])}."
    text = _conclusion_with_winner(search, winner, has_default=rows[0]["variant"] == NO_VARIANT)
    finalists = choose_winner(rows, search["metric"])
    if finalists and finalists.ties:
        text += f" That ties with {'; '.join(_knobs_text(row['knobs']) for row in finalists.ties)}."
    return text


def _conclusion_without_winner(run: RunRecord, search: SearchSummary) -> str:
    successful = [trial for trial in search["trials"] if trial["value"] is not None]
    if not successful:
        return f"No configuration of {search['case']} worked."
    text = f"No winner of {search['case']} was confirmed."
    if run.ending != "complete":
        best = min(successful, key=lambda trial: SIGNS[search["better"]] * (trial["value"] or 0))
        text += f" Its best trial was {_knobs_text(best['knobs'])}."
    return text


def _conclusion_with_winner(search: SearchSummary, winner: Row, has_default: bool) -> str:
    metric = winner["metrics"].get(search["metric"]) or winner["metrics"]["value"]
    quantity = numbers.quantity(main_value(metric) or 0, search["unit"])
    text = f"The best for {search['case']} is {_knobs_text(winner['knobs'])}, at {quantity}"
    if not has_default or not metric["ratio"]:
        return f"{text}."
    if search["metric"] != "time":
        return f"{text}: {numbers.change(metric['ratio'], metric['interval'])} against the default."
    text += f": {numbers.significant(1 / metric['ratio'])}× as fast as the default"
    if metric["interval"]:
        low, high = metric["interval"]
        text += f" ({numbers.significant(1 / high)} to {numbers.significant(1 / low)})"
    return f"{text}."


def _charts(searches: list[SearchSummary], report: Report) -> list[Chart]:
    progress_charts = filter(None, map(_best_so_far_chart, searches[: charts.MAX_CHARTS]))
    return [*progress_charts, *charts.overview(report), *charts.rooflines(report)]


def _best_so_far_chart(search: SearchSummary) -> Chart | None:
    first_value = next((trial["value"] for trial in search["trials"] if trial["value"] is not None), None)
    if first_value is None:
        return None
    factor = 1.0
    unit = search["unit"]
    if unit in ("s", "B"):
        factor, unit = numbers.scale(first_value, unit)
    points = _best_so_far_points(search, factor)
    title = f"{search['metric']} ({unit})" if unit else search["metric"]
    axis = Axis(title, charts.needs_log_axis([point.y for point in points], _LOG_AXIS_RANGE))
    caption = "The search's own quick estimates. The finalists' figures are the ones to quote."
    return Chart("lines", f"{search['case']}: best so far", Axis("trials"), axis, [Series("best", points)], caption)


def _best_so_far_points(search: SearchSummary, factor: float) -> list[Point]:
    """Return the corners of a staircase that steps at each trial that beat all the earlier ones."""
    points: list[Point] = []

    def extend_level_to(number: int) -> None:
        if points and points[-1].x < number:
            points.append(points[-1]._replace(x=number))

    for number, trial in enumerate(search["trials"], 1):
        if (value := trial["value"]) is None:
            continue
        if not points or (value / factor - points[-1].y) * SIGNS[search["better"]] < 0:
            extend_level_to(number - 1)
            text = f"{_knobs_text(trial['knobs'])}: {numbers.quantity(value, search['unit'])}"
            points.append(Point(number, value / factor, "", text))
    extend_level_to(len(search["trials"]))
    return points
