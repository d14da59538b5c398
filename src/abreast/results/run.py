"""A Run: everything that was measured, in the one form that is printed, saved and opened again."""

import os
from pathlib import Path
from typing import Any, Literal

import msgspec

from abreast.results import findings
from abreast.results.extras import (
    Capacity,
    Change,
    Culprit,
    Difference,
    Loosened,
    Moment,
    Noise,
    Searched,
    Shard,
    Trend,
)
from abreast.results.findings import Finding
from abreast.results.row import Row, Samples
from abreast.worker.errors import UsageError, missing

FORMAT = "abreast-run"
VERSION = 1

Ending = Literal["complete", "unfinished", "interrupted", "out of time"]
SEVERAL = "several"
"""The kind of a combination of runs that do not fit one table."""


class Run(msgspec.Struct, frozen=True, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    kind: str
    tool: str = "abreast"  # that measured it
    label: str = ""  # of one of a combination's sources
    started: str  # empty where another tool's file does not say
    seconds: float = 0.0
    smoke: bool = False
    revisions: bool = False  # the sides are versions of the code, not environments
    side_by_side: bool = True  # its ratios come from sides that were measured in alternation
    ending: Ending = "unfinished"
    machine: dict[str, Any] = {}
    metadata: dict[str, str] = {}
    sides: list[dict[str, Any]] = []
    fail_on: list[Finding] = []
    notes: list[str] = []
    removed: list[str] = []
    loosened: list[Loosened] = []
    accepted: dict[str, str] = {}  # the reason, by id
    differences: list[Difference] = []  # of machine and versions, between runs that were measured apart
    capacities: list[Capacity] = []
    best: dict[str, dict[str, Any]] = {}  # the winning knobs, by case
    searches: list[Searched] = []
    culprits: list[Culprit] = []
    timeline: list[Moment] = []
    trends: list[Trend] = []
    changes: list[Change] = []
    noise: list[Noise] = []
    shards: list[Shard] = []  # of a suite, that it holds
    is_merged: bool = False  # so that it stands for the whole suite of its shards
    is_unstored: bool = False  # it could not be added to the store that was asked for
    plan: str = ""  # the same for runs that can resume each other
    sources: list[Run] = []  # the runs that were combined into this one, less their rows and samples
    rows: list[Row] = []
    samples: list[Samples] = []

    @property
    def is_test(self) -> bool:
        """Whether being worse than the baseline is a finding. Elsewhere it is merely a result."""
        return self.kind in ("ab", "compare")

    @property
    def is_pair(self) -> bool:
        """Whether each case has a base and a head."""
        return (self.is_test or self.kind == "bisect") and len(self.sides) == 2

    def parts(self) -> list[Run]:
        """The runs that were combined into this one, or itself."""
        parts = {run.label: msgspec.structs.replace(run, rows=[], samples=[]) for run in self.sources}
        for row in self.rows if parts else ():
            parts[row["source"]].rows.append(row)
        for samples in self.samples if parts else ():
            parts[samples["source"]].samples.append(samples)
        return list(parts.values()) or [self]

    def comparisons(self) -> list[list[Row]]:
        """The rows, in the groups that were compared with each other."""
        groups: dict[tuple[str | None, str], list[Row]] = {}
        for row in self.rows:
            groups.setdefault((row.get("source"), row["comparison"]), []).append(row)
        return list(groups.values())

    def findings(self) -> dict[Finding, list[str]]:
        """The ids behind each kind of finding. Accepted changes are left out."""
        return findings.of(self)

    @property
    def exit_status(self) -> int:
        """What the command exits with: 0, 1 for a finding, or 3 if a case failed or nothing ran."""
        return findings.exit_status(self)

    def to_dict(self) -> dict[str, Any]:
        """Exactly what `--format json` prints."""
        from abreast.results.store import document

        return msgspec.to_builtins(document(self))  # type: ignore[no-any-return]

    def to_pandas(self) -> Any:
        """The rows as a flat table, with columns such as `params.seq` and `time.mean`."""
        try:
            import pandas
        except ImportError:
            raise UsageError(f"to_pandas cannot be used. {missing('pandas')}") from None
        flat = [{key: value for key, value in row.items() if key != "metrics"} | row["metrics"] for row in self.rows]
        return pandas.json_normalize(flat)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the run in the format that the file's ending names."""
        from abreast.render.files import save

        save(self, Path(path))

    def __repr__(self) -> str:
        from abreast.render.terminal import as_text

        return as_text(self)


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during a run. `run` holds what had been measured."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run = run
