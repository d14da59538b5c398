"""The tables and sentences of `abreast tune`."""

from collections import Counter

from abreast.render import numbers, suites
from abreast.render.numbers import count
from abreast.render.report import Report
from abreast.render.tables import SHARE, Cell, Column, Line, Table
from abreast.results.extras import Searched
from abreast.results.row import NO_VARIANT, SIGNS, figure
from abreast.results.run import Run
from abreast.worker.suites.case import label

_MOST_TOLD = 5


def knobs(config: dict[str, object]) -> str:
    return ", ".join(f"{name}={label(value)}" for name, value in config.items())


def report(run: Run) -> Report:
    said = suites.report(run)
    every = [table for search in run.searches for table in (_outcomes(search), _importance(search)) if table.lines]
    every.append(said.whole[0]._replace(title="Finalists" * bool(run.samples)))
    return said._replace(
        heading="Tuning", closing=_closing(run), tables=every, whole=every, scores=Table(), notes=suites.notes(run)
    )


def _outcomes(search: Searched) -> Table:
    lines = []
    for outcome, number in Counter(trial["outcome"] for trial in search["trials"]).most_common():
        first = next(trial for trial in search["trials"] if trial["outcome"] == outcome)
        details = [f"{'Such as ' * (number > 1)}{knobs(first['knobs'])}: {first['reason']}"] if first["reason"] else []
        name = {"ok": "measured", "dropped": "dropped as clearly slower"}.get(outcome, outcome)
        lines.append(Line(name, [Cell(f"{number:,}", number, digits=0)], details=details))
    resumed = f", {search['resumed']:,} of them from an earlier run" if search["resumed"] else ""
    title = f"{search['case']}: {count(len(search['trials']), 'trial')} by {search['strategy']}{resumed}"
    return Table([Column("trials")], lines, title, "outcome")


def _importance(search: Searched) -> Table:
    lines = [Line(name, [Cell(f"{share:.0%}", share, SHARE)]) for name, share in search["importance"].items()]
    return Table([Column("importance")], lines * (len(lines) > 1), f"{search['case']}: which knobs mattered", "knob")


def _closing(run: Run) -> str:
    told = [_verdict(run, search) for search in run.searches]
    rest = f" The table has {count(len(told) - _MOST_TOLD, 'more case')}." if len(told) > _MOST_TOLD else ""
    rest += " The trials are saved, and the same command goes on from them." * bool(
        run.ending != "complete" and run.sides
    )
    return " ".join(told[:_MOST_TOLD]) + rest if told else "Nothing was tuned."


def _verdict(run: Run, search: Searched) -> str:
    case = search["case"]
    rows = [row for row in run.rows if row["case"] == case]
    if case not in run.best or not (row := next((row for row in rows if row.get("knobs") == run.best[case]), None)):
        if not (good := [trial for trial in search["trials"] if trial["value"] is not None]):
            return f"No configuration of {case} worked."
        best = min(good, key=lambda trial: SIGNS[search["better"]] * (trial["value"] or 0))
        guess = f" Its best trial was {knobs(best['knobs'])}." * (run.ending != "complete")
        return f"No winner of {case} was confirmed.{guess}"
    if row["variant"] == NO_VARIANT:
        return f"Nothing surely beat the default of {case}, {knobs(run.best[case])}."
    metric = row["metrics"].get(search["metric"]) or row["metrics"]["value"]
    text = f"The best for {case} is {knobs(run.best[case])}, at {numbers.quantity(figure(metric) or 0, search['unit'])}"
    if rows[0]["variant"] != NO_VARIANT or not metric["ratio"]:
        return f"{text}."
    if search["metric"] != "time":
        return f"{text}: {numbers.change(metric['ratio'], metric['interval'])} against the default."
    ends = " to ".join(numbers.significant(1 / end) for end in reversed(metric["interval"] or []))
    return f"{text}: {numbers.significant(1 / metric['ratio'])}× as fast as the default{f' ({ends})' if ends else ''}."
