"""The table and the sentence of `abreast bisect`."""

from abreast.render import cases
from abreast.render.numbers import count
from abreast.render.tables import Cell, Column, Line, Table, change
from abreast.results.run import Culprit, Run

_SEVERAL = {
    "broken": "It is one of these {}. Those before the last cannot be built or run.",
    "spread": "None of these {} could be confirmed alone. The change may be spread over several.",
}


def _name(culprit: Culprit) -> str:
    return (culprit["commit"] or "")[:7] or f"{culprit['good'][:7]}..{culprit['suspects'][-1][:7]}"


def table(run: Run) -> Table:
    lines = []
    for culprit in run.culprits:
        why, metric = culprit["why_several"], culprit["metric"]
        told = _SEVERAL[why].format(count(len(culprit["suspects"]), "commit")) if why else culprit["subject"]
        cells = [
            Cell(culprit["case"]),
            Cell(cases.NAMES.get(metric, metric)),
            change(culprit["ratio"], culprit["interval"]),
        ]
        lines.append(Line(_name(culprit), cells, details=[told] * bool(told)))
    columns = [Column("case", is_text=True), Column("in", is_text=True), Column("change")]
    return Table(columns, lines, "Culprits, each against its parent", "commit")


def closing(run: Run) -> str:
    names = list(dict.fromkeys(map(_name, run.culprits)))
    found = f"The change came with {', '.join(names)}." if names else ""
    if run.ending != "complete":
        return f"{found} The bisection is not finished. The same command goes on with it.".strip()
    unsure = " More --max-pairs may show one." * bool(run.findings()["inconclusive"])
    return found or f"No change was shown between the ends, so no commit is named.{unsure}"
