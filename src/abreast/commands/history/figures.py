"""What a history takes from a saved run."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from abreast.commands.load.points import lost_requests
from abreast.commands.load.result import LoadRun
from abreast.commands.shared.run import Run
from abreast.results.metrics import Direction, judged_metrics
from abreast.results.row import Row, figure
from abreast.results.sides import SideFacts


class Measured(NamedTuple):
    """One side of a run."""

    machine: str
    commit: str | None
    uncommitted: bool
    started: str
    versions: dict[str, str]


class Key(NamedTuple):
    """Figures are put in one series only if all of this is the same."""

    machine: str
    id: str
    metric: str
    unit: str
    better: Direction


def figures(run: Run) -> Iterator[tuple[Measured, dict[Key, float]]]:
    """Comparisons of environments, searches and the like are no part of a history."""
    for part in run.parts():
        if part.smoke or part.ending not in ("complete", "out of time"):
            continue
        if part.is_history and part.is_test and part.revisions:
            for side, variant in zip(part.sides, ("base", "head"), strict=False):
                if side.get("has_these_benchmarks", True):
                    yield _of_side(part, side, [row for row in part.rows if row["variant"] == variant])
        elif part.is_history and not part.is_test:
            yield _of_side(part, part.sides[0] if part.sides else {}, part.rows)


def _of_side(run: Run, side: SideFacts, rows: list[Row]) -> tuple[Measured, dict[Key, float]]:
    machine, shared, found = _machine(run, side), Counter(row["id"] for row in rows), {}
    for row in rows:
        if row["status"] == "ok" and (row["outputs"] != "differ" or row["accepted"]) and not lost_requests(row):
            runtime = row.get("runtime", {})
            more = [row["variant"]] * (shared[row["id"]] > 1)
            more += [
                str(runtime[name]) for name in ("timer", "l2") if runtime.get(name, "wall") not in ("wall", "warm")
            ]
            for name, metric in row["metrics"].items():
                if name in judged_metrics(row["metrics"]) and (value := figure(metric)) is not None:
                    found[Key(machine, " ".join([row["id"], *more]), name, metric["unit"], metric["better"])] = value
    versions = {"Python": side.get("python_version"), "driver": run.machine.get("driver")} | side.get("versions", {})
    commit = (not run.is_test and run.metadata.get("commit")) or side.get("commit")
    known = {str(name): str(version) for name, version in versions.items() if version}
    return Measured(machine, commit and str(commit), bool(side.get("uncommitted")), run.started, known), found


def _machine(run: Run, side: SideFacts) -> str:
    """What a load test measures is the server."""
    facts = run.machine
    parts = [run.metadata.get("machine")]
    if isinstance(run, LoadRun):
        parts += [side.get("model") or run.metadata.get("model") or "a server"]
    else:
        parts += [
            facts.get("cpu"),
            *(
                f"{facts[name]} {name.rstrip('s' * (facts[name] == 1))}"
                for name in ("cores", "threads")
                if name in facts
            ),
        ]
        parts += [facts.get("gpu")]
    name = ", ".join(map(str, filter(None, parts))) or "an unknown machine"
    return name if run.tool == "abreast" else f"{name}, by {run.tool}"
