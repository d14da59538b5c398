"""Reads the `metrics-*.json` of a TorchBench userbenchmark, which has one number or one status under each key."""

import re
from pathlib import Path
from typing import Any

import msgspec

from abreast.commands.saved.readers.common import ImportedCase, imported_run, parse_number, side_facts
from abreast.commands.shared.run import Run
from abreast.results.row import Metric, Row, add_note, new_metric, new_row
from abreast.worker.protocol import Status

TOOL = "TorchBench"
_MILLISECOND = 1e-3
_GIB = 2.0**30  # With its default backend for memory, TorchBench's "GB" are GiB.
_LATENCY_KEYS = ("latency", "latencies")
_THROUGHPUT_KEYS = ("throughput", "throughputs")
_METRICS: dict[str, tuple[str, float]] = {  # our name for each key, and the factor that gives our unit
    **dict.fromkeys(_LATENCY_KEYS, ("time", _MILLISECOND)),
    **dict.fromkeys(_THROUGHPUT_KEYS, ("items_per_s", 1.0)),
    **dict.fromkeys(("cmem", "cpu_peak_mem"), ("peak_memory", _GIB)),
    **dict.fromkeys(("gmem", "gpu_peak_mem"), ("device_memory", _GIB)),
    "ttfb": ("load_time", _MILLISECOND),
    "pt2_compilation_time": ("build_time", 1.0),
}
_ESSENTIAL_KEYS = (*_LATENCY_KEYS, *_THROUGHPUT_KEYS, "accuracy")  # If one of these fails, the case has failed.
_UNNAMED_KEY = "figure"
_CASE_AND_KEY = re.compile(r"(.+), metric=(.+)|(.+)_(latency|throughput|cmem|gmem)", re.DOTALL)
_STATUSES: dict[str, Status] = {"not_implemented": "unsupported", "skip": "skipped", "skip_by_dryrun": "skipped"}
_NOT_FAILURES = (*_STATUSES, "pass_due_to_skip", None)


class _File(msgspec.Struct):
    environ: dict[str, Any]
    metrics: dict[str, float | str | bool | None]
    name: str | None = None


def recognises(document: dict[str, Any]) -> bool:
    return "environ" in document and "metrics" in document


def read(document: dict[str, Any], path: Path) -> Run:
    file = msgspec.convert(document, _File)
    results_by_case: dict[str, dict[str, Any]] = {}
    for full_key, result in file.metrics.items():
        name, key = _split_key(full_key)
        results_by_case.setdefault(name, {})[key] = result
    environ = dict(file.environ)  # What is not taken out of it becomes metadata.
    machine = {"gpu": environ.pop("device", None)}
    versions = {"torch": environ.pop("pytorch_version", None)}
    side = side_facts(environ.pop("pytorch_git_version", None), versions=versions)
    environ.pop("git_commit_hash", None)
    timestamp = re.search(r"metrics-(\d{8})(\d{6})", path.name)
    return imported_run(
        TOOL,
        [ImportedCase(_row(name, results)) for name, results in results_by_case.items()],
        started="T".join(timestamp.groups()) if timestamp else None,
        machine=machine,
        side=side,
        metadata={"suite": file.name} | environ,
    )


def _split_key(full_key: str) -> tuple[str, str]:
    """Return the name of the case, and the key of what was measured."""
    if match := _CASE_AND_KEY.fullmatch(full_key):
        return match[1] or match[3], match[2] or match[4]
    return full_key, _UNNAMED_KEY


def _row(name: str, results: dict[str, Any]) -> Row:
    params = _params(name)
    row = new_row(name, {}, params=params)
    if params:
        row["benchmark"] = f"{params['model']} {params.get('test', '')}".strip()
        row["group"] = f"{params.get('device', '')} {params.get('test', '')}".strip() or "other"
    statuses: dict[str, str | None] = {}  # what stands in place of a number
    for key in sorted(results, key=lambda key: (key not in _LATENCY_KEYS, key)):
        result = parse_number(results[key])
        if type(result) in (int, float):
            row["metrics"] |= _metric(key, result)
        elif result == "pass":
            row["outputs"] = "match"
        elif result == "fail_accuracy":
            row["outputs"] = "differ"
            row["outputs_reason"] = "TorchBench reports fail_accuracy."
        elif result is None:
            statuses[key] = None
        elif (key, str(result)) != ("memleak", "False"):
            statuses[key] = str(result)
    _apply_statuses(row, statuses)
    return row


def _params(name: str) -> dict[str, Any]:
    """Return the params in a name such as `test_eval[resnet50-cuda-eager]` or `model=resnet50, test=eval`."""
    if match := re.fullmatch(r"test_(\w+)\[(.+)-(\w+)-(\w+)\]", name):
        return dict(zip(("test", "model", "device", "mode"), match.groups(), strict=True))
    if name.startswith("model="):
        pairs = (pair.partition("=") for pair in re.split(r", (?=\w+=)", name))
        return {key: parse_number(value) for key, _, value in pairs}
    return {}


def _metric(key: str, value: float) -> dict[str, Metric]:
    """Return one metric under our name for it."""
    if key in _METRICS:
        name, factor = _METRICS[key]
        return {name: new_metric(name, value=value * factor)}
    return {key: new_metric(key, unit="unit", better="lower", value=float(value))}


def _apply_statuses(row: Row, statuses: dict[str, str | None]) -> None:
    """Make a status the row's own if an essential figure failed or there is no figure. Otherwise, add notes."""
    failed_keys = [key for key, status in statuses.items() if key in _ESSENTIAL_KEYS and status not in _NOT_FAILURES]
    texts = {key: "no figure" if status is None else status for key, status in statuses.items()}
    if row["metrics"] and not failed_keys:
        for key, text in texts.items():
            add_note(row, "missing-figure", f"{key}: {text}")
    elif texts:
        key = (failed_keys or list(texts))[0]
        row["status"] = _STATUSES.get(texts[key], "failed")
        row["reason"] = texts[key] if key == _UNNAMED_KEY else f"{key}: {texts[key]}"
