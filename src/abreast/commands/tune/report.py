"""The tables and sentences of `abreast tune`."""

from collections import Counter
from functools import partial
from typing import Any

from abreast.commands.tune.details import SearchSummary
from abreast.reporting import charts, numbers, suites
from abreast.reporting.chart_types import Axis, Chart, Point, Series
from abreast.reporting.layout import Report
from abreast.reporting.numbers import count
from abreast.reporting.tables import SHARE, Cell, Column, Line, Table
from abreast.results.metrics import SIGNS
from abreast.results.row import NO_VARIANT, figure
from abreast.results.run import RunRecord
from abreast.worker.suites.case import label

_MOST_TOLD = 5


def knobs(config: dict[str, object]) -> str:
    return ", ".join(f"{name}={label(value)}" for name, value in config.items())


def report(run: RunRecord, searches: list[SearchSummary], winners: dict[str, dict[str, Any]]) -> Report:
    said = suites.report(run)
    every = [table for search in searches for table in (_outcomes(search), _importance(search)) if table.lines]
    every.append(said.whole[0]._replace(title="Finalists" * bool(run.samples)))
    return said._replace(
        heading="Tuning",
        closing=_closing(run, searches, winners),
        charts=partial(_charts, searches),
        tables=every,
        whole=every,
        scores=Table(),
        notes=suites.notes(run),
    )


def _outcomes(search: SearchSummary) -> Table:
    lines = []
    for outcome, number in Counter(trial["outcome"] for trial in search["trials"]).most_common():
        first = next(trial for trial in search["trials"] if trial["outcome"] == outcome)
        details = [f"{'Such as ' * (number > 1)}{knobs(first['knobs'])}: {first['reason']}"] if first["reason"] else []
        name = {"ok": "measured", "dropped": "dropped as clearly slower"}.get(outcome, outcome)
        lines.append(Line(name, [Cell(f"{number:,}", number, digits=0)], details=details))
    resumed = f", {search['resumed']:,} of them from an earlier run" if search["resumed"] else ""
    title = f"{search['case']}: {count(len(search['trials']), 'trial')} by {search['strategy']}{resumed}"
    return Table([Column("trials")], lines, title, "outcome")


def _importance(search: SearchSummary) -> Table:
    lines = [Line(name, [Cell(f"{share:.0%}", share, SHARE)]) for name, share in search["importance"].items()]
    return Table([Column("importance")], lines * (len(lines) > 1), f"{search['case']}: which knobs mattered", "knob")


def _closing(run: RunRecord, searches: list[SearchSummary], winners: dict[str, dict[str, Any]]) -> str:
    told = [_verdict(run, search, winners) for search in searches]
    rest = f" The table has {count(len(told) - _MOST_TOLD, 'more case')}." if len(told) > _MOST_TOLD else ""
    rest += " The trials are saved, and the same command goes on from them." * bool(
        run.ending != "complete" and run.sides
    )
    return " ".join(told[:_MOST_TOLD]) + rest if told else "Nothing was tuned."


def _verdict(run: RunRecord, search: SearchSummary, winners: dict[str, dict[str, Any]]) -> str:
    case = search["case"]
    rows = [row for row in run.rows if row["case"] == case]
    if case not in winners or not (row := next((row for row in rows if row.get("knobs") == winners[case]), None)):
        if not (good := [trial for trial in search["trials"] if trial["value"] is not None]):
            return f"No configuration of {case} worked."
        best = min(good, key=lambda trial: SIGNS[search["better"]] * (trial["value"] or 0))
        guess = f" Its best trial was {knobs(best['knobs'])}." * (run.ending != "complete")
        return f"No winner of {case} was confirmed.{guess}"
    if row["variant"] == NO_VARIANT:
        return f"Nothing surely beat the default of {case}, {knobs(winners[case])}."
    metric = row["metrics"].get(search["metric"]) or row["metrics"]["value"]
    text = f"The best for {case} is {knobs(winners[case])}, at {numbers.quantity(figure(metric) or 0, search['unit'])}"
    if rows[0]["variant"] != NO_VARIANT or not metric["ratio"]:
        return f"{text}."
    if search["metric"] != "time":
        return f"{text}: {numbers.change(metric['ratio'], metric['interval'])} against the default."
    ends = " to ".join(numbers.significant(1 / end) for end in reversed(metric["interval"] or []))
    return f"{text}: {numbers.significant(1 / metric['ratio'])}× as fast as the default{f' ({ends})' if ends else ''}."


def _charts(searches: list[SearchSummary], said: Report) -> list[Chart]:
    progress = filter(None, map(_best_so_far, searches[: charts.MOST_CHARTS]))
    return [*progress, *charts.overview(said), *charts.rooflines(said)]


def _best_so_far(search: SearchSummary) -> Chart | None:
    good = [(n, trial, trial["value"]) for n, trial in enumerate(search["trials"], 1) if trial["value"] is not None]
    if not good:
        return None
    factor, unit = numbers.scale(good[0][2], search["unit"]) if search["unit"] in ("s", "B") else (1, search["unit"])
    steps: list[Point] = []
    for number, trial, value in good:
        if not steps or (value / factor - steps[-1].y) * SIGNS[search["better"]] < 0:
            steps += [steps[-1]._replace(x=number - 1)] if steps and steps[-1].x < number - 1 else []
            text = f"{knobs(trial['knobs'])}: {numbers.quantity(value, search['unit'])}"
            steps.append(Point(number, value / factor, "", text))
    steps += [steps[-1]._replace(x=len(search["trials"]))] if steps[-1].x < len(search["trials"]) else []
    axis = Axis(search["metric"] + f" ({unit})" * bool(unit), charts.is_wide([step.y for step in steps], 16))
    caption = "The search's own quick estimates. The finalists' figures are the ones to quote."
    return Chart("lines", f"{search['case']}: best so far", Axis("trials"), axis, [Series("best", steps)], caption)
