"""The `metrics-*.json` of a TorchBench userbenchmark: one number or one status under each key."""

import re
from pathlib import Path
from typing import Any

import msgspec

from abreast.commands.saved.readers.common import imported, parameter
from abreast.commands.shared.run import Run
from abreast.results.metrics import Direction
from abreast.results.row import Row, new_metric, new_row
from abreast.worker.protocol import Status

TOOL = "TorchBench"
# Its "GB" are MiB over 1,024 with the default backend for memory.
_METRICS: dict[str, tuple[str, str, float, Direction]] = {
    **dict.fromkeys(("latency", "latencies"), ("time", "s", 1e-3, "lower")),
    **dict.fromkeys(("throughput", "throughputs"), ("items_per_s", "items/s", 1.0, "higher")),
    **dict.fromkeys(("cmem", "cpu_peak_mem"), ("peak_memory", "B", 2.0**30, "lower")),
    **dict.fromkeys(("gmem", "gpu_peak_mem"), ("device_memory", "B", 2.0**30, "lower")),
    "ttfb": ("load_time", "s", 1e-3, "lower"),
    "pt2_compilation_time": ("build_time", "s", 1.0, "lower"),
}
_VITAL = ("latency", "latencies", "throughput", "throughputs", "accuracy")  # whose failure is the case's
_KEY = re.compile(r"(.+), metric=(.+)|(.+)_(latency|throughput|cmem|gmem)", re.DOTALL)
_STATUSES: dict[str, Status] = {"not_implemented": "unsupported", "skip": "skipped", "skip_by_dryrun": "skipped"}


class _File(msgspec.Struct):
    environ: dict[str, Any]
    metrics: dict[str, float | str | bool | None]
    name: str | None = None


def recognises(document: dict[str, Any]) -> bool:
    return "environ" in document and "metrics" in document


def read(document: dict[str, Any], path: Path) -> Run:
    file = msgspec.convert(document, _File)
    cases: dict[str, dict[str, Any]] = {}
    for key, result in file.metrics.items():
        name, metric = filter(None, match.groups()) if (match := _KEY.fullmatch(key)) else (key, "figure")
        cases.setdefault(name, {})[metric] = result
    environ = dict(file.environ)
    device, version = environ.pop("device", None), environ.pop("pytorch_version", None)
    side = {"commit": environ.pop("pytorch_git_version", None), "versions": {"torch": version}}
    environ.pop("git_commit_hash", None)
    stamp = re.search(r"metrics-(\d{8})(\d{6})", path.name)
    rows = [(_row(name, results), None) for name, results in cases.items()]
    return imported(
        TOOL, rows, stamp and "T".join(stamp.groups()), {"gpu": device}, side, {"suite": file.name} | environ
    )


def _row(name: str, results: dict[str, Any]) -> Row:
    row = new_row(name, {})
    if test := re.fullmatch(r"test_(\w+)\[(.+)-(\w+)-(\w+)\]", name):
        row["params"] = dict(zip(("test", "model", "device", "mode"), test.groups(), strict=True))
    elif name.startswith("model="):
        pairs = (pair.partition("=") for pair in re.split(r", (?=\w+=)", name))
        row["params"] = {key: parameter(value) for key, _, value in pairs}
    if params := row["params"]:
        row["benchmark"] = f"{params['model']} {params.get('test', '')}".strip()
        row["group"] = f"{params.get('device', '')} {params.get('test', '')}".strip() or "other"
    words = {}
    for metric in sorted(results, key=lambda metric: (metric not in ("latency", "latencies"), metric)):
        if type(result := parameter(results[metric])) in (int, float):
            ours, unit, factor, better = _METRICS.get(metric, (metric, "unit", 1.0, "lower"))
            row["metrics"][ours] = new_metric(ours, unit=unit, better=better, value=result * factor)
        elif result == "pass":
            row["outputs"] = "match"
        elif result == "fail_accuracy":
            row["outputs"], row["outputs_reason"] = "differ", "TorchBench reports fail_accuracy."
        elif (metric, str(result)) != ("memleak", "False"):
            words[metric] = "no figure" if result is None else str(result)
    faults = [
        metric
        for metric, word in words.items()
        if metric in _VITAL and word not in (*_STATUSES, "no figure", "pass_due_to_skip")
    ]
    if row["metrics"] and not faults:
        row["notes"] = [f"{metric}: {word}" for metric, word in words.items()]
    elif words:
        word = words[metric := next(iter(faults or words))]
        row["status"], row["reason"] = _STATUSES.get(word, "failed"), f"{metric}: {word}".removeprefix("figure: ")
    return row
