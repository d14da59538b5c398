"""The table and the sentence of `abreast bisect`."""

from abreast.render import cases, sentences, suites
from abreast.render.numbers import count
from abreast.render.report import Report
from abreast.render.tables import Cell, Column, Line, Table, change
from abreast.results.extras import Culprit
from abreast.results.facts import short
from abreast.results.run import Run

_SEVERAL = {
    "broken": "It is one of these {}. Those before the last cannot be built or run.",
    "spread": "None of these {} could be confirmed alone. The change may be spread over several.",
}


def report(run: Run) -> Report:
    said, found = suites.report(run), [_table(run)] * bool(run.culprits)
    return said._replace(
        heading="Bisection", closing=_closing(run), tables=said.tables + found, whole=said.whole + found
    )


def _name(culprit: Culprit) -> str:
    return short(culprit["commit"] or "") or f"{short(culprit['good'])}..{short(culprit['suspects'][-1])}"


def _table(run: Run) -> Table:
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


def _closing(run: Run) -> str:
    names = list(dict.fromkeys(map(_name, run.culprits)))
    found = f"The change came with {', '.join(names)}." if names else ""
    if run.ending != "complete":
        return f"{found} The bisection is not finished. The same command goes on with it.".strip()
    for side, variant, way in zip(run.sides, ("base", "head"), ("a later", "an earlier"), strict=False):
        absent = [
            row["case"]
            for row in run.rows
            if row["variant"] == variant and (row.get("is_new") or row["status"] == "failed")
        ]
        if absent:
            found += (
                f" Not searched, for not running at {side['label']}: {sentences.named(absent, 'case')}. Give {way} end."
            )
    unsure = " More --max-pairs may show one." * bool(run.findings()["inconclusive"])
    return found.strip() or f"No change was shown between the ends, so no commit is named.{unsure}"
