"""The charts of a load test."""

from collections.abc import Callable
from typing import NamedTuple

from abreast.commands.load import labels
from abreast.reporting import charts, numbers
from abreast.reporting.chart_types import Chart, Point, Series
from abreast.reporting.layout import Report
from abreast.results.metrics import spec_of
from abreast.results.row import Row, main_value

# An axis becomes logarithmic when its values span this factor.
_LOG_SPAN_OF_SPEED = 1e3
_LOG_SPAN_OF_LOAD = 30


class _Quantity(NamedTuple):
    label: str
    read: Callable[[Row], float | None]


def _param(name: str, label: str) -> _Quantity:
    return _Quantity(label, lambda row: row["params"].get(name))


def _metric(name: str, label: str) -> _Quantity:
    return _Quantity(label, lambda row: main_value(row["metrics"][name]) if name in row["metrics"] else None)


def _p99_in_ms(name: str) -> _Quantity:
    def read(row: Row) -> float | None:
        metric = row["metrics"].get(name)
        return metric["p99"] * 1e3 if metric and "p99" in metric else None

    return _Quantity(f"p99 {spec_of(name).label} (ms)", read)


def load_charts(report: Report) -> list[Chart]:
    rows = report.run.rows
    blocks = labels.blocks(report.run)
    throughput = output = _metric("output_throughput", "output tokens/s")
    if all("gpu_throughput" in row["metrics"] for row in rows if row["status"] == "ok"):
        throughput = _metric("gpu_throughput", "total tokens/s for each GPU")
    user_speed = _metric("user_throughput", "tokens/s for each user")
    candidates = [
        charts.ratio_chart(report, "the base"),
        _line_chart("Throughput against a user's speed", blocks, user_speed, throughput, _LOG_SPAN_OF_SPEED),
    ]
    if any(len(block) > 1 for block in blocks.values()):
        has_concurrency = all(row["params"].get("concurrency") for row in rows)
        load = _param("concurrency", "concurrency") if has_concurrency else _param("rate", "requests/s")
        against_load = {
            "Throughput against load": output,
            "Time to the first token, p99": _p99_in_ms("ttft"),
            "Time for each further token, p99": _p99_in_ms("tpot"),
        }
        candidates += [_line_chart(title, blocks, load, y, _LOG_SPAN_OF_LOAD) for title, y in against_load.items()]
    return [chart for chart in candidates if chart]


def _line_chart(title: str, blocks: dict[str, list[Row]], x: _Quantity, y: _Quantity, log_span: float) -> Chart | None:
    """Return a chart with a line for each block, or None if no row has both quantities."""
    series = []
    for name, rows in blocks.items():
        points = [point for row in reversed(rows) if (point := _point(row, x.read(row), y.read(row)))]
        if points:
            series.append(Series(name, points))
    return charts.line_chart(title, x.label, y.label, series, log_span) if series else None


def _point(row: Row, x: float | None, y: float | None) -> Point | None:
    if x is None or y is None:
        return None
    return Point(x, y, "", f"{labels.load_label(row)}: {numbers.significant(x)}, {numbers.significant(y)}")
