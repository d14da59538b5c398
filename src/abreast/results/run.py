"""A Run: everything that was measured, in the one form that is printed, saved and opened again."""

import os
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

import msgspec

from abreast.results.statistics import Verdict
from abreast.worker.errors import UsageError
from abreast.worker.protocol import Status

FORMAT = "abreast-run"
VERSION = 1

Agreement = Literal["match", "differ", "unchecked"]
Use = Literal["kept", "warmup", "disturbed"]
Ending = Literal["complete", "unfinished", "interrupted", "out of time"]
Finding = Literal["regression", "outputs", "inconclusive", "improvement", "removed", "loosened"]
DEFAULT_FAIL_ON: tuple[Finding, ...] = ("regression", "outputs")


class Metric(TypedDict):
    """A single `value`, or statistics. `ratio`, `interval` and `verdict` are None on the baseline's row."""

    unit: str
    better: Literal["lower", "higher"]
    value: NotRequired[float]
    mean: NotRequired[float]
    mean_interval: NotRequired[list[float] | None]
    median: NotRequired[float]
    min: NotRequired[float]
    p25: NotRequired[float]
    p75: NotRequired[float]
    p90: NotRequired[float]
    p95: NotRequired[float]
    p99: NotRequired[float]
    max: NotRequired[float]
    stdev: NotRequired[float]
    calls: NotRequired[int]
    processes: NotRequired[int]
    consecutive_calls: NotRequired[int]
    modes: NotRequired[list[float] | None]
    ratio: float | None
    interval: list[float] | None
    verdict: Verdict | None


class Row(TypedDict):
    id: str
    case: str
    params: dict[str, Any]
    variant: str
    status: Status
    reason: str | None
    metrics: dict[str, Metric]
    verdict: Verdict | None
    outputs: Agreement
    outputs_reason: str | None
    comparison: str  # shared by the rows that were measured side by side
    baseline: bool
    threshold: float
    accepted: str | None
    notes: list[str]


def main_metric(row: Row) -> str:
    return next((name for name in ("value", "time", "peak_memory") if name in row["metrics"]), "time")


class Samples(TypedDict):
    """A row's timings in the order taken, as columns. A sample is the mean of `calls` consecutive calls."""

    id: str
    variant: str
    seconds: list[float]
    calls: list[int]
    process: list[int]
    round: list[int]
    use: list[Use]


class Loosened(TypedDict):
    case: str  # an id, or the settings table
    setting: str
    base: float | str | None
    head: float | str | None


class Run(msgspec.Struct, frozen=True, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    kind: str
    started: str
    seconds: float = 0.0
    smoke: bool = False
    revisions: bool = False  # the sides are versions of the code, not environments
    ending: Ending = "unfinished"
    machine: dict[str, Any] = {}
    metadata: dict[str, str] = {}
    sides: list[dict[str, Any]] = []
    fail_on: list[Finding] = []
    notes: list[str] = []
    removed: list[str] = []
    loosened: list[Loosened] = []
    accepted: dict[str, str] = {}  # the reason, by id
    rows: list[Row] = []
    samples: list[Samples] = []

    def findings(self) -> dict[Finding, list[str]]:
        """The ids behind each kind of finding. Accepted changes are left out."""
        found: dict[Finding, list[str]] = {
            "regression": [],
            "outputs": [],
            "inconclusive": [],
            "improvement": [],
            "removed": [case for case in self.removed + self.newly_skipped if case not in self.accepted],
            "loosened": [change["case"] for change in self.loosened if change["case"] not in self.accepted],
        }
        kinds: dict[Verdict | None, Finding] = {"inconclusive": "inconclusive", "better": "improvement"}
        if self.kind == "ab":  # elsewhere a slower variant is a result, not a fault
            kinds["worse"] = "regression"
        for row in self.rows:
            if row["accepted"] is None and row["variant"] != self._past():
                if row["verdict"] in kinds and (row["outputs"] != "differ" or row["verdict"] == "worse"):
                    found[kinds[row["verdict"]]].append(row["id"])
                if row["outputs"] == "differ":
                    found["outputs"].append(row["id"])
        return found

    @property
    def newly_skipped(self) -> list[str]:
        """The cases that ran on the base, and that the head skips."""
        ran = {row["id"] for row in self.rows if row["variant"] == self._past() and row["status"] == "ok"}
        skipped = [row["id"] for row in self.rows if row["status"] in ("skipped", "unsupported") and row["id"] in ran]
        return skipped if self.ending == "complete" else []

    def _past(self) -> str | None:
        """The variant whose faults a pull request is not to blame for."""
        return "base" if self.kind == "ab" else None

    @property
    def compared(self) -> bool:
        """Whether any case ran on its baseline and on another side."""
        ran = [
            {row["comparison"] for row in self.rows if row["status"] == "ok" and row["baseline"] is first}
            for first in (True, False)
        ]
        return bool(ran[0] & ran[1])

    @property
    def exit_status(self) -> int:
        """What the command exits with: 0, 1 for a finding, or 3 if a case failed or nothing ran."""
        statuses = {row["status"] for row in self.rows}
        if statuses & {"failed", "timeout"} or "ok" not in statuses:
            return 3
        if self.kind == "ab" and not self.revisions and not self.compared:
            return 3
        findings = self.findings()
        return int(any(findings[kind] for kind in self.fail_on))

    def to_dict(self) -> dict[str, Any]:
        """Exactly what `--format json` prints."""
        return msgspec.to_builtins(self)  # type: ignore[no-any-return]

    def to_pandas(self) -> Any:
        """The rows as a flat table, with columns such as `params.seq` and `time.mean`."""
        try:
            import pandas
        except ImportError:
            raise UsageError("to_pandas needs pandas. Install it with: pip install pandas") from None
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
