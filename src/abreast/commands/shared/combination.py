"""Combines several runs into one, in which each row remembers its source."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self, cast

from msgspec.structs import replace

from abreast.commands.shared.run import Run
from abreast.common.names import number_repeats
from abreast.results.row import Row
from abreast.results.sides import SideFacts


class MixedRun(Run, frozen=True, kw_only=True):
    """A combination of runs that do not fit one table. Its own fields repeat its sources', for readers of the JSON."""

    kind: str = "several"
    removed: list[str] = []
    loosened: list[dict[str, Any]] = []
    accepted: dict[str, str] = {}
    differences: list[dict[str, Any]] = []
    capacities: list[dict[str, Any]] = []

    def sections(self) -> list[Self]:
        return [cast(Self, _join(group)) for group in _table_groups(self.parts())]


def combine(runs: Sequence[Run]) -> Run:
    """Return one run that holds them all. Each of `runs` needs a label."""
    if len(runs) == 1:
        return replace(runs[0], label="")
    parts = [part for run in runs for part in run.parts()]
    labels = number_repeats(part.label for part in parts)
    return _join([replace(part, label=label) for part, label in zip(parts, labels, strict=True)])


class _TableGroup(NamedTuple):
    key: object  # what its runs have in common
    case_ids: set[str]
    runs: list[Run]


def _table_groups(parts: Sequence[Run]) -> list[list[Run]]:
    """Group the runs that fit one table: those of one kind and tool.

    Tests fit together only as shards do, with the same sides and different cases.
    """
    groups: list[_TableGroup] = []
    for part in parts:
        sides = [(side.get("label"), side.get("commit")) for side in part.sides] if part.is_test else None
        key = (part.kind, part.tool, part.smoke, sides, None if part.shares_table else part.label)
        case_ids = {row["id"] for row in part.rows} if part.is_test else set()
        group = next((group for group in groups if group.key == key and group.case_ids.isdisjoint(case_ids)), None)
        if group is None:
            group = _TableGroup(key, set(), [])
            groups.append(group)
        group.case_ids.update(case_ids)
        group.runs.append(part)
    return [group.runs for group in groups]


def _join(parts: Sequence[Run]) -> Run:
    first = parts[0]
    if len(parts) == 1:
        return first
    fit_one_table = len(_table_groups(parts)) == 1
    run_type = type(first) if fit_one_table else MixedRun
    sides = zip(*(part.sides for part in parts), strict=False) if fit_one_table else ()
    rows: list[Row] = [{**row, "source": part.label} for part in parts for row in part.rows]
    places = {name: place for part in parts for shard in part.shards for name, place in shard["places"].items()}
    notes = {note.text: note.code for part in parts for note in part.coded_notes()}
    return run_type(
        kind=first.kind if fit_one_table else "several",
        tool=", ".join(dict.fromkeys(part.tool for part in parts)),
        started=min(filter(None, (part.started for part in parts)), default=""),
        seconds=sum(part.seconds for part in parts),
        smoke=fit_one_table and first.smoke,
        revisions=fit_one_table and first.revisions,
        side_by_side=all(part.side_by_side for part in parts),
        ending=next((part.ending for part in parts if part.ending != "complete"), "complete"),
        machine=_common_facts([part.machine for part in parts]),
        metadata=_common_facts([part.metadata for part in parts]),
        sides=[cast(SideFacts, _common_facts(side)) for side in sides],
        fail_on=list(dict.fromkeys(kind for part in parts for kind in part.fail_on)),
        notes=list(notes),
        note_codes=list(notes.values()),
        shards=[shard for part in parts for shard in part.shards],
        is_merged=True,
        sources=[replace(part, rows=[], samples=[]) for part in parts],
        rows=sorted(rows, key=lambda row: places.get(row["comparison"], 0)),
        samples=[{**samples, "source": part.label} for part in parts for samples in part.samples],
        **_joined_details(run_type, parts),
    )


def _joined_details(run_type: type[Run], parts: Sequence[Run]) -> dict[str, Any]:
    """Join the fields that a command adds to `Run`: lists without their repeats, and tables by their keys."""
    details: dict[str, Any] = {}
    for name in set(run_type.__struct_fields__) - set(Run.__struct_fields__):
        values = [getattr(part, name) for part in parts if hasattr(part, name)]
        if values and isinstance(values[0], list):
            details[name] = list({repr(item): item for value in values for item in value}.values())
        elif values and isinstance(values[0], dict):
            details[name] = {key: item for value in values for key, item in value.items()}
    return details


def _common_facts(facts_by_run: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the facts on which all runs agree. A nested table keeps the entries that no run contradicts."""
    common = {
        name: value
        for name, value in facts_by_run[0].items()
        if all(facts.get(name) == value for facts in facts_by_run)
    }
    table_names = {name for facts in facts_by_run for name, value in facts.items() if isinstance(value, dict)}
    for name in table_names - common.keys():
        tables = [table for facts in facts_by_run if isinstance(table := facts.get(name), dict)]
        merged = {key: value for table in tables for key, value in table.items()}
        common[name] = {
            key: value for key, value in merged.items() if all(table.get(key, value) == value for table in tables)
        }
    return common
