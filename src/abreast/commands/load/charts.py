"""The charts of a load test."""

import contextlib
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from abreast.commands.load import labels
from abreast.commands.load.client.slo import SloLimit, parse_limits
from abreast.commands.load.details import Capacity
from abreast.commands.load.prometheus import KV_CACHE_USAGE, RUNNING, WAITING
from abreast.commands.load.sentences import throughput_name
from abreast.common.errors import UsageError
from abreast.reporting import charts, numbers
from abreast.reporting.chart_types import Axis, Chart, Level, Point, Series, View
from abreast.reporting.layout import Report
from abreast.results.metrics import spec_of
from abreast.results.row import Row, Timeline, main_value
from abreast.results.run import RunRecord

# An axis becomes logarithmic when its values span this factor.
_LOG_SPAN_OF_SPEED = 1e3
_LOG_SPAN_OF_LOAD = 30
_MAX_VIEWS = 200  # More would make the page slow to open.
_MAX_TURNS_DRAWN = 100
_LENGTHS_CAPTION = "ISL and OSL are the lengths of a prompt and of a reply, in tokens."
_LATENCY_TITLES = {
    "ttft": "Time to the first token",
    "tpot": "Time for each further token",
    "itl": "Gap between chunks",
    "e2e": "Time for a whole request",
}


class _Quantity(NamedTuple):
    label: str
    read: Callable[[Row], float | None]


def _param(name: str, label: str) -> _Quantity:
    return _Quantity(label, lambda row: row["params"].get(name))


def _metric(name: str, label: str) -> _Quantity:
    return _Quantity(label, lambda row: main_value(row["metrics"][name]) if name in row["metrics"] else None)


def _latency_in_ms(name: str, statistic: str) -> _Quantity:
    def read(row: Row) -> float | None:
        figures: Any = row["metrics"].get(name, {})
        return figures[statistic] * 1e3 if statistic in figures else None

    return _Quantity(f"{statistic} {spec_of(name).label} (ms)", read)


def load_charts(capacities: Sequence[Capacity], report: Report) -> list[Chart]:
    rows = report.run.rows
    blocks = labels.blocks(report.run)
    marked = {(capacity["variant"], capacity["id"]) for capacity in capacities}
    name = throughput_name(rows)
    throughput = output = _metric(name, "output tokens/s" if name == "output_throughput" else "requests/s")
    if all("gpu_throughput" in row["metrics"] for row in rows if row["status"] == "ok"):
        throughput = _metric("gpu_throughput", "total tokens/s for each GPU")
    user_speed = _metric("user_throughput", "tokens/s for each user")
    candidates = [
        charts.ratio_chart(report, "the base"),
        _line_chart("Throughput against a user's speed", blocks, marked, user_speed, throughput, _LOG_SPAN_OF_SPEED),
    ]
    if any(len(block) > 1 for block in blocks.values()):
        has_concurrency = all(row["params"].get("concurrency") for row in rows)
        load = _param("concurrency", "concurrency") if has_concurrency else _param("rate", "requests/s")
        candidates.append(_line_chart("Throughput against load", blocks, marked, load, output, _LOG_SPAN_OF_LOAD))
        for (metric, statistic), levels in _latencies_to_draw(report.run).items():
            title, y = f"{_LATENCY_TITLES[metric]}, {statistic}", _latency_in_ms(metric, statistic)
            if chart := _line_chart(title, blocks, marked, load, y, _LOG_SPAN_OF_LOAD):
                candidates.append(chart._replace(levels=levels))
    return [chart for chart in candidates if chart]


def slo_limits(run: RunRecord) -> list[SloLimit]:
    with contextlib.suppress(UsageError):  # The metadata may be a user's own.
        return parse_limits([run.metadata.get("slo", "")])
    return []


def _latencies_to_draw(run: RunRecord) -> dict[tuple[str, str], list[Level]]:
    """Return each statistic that the SLO limits, with its limits, and then the p99 of the other main latencies."""
    levels: dict[tuple[str, str], list[Level]] = {}
    for limit in slo_limits(run):
        levels.setdefault((limit.metric, limit.statistic), []).append(Level(f"SLO: {limit}", limit.seconds * 1e3))
    limited = {metric for metric, _ in levels}
    main = ("ttft", "tpot") if any("ttft" in row["metrics"] for row in run.rows) else ("e2e",)
    return levels | {(metric, "p99"): [] for metric in main if metric not in limited}


def _line_chart(
    title: str,
    blocks: dict[str, list[Row]],
    capacities: Collection[tuple[str, str | None]],
    x: _Quantity,
    y: _Quantity,
    log_span: float,
) -> Chart | None:
    """Return a chart with a line for each block, or None if no row has both quantities."""
    series = []
    for name, rows in blocks.items():
        points = [
            point._replace(label="capacity") if (row["variant"], row["id"]) in capacities else point
            for row in reversed(rows)
            if (point := _point(row, x.read(row), y.read(row)))
        ]
        if points:
            series.append(Series(name, points))
    if not series:
        return None
    chart = charts.line_chart(title, x.label, y.label, series, log_span)
    return chart._replace(caption=f"{_LENGTHS_CAPTION} {chart.caption}".strip())


def _point(row: Row, x: float | None, y: float | None) -> Point | None:
    if x is None or y is None:
        return None
    return Point(x, y, "", f"{labels.load_label(row)}: {numbers.significant(x)}, {numbers.significant(y)}")


class _TimelineChart(NamedTuple):
    title: str
    axis: str
    factor: float
    metrics: tuple[str, ...]


_TIMELINE_CHARTS = (
    _TimelineChart("Latency over time", "mean of the requests that ended (ms)", 1e3, ("ttft", "e2e")),
    _TimelineChart("Requests in the server", "requests", 1, (RUNNING, WAITING)),
    _TimelineChart("KV cache", "in use (%)", 100, (KV_CACHE_USAGE,)),
)


def point_views(run: RunRecord) -> list[View]:
    """Return the charts of each point that has a timeline or conversations."""
    views = [
        View(labels.point_label(title, row), [*_timeline_charts(row.get("timeline")), *_turn_charts(row)])
        for title, rows in labels.blocks(run).items()
        for row in rows
    ]
    return [view for view in views if view.charts][:_MAX_VIEWS]


def _timeline_charts(timeline: Timeline | None) -> Iterator[Chart]:
    if not timeline:
        return
    for spec in _TIMELINE_CHARTS:
        series = []
        for name in spec.metrics:
            steps = zip(timeline["seconds"], timeline["series"].get(name, ()), strict=False)
            values = [(seconds, value * spec.factor) for seconds, value in steps if value is not None]
            if values:
                points = [Point(x, y, "", f"{numbers.significant(y)} at {x:g} s") for x, y in values]
                series.append(Series(spec_of(name).label, points))
        if series:
            caption = "The shaded time is the part that the point's figures count."
            axes = Axis("seconds"), Axis(spec.axis)
            yield Chart("lines", spec.title, *axes, series, caption, band=timeline["counted"])


def _turn_charts(row: Row) -> Iterator[Chart]:
    """Yield charts of how a conversation's latency and prompt grow from turn to turn."""
    turns = row.get("turns", [])
    if len(turns) < 2:
        return
    drawn = turns[:: math.ceil(len(turns) / _MAX_TURNS_DRAWN)]

    def series(name: str, values: Iterable[float | None], factor: float = 1) -> Series:
        pairs = [(turn["turn"], value * factor) for turn, value in zip(drawn, values, strict=True) if value is not None]
        return Series(spec_of(name).label, [Point(x, y, "", f"turn {x}: {numbers.significant(y)}") for x, y in pairs])

    latencies = [series(name, [turn[name] for turn in drawn], 1e3) for name in ("ttft", "e2e")]
    yield Chart(
        "lines", "Latency by turn", Axis("turn"), Axis("mean (ms)"), [each for each in latencies if each.points]
    )
    lengths = [series(name, [turn[name] for turn in drawn]) for name in ("input_tokens", "cached_tokens")]
    yield Chart("lines", "Prompt by turn", Axis("turn"), Axis("tokens"), lengths)
