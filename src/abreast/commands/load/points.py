"""The rows of a load test, whether abreast or another tool measured it. Each row is one point of a sweep."""

from collections.abc import Mapping, Sequence
from typing import Any

from abreast.results.row import Metric, Row, main_value, metric_value, new_metric, new_row

LATENCIES = ("ttft", "tpot", "itl", "e2e")
SERVER_SETTINGS = ("backend", "benchmark_backend", "tensor_parallel_size", "data_parallel_size", "label")
_MIN_REQUESTS = {"p90": 10, "p95": 20, "p99": 100, "p999": 1000}  # so that one request lies beyond the percentile


def point_name(params: Mapping[str, Any]) -> str:
    return f"load[{','.join(f'{key}={value}' for key, value in params.items())}]"


def is_in_block(point: str, block: str) -> bool:
    """Return whether a point has a block's lengths. A block is named like its points, but without their load."""
    return point.startswith(f"{block.removesuffix(']')},")


def server_labels(rows: Sequence[Row]) -> list[str]:
    """Return for each row what tells its server from the others. That is empty if all rows have the same server."""
    settings = [{"variant": row["variant"], **row.get("runtime", {})} for row in rows]
    varying = [name for name in ("variant", *SERVER_SETTINGS) if len({str(each.get(name)) for each in settings}) > 1]
    # Some people give every point its own label, so a label counts only if nothing else tells two rows apart.
    if "label" in varying:
        others = [name for name in varying if name != "label"]
        keys = {repr([row["id"], *map(each.get, others)]) for row, each in zip(rows, settings, strict=True)}
        if len(keys) == len(rows):
            varying = others

    def describe(name: str, value: object) -> str:
        return str(value) if name == "variant" else f"{name}={value}"

    return [", ".join(describe(name, each[name]) for name in varying if name in each) for each in settings]


def failed_share(row: Row) -> float:
    """Return the share of a point's requests, or of a command's runs, that failed."""
    failed = failed_requests(row)
    return failed / sent_requests(row) if failed else 0.0


def sent_requests(row: Row) -> float:
    return failed_requests(row) + metric_value(row, "completed")


def failed_requests(row: Row) -> float:
    return metric_value(row, "failed")


def has_too_few_requests(row: Row) -> bool:
    """Return whether a point had too few requests to reach its concurrency."""
    params = row["params"]
    sent = sent_requests(row)
    # With uncounted requests around them, a few counted ones can still have met the whole concurrency.
    had_company = metric_value(row, "achieved_concurrency") > sent + 0.5
    return params.keys().isdisjoint(("rate", "trace")) and sent < params.get("concurrency", 0) and not had_company


def length_ratio(base: Row, row: Row, name: str) -> float:
    """Return the ratio of two points' `input_tokens` or `output_tokens`, or 1 if either is unknown."""
    base_length, length = metric_value(base, name), metric_value(row, name)
    return length / base_length if base_length and length else 1.0


def point_row(
    params: dict[str, Any], latencies: dict[str, Metric], totals: Mapping[str, float | None], gpus: int | None
) -> Row:
    """Return the row of a point, with the throughputs that follow from its totals.

    `totals` has `duration`, and the `completed` requests with their `input_tokens` and `output_tokens`. It may have
    `failed`, `good` (the requests that met every limit) and `busy` (the sum of their latencies).
    """
    name = point_name(params)
    figures = _derived_figures(totals, main_value(latencies["tpot"]) if "tpot" in latencies else None, gpus)
    metrics = {key: new_metric(key, value=value) for key, value in figures.items() if value is not None}
    completed = totals["completed"]
    if not completed:
        counts = {key: metric for key, metric in metrics.items() if key in ("completed", "failed")}
        reason = "No request succeeded."
        return new_row(name, counts, params=params, status="failed", reason=reason, reason_code="requests")
    for metric in latencies.values():
        if thin := [key for key, minimum in _MIN_REQUESTS.items() if key in metric and completed < minimum]:
            metric["thin"] = thin
    return new_row(name, latencies | metrics, params=params)


def _derived_figures(
    totals: Mapping[str, float | None], tpot: float | None, gpus: int | None
) -> dict[str, float | None]:
    seconds, completed = totals["duration"], totals["completed"]
    input_tokens, output_tokens = totals.get("input_tokens"), totals.get("output_tokens")
    all_tokens = None if input_tokens is None or output_tokens is None else input_tokens + output_tokens
    return {
        "output_throughput": _divide(output_tokens, seconds),
        "total_throughput": _divide(all_tokens, seconds),
        "request_throughput": _divide(completed, seconds),
        "goodput": _divide(totals.get("good"), seconds),
        "user_throughput": _divide(1, tpot),
        "gpu_throughput": _divide(_divide(all_tokens, seconds), gpus),
        "gpu_output_throughput": _divide(_divide(output_tokens, seconds), gpus),
        "completed": completed,
        "failed": totals.get("failed"),
        "achieved_concurrency": _divide(totals.get("busy"), seconds),
        "input_tokens": _divide(input_tokens, completed),
        "output_tokens": _divide(output_tokens, completed),
        "duration": seconds,
    }


def _divide(total: float | None, divisor: float | None) -> float | None:
    return total / divisor if total is not None and divisor else None
