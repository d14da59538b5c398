"""The table of the machine and the versions."""

from abreast.reporting.tables import Cell, Column, Line, Table
from abreast.results.facts import facts
from abreast.results.run import RunRecord

_MOST_COLUMNS = 4


def fact_table(run: RunRecord) -> Table:
    """A column for each side or run. With many of them, a line for each value of a fact and the runs that have it."""
    columns = [
        (" ".join(filter(None, [part.label, str(side.get("label", "")) * (len(part.sides) > 1)])), facts(part, side))
        for part in run.parts()
        for side in part.sides or [{}]
    ]
    names = dict.fromkeys(name for _, own in columns for name in own)
    if len(columns) <= _MOST_COLUMNS:
        lines = [Line(name, [Cell(own.get(name, "")) for _, own in columns]) for name in names]
        return Table([Column(label or "value", is_text=True) for label, _ in columns], lines, "", "fact")
    lines = []
    for name in names:
        holders: dict[str, list[str]] = {}
        for label, own in columns:
            holders.setdefault(own.get(name, ""), []).append(label)
        holders.pop("", None)
        if name == "Started" and len(holders) > 1:
            holders = {f"{min(holders)} to {max(holders)}": [label for own in holders.values() for label in own]}
        for value, labels in holders.items():
            lines.append(Line(name, [Cell(value), Cell("all" if len(labels) == len(columns) else ", ".join(labels))]))
    return Table([Column("value", is_text=True), Column("runs", is_text=True)], lines, "", "fact")
