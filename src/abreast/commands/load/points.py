"""The rows of a load test, whoever measured it: one for each point of a sweep."""

from collections.abc import Mapping, Sequence
from typing import Any

from abreast.results.row import Metric, Row, amount, figure, new_metric, new_row

LATENCIES = ("ttft", "tpot", "itl", "e2e")
_REQUESTS_FOR = {"p90": 10, "p95": 20, "p99": 100, "p999": 1000}  # so that at least one lies beyond it
SERVER_SETTINGS = ("backend", "benchmark_backend", "tensor_parallel_size", "data_parallel_size", "label")


def point_name(params: Mapping[str, Any]) -> str:
    return f"load[{','.join(f'{key}={value}' for key, value in params.items())}]"


def configurations(rows: Sequence[Row]) -> list[str]:
    """For each row, what tells its server from the other rows': nothing, if they all had the same."""
    known = [{"": row["variant"], **row.get("runtime", {})} for row in rows]
    names = [name for name in ("", *SERVER_SETTINGS) if len({str(own.get(name)) for own in known}) > 1]
    if "label" in names:  # which some give each point of a sweep, so it counts only where nothing else tells two apart
        rest = [
            repr([row["id"], *(own.get(name) for name in names[:-1])]) for row, own in zip(rows, known, strict=True)
        ]
        names = names[:-1] if len(set(rest)) == len(rest) else names
    return [", ".join(f"{name}={own[name]}".lstrip("=") for name in names if name in own) for own in known]


def lost_share(row: Row) -> float:
    """Of a point's requests, or of a command's runs."""
    return lost / sent_requests(row) if (lost := lost_requests(row)) else 0.0


def sent_requests(row: Row) -> float:
    return lost_requests(row) + amount(row, "completed")


def lost_requests(row: Row) -> float:
    return amount(row, "failed")


def lacks_users(row: Row) -> bool:
    """Whether a point had too few requests to reach its concurrency."""
    params = row["params"]
    return params.keys().isdisjoint(("rate", "trace")) and sent_requests(row) < params.get("concurrency", 0)


def length_ratio(base: Row, row: Row, name: str) -> float:
    """Of two points' `input_tokens` or `output_tokens`, or 1 if either is unknown."""
    first, own = amount(base, name), amount(row, name)
    return own / first if first and own else 1.0


def point(
    params: dict[str, Any], latencies: dict[str, Metric], totals: Mapping[str, float | None], gpus: int | None
) -> Row:
    """`totals` has `duration`, and the `completed` requests with their `input_tokens` and `output_tokens`.

    It may have `failed`, `good` (the requests that met every limit) and `busy` (the sum of their latencies).
    """
    seconds, completed = totals["duration"], totals["completed"]
    given, made = totals.get("input_tokens"), totals.get("output_tokens")
    both = None if given is None or made is None else given + made
    tpot = figure(latencies["tpot"]) if "tpot" in latencies else None

    def over(total: float | None, divisor: float | None) -> float | None:
        return total / divisor if total is not None and divisor else None

    values = {
        "output_throughput": over(made, seconds),
        "total_throughput": over(both, seconds),
        "request_throughput": over(completed, seconds),
        "goodput": over(totals.get("good"), seconds),
        "user_throughput": over(1, tpot),
        "gpu_throughput": over(over(both, seconds), gpus),
        "gpu_output_throughput": over(over(made, seconds), gpus),
        "completed": completed,
        "failed": totals.get("failed"),
        "achieved_concurrency": over(totals.get("busy"), seconds),
        "input_tokens": over(given, completed),
        "output_tokens": over(made, completed),
        "duration": seconds,
    }
    metrics = dict(latencies)
    for metric in latencies.values():
        if thin := [name for name, least in _REQUESTS_FOR.items() if name in metric and (completed or 0) < least]:
            metric["thin"] = thin
    metrics |= {name: new_metric(name, value=value) for name, value in values.items() if value is not None}
    row = new_row(point_name(params), metrics, params=params)
    if not completed:
        row["status"], row["reason"] = "failed", "No request succeeded."
        row["metrics"] = {name: metrics[name] for name in ("completed", "failed") if name in metrics}
    return row
