"""The report of `abreast machine`."""

from abreast.commands.machine.details import NOT_VISIBLE, NoiseCheck
from abreast.reporting import cases, sentences
from abreast.reporting.layout import Report, base_report
from abreast.reporting.numbers import count, percent
from abreast.reporting.tables import SHARE, Cell, Column, Line, Table, statistic
from abreast.results.row import Row
from abreast.results.run import RunRecord


def report(run: RunRecord, checks: list[NoiseCheck]) -> Report:
    tables = [
        Table([Column("state")], [_check_line(check) for check in checks], "", "check"),
        Table([Column("time"), Column("smallest change")], [_resolution_line(row) for row in run.rows], "", "work"),
    ]
    notes = list(run.notes)
    if any(check["state"] == NOT_VISIBLE for check in checks):
        notes.append("A setting that is not visible, as in a virtual machine, may still add noise.")
    summary = _summary(run.rows, checks)
    return base_report(run, "Machine", [], [])._replace(
        title=sentences.machine(run), machine="", closing=summary, tables=tables, full_tables=tables, notes=notes
    )


def _check_line(check: NoiseCheck) -> Line:
    cells = [Cell(check["state"])]
    if check["remedy"]:
        return Line(check["check"], cells, "noisy", "unsure", [check["remedy"]])
    return Line(check["check"], cells)


def _resolution_line(row: Row) -> Line:
    cells = [Cell(), Cell()]
    if resolution := row["metrics"].get("resolution"):
        change = resolution["value"]
        cells = [statistic(row["metrics"]["time"]), Cell(f"{change:.1%}", change, SHARE)]
    return cases.with_row_status(Line(row["case"], cells), row, [])


def _summary(rows: list[Row], checks: list[NoiseCheck]) -> str:
    noisy_checks = [check for check in checks if check["remedy"]]
    summary = f"{count(len(noisy_checks), 'source')} of noise."
    measured = [row for row in rows if "resolution" in row["metrics"]]
    if not measured:
        return summary
    changes = [row["metrics"]["resolution"]["value"] for row in measured]
    pairs = min(row["metrics"]["resolution"]["processes"] for row in measured)
    summary += (
        f" In {pairs} pairs, a change of {min(changes):.1%} to {max(changes):.1%}, depending on the kind of work,"
        " would show nine times in ten."
    )
    threshold = measured[0]["threshold"]
    if max(changes) > threshold:
        summary += f" At a threshold of {percent(threshold)}, expect some inconclusive cases."
    return summary
