"""Reads the `benchmarks.json` of guidellm 0.4 and later. Each of its benchmarks is a load point."""

from collections import Counter
from pathlib import Path
from typing import Any

import msgspec

from abreast.commands.load.result import LoadRun
from abreast.commands.saved.readers.common import Amount, ImportedCase, has_entries, imported_run, unknown_version_error
from abreast.commands.saved.readers.load_points import Load, note_failures, point_row
from abreast.commands.shared.run import Run
from abreast.common.errors import UsageError
from abreast.results.row import Metric, Row, new_metric

TOOL = "guidellm"
_PERCENTILES = ("p25", "p75", "p90", "p95", "p99", "p999")


class _Distribution(msgspec.Struct):
    mean: Amount
    median: Amount
    min: Amount
    max: Amount
    std_dev: Amount
    percentiles: dict[str, Amount]


class _ByStatus[T](msgspec.Struct):
    successful: T
    errored: T
    total: T  # also of the requests that were still open at the end, which are no failures


class _Metrics(msgspec.Struct):
    request_totals: _ByStatus[int]
    request_latency: _ByStatus[_Distribution]  # in seconds
    time_to_first_token_ms: _ByStatus[_Distribution]
    inter_token_latency_ms: _ByStatus[_Distribution]
    prompt_token_count: _ByStatus[_Distribution]
    output_token_count: _ByStatus[_Distribution]
    requests_per_second: _ByStatus[_Distribution]
    request_concurrency: _ByStatus[_Distribution]
    output_tokens_per_second: _ByStatus[_Distribution]
    tokens_per_second: _ByStatus[_Distribution]
    request_goodput: _ByStatus[_Distribution] | None = None


class _Strategy(msgspec.Struct):
    type_: str
    streams: int | None = None
    rate: Amount | None = None
    max_concurrency: int | None = None


class _Backend(msgspec.Struct):
    model: str | None = None


class _Config(msgspec.Struct):
    strategy: _Strategy
    backend: _Backend


class _RequestInfo(msgspec.Struct):
    error: str | None = None


class _Request(msgspec.Struct):
    info: _RequestInfo


class _Requests(msgspec.Struct):
    errored: list[_Request] = []


class _Benchmark(msgspec.Struct):
    config: _Config
    metrics: _Metrics
    start_time: float
    duration: Amount
    requests: _Requests = msgspec.field(default_factory=_Requests)


class _Metadata(msgspec.Struct):
    version: int
    guidellm_version: str | None = None


def recognises(document: dict[str, Any]) -> bool:
    return has_entries(document, "benchmarks", "type_")


def read(document: dict[str, Any], path: Path) -> Run:
    if "metadata" not in document:
        raise UsageError("is from guidellm 0.3 or earlier, whose files abreast does not read.")
    metadata = msgspec.convert(document["metadata"], _Metadata)
    if metadata.version not in (1, 2):
        raise unknown_version_error(TOOL, metadata.version)
    benchmarks = msgspec.convert(document["benchmarks"], list[_Benchmark])
    return imported_run(
        TOOL,
        [ImportedCase(_row(benchmark)) for benchmark in benchmarks],
        started=benchmarks[0].start_time,
        machine={TOOL: metadata.guidellm_version},
        metadata={"model": benchmarks[0].config.backend.model},
        run_type=LoadRun,
    )


def _row(benchmark: _Benchmark) -> Row:
    metrics = benchmark.metrics
    completed = metrics.request_totals.successful
    # guidellm's inter-token latency is what abreast calls TPOT. Its own "time per output token" includes the TTFT.
    distributions = {
        "ttft": (metrics.time_to_first_token_ms, 1e-3),
        "tpot": (metrics.inter_token_latency_ms, 1e-3),
        "e2e": (metrics.request_latency, 1.0),
    }
    latencies = {
        name: _latency(name, by_status.successful, seconds_per_unit, completed)
        for name, (by_status, seconds_per_unit) in distributions.items()
        if by_status.successful.max > 0  # guidellm writes zeros for what it did not measure.
    }
    totals = {
        "duration": benchmark.duration,
        "completed": completed,
        "failed": metrics.request_totals.errored,
        "input_tokens": metrics.prompt_token_count.successful.mean * completed,
        "output_tokens": metrics.output_token_count.successful.mean * completed,
    }
    reported = {
        "output_throughput": metrics.output_tokens_per_second.total.mean,
        "total_throughput": metrics.tokens_per_second.total.mean,
        "request_throughput": metrics.requests_per_second.successful.mean,
        "achieved_concurrency": metrics.request_concurrency.total.mean,
        "goodput": metrics.request_goodput.successful.mean if metrics.request_goodput else None,
    }
    config = benchmark.config
    row = point_row(_load(config.strategy), latencies, totals, reported, model=config.backend.model or "")
    note_failures(row, Counter(request.info.error or "" for request in benchmark.requests.errored))
    return row


def _load(strategy: _Strategy) -> Load:
    match strategy.type_:
        case "synchronous":
            return Load(concurrency=1)
        case "concurrent":
            return Load(concurrency=strategy.streams)
        case "throughput":
            return Load(concurrency=strategy.max_concurrency)
        case "constant" | "poisson":
            return Load(rate=strategy.rate and float(f"{strategy.rate:.4g}"))  # A sweep computes its rates.
        case "trace":
            return Load(is_trace=True)
    raise ValueError(f"it has the unknown strategy {strategy.type_!r}")


def _latency(name: str, distribution: _Distribution, seconds_per_unit: float, completed: int) -> Metric:
    figures = {key: getattr(distribution, key) for key in ("mean", "median", "min", "max")}
    figures["stdev"] = distribution.std_dev
    figures |= {key: value for key, value in distribution.percentiles.items() if key in _PERCENTILES}
    return new_metric(name, calls=completed, **{key: value * seconds_per_unit for key, value in figures.items()})
