"""Reads what pyperf and pyperformance write with `-o`."""

import math
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import msgspec

from abreast.commands.saved.readers.common import (
    Amount,
    ImportedCase,
    add_samples,
    has_entries,
    imported_run,
    new_samples,
    side_facts,
    summarize,
    unknown_version_error,
)
from abreast.commands.shared.run import Run
from abreast.results import statistics, summaries
from abreast.results.row import new_row

TOOL = "pyperf"
_UNITS = {"second": ("time", "s"), "byte": ("peak_memory", "B"), "integer": ("value", "unit")}
_MACHINE_KEYS = {"cpu": "cpu_model_name", "cores": "cpu_count", "system": "platform", TOOL: "perf_version"}
_INTERVAL_TAIL = 0.025  # The number of processes was fixed beforehand, so there is no stopping rule to allow for.
_MAX_EXPONENT = 100  # keeps `math.exp` from overflowing on a damaged file


class _Process(msgspec.Struct):
    values: list[Amount] = []  # for one call each
    samples: list[Amount] = []  # their name before format 6
    metadata: dict[str, Any] = {}


class _Benchmark(msgspec.Struct):
    runs: list[_Process]
    metadata: dict[str, Any] = {}


class _File(msgspec.Struct):
    benchmarks: list[_Benchmark]
    metadata: dict[str, Any] = {}


def recognises(document: dict[str, Any]) -> bool:
    return "version" in document and has_entries(document, "benchmarks", "runs")


def read(document: dict[str, Any], path: Path) -> Run:
    if document["version"] not in (5, 6, "1.0"):
        raise unknown_version_error(TOOL, document["version"])
    file = msgspec.convert(document, _File)
    first = file.benchmarks[0]
    metadata = file.metadata | first.metadata | (first.runs[0].metadata if first.runs else {})
    return imported_run(
        TOOL,
        [_case(benchmark, file.metadata) for benchmark in file.benchmarks],
        started=metadata.get("date"),
        machine={name: metadata.get(key) for name, key in _MACHINE_KEYS.items()},
        side=side_facts(metadata.get("commit_id"), python_version=metadata.get("python_version")),
    )


def _case(benchmark: _Benchmark, file_metadata: dict[str, Any]) -> ImportedCase:
    processes = [process for process in benchmark.runs if process.values or process.samples]  # The others calibrate.
    metadata = file_metadata | benchmark.metadata | (processes[0].metadata if processes else {})
    name = str(metadata.get("name", "benchmark"))
    if not processes:
        return ImportedCase(new_row(name, {}, status="skipped", reason="pyperf only calibrated the benchmark."))
    pyperf_unit = str(metadata.get("unit", "second"))
    if pyperf_unit not in _UNITS:
        raise ValueError(f"{name} has the unknown unit {pyperf_unit!r}")
    metric_name, unit = _UNITS[pyperf_unit]
    samples = new_samples([])
    for number, process in enumerate(processes):
        add_samples(samples, process.values or process.samples, _calls(metadata | process.metadata), number)
    metric = summarize(samples["seconds"], unit, calls=sum(samples["calls"]), processes=len(processes))
    if len(processes) > 1:
        metric["mean_interval"] = _mean_interval(metric["mean"], processes)
        metric["interval_tail"] = _INTERVAL_TAIL
    row = new_row(name, {metric_name: metric})
    if isinstance(tags := metadata.get("tags"), list) and tags:
        row["group"] = str(tags[0])
    return ImportedCase(row, samples if metric_name == "time" else None)


def _calls(metadata: dict[str, Any]) -> int:
    """Return the number of calls behind each of a process's values."""
    return msgspec.convert(metadata.get("loops", 1), int) * msgspec.convert(metadata.get("inner_loops", 1), int)


def _mean_interval(mean: float, processes: list[_Process]) -> list[float] | None:
    """Return a 95% interval around the mean, as wide as the scatter between the processes makes it."""
    means = {number: fmean(process.values or process.samples) for number, process in enumerate(processes)}
    logarithms = list(summaries.logarithms(means).values())
    if len(logarithms) < 2:
        return None
    error = stdev(logarithms) / math.sqrt(len(logarithms))
    margin = min(statistics.t_critical_value(len(logarithms) - 1, _INTERVAL_TAIL) * error, _MAX_EXPONENT)
    return [mean * math.exp(-margin), mean * math.exp(margin)]
