"""Reads a result file of airspeed velocity, in format 1 or 2."""

import ast
import contextlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from abreast.commands.saved.readers.common import (
    ImportedCase,
    imported_run,
    iso_time,
    new_samples,
    side_facts,
    unknown_version_error,
)
from abreast.commands.shared.run import Run
from abreast.common import units
from abreast.results.row import Metric, new_metric, new_row
from abreast.worker.suites.asv import METRICS, kind_of
from abreast.worker.suites.case import case_name, combinations

TOOL = "asv"
_DESCRIPTIONS_FILE = "benchmarks.json"
COMPANION_FILES = ("machine.json", _DESCRIPTIONS_FILE)
"""asv keeps these files beside its results."""

_MACHINE_KEYS = {"cpu": "cpu", "cores": "num_cpu", "memory": "ram", "system": "os", "architecture": "arch"}
_KIND_BY_TYPE = {"time": "time", "peakmemory": "peakmem", "memory": "mem", "track": "track"}
_Column = list[float | None] | None


class _Result(msgspec.Struct):
    """Each column has an entry for every combination of the params. None is a failure, and NaN a skip."""

    result: _Column = None
    params: list[list[Any]] | None = None
    version: str | None = None
    stats_q_25: _Column = None
    stats_q_75: _Column = None
    stats_number: _Column = None
    stats_repeat: _Column = None
    samples: list[list[float] | None] | None = None


class _Description(msgspec.Struct):
    unit: str | None = None
    type: str | None = None
    param_names: list[str] = []


class _File(msgspec.Struct):
    results: dict[str, Any]
    commit_hash: str
    date: float | None = None  # of the commit, in milliseconds
    python: str | float | None = None
    params: dict[str, Any] = {}
    requirements: dict[str, Any] = {}
    env_vars: dict[str, Any] = {}
    result_columns: list[str] = []
    benchmark_version: dict[str, str | None] = {}
    started_at: dict[str, float] = {}


def recognises(document: dict[str, Any]) -> bool:
    return "commit_hash" in document and "results" in document


def read(document: dict[str, Any], path: Path) -> Run:
    version = document.get("version")
    if version not in (1, 2):
        raise unknown_version_error(TOOL, version)
    file = msgspec.convert(document, _File)
    if version == 1:
        results = {name: _from_format_1(old, file.benchmark_version.get(name)) for name, old in file.results.items()}
    else:
        lines = msgspec.convert(file.results, dict[str, list[Any]])
        results = {name: dict(zip(file.result_columns, line, strict=False)) for name, line in lines.items()}
    descriptions = _read_descriptions(path)
    cases: list[ImportedCase] = []
    for name, columns in results.items():
        cases += _cases(name, msgspec.convert(columns, _Result), descriptions.get(name, _Description()))

    starts_ms = [*file.started_at.values(), *(columns.get("started_at") for columns in results.values())]
    started = min((start / 1000 for start in starts_ms if isinstance(start, (int, float))), default=None)
    machine = {name: file.params.get(key) for name, key in _MACHINE_KEYS.items()}
    if str(machine["memory"]).isdigit():
        machine["memory"] = int(str(machine["memory"]))
    python = str(file.params.get("python", ""))  # For an existing environment, this is a path and not a version.
    side = side_facts(
        file.commit_hash, python_version=python if python[:1].isdigit() else None, versions=file.requirements
    )
    metadata = {
        "machine": file.params.get("machine"),
        "environment": _environment(file),
        "commit_date": iso_time(file.date and file.date / 1000),
    }
    return imported_run(TOOL, cases, started=started, machine=machine, side=side, metadata=metadata)


def _environment(file: _File) -> str:
    """Return what tells the file's environment from the others of asv's matrix, such as `Python 3.12, numpy 2.1`."""
    python = file.params.get("python") or file.python
    parts = [f"Python {python}"] if python else []
    parts += [f"{name} {version or ''}".strip() for name, version in sorted(file.requirements.items())]
    parts += [f"{name}={value}" for name, value in sorted(file.env_vars.items())]
    return ", ".join(parts)


def _from_format_1(old: Any, version: str | None) -> dict[str, Any]:
    """Return format 2's columns. Format 1 has a number or a table, which may lack the lists if there are no params."""
    table = old if isinstance(old, dict) else {"result": old}
    result = table.get("result")
    if result is not None and not isinstance(result, list):
        result = [result]
    statistics = table.get("stats") or []
    if isinstance(statistics, dict):
        statistics = [statistics]
    statistics = msgspec.convert(statistics, list[dict[str, Any] | None])
    columns = {"result": result, "params": table.get("params"), "samples": table.get("samples"), "version": version}
    for key in ("q_25", "q_75", "repeat", "number"):
        columns[f"stats_{key}"] = [(entry or {}).get(key) for entry in statistics]
    return columns


def _read_descriptions(path: Path) -> dict[str, _Description]:
    """Return the benchmarks' units and names of params, or nothing if the result was moved out of asv's folder."""
    with contextlib.suppress(OSError, ValueError):
        document = msgspec.convert(json.loads((path.resolve().parent.parent / _DESCRIPTIONS_FILE).read_bytes()), dict)
        return {name: msgspec.convert(entry, _Description) for name, entry in document.items() if type(entry) is dict}
    return {}


def _cases(name: str, result: _Result, description: _Description) -> Iterator[ImportedCase]:
    """Yield a case for each combination of a benchmark's params."""
    params = result.params or []
    param_names = _param_names(description.param_names, len(params))
    axes = {key: list(map(_parse_repr, values)) for key, values in zip(param_names, params, strict=True)}
    count = math.prod(map(len, params))
    if result.result is not None and len(result.result) != count:
        raise ValueError(f"{name} has {len(result.result)} results for {count} combinations of its params")
    kind = _kind(name, result, description)
    unit = {"track": description.unit or "unit", "mem": "B", "peakmem": "B"}.get(kind, "s")
    for index, choices in enumerate(combinations(name, axes)):
        entry = _entry(result, index)
        row = new_row(case_name(name, choices), {}, params={key: choice.for_json for key, choice in choices.items()})
        row["group"] = name.partition(".")[0] if "." in name else "other"
        if result.version:
            row["code"] = result.version
        value = entry.get("result")
        if value is None:
            row["status"] = "failed"
            row["reason"] = "The case failed under asv, whose file does not say why."
        elif not math.isfinite(value):
            row["status"] = "skipped"
            row["reason"] = "asv skipped the case."
        else:
            row["metrics"][METRICS[kind]] = _metric(*units.normalise(value, unit), entry)
        seconds = [sample for sample in entry.get("samples") or [] if 0 <= sample < math.inf]
        if seconds and unit == "s":
            yield ImportedCase(row, new_samples(seconds, _count(entry.get("stats_number"))))
        else:
            yield ImportedCase(row)


def _param_names(described: list[str], count: int) -> list[str]:
    if len(described) == len(set(described)) == count:
        return described
    return [f"param{number}" for number in range(1, count + 1)]


def _kind(name: str, result: _Result, description: _Description) -> str:
    """Return what a benchmark measures, from its description, else from its name, else from its statistics."""
    if kind := _KIND_BY_TYPE.get(description.type or "") or kind_of(name):
        return kind
    return "time" if any(result.stats_q_25 or []) else "track"


def _entry(result: _Result, index: int) -> dict[str, Any]:
    """Return what the columns hold for one combination of the params."""
    return {
        key: column[index]
        for key, column in msgspec.structs.asdict(result).items()
        if key not in ("params", "version") and column and index < len(column)
    }


def _count(number: float | None) -> int:
    return int(number) if number and math.isfinite(number) else 1


def _metric(value: float, unit: str, entry: dict[str, Any]) -> Metric:
    if entry.get("stats_q_25") is None or unit != "s":
        return new_metric("value", unit=unit, value=value)
    calls = None
    if entry.get("stats_repeat"):
        calls = _count(entry["stats_repeat"]) * _count(entry.get("stats_number"))
    # Where asv keeps statistics, its result is the median.
    return new_metric(
        "value", unit=unit, value=value, median=value, p25=entry["stats_q_25"], p75=entry.get("stats_q_75"), calls=calls
    )


def _parse_repr(text: Any) -> Any:
    """Return the value of a param from the repr that asv stores, or the repr itself if it is not a literal."""
    with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError):
        return ast.literal_eval(text)
    return text
