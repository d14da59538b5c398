"""The rows of a Run, their metrics and their samples."""

import math
from typing import Any, Literal, NotRequired, TypedDict, cast

from abreast.results.statistics import Verdict
from abreast.worker.protocol import Status

Agreement = Literal["match", "differ", "unchecked"]
Direction = Literal["lower", "higher"]
Use = Literal["kept", "warmup", "disturbed"]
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
DEFAULT_THRESHOLD = 0.02
NO_VARIANT = "default"
SIGNS: dict[Direction, int] = {"lower": 1, "higher": -1}
"""Times its sign, a figure is a cost."""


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
    is_new: NotRequired[bool]  # on the base, of a case that only the head runs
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


def amount(row: Row, name: str) -> float:
    """The figure of one of a row's metrics, or zero where it has none."""
    return (figure(row["metrics"][name]) if name in row["metrics"] else None) or 0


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
