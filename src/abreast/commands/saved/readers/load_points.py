"""What the readers of load generators' files share."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from abreast.commands.load import points
from abreast.common.redaction import redact
from abreast.results.row import Metric, Row, add_note, new_metric

_MAX_CAUSES = 3  # of failed requests, in a row's notes
_MAX_CAUSE_LENGTH = 200


class Load(NamedTuple):
    """The load that a tool was asked to make."""

    concurrency: int | None = None
    rate: float | None = None
    is_trace: bool = False  # requests were sent at the times that a trace gives


def point_row(
    load: Load,
    latencies: dict[str, Metric],
    totals: Mapping[str, float | None],
    reported: Mapping[str, float | None],
    *,
    model: str = "",
    lengths: tuple[int, int] | None = None,
    gpus: int | None = None,
) -> Row:
    """Return the row of a load point. The figures that the tool `reported` replace those that follow from `totals`.

    Without the input and output `lengths` that were asked for, the mean lengths stand in.
    """
    completed = totals["completed"]
    params: dict[str, Any] = {"input_len": "?", "output_len": "?"}
    if lengths:
        params["input_len"], params["output_len"] = lengths
    elif completed:
        params["input_len"] = round((totals["input_tokens"] or 0) / completed)
        params["output_len"] = round((totals["output_tokens"] or 0) / completed)
    if load.is_trace:
        params["trace"] = "a trace"
    if load.concurrency:
        params["concurrency"] = load.concurrency
    if load.rate is not None:
        params["rate"] = load.rate
    row = points.point_row(params, latencies, totals, gpus)
    if load.is_trace and completed and (seconds := totals["duration"]):
        row["params"]["rate"] = float(f"{completed / seconds:.3g}")
    for name, value in reported.items():
        if value is not None and completed:
            row["metrics"][name] = new_metric(name, value=value)
    row["estimated_lengths"] = lengths is None
    if model:
        row["variant"] = model
    return row


def point_name(params: Mapping[str, Any]) -> str:
    """Return a point's id. It leaves out a trace's rate, which is measured and so differs from run to run."""
    return points.point_name({key: value for key, value in params.items() if key != "rate" or "trace" not in params})


def note_failures(row: Row, errors: Mapping[str, int]) -> None:
    """Add a note for each of the most common causes. `errors` counts the failed requests by their error's text."""
    causes: Counter[str] = Counter()
    for error, count in errors.items():
        if lines := redact(error).strip().splitlines():
            causes[lines[-1][:_MAX_CAUSE_LENGTH]] += count
    for cause, count in causes.most_common(_MAX_CAUSES):
        add_note(row, "failed-requests", f"{count} failed: {cause}")
