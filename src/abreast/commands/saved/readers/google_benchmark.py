"""What Google Benchmark writes with `--benchmark_format=json`."""

import math
import re
from pathlib import Path
from typing import Any

import msgspec

from abreast.commands.saved.readers.common import Amount, imported, newer, parameter, samples, summary
from abreast.commands.shared.run import Run
from abreast.common import units
from abreast.results.row import Metric, Row, Samples, new_metric, new_row

TOOL = "Google Benchmark"
_RATES = {"items_per_second": ("items_per_s", "items/s", 1.0), "bytes_per_second": ("gb_per_s", "GB/s", 1e9)}
_BOOKKEEPING = {"family_index", "per_family_instance_index", "repetitions", "repetition_index", "threads"}


class _Entry(msgspec.Struct):
    """One repetition, or one statistic over them."""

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


def recognises(document: dict[str, Any]) -> bool:
    return isinstance(document.get("context"), dict) and "benchmarks" in document


def read(document: dict[str, Any], path: Path) -> Run:
    context = document["context"]
    if (version := context.get("json_schema_version", 1)) != 1:
        raise newer(TOOL, version)
    cases: dict[tuple[str, str], list[tuple[_Entry, dict[str, Any]]]] = {}
    for fields in msgspec.convert(document["benchmarks"], list[dict[str, Any]]):
        entry = msgspec.convert(fields, _Entry)
        if not entry.run_type and (old := re.fullmatch(r"(.+)_(mean|median|stddev|cv|BigO|RMS)", entry.name)):
            entry.run_name, entry.aggregate_name = old.groups()
        if entry.aggregate_name not in ("BigO", "RMS"):
            cases.setdefault((entry.run_name or entry.name, str(fields.get("family_index"))), []).append(
                (entry, fields)
            )
    machine = {"cores": context.get("num_cpus"), TOOL: context.get("library_version")}
    doubts = {
        "Google Benchmark's library was a debug build, which may affect the timings.": (
            context.get("library_build_type") == "debug"
        ),
        "CPU frequency scaling was on, which adds noise.": context.get("cpu_scaling_enabled"),
    }
    return imported(
        TOOL,
        [_case(name, entries) for (name, _), entries in cases.items()],
        context.get("date"),
        machine | {"host": context.get("host_name"), "mhz_per_cpu": context.get("mhz_per_cpu")},
        notes=[note for note, holds in doubts.items() if holds],
    )


def _case(name: str, entries: list[tuple[_Entry, dict[str, Any]]]) -> tuple[Row, Samples | None]:
    """A name is the function's, then values such as `/64` or `/threads:2`, and words such as `/real_time`."""
    pieces = [piece.rpartition(":") for piece in name.split("/")]
    numbered = [piece for piece in pieces[1:] if not isinstance(parameter(piece[2]), str)]
    params = {key or f"arg{place}": parameter(value) for place, (key, _, value) in enumerate(numbered, 1)}
    benchmark = "/".join("".join(piece) for piece in pieces if piece not in numbered)
    row = new_row(name, {}, params=params, benchmark=benchmark)
    for entry, _ in entries:
        if entry.error_occurred or entry.skipped:
            row["status"] = "skipped" if entry.skipped else "failed"
            row["reason"] = entry.skip_message or entry.error_message or "The file gives no reason."
            return row, None
    repetitions = [entry for entry, _ in entries if not entry.aggregate_name]
    aggregates = {entry.aggregate_name: entry for entry, _ in entries if entry.aggregate_name}
    if not repetitions and "mean" not in aggregates:
        raise ValueError(f"{name} has neither repetitions nor a mean")
    row["metrics"]["time"] = _time(repetitions, aggregates, "real_time")
    if entries[0][0].cpu_time is not None:
        row["metrics"]["cpu_time"] = _time(repetitions, aggregates, "cpu_time")
    row["metrics"] |= _counters(
        [own for entry, own in entries if entry.aggregate_name == ("" if repetitions else "mean")]
    )
    if len(repetitions) < 2:
        return row, None
    return row, samples([_seconds(entry, "real_time") for entry in repetitions], repetitions[0].iterations)


def _seconds(entry: _Entry, field: str) -> float:
    seconds, unit = units.normalise(msgspec.convert(getattr(entry, field), Amount), entry.time_unit)
    if unit != "s":
        raise ValueError(f"{entry.name} has the unknown time unit {entry.time_unit!r}")
    return seconds


def _time(repetitions: list[_Entry], aggregates: dict[str, _Entry], field: str) -> Metric:
    """`calls` counts repetitions here, since only they show any spread."""
    if repetitions:
        return summary([_seconds(entry, field) for entry in repetitions])
    names = {"mean": "mean", "median": "median", "stddev": "stdev"}
    figures: dict[str, Any] = {names[key]: _seconds(entry, field) for key, entry in aggregates.items() if key in names}
    return new_metric("time", **figures, calls=aggregates["mean"].iterations)


def _counters(entries: list[dict[str, Any]]) -> dict[str, Metric]:
    found = {}
    for key in entries[0].keys() - _BOOKKEEPING - {*_Entry.__struct_fields__, "time", "value"}:
        values = [own[key] for own in entries if type(own.get(key)) in (int, float) and math.isfinite(own[key])]
        if values:
            name, unit, per = _RATES.get(key, (key, "unit", 1.0))
            mean = math.fsum(values) / len(values) / per
            found[name] = new_metric(name, unit=unit, better="higher" if key in _RATES else "lower", value=mean)
    return dict(sorted(found.items()))
