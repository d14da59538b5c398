"""What the readers of other tools' files share."""

import contextlib
import json
import math
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Protocol, cast

import msgspec

from abreast.commands.load.result import LoadRun
from abreast.commands.run.result import SuiteRun
from abreast.commands.shared.run import Run
from abreast.common.errors import UsageError
from abreast.common.names import distinct
from abreast.results import summaries
from abreast.results.row import NO_VARIANT, Metric, Row, Samples, Use, new_metric
from abreast.results.sides import SideFacts

Amount = Annotated[float, msgspec.Meta(ge=0, le=1e100)]
"""A time or a count: neither negative, NaN nor infinite."""


class Reader(Protocol):
    """A module of this package. `read` raises ValueError for a file that breaks the format."""

    @property
    def TOOL(self) -> str: ...

    def recognises(self, document: dict[str, Any]) -> bool: ...

    def read(self, document: dict[str, Any], path: Path) -> Run: ...


def imported(
    tool: str,
    cases: Sequence[tuple[Row, Samples | None]],
    started: object = None,
    machine: Mapping[str, Any] = {},
    side: Mapping[str, Any] = {},
    metadata: Mapping[str, Any] = {},
    run_type: type[SuiteRun | LoadRun] = SuiteRun,
    notes: Sequence[str] = (),
) -> Run:
    """Facts that are None or empty are left out, and a name that comes twice is numbered."""
    for (row, samples), name in zip(cases, distinct(row["id"] for row, _ in cases), strict=True):
        row["case"] += name.removeprefix(row["id"])
        row["id"] = row["comparison"] = name
        if samples:
            samples["id"] = name
    return run_type(
        tool=tool,
        started=_moment(started),
        side_by_side=False,
        ending="complete",
        machine=_known(machine),
        metadata=_texts(metadata),
        sides=[cast(SideFacts, _known({"label": tool, **side}) | {"versions": _texts(side.get("versions", {}))})],
        notes=list(notes),
        rows=[row for row, _ in cases],
        samples=[samples for _, samples in cases if samples],
    )


def _known(facts: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: fact if isinstance(fact, int) else str(fact) for name, fact in facts.items() if fact not in (None, "")
    }


def _texts(facts: Mapping[str, Any]) -> dict[str, str]:
    return {name: str(fact) for name, fact in _known(facts).items()}


def _moment(given: object) -> str:
    with contextlib.suppress(ValueError, OverflowError, OSError):
        if isinstance(given, (int, float)):
            return datetime.fromtimestamp(given, UTC).isoformat(timespec="seconds")
        return datetime.fromisoformat(str(given)).isoformat(timespec="seconds")
    return ""


def newer(tool: str, version: object) -> UsageError:
    return UsageError(f"has version {version!r} of {tool}'s format, which this abreast does not know. Upgrade abreast.")


def has_entries(document: Mapping[str, Any], name: str, *keys: str) -> bool:
    """Whether the document has a list of that name, whose first entry has those keys."""
    entries = document.get(name)
    return isinstance(entries, list) and bool(entries) and isinstance(entries[0], dict) and entries[0].keys() >= {*keys}


def summary(values: Sequence[float], unit: str = "s", **figures: Any) -> Metric:
    """`figures` are what the tool itself reported, and outrank what follows from the values."""
    if len(values) == 1:
        return new_metric("value", unit=unit, mean=values[0], calls=1)
    own = {"mean": math.fsum(values) / len(values), **summaries.distribution(values), "calls": len(values)}
    return new_metric(
        "value", unit=unit, **own | {name: figure for name, figure in figures.items() if figure is not None}
    )


def samples(seconds: Sequence[float], calls: int = 1, process: int = 0, use: Use = "kept") -> Samples:
    count = len(seconds)
    return Samples(
        id="",
        variant=NO_VARIANT,
        seconds=list(seconds),
        calls=[calls] * count,
        process=[process] * count,
        round=[0] * count,
        use=[use] * count,
    )


def parameter(given: Any) -> Any:
    """A number where the text is one, so that it can be a chart's axis."""
    with contextlib.suppress(ValueError):
        if type(number := json.loads(given) if isinstance(given, str) else given) in (int, float):
            return number if math.isfinite(number) else str(given)
    return given
