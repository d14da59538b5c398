"""The table and the closing sentences of `abreast bisect`."""

from abreast.commands.bisect.details import Culprit
from abreast.reporting import sentences, suites
from abreast.reporting.layout import Report
from abreast.reporting.numbers import count
from abreast.reporting.tables import Cell, Column, Line, Table, change
from abreast.results.facts import short_revision
from abreast.results.metrics import spec_of
from abreast.results.run import RunRecord

_WHY_SEVERAL = {
    "broken": "The culprit is one of these {}. Those before the last cannot be built or run.",
    "spread": "None of these {} could be confirmed alone. The change may be spread over several.",
}


def report(run: RunRecord, culprits: list[Culprit]) -> Report:
    ends = suites.report(run)
    tables = [_table(culprits)] if culprits else []
    return ends._replace(
        heading="Bisection",
        closing=_closing(run, culprits),
        tables=ends.tables + tables,
        full_tables=ends.full_tables + tables,
    )


def _name(culprit: Culprit) -> str:
    if culprit["commit"]:
        return short_revision(culprit["commit"])
    return f"{short_revision(culprit['good'])}..{short_revision(culprit['suspects'][-1])}"


def _table(culprits: list[Culprit]) -> Table:
    columns = [Column("case", is_text=True), Column("in", is_text=True), Column("change")]
    return Table(columns, [_line(culprit) for culprit in culprits], "Culprits, each against its parent", "commit")


def _line(culprit: Culprit) -> Line:
    if why := culprit["why_several"]:
        detail = _WHY_SEVERAL[why].format(count(len(culprit["suspects"]), "commit"))
    else:
        detail = culprit["subject"]
    metric = spec_of(culprit["metric"]).label
    cells = [Cell(culprit["case"]), Cell(metric), change(culprit["ratio"], culprit["interval"])]
    return Line(_name(culprit), cells, details=[detail] if detail else [])


def _closing(run: RunRecord, culprits: list[Culprit]) -> str:
    parts = []
    if culprits:
        parts.append(f"The change came with {', '.join(dict.fromkeys(map(_name, culprits)))}.")
    if run.ending == "complete":
        parts += _unsearched_cases(run)
    else:
        parts.append("The bisection is not finished. Run the same command again to continue it.")
    if not parts:
        parts.append("No change was shown between the ends, so no commit is named.")
        if run.findings()["inconclusive"]:
            parts.append("A higher --max-pairs may show one.")
    return " ".join(parts)


def _unsearched_cases(run: RunRecord) -> list[str]:
    """Return a sentence for each end at which some cases do not run."""
    remedies = {"base": "Give a later good end.", "head": "Give an earlier bad end."}
    messages = []
    for side, (variant, remedy) in zip(run.sides, remedies.items(), strict=False):
        cases = [
            row["case"]
            for row in run.rows
            if row["variant"] == variant and (row.get("is_new") or row["status"] == "failed")
        ]
        if cases:
            names = sentences.names_or_count(cases, "case")
            messages.append(f"Cases that do not run at {side['label']} were not searched: {names}. {remedy}")
    return messages
