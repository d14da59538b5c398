"""The table and the sentence of `abreast bisect`."""

from abreast.commands.bisect.details import Culprit
from abreast.reporting import sentences, suites
from abreast.reporting.layout import Report
from abreast.reporting.numbers import count
from abreast.reporting.tables import Cell, Column, Line, Table, change
from abreast.results.facts import short
from abreast.results.metrics import spec_of
from abreast.results.run import RunRecord

_SEVERAL = {
    "broken": "It is one of these {}. Those before the last cannot be built or run.",
    "spread": "None of these {} could be confirmed alone. The change may be spread over several.",
}


def report(run: RunRecord, culprits: list[Culprit]) -> Report:
    said, found = suites.report(run), [_table(culprits)] * bool(culprits)
    return said._replace(
        heading="Bisection", closing=_closing(run, culprits), tables=said.tables + found, whole=said.whole + found
    )


def _name(culprit: Culprit) -> str:
    return short(culprit["commit"] or "") or f"{short(culprit['good'])}..{short(culprit['suspects'][-1])}"


def _table(culprits: list[Culprit]) -> Table:
    lines = []
    for culprit in culprits:
        why, metric = culprit["why_several"], culprit["metric"]
        told = _SEVERAL[why].format(count(len(culprit["suspects"]), "commit")) if why else culprit["subject"]
        cells = [Cell(culprit["case"]), Cell(spec_of(metric).label), change(culprit["ratio"], culprit["interval"])]
        lines.append(Line(_name(culprit), cells, details=[told] * bool(told)))
    columns = [Column("case", is_text=True), Column("in", is_text=True), Column("change")]
    return Table(columns, lines, "Culprits, each against its parent", "commit")


def _closing(run: RunRecord, culprits: list[Culprit]) -> str:
    names = list(dict.fromkeys(map(_name, culprits)))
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
