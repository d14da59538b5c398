"""What pytest-benchmark writes with `--benchmark-json` or `--benchmark-save`."""

from pathlib import Path
from typing import Any

import msgspec

from abreast.commands.saved.readers.common import Amount, imported, samples, summary
from abreast.commands.shared.run import Run
from abreast.results.row import Row, Samples, new_metric, new_row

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
    info, commit = file.machine_info, file.commit_info.get("id")
    cpu = info["cpu"] if isinstance(info.get("cpu"), dict) else {}
    machine = {
        "cpu": cpu.get("brand_raw") or cpu.get("brand"),
        "cores": cpu.get("count"),
        "system": f"{info.get('system', '')} {info.get('release', '')}".strip(),
        "architecture": info.get("machine"),
        TOOL: file.version,
    }
    side = {
        "commit": None if commit in ("unversioned", "unknown") else commit,
        "uncommitted": file.commit_info.get("dirty"),
        "python_version": info.get("python_version"),
        "versions": {"torch": info.get("pytorch_version")},  # TorchBench adds it
    }
    return imported(TOOL, list(map(_case, file.benchmarks)), file.datetime, machine, side)


def _case(benchmark: _Benchmark) -> tuple[Row, Samples | None]:
    given = benchmark.stats
    figures: dict[str, Any] = {"mean": given.mean, "calls": given.rounds * given.iterations}
    if given.rounds > 1:
        figures |= {"median": given.median, "min": given.min, "p25": given.q1, "p75": given.q3, "max": given.max}
        figures["stdev"] = given.stddev
    seconds = [value for value in given.data if not isinstance(value, str)]
    is_whole = 0 < len(seconds) == given.rounds  # people trim the samples to keep a file small
    time = summary(seconds, **figures) if is_whole else new_metric("time", **figures)
    name = benchmark.fullname or benchmark.name
    row = new_row(name, {"time": time}, case=name.partition("::")[2] or name, params=benchmark.params or {})
    if benchmark.group:
        row["group"] = str(benchmark.group)
    return row, samples(seconds, given.iterations) if is_whole else None
