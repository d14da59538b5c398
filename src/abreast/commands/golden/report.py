"""The tables and sentences of `abreast golden`."""

from collections import Counter

from abreast.reporting import cases, sentences, suites
from abreast.reporting.layout import Report, base_report, grouped
from abreast.reporting.numbers import count
from abreast.reporting.tables import Cell, Column, Line, Table, Tone
from abreast.results.row import GoldenState, Row
from abreast.results.run import RunRecord

_STATES: dict[GoldenState | None, tuple[str, Tone, str]] = {
    "differs": ("DIFFERS", "bad", "differing"),
    "missing": ("MISSING", "bad", "missing"),
    "refused": ("REFUSED", "bad", "refused"),
    "unexplained": ("CHANGED WITHOUT A REASON", "bad", "changed without a reason"),
    "replaced": ("replaced", "unsure", "replaced"),
    "removed": ("removed", "unsure", "removed"),
    "orphan": ("orphan", "unsure", "without a benchmark or test"),
    "added": ("added", "good", "added"),
    "recorded": ("recorded", "good", "recorded"),
    "matches": ("", "plain", "matching"),
    "unchanged": ("", "plain", "unchanged"),
}
_NAMED = 40


def check_report(run: RunRecord) -> Report:
    said = _report(run, "No case has a golden.")
    if matching := len(said.folded.lines):
        return said._replace(
            folded_summary=f"{count(matching, 'case matches its golden', 'cases match their goldens')}."
        )
    return said


def diff_report(run: RunRecord) -> Report:
    return _report(run, "No golden has changed.")._replace(title=sentences.sides(run))


def prune_report(run: RunRecord) -> Report:
    return _report(run, "There are no orphans.")


def _report(run: RunRecord, if_empty: str) -> Report:
    groups = grouped(run, lambda name, _, rows: (_line(name, row) for row in rows))
    said = base_report(run, "Goldens", [], groups, lambda group: run.smoke and suites.is_unchanged(run, group), True)
    return said._replace(closing=_closing(run) or if_empty, notes=suites.notes(run))


def _line(name: str, row: Row) -> Line:
    if "golden" not in row:
        return cases.amend(Line(name, []), row, [])
    word, tone, _ = _STATES[row["golden"]]
    return Line(name, [], word, tone, list(filter(None, [row["outputs_reason"], *row["notes"]])))


def _closing(run: RunRecord) -> str:
    states = Counter(row.get("golden") for row in run.rows)
    parts = [f"{states[state]:,} {word}" for state, (*_, word) in _STATES.items() if states[state]]
    parts += [f"{len(failed):,} failed"] if (failed := run.failures()) else []
    if not parts:
        return ""
    return f"Goldens: {', '.join(parts)}." + " Record the missing ones with `abreast golden record`." * bool(
        states["missing"]
    )


def coverage(run: RunRecord) -> Report:
    """The operators that are exercised, and a note on the rest of each namespace."""
    lines = [
        Line(
            row["id"],
            [Cell(f"{number:,}" if number else "", number or None, digits=0) for number in row["params"].values()],
        )
        for row in run.rows
    ]
    whole = Table([Column("goldens, forward"), Column("backward")], lines, "", "operator")
    unused: dict[str, list[str]] = {}
    for row in run.rows:
        if not any(row["params"].values()):
            unused.setdefault(row["group"], []).append(row["id"].partition("::")[2])
    notes = [
        f"Not exercised in {space}: {', '.join(names) if len(names) <= _NAMED else f'{len(names):,} operators'}."
        for space, names in unused.items()
    ]
    notes += ["--format csv and -o list them all."] * any(len(names) > _NAMED for names in unused.values())
    used = [row["params"] for row in run.rows if any(row["params"].values())]
    ways = " and ".join(f"{sum(bool(own[way]) for own in used):,} {way}" for way in ("forward", "backward"))
    return base_report(run, "Goldens", [], [])._replace(
        closing=f"The goldens exercise {len(used):,} of {count(len(run.rows), 'operator')}: {ways}.",
        tables=[whole._replace(lines=[one for one in lines if any(cell.text for cell in one.cells)])],
        whole=[whole],
        notes=notes + run.notes,
    )
