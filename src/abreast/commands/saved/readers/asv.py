"""A result file of airspeed velocity, in format 1 or 2."""

import ast
import contextlib
import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from abreast.commands.saved.readers.common import imported, newer, samples
from abreast.commands.shared.run import Run
from abreast.common import units
from abreast.results.row import Metric, Row, Samples, new_metric, new_row
from abreast.worker.suites.asv import METRICS, kind_of
from abreast.worker.suites.case import case_name, combinations

TOOL = "asv"
COMPANIONS = ("machine.json", "benchmarks.json")
Column = list[float | None] | None


class _Result(msgspec.Struct):
    """Each column has an entry for every combination of the params. None is a failure, and NaN a skip."""

    result: Column = None
    params: list[list[Any]] | None = None
    version: str | None = None
    stats_q_25: Column = None
    stats_q_75: Column = None
    stats_number: Column = None
    stats_repeat: Column = None
    samples: list[list[float] | None] | None = None


class _Description(msgspec.Struct):
    unit: str | None = None
    type: str | None = None
    param_names: list[str] = []


class _File(msgspec.Struct):
    results: dict[str, Any]
    commit_hash: str
    params: dict[str, Any] = {}
    requirements: dict[str, Any] = {}
    env_vars: dict[str, Any] = {}
    result_columns: list[str] = []
    benchmark_version: dict[str, str | None] = {}
    started_at: dict[str, float] = {}


def recognises(document: dict[str, Any]) -> bool:
    return "commit_hash" in document and "results" in document


def read(document: dict[str, Any], path: Path) -> Run:
    if (version := document.get("version")) not in (1, 2):
        raise newer(TOOL, version)
    file = msgspec.convert(document, _File)
    if version == 1:
        columns = {name: _upgraded(old, file.benchmark_version.get(name)) for name, old in file.results.items()}
    else:
        rows = msgspec.convert(file.results, dict[str, list[Any]])
        columns = {name: dict(zip(file.result_columns, row, strict=False)) for name, row in rows.items()}
    described = _descriptions(path)
    cases = [
        case
        for name, own in columns.items()
        for case in _cases(name, msgspec.convert(own, _Result), described.get(name, _Description()))
    ]
    starts = [*file.started_at.values(), *(own.get("started_at") for own in columns.values())]
    started = min((start / 1000 for start in starts if isinstance(start, (int, float))), default=None)
    names = {"cpu": "cpu", "cores": "num_cpu", "memory": "ram", "system": "os", "architecture": "arch"}
    machine = {ours: file.params.get(theirs) for ours, theirs in names.items()}
    if str(machine["memory"]).isdigit():
        machine["memory"] = int(str(machine["memory"]))
    python = str(file.params.get("python", ""))  # or the path of an existing environment's
    side = {"commit": file.commit_hash, "python_version": python * python[:1].isdigit(), "versions": file.requirements}
    return imported(TOOL, cases, started, machine, side)


def _upgraded(old: Any, version: str | None) -> dict[str, Any]:
    """Format 1 has a bare number, or a table in which a benchmark without params may lack the lists."""
    table = old if isinstance(old, dict) else {"result": old}
    result, statistics = table.get("result"), table.get("stats") or []
    statistics = msgspec.convert([statistics] if isinstance(statistics, dict) else statistics, list[dict | None])  # type: ignore[type-arg]
    found = {f"stats_{key}": [(own or {}).get(key) for own in statistics] for key in ("q_25", "q_75", "repeat")}
    found["stats_number"] = [(own or {}).get("number") for own in statistics]
    listed = result if isinstance(result, list) or result is None else [result]
    return found | {
        "result": listed,
        "params": table.get("params"),
        "samples": table.get("samples"),
        "version": version,
    }


def _descriptions(path: Path) -> dict[str, _Description]:
    """asv keeps units and the names of params in one file for all machines. A result also travels without it."""
    with contextlib.suppress(OSError, ValueError):
        listed = msgspec.convert(json.loads((path.resolve().parent.parent / COMPANIONS[1]).read_bytes()), dict)
        return {name: msgspec.convert(own, _Description) for name, own in listed.items() if isinstance(own, dict)}
    return {}


def _cases(name: str, result: _Result, description: _Description) -> Iterator[tuple[Row, Samples | None]]:
    params = result.params or []
    names = description.param_names if len(description.param_names) == len(params) else []
    axes = {key: list(map(_literal, values)) for key, values in zip(_names(names), params, strict=False)}
    if result.result is not None and len(result.result) != (count := math.prod(map(len, params))):
        raise ValueError(f"{name} has {len(result.result)} results for {count} combinations of its params")
    by_type = {"time": "time", "peakmemory": "peakmem", "memory": "mem", "track": "track"}
    kind = by_type.get(description.type or "") or kind_of(name) or ("time" if any(result.stats_q_25 or []) else "track")
    unit = {"track": description.unit or "unit", "mem": "B", "peakmem": "B"}.get(kind, "s")
    for place, chosen in enumerate(combinations(name, axes)):
        own = {key: column[place] if place < len(column) else None for key, column in _columns(result)}
        row = new_row(case_name(name, chosen), {}, params={key: choice.plain for key, choice in chosen.items()})
        row["group"] = name.partition(".")[0] if "." in name else "other"
        if result.version:
            row["code"] = result.version
        if (value := own.get("result")) is None:
            row["status"], row["reason"] = "failed", "It failed under asv, whose file does not say why."
        elif not math.isfinite(value):
            row["status"], row["reason"] = "skipped", "asv skipped it."
        else:
            row["metrics"][METRICS[kind]] = _metric(*units.normalise(value, unit), own)
        seconds = [value for value in own.get("samples") or [] if 0 <= value < math.inf] if unit == "s" else []
        yield row, samples(seconds, _count(own.get("stats_number"))) if seconds else None


def _names(given: list[str]) -> Iterator[str]:
    return iter(given) if given and len(set(given)) == len(given) else (f"param{n}" for n in itertools.count(1))


def _columns(result: _Result) -> Iterator[tuple[str, list[Any]]]:
    fields = msgspec.structs.asdict(result)
    return ((key, column) for key, column in fields.items() if column and key not in ("params", "version"))


def _count(given: float | None) -> int:
    return int(given) if given and math.isfinite(given) else 1


def _metric(value: float, unit: str, own: dict[str, Any]) -> Metric:
    """Where asv keeps statistics, its result is the median."""
    if own.get("stats_q_25") is None or unit != "s":
        return new_metric("value", unit=unit, value=value)
    calls = _count(own.get("stats_repeat")) * _count(own.get("stats_number")) if own.get("stats_repeat") else None
    return new_metric(
        "value", unit=unit, value=value, median=value, p25=own["stats_q_25"], p75=own.get("stats_q_75"), calls=calls
    )


def _literal(text: Any) -> Any:
    """asv stores each value's repr."""
    with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError):
        return ast.literal_eval(text)
    return text
