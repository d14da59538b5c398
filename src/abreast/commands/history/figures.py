"""Takes from a saved run the figures that belong in a history.

The index keeps these figures in the cache. After changing which are taken, raise `INDEX_VERSION` in `index.py`.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from abreast.commands.load.points import failed_requests
from abreast.commands.load.result import LoadRun
from abreast.commands.shared.run import Run
from abreast.results.metrics import Direction, judged_metrics
from abreast.results.row import Row, main_value
from abreast.results.sides import SideFacts

_VERSION_LENGTH = 12  # asv's versions are long hashes.
_DEFAULT_TIMING_MODES = {"timer": "wall", "l2": "warm"}


class MeasuredSide(NamedTuple):
    """Where and when one side of a run was measured, and what it ran."""

    machine: str
    commit: str | None
    uncommitted: bool
    started: str
    versions: dict[str, str]


class SeriesKey(NamedTuple):
    """Figures are put in one series only if all of this is the same."""

    machine: str
    id: str
    metric: str
    unit: str
    better: Direction
    work: str = ""  # the shapes of the inputs or the version of the benchmark, where the run records one


class SideFigures(NamedTuple):
    side: MeasuredSide
    values: dict[SeriesKey, float]


def figures(run: Run) -> Iterator[SideFigures]:
    """Yield the figures of each side. Unfinished runs, searches and comparisons of environments have none."""
    for part in run.parts():
        if not part.is_history or part.smoke or part.ending not in ("complete", "out of time"):
            continue
        if not part.is_test:
            yield _side_figures(part, part.sides[0] if part.sides else {}, part.rows)
        elif part.revisions:
            for side, variant in zip(part.sides, ("base", "head"), strict=False):
                if side.get("has_these_benchmarks", True):
                    yield _side_figures(part, side, [row for row in part.rows if row["variant"] == variant])


def _side_figures(run: Run, side: SideFacts, rows: list[Row]) -> SideFigures:
    measured = _measured_side(run, side)
    id_counts = Counter(row["id"] for row in rows)
    values = {}
    for row in filter(_is_valid, rows):
        series_id = _series_id(row, has_variants=id_counts[row["id"]] > 1)
        work = _work(row)
        judged = judged_metrics(row["metrics"])
        for name, metric in row["metrics"].items():
            if name in judged and (value := main_value(metric)) is not None:
                values[SeriesKey(measured.machine, series_id, name, metric["unit"], metric["better"], work)] = value
    return SideFigures(measured, values)


def _work(row: Row) -> str:
    if shapes := row.get("runtime", {}).get("input_shapes"):
        return str(shapes)
    return f"version {row['code'][:_VERSION_LENGTH]}" if "code" in row else ""


def _is_valid(row: Row) -> bool:
    """Return whether a row timed correct work. Wrong outputs and failed requests can be fast for the wrong reason."""
    is_wrong = row["outputs"] == "differ" and not row["accepted"]
    return row["status"] == "ok" and not is_wrong and not failed_requests(row)


def _series_id(row: Row, has_variants: bool) -> str:
    """Return the row's id, followed by its variant and timing modes where those make it a different series."""
    words = [row["id"]]
    if has_variants:
        words.append(row["variant"])
    runtime = row.get("runtime", {})
    for option, default in _DEFAULT_TIMING_MODES.items():
        if (mode := runtime.get(option, default)) != default:
            words.append(str(mode))
    return " ".join(words)


def _measured_side(run: Run, side: SideFacts) -> MeasuredSide:
    commit = side.get("commit")
    if not run.is_test:  # A test has two commits, so the metadata cannot stand for either.
        commit = run.metadata.get("commit") or commit
    versions = {"Python": side.get("python_version"), "driver": run.machine.get("driver")} | side.get("versions", {})
    return MeasuredSide(
        machine=_machine_name(run, side),
        commit=commit,
        uncommitted=bool(side.get("uncommitted")),
        started=run.metadata.get("commit_date") or run.started,  # asv measures old commits in any order.
        versions={name: str(version) for name, version in versions.items() if version},
    )


def _machine_name(run: Run, side: SideFacts) -> str:
    """Return the name of what was measured on. For a load test, that is the server and not the client."""
    parts = [run.metadata.get("machine")]
    if isinstance(run, LoadRun):
        parts.append(side.get("model") or run.metadata.get("model") or "a server")
    else:
        parts.append(run.machine.get("cpu"))
        for plural, singular in (("cores", "core"), ("threads", "thread")):
            if plural in run.machine:
                number = run.machine[plural]
                parts.append(f"{number} {singular if number == 1 else plural}")
        parts.append(run.machine.get("gpu"))
    parts.append(run.metadata.get("environment"))
    name = ", ".join(str(part) for part in parts if part) or "an unknown machine"
    return name if run.tool == "abreast" else f"{name}, by {run.tool}"
