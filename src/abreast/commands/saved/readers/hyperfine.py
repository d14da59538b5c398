"""Reads what hyperfine writes with `--export-json`."""

import re
from pathlib import Path
from typing import Any

import msgspec

from abreast.commands.saved.readers.common import (
    Amount,
    ImportedCase,
    has_entries,
    imported_run,
    new_samples,
    parse_number,
    summarize,
    unknown_version_error,
)
from abreast.commands.shared.run import Run
from abreast.results.row import Metric, Row, add_note, new_metric, new_row

TOOL = "hyperfine"


class _Result(msgspec.Struct):
    command: str
    mean: Amount
    stddev: Amount | None = None
    median: Amount | None = None
    min: Amount | None = None
    max: Amount | None = None
    user: Amount | None = None
    system: Amount | None = None
    times: list[Amount] | None = None
    memory_usage_byte: list[Amount] | None = None
    exit_codes: list[int | None] = []
    parameters: dict[str, str] = {}


def recognises(document: dict[str, Any]) -> bool:
    return has_entries(document, "results", "command")


def read(document: dict[str, Any], path: Path) -> Run:
    if "schema_version" in document:
        raise unknown_version_error(TOOL, document["schema_version"])
    return imported_run(TOOL, [_case(result) for result in msgspec.convert(document["results"], list[_Result])])


def _case(result: _Result) -> ImportedCase:
    params = {name: parse_number(value) for name, value in result.parameters.items()}
    template = _template(result.command, result.parameters)
    row = new_row(result.command, _metrics(result), params=params, benchmark=template)
    if result.exit_codes:
        _add_failures(row, result.exit_codes)
    return ImportedCase(row, new_samples(result.times) if result.times else None)


def _metrics(result: _Result) -> dict[str, Metric]:
    figures: dict[str, Any] = {
        "mean": result.mean,
        "median": result.median,
        "min": result.min,
        "max": result.max,
        "stdev": result.stddev,
    }
    metrics = {"time": summarize(result.times, **figures) if result.times else new_metric("time", **figures)}
    if result.user is not None and result.system is not None:
        metrics["cpu_time"] = new_metric("cpu_time", value=result.user + result.system)
    if peak_memory := max(result.memory_usage_byte or [0]):
        metrics["peak_memory"] = new_metric("peak_memory", value=peak_memory)
    return metrics


def _template(command: str, parameters: dict[str, str]) -> str:
    """Return a command with names in place of its parameters' values: `gzip -9` gives `gzip -{level}`."""
    for name, value in parameters.items():
        placeholder = "{" + name.replace("\\", "") + "}"  # `re.sub` would read a backslash as an escape.
        command = re.sub(rf"(?<![\w.]){re.escape(value)}(?![\d.])", placeholder, command)
    return command


def _add_failures(row: Row, exit_codes: list[int | None]) -> None:
    failures = [code for code in exit_codes if code != 0]
    row["metrics"]["completed"] = new_metric("completed", unit="runs", value=len(exit_codes) - len(failures))
    row["metrics"]["failed"] = new_metric("failed", unit="runs", value=len(failures))
    if failures:
        cause = "was ended by a signal" if failures[0] is None else f"exited with status {failures[0]}"
        text = f"The command {cause} in {len(failures)} of {len(exit_codes)} runs. The figures include those runs."
        add_note(row, "failed-runs", text)
