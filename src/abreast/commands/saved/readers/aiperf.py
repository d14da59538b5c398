"""Reads the `profile_export_aiperf.json` of NVIDIA's aiperf, which holds one load point."""

from collections import Counter
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from abreast.commands.load.result import LoadRun
from abreast.commands.saved.readers.common import Amount, ImportedCase, imported_run, unknown_version_error
from abreast.commands.saved.readers.load_points import Load, note_failures, point_row
from abreast.commands.shared.run import Run
from abreast.results.row import Metric, new_metric

TOOL = "aiperf"
_SECONDS_PER_UNIT = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "sec": 1.0}
# aiperf's inter-token latency is what abreast calls TPOT.
_LATENCIES = {
    "ttft": "time_to_first_token",
    "tpot": "inter_token_latency",
    "itl": "inter_chunk_latency",
    "e2e": "request_latency",
}
_STATISTICS = {"avg": "mean", "p50": "median", "std": "stdev"} | {
    name: name for name in ("min", "max", "p25", "p75", "p90", "p95", "p99")
}
_THROUGHPUTS = {
    "output_throughput": "output_token_throughput",
    "total_throughput": "total_token_throughput",
    "request_throughput": "request_throughput",
    "goodput": "goodput",
}


class _Result(msgspec.Struct):
    unit: str
    avg: Amount | None = None


class _Phase(msgspec.Struct):
    type: str = "concurrency"
    name: str = ""
    kind: str | None = None
    concurrency: int | None = None
    rate: Amount | None = None


class _EarlyLoad(msgspec.Struct):
    concurrency: int | None = None
    request_rate: Amount | None = None


class _Model(msgspec.Struct):
    name: str


class _Models(msgspec.Struct):
    items: list[_Model] = []


class _EarlyEndpoint(msgspec.Struct):
    model_names: list[str] = []


class _EarlyInput(msgspec.Struct):
    fixed_schedule: bool = False


class _Config(msgspec.Struct):
    phases: list[_Phase] = []
    models: _Models = msgspec.field(default_factory=_Models)
    # Early releases have these instead.
    loadgen: _EarlyLoad = msgspec.field(default_factory=_EarlyLoad)
    endpoint: _EarlyEndpoint = msgspec.field(default_factory=_EarlyEndpoint)
    input: _EarlyInput = msgspec.field(default_factory=_EarlyInput)


class _Error(msgspec.Struct):
    message: str


class _ErrorCount(msgspec.Struct):
    error_details: _Error
    count: int


class _File(msgspec.Struct):
    input_config: _Config
    schema_version: str = "1.0"
    aiperf_version: str | None = None
    start_time: str | None = None
    was_cancelled: bool | None = None
    is_complete: bool | None = None
    error_summary: list[_ErrorCount] | None = None


def recognises(document: dict[str, Any]) -> bool:
    return "input_config" in document and "was_cancelled" in document


def read(document: dict[str, Any], path: Path) -> Run:
    file = msgspec.convert(document, _File)
    if not file.schema_version.startswith("1."):
        raise unknown_version_error(TOOL, file.schema_version)
    errors: Counter[str] = Counter()
    for error in file.error_summary or []:
        errors[error.error_details.message] += error.count
    completed = _mean(document, "request_count") or 0
    totals = {
        "duration": _seconds(document, "benchmark_duration").get("mean"),
        "completed": completed,
        "failed": _mean(document, "error_request_count") or errors.total(),
    }
    for name, key in (("input_tokens", "input_sequence_length"), ("output_tokens", "output_sequence_length")):
        length = _mean(document, key)
        totals[name] = None if length is None else length * completed
    latencies: dict[str, Metric] = {
        name: new_metric(name, **figures, calls=None if name == "itl" else int(completed))
        for name, key in _LATENCIES.items()
        if (figures := _seconds(document, key))
    }
    config = file.input_config
    model = ", ".join([item.name for item in config.models.items] or config.endpoint.model_names)
    reported = {name: _mean(document, key) for name, key in _THROUGHPUTS.items()}
    row = point_row(_load(config), latencies, totals, reported, model=model)
    note_failures(row, errors)
    run = imported_run(
        TOOL,
        [ImportedCase(row)],
        started=file.start_time,
        machine={TOOL: file.aiperf_version},
        metadata={"model": model},
        run_type=LoadRun,
    )
    return replace(run, ending="interrupted") if file.was_cancelled or file.is_complete is False else run


def _load(config: _Config) -> Load:
    loads = {
        Load(phase.concurrency, phase.rate, phase.type == "fixed_schedule")
        for phase in config.phases
        if (phase.kind or phase.name) != "warmup"
    }
    if len(loads) > 1:
        raise ValueError("its figures mix phases with different loads")
    early_load = Load(config.loadgen.concurrency, config.loadgen.request_rate, config.input.fixed_schedule)
    load = loads.pop() if loads else early_load
    return Load(concurrency=1) if load == Load() else load  # aiperf leaves its default out of the file.


def _mean(document: dict[str, Any], key: str) -> float | None:
    return msgspec.convert(document[key], _Result).avg if document.get(key) else None


def _seconds(document: dict[str, Any], key: str) -> dict[str, Any]:
    """Return the statistics of a time in seconds, under abreast's names for them."""
    if not document.get(key):
        return {}
    unit = msgspec.convert(document[key], _Result).unit
    if unit not in _SECONDS_PER_UNIT:
        raise ValueError(f"{key} has the unknown unit {unit!r}")
    return {
        name: msgspec.convert(value, Amount) * _SECONDS_PER_UNIT[unit]
        for statistic, name in _STATISTICS.items()
        if (value := document[key].get(statistic)) is not None
    }
