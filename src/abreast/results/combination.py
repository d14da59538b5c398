"""Several runs as one, in which each row remembers its source."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from abreast.results.row import Row
from abreast.results.run import SEVERAL, Run
from abreast.worker.suites.case import distinct


def combine(runs: Sequence[Run]) -> Run:
    """Each of `runs` needs a label."""
    if len(runs) == 1:
        return replace(runs[0], label="")
    parts = [part for run in runs for part in run.parts()]
    labels = distinct(part.label for part in parts)
    return _joined([replace(part, label=label) for part, label in zip(parts, labels, strict=True)])


def sections(run: Run) -> list[Run]:
    """The run, or its sources in sets that fit one table."""
    return [_joined(family) for family in _families(run.parts())] if run.kind == SEVERAL else [run]


def _families(parts: Sequence[Run]) -> list[list[Run]]:
    """Runs of one kind and tool. Tests join only as shards do: the same sides, and other cases."""
    families: list[tuple[object, set[str], list[Run]]] = []
    for part in parts:
        sides = [(side.get("label"), side.get("commit")) for side in part.sides] if part.is_test else None
        alone = part.label if part.kind in ("history", "machine", "bisect", "tune") else None
        key, ids = (part.kind, part.tool, part.smoke, sides, alone), {row["id"] for row in part.rows if part.is_test}
        family = next((family for family in families if family[0] == key and family[1].isdisjoint(ids)), None)
        if family is None:
            families.append(family := (key, set(), []))
        family[1].update(ids)
        family[2].append(part)
    return [members for _, _, members in families]


def _joined(parts: Sequence[Run]) -> Run:
    first = parts[0]
    if len(parts) == 1:
        return first
    alike = len(_families(parts)) == 1
    sides = zip(*(part.sides for part in parts), strict=False) if alike else ()
    rows: list[Row] = [{**row, "source": part.label} for part in parts for row in part.rows]
    places = {name: place for part in parts for shard in part.shards for name, place in shard["places"].items()}
    return Run(
        kind=first.kind if alike else SEVERAL,
        tool=", ".join(dict.fromkeys(part.tool for part in parts)),
        started=min(filter(None, (part.started for part in parts)), default=""),
        seconds=sum(part.seconds for part in parts),
        smoke=alike and first.smoke,
        revisions=alike and first.revisions,
        side_by_side=all(part.side_by_side for part in parts),
        ending=next((part.ending for part in parts if part.ending != "complete"), "complete"),
        machine=_shared([part.machine for part in parts]),
        metadata=_shared([part.metadata for part in parts]),
        sides=[_shared(side) for side in sides],
        fail_on=list(dict.fromkeys(kind for part in parts for kind in part.fail_on)),
        notes=list(dict.fromkeys(note for part in parts for note in part.notes)),
        removed=list(dict.fromkeys(case for part in parts for case in part.removed)),
        loosened=list({repr(change): change for part in parts for change in part.loosened}.values()),
        accepted={case: reason for part in parts for case, reason in part.accepted.items()},
        differences=list({repr(found): found for part in parts for found in part.differences}.values()),
        shards=[shard for part in parts for shard in part.shards],
        is_merged=True,
        capacities=[found for part in parts for found in part.capacities],
        sources=[replace(part, rows=[], samples=[]) for part in parts],
        rows=sorted(rows, key=lambda row: places.get(row["comparison"], 0)),
        samples=[{**samples, "source": part.label} for part in parts for samples in part.samples],
    )


def _shared(facts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """A table of facts, such as versions, keeps those entries that no run contradicts."""
    found = {name: fact for name, fact in facts[0].items() if all(other.get(name) == fact for other in facts)}
    for name in {name for own in facts for name, fact in own.items() if isinstance(fact, dict)} - found.keys():
        tables = [table for own in facts if isinstance(table := own.get(name), dict)]
        every = {key: fact for table in tables for key, fact in table.items()}
        found[name] = {key: fact for key, fact in every.items() if all(own.get(key, fact) == fact for own in tables)}
    return found
