"""The report of `abreast machine`."""

from abreast.commands.machine.details import NoiseCheck
from abreast.reporting import cases, sentences
from abreast.reporting.layout import Report, base_report
from abreast.reporting.numbers import count, percent
from abreast.reporting.tables import SHARE, Cell, Column, Line, Table, statistic
from abreast.results.run import RunRecord


def report(run: RunRecord, noise: list[NoiseCheck]) -> Report:
    lines = [
        Line(own["check"], [Cell(own["state"])], *(("noisy", "unsure", [own["remedy"]]) if own["remedy"] else ()))
        for own in noise
    ]
    tables = [Table([Column("state")], lines, "", "check")]
    lines, smallest = [], []
    for row in run.rows:
        cells = [Cell(), Cell()]
        if found := row["metrics"].get("resolution"):
            smallest.append(found["value"])
            cells = [statistic(row["metrics"]["time"]), Cell(f"{found['value']:.1%}", found["value"], SHARE)]
        lines.append(cases.amend(Line(row["case"], cells), row, []))
    tables.append(Table([Column("time"), Column("smallest change")], lines, "", "work"))
    closing = f"{count(sum(bool(own['remedy']) for own in noise), 'source')} of noise."
    if smallest:
        pairs = min(row["metrics"]["resolution"]["processes"] for row in run.rows if row["metrics"])
        closing += f" In {pairs} pairs, a change of {min(smallest):.1%} to {max(smallest):.1%}, by the kind of work,"
        closing += " would show nine times in ten."
        if max(smallest) > (threshold := run.rows[0]["threshold"]):
            closing += f" At a threshold of {percent(threshold)}, expect some inconclusive cases."
    said = base_report(run, "Machine", [], [])
    hidden = any(own["state"] == "not visible" for own in noise)
    notes = run.notes + ["What is not visible, as in a virtual machine, may still add noise."] * hidden
    return said._replace(
        title=sentences.machine(run), machine="", closing=closing, tables=tables, whole=tables, notes=notes
    )
