"""What pyperf and pyperformance write with `-o`."""

import math
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec

from abreast.commands.saved.readers.common import Amount, has_entries, imported, newer, samples, summary
from abreast.commands.shared.run import Run
from abreast.results import statistics, summaries
from abreast.results.row import Row, Samples, new_row

TOOL = "pyperf"
_UNITS = {"second": ("time", "s"), "byte": ("peak_memory", "B"), "integer": ("value", "unit")}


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
        raise newer(TOOL, document["version"])
    file = msgspec.convert(document, _File)
    first = file.benchmarks[0]
    about = file.metadata | first.metadata | (first.runs[0].metadata if first.runs else {})
    names = {"cpu": "cpu_model_name", "cores": "cpu_count", "system": "platform", TOOL: "perf_version"}
    machine = {ours: about.get(theirs) for ours, theirs in names.items()}
    side = {"commit": about.get("commit_id"), "python_version": about.get("python_version")}
    cases = [_case(benchmark, file.metadata) for benchmark in file.benchmarks]
    return imported(TOOL, cases, about.get("date"), machine, side)


def _case(benchmark: _Benchmark, shared: dict[str, Any]) -> tuple[Row, Samples | None]:
    runs = [run for run in benchmark.runs if run.values or run.samples]  # the others calibrate
    about = shared | benchmark.metadata | (runs[0].metadata if runs else {})
    name = str(about.get("name", "benchmark"))
    if not runs:
        return new_row(name, {}, status="skipped", reason="pyperf only calibrated it."), None
    if (given := str(about.get("unit", "second"))) not in _UNITS:
        raise ValueError(f"{name} has the unknown unit {given!r}")
    kind, unit = _UNITS[given]
    columns = samples([])
    for process, run in enumerate(runs):
        own = about | run.metadata
        calls = msgspec.convert(own.get("loops", 1), int) * msgspec.convert(own.get("inner_loops", 1), int)
        for key, column in samples(run.values or run.samples, calls, process).items():
            columns[key] += column if isinstance(column, list) else ""  # type: ignore[literal-required]
    metric = summary(columns["seconds"], unit, calls=sum(columns["calls"]), processes=len(runs))
    if len(runs) > 1:
        means = {place: fmean(run.values or run.samples) for place, run in enumerate(runs)}
        level, low, high = statistics.interval(list(summaries.logarithms(means).values()))
        metric["mean_interval"] = [metric["mean"] * math.exp(min(end - level, 100)) for end in (low, high)]
    row = new_row(name, {kind: metric})
    if isinstance(tags := about.get("tags"), list) and tags:
        row["group"] = str(tags[0])
    return row, columns if kind == "time" else None
