"""The rows as one flat table, for CSV and for pivot tables."""

import csv
import io
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from abreast.reporting.tables import printable
from abreast.results.row import Metric, Row
from abreast.results.run import RunRecord

_LEADING = ("source", "id", "case", "variant")
_TRAILING = ("verdict", "status", "reason", "outputs", "outputs_reason", "baseline", "group", "weight", "accepted")
_FIGURES = ("value", "mean", "median", "min", "p25", "p75", "p90", "p95", "p99", "p999", "max", "stdev")
_ORDER = (
    *_FIGURES,
    "mean_low",
    "mean_high",
    "calls",
    "processes",
    "runs",
    "ratio",
    "ratio_low",
    "ratio_high",
    "verdict",
)


class Flat(NamedTuple):
    headings: list[str]
    lines: list[list[Any]]  # of text, numbers, booleans and None


def flat(run: RunRecord) -> Flat:
    """Times are in seconds and sizes in bytes. A metric whose unit varies gets columns for each unit."""
    records = [dict(_fields(row)) for row in run.rows]
    keys = list(dict.fromkeys(key for record in records for key, value in record.items() if value is not None))
    firsts = {name: place for place, name in enumerate(dict.fromkeys(key[:2] for key in keys))}
    always = [(0, "", n, name) for n, name in enumerate(_LEADING) if name != "source"]
    always += [(3, "", n, name) for n, name in enumerate(_TRAILING[:4])]
    keys = sorted({*keys, *always}, key=lambda key: (key[0], firsts.get(key[:2], 0) * (key[0] in (1, 2)), key[2:]))
    return Flat([key[3] for key in keys], [[record.get(key) for key in keys] for record in records])


def _fields(row: Row) -> Iterator[tuple[tuple[int, str, int, str], Any]]:
    """Each under a key that ends in its heading, and starts with what orders the columns."""
    yield from (((0, "", place, name), row.get(name)) for place, name in enumerate(_LEADING))
    for name, value in row["params"].items():
        text = json.dumps(value, ensure_ascii=False) if isinstance(value, (list, dict)) else value
        yield (1, name, 0, f"params.{name}"), text
    for name, metric in row["metrics"].items():
        unit = "" if metric["unit"] == "unit" else f" ({metric['unit']})"
        figures = _figures(metric)
        for place, key in enumerate(_ORDER):
            if (value := figures.get(key)) is not None:
                heading = f"{name}.{key}".removesuffix(".value") + (unit if place < _ORDER.index("calls") else "")
                yield (2, name + unit, place, heading), value
    yield from (((3, "", place, name), row.get(name)) for place, name in enumerate(_TRAILING))
    yield (3, "", len(_TRAILING), "notes"), " ".join(row["notes"]) or None


def _figures(metric: Metric) -> dict[str, Any]:
    figures: dict[str, Any] = dict(metric)
    for name, interval in (("mean", metric.get("mean_interval")), ("ratio", metric["interval"])):
        if interval:
            figures[f"{name}_low"], figures[f"{name}_high"] = interval[0], interval[-1]
    return figures


def as_csv(run: RunRecord) -> str:
    table = flat(run)
    csv.writer(text := io.StringIO()).writerows([_inert(value) for value in line] for line in [table[0], *table[1]])
    return text.getvalue()


def _inert(value: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless a quote leads it."""
    if not isinstance(value, str):
        return value
    text = printable(value).replace(";=", ";'=")  # where the separator is a semicolon, a cell starts here too
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
