"""A Run: everything that was measured, in the one form that is printed, saved and opened again."""

import math
import os
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict, cast

import msgspec

from abreast.results.statistics import Verdict
from abreast.worker.errors import UsageError
from abreast.worker.protocol import Status

FORMAT = "abreast-run"
VERSION = 1

Agreement = Literal["match", "differ", "unchecked"]
Direction = Literal["lower", "higher"]
Use = Literal["kept", "warmup", "disturbed"]
Ending = Literal["complete", "unfinished", "interrupted", "out of time"]
Finding = Literal[
    "regression", "outputs", "requests", "slo", "golden", "inconclusive", "improvement", "removed", "loosened"
]
GoldenState = Literal[
    "matches",
    "differs",
    "missing",
    "recorded",
    "unchanged",
    "replaced",
    "refused",
    "added",
    "removed",
    "unexplained",
    "orphan",
]
Outcome = Literal[
    "ok",
    "dropped",
    "wrong output",
    "disagrees",
    "error",
    "crash",
    "out of memory",
    "timeout",
    "set-up timeout",
    "skipped",
]
DEFAULT_FAIL_ON: tuple[Finding, ...] = ("regression", "outputs", "requests", "slo", "golden")
DEFAULT_THRESHOLD = 0.02
NO_VARIANT = "default"
NEW = "New: "
"""Starts the reason on the base's row of a case that only the head runs."""
SEVERAL = "several"
"""The kind of a combination of runs that do not fit one table."""


class Metric(TypedDict):
    """A single `value`, or statistics. `ratio`, `interval` and `verdict` are None on the baseline's row."""

    unit: str
    better: Direction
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
    p999: NotRequired[float]
    max: NotRequired[float]
    stdev: NotRequired[float]
    calls: NotRequired[int]
    processes: NotRequired[int]
    thin: NotRequired[list[str]]  # the percentiles that too few requests are behind
    runs: NotRequired[int]  # repeated runs, pooled by `compare`
    consecutive_calls: NotRequired[int]
    modes: NotRequired[list[float] | None]
    ratio: float | None
    interval: list[float] | None
    verdict: Verdict | None


class Bound(TypedDict):
    """What the machine's measured peaks allow a case."""

    limit: Literal["compute", "memory"]
    dtype: str
    flops_per_byte: float
    flop_per_s: float
    bytes_per_s: float  # for data of its size
    main_bytes_per_s: float


class Growth(TypedDict):
    """Seconds for one call, under a profiler."""

    kind: str  # function or operator
    name: str
    base: float
    more: float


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
    benchmark: NotRequired[str]  # shared by cases that differ in their params alone, where the id does not tell
    group: NotRequired[str]  # and `weight`: for the suite score
    weight: NotRequired[float]
    runtime: NotRequired[dict[str, Any]]  # device, provider, precision, threads, timer and the like, as read back
    lossy: NotRequired[bool]  # so that outputs that differ are a result, not a fault
    source: NotRequired[str]  # the label of the run that it came from, in a combination
    code: NotRequired[str]  # changes with the benchmark's own code
    golden: NotRequired[GoldenState]
    knobs: NotRequired[dict[str, Any]]
    bound: NotRequired[Bound]
    explanation: NotRequired[list[Growth]]
    failures: NotRequired[dict[str, int]]  # a load point's failed requests, by cause
    slo_misses: NotRequired[list[str]]
    client_bound: NotRequired[bool]
    is_probe: NotRequired[bool]  # of a search for capacity, which is meant to go too far
    estimated_lengths: NotRequired[bool]  # a load point's lengths are means, not what was asked for


def new_row(name: str, metrics: dict[str, Metric], **fields: Any) -> Row:
    """A row that stands alone, with no baseline and no check of its outputs, unless `fields` say otherwise."""
    row = Row(
        id=name,
        case=name,
        params={},
        variant=NO_VARIANT,
        status="ok",
        reason=None,
        metrics=metrics,
        verdict=None,
        outputs="unchecked",
        outputs_reason=None,
        comparison=name,
        baseline=True,
        threshold=DEFAULT_THRESHOLD,
        accepted=None,
        notes=[],
    )
    return cast(Row, row | fields)


def new_metric(unit: str, better: Direction = "lower", **figures: Any) -> Metric:
    """One that is compared with nothing. Figures that are None, NaN or infinite are left out."""
    known = {
        name: figure
        for name, figure in figures.items()
        if figure is not None and (not isinstance(figure, float) or math.isfinite(figure))
    }
    return cast(Metric, {"unit": unit, "better": better, **known, "ratio": None, "interval": None, "verdict": None})


def main_metric(row: Row) -> str:
    names = ("value", "time", "output_throughput", "peak_memory", *row["metrics"])
    return next((name for name in names if name in row["metrics"]), "time")


def figure(metric: Metric) -> float | None:
    """The one number that stands for a metric."""
    return metric.get("mean", metric.get("value", metric.get("median")))


def benchmark_of(row: Row) -> str:
    return row.get("benchmark") or row["id"].partition("[")[0]


class Samples(TypedDict):
    """A row's timings in the order taken, as columns. A sample is the mean of `calls` consecutive calls."""

    id: str
    variant: str
    seconds: list[float]
    calls: list[int]
    process: list[int]
    round: list[int]
    use: list[Use]
    source: NotRequired[str]


class Loosened(TypedDict):
    case: str  # an id, or the settings table
    setting: str
    base: float | str | None
    head: float | str | None


class Capacity(TypedDict):
    """The highest load that met the SLO twice. Its `id` and load are None if none did."""

    variant: str
    block: str
    id: str | None
    concurrency: int | None
    rate: float | None
    is_limit: bool  # a little more missed; otherwise the client or the search ran out first


class Trial(TypedDict):
    knobs: dict[str, Any]
    outcome: Outcome
    value: float | None  # a quick estimate, good for ranking alone
    reason: str | None


class Searched(TypedDict):
    case: str
    strategy: str
    seed: int
    metric: str
    unit: str
    better: Direction
    resumed: int  # trials from an earlier run
    importance: dict[str, float]
    trials: list[Trial]


class Culprit(TypedDict):
    commit: str | None  # None where there are several suspects
    subject: str
    case: str
    metric: str  # or `outputs`, or `timeout`
    ratio: float | None
    interval: list[float] | None
    good: str  # that it was compared with
    suspects: list[str]
    why_several: Literal["broken", "spread"] | None


class Difference(TypedDict):
    fact: str
    base: str
    head: str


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
    plan: str = ""  # the same for runs that can resume each other
    sources: list["Run"] = []  # the runs that were combined into this one, less their rows and samples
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

    def parts(self) -> list["Run"]:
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
        if self.sources:
            each = [part.findings() for part in self.parts()]
            return {kind: [case for found in each for case in found[kind]] for kind in each[0]}
        judged = [row for row in self.rows if self.kind == "load" and not row.get("is_probe")]
        found: dict[Finding, list[str]] = {
            "regression": [],
            "outputs": [],
            "requests": [row["id"] for row in judged if row["metrics"].get("failed", {}).get("value")],  # type: ignore[call-overload]
            "slo": [row["id"] for row in judged if row.get("slo_misses")]
            + [found["block"] for found in self.capacities if found["id"] is None],
            "golden": [row["id"] for row in self.rows if row.get("golden") in ("missing", "refused")],
            "inconclusive": [],
            "improvement": [],
            "removed": [case for case in self.removed + self.newly_skipped if case not in self.accepted],
            "loosened": [change["case"] for change in self.loosened if change["case"] not in self.accepted],
        }
        kinds: dict[Verdict | None, Finding] = {"inconclusive": "inconclusive", "better": "improvement"}
        if self.is_test:
            kinds["worse"] = "regression"
        for row in self.rows:
            if row["accepted"] is None and row["variant"] != self._past():
                if row["verdict"] in kinds and (row["outputs"] != "differ" or row["verdict"] == "worse"):
                    found[kinds[row["verdict"]]].append(row["id"])
                if row["outputs"] == "differ" and not row.get("lossy"):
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
        return "base" if self.is_test else None

    @property
    def compared(self) -> bool:
        """Whether any case ran on its baseline and on another side."""
        ran = [
            {row["comparison"] for row in self.rows if row["status"] == "ok" and row["baseline"] is first}
            for first in (True, False)
        ]
        return bool(ran[0] & ran[1])

    @property
    def failures(self) -> list[Row]:
        """The rows that failed or timed out. Between saved runs, only what has begun to fail counts."""
        failed = [row for row in self.rows if row["status"] in ("failed", "timeout") and not row.get("is_probe")]
        before = {row["id"] for row in failed if row["baseline"] and self.kind == "compare"}
        return [row for row in failed if row["id"] not in before]

    @property
    def exit_status(self) -> int:
        """What the command exits with: 0, 1 for a finding, or 3 if a case failed or nothing ran."""
        if self.failures or not any(row["status"] == "ok" for row in self.rows):
            return 3
        if self.is_test and not self.revisions and not self.compared:
            return 3
        findings = self.findings()
        return int(any(findings[kind] for kind in self.fail_on))

    def to_dict(self) -> dict[str, Any]:
        """Exactly what `--format json` prints."""
        from abreast.results.store import document

        return msgspec.to_builtins(document(self))  # type: ignore[no-any-return]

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
