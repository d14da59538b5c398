"""What the readers of other tools' files share."""

import contextlib
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Protocol

import msgspec

from abreast.commands.load.result import LoadRun
from abreast.commands.run.result import SuiteRun
from abreast.commands.shared.run import Run
from abreast.common.errors import UsageError
from abreast.common.names import number_repeats
from abreast.common.notes import Note
from abreast.results import summaries
from abreast.results.row import NO_VARIANT, Metric, Row, Samples, new_metric
from abreast.results.sides import SideFacts

Amount = Annotated[float, msgspec.Meta(ge=0, le=1e100)]
"""A time or a count, which is neither negative, NaN nor infinite."""


class Reader(Protocol):
    """A module of this package. `read` raises ValueError for a file that breaks the format."""

    @property
    def TOOL(self) -> str: ...

    def recognises(self, document: dict[str, Any]) -> bool: ...

    def read(self, document: dict[str, Any], path: Path) -> Run: ...


class ImportedCase(NamedTuple):
    row: Row
    samples: Samples | None = None


def imported_run(
    tool: str,
    cases: Sequence[ImportedCase],
    *,
    started: object = None,
    machine: Mapping[str, object] = {},
    side: SideFacts | None = None,
    metadata: Mapping[str, object] = {},
    run_type: type[SuiteRun | LoadRun] = SuiteRun,
    notes: Iterable[Note] = (),
) -> Run:
    """Return another tool's cases as a run. Empty facts are left out, and a name that comes twice is numbered."""
    for (row, samples), name in zip(cases, number_repeats(case.row["id"] for case in cases), strict=True):
        row["case"] += name.removeprefix(row["id"])
        row["id"] = row["comparison"] = name
        if samples:
            samples["id"] = name
    run = run_type(
        tool=tool,
        started=iso_time(started),
        side_by_side=False,
        ending="complete",
        machine={name: value if isinstance(value, int) else str(value) for name, value in _non_empty(machine).items()},
        metadata=_as_texts(metadata),
        sides=[{"label": tool, **(side or side_facts())}],
        rows=[case.row for case in cases],
        samples=[case.samples for case in cases if case.samples],
    )
    for note in notes:
        run.add_note(*note)
    return run


def side_facts(
    commit: object = None,
    uncommitted: object = None,
    python_version: object = None,
    versions: Mapping[str, object] = {},
) -> SideFacts:
    """Return what a file says about the code that was measured, in the types that a saved run must have."""
    side = SideFacts()
    if commit:
        side["commit"] = str(commit)
    if uncommitted is not None:
        side["uncommitted"] = bool(uncommitted)
    if python_version:
        side["python_version"] = str(python_version)
    side["versions"] = _as_texts(versions)
    return side


def _non_empty(facts: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in facts.items() if value not in (None, "")}


def _as_texts(facts: Mapping[str, object]) -> dict[str, str]:
    return {name: str(value) for name, value in _non_empty(facts).items()}


def iso_time(time: object) -> str:
    """Return a timestamp or a date in ISO format, or an empty text for anything else."""
    with contextlib.suppress(ValueError, OverflowError, OSError):
        if isinstance(time, (int, float)):
            return datetime.fromtimestamp(time, UTC).isoformat(timespec="seconds")
        return datetime.fromisoformat(str(time)).isoformat(timespec="seconds")
    return ""


def unknown_version_error(tool: str, version: object) -> UsageError:
    """Return an error whose message continues the file's name."""
    return UsageError(f"has version {version!r} of {tool}'s format, which this abreast does not know. Upgrade abreast.")


def has_entries(document: Mapping[str, Any], name: str, key: str) -> bool:
    """Return whether the document has a list of that name, whose first entry has that key."""
    entries = document.get(name)
    return isinstance(entries, list) and bool(entries) and isinstance(entries[0], dict) and key in entries[0]


def summarize(values: Sequence[float], unit: str = "s", **reported: Any) -> Metric:
    """Return the statistics of some values. Those that the tool itself `reported` replace the computed ones."""
    if len(values) == 1:
        return new_metric("value", unit=unit, mean=values[0], calls=1)
    figures = {"mean": math.fsum(values) / len(values), **summaries.distribution(values), "calls": len(values)}
    figures |= {name: figure for name, figure in reported.items() if figure is not None}
    return new_metric("value", unit=unit, **figures)


def new_samples(seconds: Sequence[float], calls: int = 1) -> Samples:
    """Return the samples of one process, each the mean of so many `calls`. `imported_run` fills in their id."""
    samples = Samples(id="", variant=NO_VARIANT, seconds=[], calls=[], process=[], round=[], use=[])
    add_samples(samples, seconds, calls, process=0)
    return samples


def add_samples(samples: Samples, seconds: Sequence[float], calls: int, process: int) -> None:
    count = len(seconds)
    samples["seconds"].extend(seconds)
    samples["calls"].extend([calls] * count)
    samples["process"].extend([process] * count)
    samples["round"].extend([0] * count)
    samples["use"].extend(["kept"] * count)


def parse_number(value: Any) -> Any:
    """Return a text such as "64" as a number, so that it can be a chart's axis. Other values stay as they are."""
    with contextlib.suppress(ValueError):
        number = json.loads(value) if isinstance(value, str) else value
        if type(number) in (int, float):
            return number if math.isfinite(number) else str(value)
    return value
