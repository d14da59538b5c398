"""The rows of a Run, their metrics and their samples."""

import math
from collections.abc import Iterable, Mapping
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, Literal, NotRequired, TypedDict, cast

from abreast.common.names import without_params
from abreast.common.notes import UNCODED, Note
from abreast.common.redaction import sanitize
from abreast.results.metrics import Direction, direction_of, judged_metrics, spec_of
from abreast.results.statistics import Verdict
from abreast.worker.protocol import Failure, FailureCode, Runtime, Status

Agreement = Literal["match", "differ", "unchecked"]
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


# Decoding a TypedDict would drop the keys that other packages' backends add.
if TYPE_CHECKING:
    SavedRuntime = Runtime
else:
    SavedRuntime = dict[str, Any]


class Metric(TypedDict):
    """A single `value`, or statistics. `ratio`, `interval` and `verdict` are None on the baseline's row."""

    unit: str
    better: Direction
    value: NotRequired[float]
    mean: NotRequired[float]
    mean_interval: NotRequired[list[float] | None]
    interval_tail: NotRequired[float]  # of `mean_interval`, where a fixed number of processes needs no wider one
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
    thin: NotRequired[list[str]]  # the percentiles that rest on too few requests
    runs: NotRequired[int]  # repeated runs, pooled by `compare`
    consecutive_calls: NotRequired[int]
    modes: NotRequired[list[float] | None]
    ratio: float | None
    interval: list[float] | None
    verdict: Verdict | None


class Bound(TypedDict):
    """A case's roofline: the speed that the machine's measured peaks allow it."""

    limit: Literal["compute", "memory"]
    dtype: str
    flops_per_byte: float
    flop_per_s: float
    bytes_per_s: float  # for data of its size
    main_bytes_per_s: float


class Growth(TypedDict):
    """A function or an operator that takes longer on the head, as `--explain` found with a profiler."""

    kind: str  # function or operator
    name: str
    base: float  # its seconds in one call on the base
    more: float  # the seconds that the head adds


class Timeline(TypedDict):
    """How a load point went, in steps of equal length."""

    seconds: list[float]  # the middle of each step
    series: dict[str, list[float | None]]  # by the name of a metric
    counted: list[float]  # the start and the end of the steady window


class TurnFigures(TypedDict):
    """The means over one turn of a load point's conversations. Times are seconds."""

    turn: int  # from 1
    requests: int
    input_tokens: float
    cached_tokens: float
    ttft: float | None
    e2e: float


class Row(TypedDict):
    """The result of one variant of one case. docs/results.md describes each key."""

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
    notes: list[str]  # add one with `add_note`
    note_codes: NotRequired[list[str]]  # one for each note
    reason_code: NotRequired[FailureCode]
    benchmark: NotRequired[str]  # shared by cases that differ in their params alone, where the id does not tell
    group: NotRequired[str]  # and `weight`: for the suite score
    weight: NotRequired[float]
    runtime: NotRequired[SavedRuntime]
    lossy: NotRequired[bool]  # so that outputs that differ are a result, not a fault
    source: NotRequired[str]  # the label of the run that it came from, in a combination
    code: NotRequired[str]  # changes with the benchmark's own code
    golden: NotRequired[GoldenState]
    knobs: NotRequired[dict[str, Any]]
    bound: NotRequired[Bound]
    explanation: NotRequired[list[Growth]]
    failures: NotRequired[dict[str, int]]  # a load point's failed requests, by cause
    timeline: NotRequired[Timeline]
    limit: NotRequired[str]  # a code for what held a load point back, such as "slots"
    turns: NotRequired[list[TurnFigures]]
    slo_misses: NotRequired[list[str]]
    is_new: NotRequired[bool]  # on the base, of a case that only the head runs
    client_bound: NotRequired[bool]
    is_probe: NotRequired[bool]  # a step of a search for capacity, which may overload the server on purpose
    estimated_lengths: NotRequired[bool]  # a load point's lengths are means, not what was asked for


def new_row(name: str, metrics: dict[str, Metric], notes: Iterable[Note] = (), **fields: Any) -> Row:
    """Return a row that has no baseline and unchecked outputs, unless `fields` say otherwise.

    Credentials are removed from its texts here already, because a caller may see the row before its run is saved.
    """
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
    row = cast(Row, row | fields)
    row["reason"] = row["reason"] and sanitize(row["reason"])
    row["outputs_reason"] = row["outputs_reason"] and sanitize(row["outputs_reason"])
    for note in notes:
        add_note(row, *note)
    return row


def failed_row(name: str, failure: Failure, **fields: Any) -> Row:
    """Return the row of a case that did not run to its end."""
    return new_row(name, {}, status=failure.status, reason=failure.reason, reason_code=failure.code, **fields)


def add_note(row: Row, code: str, text: str) -> None:
    row["note_codes"] = [*(note.code for note in notes_of(row)), code]
    row["notes"] = [*row["notes"], sanitize(text)]


def notes_of(row: Row) -> list[Note]:
    return [Note(*pair) for pair in zip_longest(row.get("note_codes", ()), row["notes"], fillvalue=UNCODED)]


def new_metric(name: str, *, unit: str | None = None, better: Direction | None = None, **figures: Any) -> Metric:
    """Return a metric that has not been compared yet, without the figures that are None, NaN or infinite.

    The unit and the direction come from the table of metrics. Give them only where the data states its own.
    """
    unit = spec_of(name).unit if unit is None else unit
    heading = {"unit": unit, "better": better or direction_of(name, unit)}
    finite = {
        key: value
        for key, value in figures.items()
        if value is not None and (not isinstance(value, float) or math.isfinite(value))
    }
    return cast(Metric, {**heading, **finite, "ratio": None, "interval": None, "verdict": None})


def main_metric(row: Row) -> str:
    """Return the name of the metric that stands for the row in a table."""
    return main_metric_of(row["metrics"])


def main_metric_of(metrics: Mapping[str, Metric]) -> str:
    """Return the name of the first metric that is judged, or else of the first one."""
    return next(iter(judged_metrics(metrics) or metrics), "time")


def main_value(metric: Metric) -> float | None:
    """Return the number that represents a metric: its mean, or else its value, or else its median."""
    return metric.get("mean", metric.get("value", metric.get("median")))


def metric_value(row: Row, name: str) -> float:
    """Return the number that represents one of a row's metrics, or zero if the row has none."""
    if name not in row["metrics"]:
        return 0
    return main_value(row["metrics"][name]) or 0


def benchmark_of(row: Row) -> str:
    """Return the name that a row shares with the cases that differ from it only in their parameters."""
    return row.get("benchmark") or without_params(row["id"])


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
