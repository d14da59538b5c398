"""The table of the machine and the versions."""

from abreast.reporting.tables import Cell, Column, Line, Table
from abreast.results.facts import STARTED, facts
from abreast.results.run import RunRecord

_MAX_COLUMNS = 4
_LabelledFacts = list[tuple[str, dict[str, str]]]


def fact_table(run: RunRecord) -> Table:
    """Return a table with a column for each side or run. If there are many, it has a line for each value instead."""
    sides: _LabelledFacts = []
    for part in run.parts():
        for side in part.sides or [{}]:
            side_label = side.get("label", "") if len(part.sides) > 1 else ""
            sides.append((" ".join(filter(None, [part.label, side_label])), facts(part, side)))
    names = dict.fromkeys(name for _, side_facts in sides for name in side_facts)
    if len(sides) <= _MAX_COLUMNS:
        columns = [Column(label or "value", is_text=True) for label, _ in sides]
        lines = [Line(name, [Cell(side_facts.get(name, "")) for _, side_facts in sides]) for name in names]
    else:
        columns = [Column("value", is_text=True), Column("runs", is_text=True)]
        lines = [line for name in names for line in _lines_by_value(name, sides)]
    return Table(columns, lines, "", "fact")


def _lines_by_value(name: str, sides: _LabelledFacts) -> list[Line]:
    """Return a line for each value of one fact, with the runs that have that value."""
    labels_by_value: dict[str, list[str]] = {}
    for label, side_facts in sides:
        if value := side_facts.get(name):
            labels_by_value.setdefault(value, []).append(label)
    if name == STARTED and len(labels_by_value) > 1:
        period = f"{min(labels_by_value)} to {max(labels_by_value)}"
        labels_by_value = {period: [label for labels in labels_by_value.values() for label in labels]}
    return [
        Line(name, [Cell(value), Cell("all" if len(labels) == len(sides) else ", ".join(labels))])
        for value, labels in labels_by_value.items()
    ]
