"""What hyperfine writes with `--export-json`."""

import re
from pathlib import Path
from typing import Any

import msgspec

from abreast.commands.saved.readers.common import Amount, has_entries, imported, newer, parameter, samples, summary
from abreast.commands.shared.run import Run
from abreast.common.redaction import redact
from abreast.results.row import Row, Samples, new_metric, new_row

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
        raise newer(TOOL, document["schema_version"])
    return imported(TOOL, list(map(_case, msgspec.convert(document["results"], list[_Result]))))


def _case(result: _Result) -> tuple[Row, Samples | None]:
    figures: dict[str, Any] = {"mean": result.mean, "median": result.median, "min": result.min, "max": result.max}
    figures["stdev"] = result.stddev
    metrics = {"time": summary(result.times, **figures) if result.times else new_metric("time", **figures)}
    if result.user is not None and result.system is not None:
        metrics["cpu_time"] = new_metric("cpu_time", value=result.user + result.system)
    if any(result.memory_usage_byte or []):
        metrics["peak_memory"] = new_metric("peak_memory", value=max(result.memory_usage_byte or []))
    command = template = redact(result.command)
    for name, value in result.parameters.items():
        template = re.sub(rf"(?<![\w.]){re.escape(value)}(?![\d.])", f"{{{name}}}".replace("\\", ""), template)
    params = {name: parameter(value) for name, value in result.parameters.items()}
    row = new_row(command, metrics, params=params, benchmark=template)
    if result.exit_codes:
        failed = sum(code != 0 for code in result.exit_codes)
        metrics["completed"] = new_metric("completed", unit="runs", value=len(result.exit_codes) - failed)
        metrics["failed"] = new_metric("failed", unit="runs", value=failed)
    if bad := [code for code in result.exit_codes if code != 0]:
        cause = "was ended by a signal" if bad[0] is None else f"exited with status {bad[0]}"
        row["notes"].append(f"It {cause} in {len(bad)} of {len(result.exit_codes)} runs, which are counted.")
    return row, samples(result.times) if result.times else None
