"""Reads what Google Benchmark writes with `--benchmark_format=json`."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from abreast.commands.saved.readers.common import (
    Amount,
    ImportedCase,
    imported_run,
    new_samples,
    parse_number,
    summarize,
    unknown_version_error,
)
from abreast.commands.shared.run import Run
from abreast.common import units
from abreast.common.notes import Note
from abreast.results.metrics import RATES
from abreast.results.row import Metric, new_metric, new_row

TOOL = "Google Benchmark"
_RATE_COUNTERS = {"items_per_second": RATES["items"], "bytes_per_second": RATES["bytes"]}
_BOOKKEEPING = {"family_index", "per_family_instance_index", "repetitions", "repetition_index", "threads"}
_AGGREGATES = {"mean": "mean", "median": "median", "stddev": "stdev"}
_OLD_AGGREGATE_NAME = re.compile(r"(.+)_(mean|median|stddev|cv|BigO|RMS)")


class _Entry(msgspec.Struct):
    """One repetition, or one statistic over all repetitions."""

    name: str
    run_name: str = ""
    run_type: str = ""
    aggregate_name: str = ""
    iterations: int = 1
    real_time: float | None = None
    cpu_time: float | None = None
    time_unit: str = "ns"
    error_occurred: bool = False
    error_message: str = ""
    skipped: bool = False
    skip_message: str = ""


class _Record(NamedTuple):
    entry: _Entry
    fields: dict[str, Any]  # all of the entry's keys, the user's counters among them


def recognises(document: dict[str, Any]) -> bool:
    return isinstance(document.get("context"), dict) and "benchmarks" in document


def read(document: dict[str, Any], path: Path) -> Run:
    context = document["context"]
    if (version := context.get("json_schema_version", 1)) != 1:
        raise unknown_version_error(TOOL, version)
    records: dict[tuple[str, str], list[_Record]] = {}  # by name and family, since two families can share a name
    for fields in msgspec.convert(document["benchmarks"], list[dict[str, Any]]):
        entry = msgspec.convert(fields, _Entry)
        if not entry.run_type and (match := _OLD_AGGREGATE_NAME.fullmatch(entry.name)):
            entry.run_name, entry.aggregate_name = match.groups()
        if entry.aggregate_name not in ("BigO", "RMS"):
            key = (entry.run_name or entry.name, str(fields.get("family_index")))
            records.setdefault(key, []).append(_Record(entry, fields))
    machine = {
        "cores": context.get("num_cpus"),
        TOOL: context.get("library_version"),
        "host": context.get("host_name"),
        "mhz_per_cpu": context.get("mhz_per_cpu"),
    }
    cases = [_case(name, case_records) for (name, _), case_records in records.items()]
    return imported_run(TOOL, cases, started=context.get("date"), machine=machine, notes=_notes(context))


def _notes(context: dict[str, Any]) -> Iterator[Note]:
    if context.get("library_build_type") == "debug":
        yield Note("debug-build", "Google Benchmark's library was a debug build, which may affect the timings.")
    if context.get("cpu_scaling_enabled"):
        yield Note("cpu-scaling", "CPU frequency scaling was on, which adds noise.")


def _case(name: str, records: list[_Record]) -> ImportedCase:
    benchmark, params = _split_name(name)
    entries = [record.entry for record in records]
    for entry in entries:
        if entry.error_occurred or entry.skipped:
            status = "skipped" if entry.skipped else "failed"
            reason = entry.skip_message or entry.error_message or "The file gives no reason."
            return ImportedCase(new_row(name, {}, params=params, benchmark=benchmark, status=status, reason=reason))
    repetitions = [entry for entry in entries if not entry.aggregate_name]
    aggregates = {entry.aggregate_name: entry for entry in entries if entry.aggregate_name}
    if not repetitions and "mean" not in aggregates:
        raise ValueError(f"{name} has neither repetitions nor a mean")
    metrics = {"time": _time_metric(repetitions, aggregates, "real_time")}
    if entries[0].cpu_time is not None:
        metrics["cpu_time"] = _time_metric(repetitions, aggregates, "cpu_time")
    counted_aggregate = "" if repetitions else "mean"
    metrics |= _counters([record.fields for record in records if record.entry.aggregate_name == counted_aggregate])
    row = new_row(name, metrics, params=params, benchmark=benchmark)
    if len(repetitions) < 2:
        return ImportedCase(row)
    seconds = [_seconds(entry, "real_time") for entry in repetitions]
    return ImportedCase(row, new_samples(seconds, repetitions[0].iterations))


def _split_name(name: str) -> tuple[str, dict[str, Any]]:
    """Return a name without its numbers, and the numbers as params.

    `BM_copy/64/threads:2/real_time` gives `BM_copy/real_time` and `{"arg1": 64, "threads": 2}`.
    """
    function, *pieces = name.split("/")
    words = [function]
    numbers = []
    for piece in pieces:
        key, _, text = piece.rpartition(":")
        value = parse_number(text)
        if isinstance(value, str):
            words.append(piece)
        else:
            numbers.append((key, value))
    return "/".join(words), {key or f"arg{position}": value for position, (key, value) in enumerate(numbers, 1)}


def _seconds(entry: _Entry, field: str) -> float:
    seconds, unit = units.normalise(msgspec.convert(getattr(entry, field), Amount), entry.time_unit)
    if unit != "s":
        raise ValueError(f"{entry.name} has the unknown time unit {entry.time_unit!r}")
    return seconds


def _time_metric(repetitions: list[_Entry], aggregates: dict[str, _Entry], field: str) -> Metric:
    """Return the statistics of one kind of time. `calls` counts the repetitions, since only they show a spread."""
    if repetitions:
        return summarize([_seconds(entry, field) for entry in repetitions])
    figures: dict[str, Any] = {
        _AGGREGATES[name]: _seconds(entry, field) for name, entry in aggregates.items() if name in _AGGREGATES
    }
    return new_metric("time", **figures, calls=aggregates["mean"].iterations)


def _counters(entries: list[dict[str, Any]]) -> dict[str, Metric]:
    """Return the mean of each counter that the benchmark reports."""
    metrics = {}
    for key in entries[0].keys() - _BOOKKEEPING - {*_Entry.__struct_fields__, "time", "value"}:
        values = [entry[key] for entry in entries if type(entry.get(key)) in (int, float) and math.isfinite(entry[key])]
        if not values:
            continue
        mean = math.fsum(values) / len(values)
        if rate := _RATE_COUNTERS.get(key):
            metrics[rate.metric] = new_metric(rate.metric, value=mean / rate.per)
        else:  # A counter may have the name of one of our metrics, without having its unit.
            metrics[key] = new_metric(key, unit="unit", better="lower", value=mean)
    return dict(sorted(metrics.items()))
