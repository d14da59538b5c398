"""The rows as one flat table, for CSV and for pivot tables."""

import csv
import io
import json
import re
from collections.abc import Iterator
from enum import IntEnum, auto
from typing import Any, NamedTuple

from abreast.reporting.tables import printable
from abreast.results.row import Metric, Row
from abreast.results.run import RunRecord

_IDENTITY = ("source", "id", "case", "variant")
_OUTCOME = ("verdict", "status", "reason", "outputs", "outputs_reason", "baseline", "group", "weight", "accepted")
_ALWAYS_PRESENT = ("id", "case", "variant", "verdict", "status", "reason", "outputs")
_IN_METRIC_UNIT = (
    *("value", "mean", "median", "min", "p25", "p75", "p90", "p95", "p99", "p999", "max", "stdev"),
    *("mean_low", "mean_high"),
)
_WITHOUT_UNIT = ("calls", "processes", "runs", "ratio", "ratio_low", "ratio_high", "verdict")


class _Section(IntEnum):
    """The sections of the table, from left to right."""

    IDENTITY = auto()
    PARAMS = auto()
    METRICS = auto()
    OUTCOME = auto()


class _ColumnKey(NamedTuple):
    section: _Section
    group: str  # the parameter or the metric; groups stay in the order in which they first appear
    position: int  # within the group
    heading: str


_ROW_COLUMNS = [
    *(_ColumnKey(_Section.IDENTITY, "", position, name) for position, name in enumerate(_IDENTITY)),
    *(_ColumnKey(_Section.OUTCOME, "", position, name) for position, name in enumerate(_OUTCOME)),
]
_NOTES_COLUMN = _ColumnKey(_Section.OUTCOME, "", len(_OUTCOME), "notes")


class FlatTable(NamedTuple):
    headings: list[str]
    lines: list[list[Any]]  # of text, numbers, booleans and None


def flat_table(run: RunRecord) -> FlatTable:
    """Return a line for each row, in seconds and bytes. A metric whose unit varies gets columns for each unit."""
    records = [dict(_cells(row)) for row in run.rows]
    filled = [key for record in records for key, value in record.items() if value is not None]
    columns = dict.fromkeys([*filled, *(key for key in _ROW_COLUMNS if key.heading in _ALWAYS_PRESENT)])
    groups = dict.fromkeys((key.section, key.group) for key in columns)
    group_order = {group: index for index, group in enumerate(groups)}
    keys = sorted(columns, key=lambda key: (key.section, group_order[key.section, key.group], key.position))
    return FlatTable([key.heading for key in keys], [[record.get(key) for key in keys] for record in records])


def _cells(row: Row) -> Iterator[tuple[_ColumnKey, Any]]:
    for key in _ROW_COLUMNS:
        yield key, row.get(key.heading)
    yield _NOTES_COLUMN, " ".join(row["notes"]) or None
    for name, value in row["params"].items():
        text = json.dumps(value, ensure_ascii=False) if isinstance(value, (list, dict)) else value
        yield _ColumnKey(_Section.PARAMS, name, 0, f"params.{name}"), text
    for name, metric in row["metrics"].items():
        unit = "" if metric["unit"] == "unit" else f" ({metric['unit']})"
        figures = _figures(metric)
        for position, statistic in enumerate(_IN_METRIC_UNIT + _WITHOUT_UNIT):
            if (value := figures.get(statistic)) is not None:
                heading = f"{name}.{statistic}".removesuffix(".value") + (unit if statistic in _IN_METRIC_UNIT else "")
                yield _ColumnKey(_Section.METRICS, name + unit, position, heading), value


def _figures(metric: Metric) -> dict[str, Any]:
    figures: dict[str, Any] = dict(metric)
    for name, interval in (("mean", metric.get("mean_interval")), ("ratio", metric["interval"])):
        if interval:
            figures[f"{name}_low"], figures[f"{name}_high"] = interval[0], interval[-1]
    return figures


def as_csv(run: RunRecord) -> str:
    table = flat_table(run)
    text = io.StringIO()
    csv.writer(text).writerows(map(escape_formula, line) for line in [table.headings, *table.lines])
    return text.getvalue()


def escape_formula(value: Any) -> Any:
    """Put a quote before text that starts like a formula, because a spreadsheet would run it."""
    if not isinstance(value, str):
        return value
    # In some locales, a semicolon starts a new cell, even inside quotes.
    return re.sub(r"""(^|;)(?=[\s"]*[=+@-])""", r"\1'", printable(value))
