"""Reads what pytest-benchmark writes with `--benchmark-json` or `--benchmark-save`."""

from pathlib import Path
from typing import Any

import msgspec

from abreast.commands.saved.readers.common import Amount, ImportedCase, imported_run, new_samples, side_facts, summarize
from abreast.commands.shared.run import Run
from abreast.common.names import CaseId
from abreast.results.row import new_metric, new_row

TOOL = "pytest-benchmark"


class _Statistics(msgspec.Struct):
    mean: Amount
    rounds: int
    iterations: int = 1
    min: Amount | None = None
    max: Amount | None = None
    median: Amount | None = None
    q1: Amount | None = None
    q3: Amount | None = None
    stddev: Amount | None = None
    data: list[Amount | str] = []


class _Benchmark(msgspec.Struct):
    name: str
    stats: _Statistics
    fullname: str = ""
    group: Any = None
    params: dict[str, Any] | None = None


class _File(msgspec.Struct):
    benchmarks: list[_Benchmark]
    machine_info: dict[str, Any]
    commit_info: dict[str, Any] = {}
    datetime: str = ""
    version: str = ""


def recognises(document: dict[str, Any]) -> bool:
    return "machine_info" in document and "benchmarks" in document


def read(document: dict[str, Any], path: Path) -> Run:
    file = msgspec.convert(document, _File)
    info = file.machine_info
    cpu = info["cpu"] if isinstance(info.get("cpu"), dict) else {}
    machine = {
        "cpu": cpu.get("brand_raw") or cpu.get("brand"),
        "cores": cpu.get("count"),
        "system": f"{info.get('system', '')} {info.get('release', '')}".strip(),
        "architecture": info.get("machine"),
        TOOL: file.version,
    }
    commit = file.commit_info.get("id")
    side = side_facts(
        commit=None if commit in ("unversioned", "unknown") else commit,
        uncommitted=file.commit_info.get("dirty"),
        python_version=info.get("python_version"),
        versions={"torch": info.get("pytorch_version")},  # TorchBench adds this key.
    )
    cases = [_case(benchmark) for benchmark in file.benchmarks]
    return imported_run(TOOL, cases, started=file.datetime, machine=machine, side=side)


def _case(benchmark: _Benchmark) -> ImportedCase:
    stats = benchmark.stats
    figures: dict[str, Any] = {"mean": stats.mean, "calls": stats.rounds * stats.iterations}
    if stats.rounds > 1:
        figures |= {"median": stats.median, "min": stats.min, "p25": stats.q1, "p75": stats.q3, "max": stats.max}
        figures["stdev"] = stats.stddev
    seconds = [value for value in stats.data if not isinstance(value, str)]
    has_all_samples = 0 < len(seconds) == stats.rounds  # People trim the samples to keep a file small.
    time = summarize(seconds, **figures) if has_all_samples else new_metric("time", **figures)
    name = benchmark.fullname or benchmark.name
    row = new_row(name, {"time": time}, case=CaseId.parse(name).name, params=benchmark.params or {})
    if benchmark.group:
        row["group"] = str(benchmark.group)
    return ImportedCase(row, new_samples(seconds, stats.iterations) if has_all_samples else None)
