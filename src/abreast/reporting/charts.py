"""Chooses the charts of a suite's report. They are plain data, which the page and the workbook both draw."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from abreast.common.names import CaseId, without_params
from abreast.reporting import cases, numbers
from abreast.reporting.chart_types import PALETTE_SIZE, Axis, Chart, Point, Series
from abreast.reporting.layout import Report
from abreast.results.metrics import RATES, spec_of
from abreast.results.row import NO_VARIANT, Row, benchmark_of, main_value

MAX_BARS = 40
MAX_SERIES = PALETTE_SIZE
MAX_CHARTS = 12  # of each kind

# An axis is logarithmic if its largest value is at least so many times its smallest.
_LOG_SPAN_OF_BARS = 100
_LOG_SPAN_OF_LINES = 16
_ALWAYS_LOGARITHMIC = 1


class _Roof(NamedTuple):
    """The peaks of one device for one dtype."""

    dtype: str
    gflop_per_s: float
    gb_per_s: float


def suite_charts(report: Report) -> list[Chart]:
    """Return the charts of a suite: an overview, the rooflines, and time against each benchmark's size."""
    return [*overview(report), *rooflines(report), *list(_scaling_charts(report))[:MAX_CHARTS]]


def overview(report: Report) -> list[Chart]:
    """Return a chart of the ratios or, where there are none, of the times."""
    chart = ratio_chart(report, "the base" if report.run.is_two_sided else "each case's baseline") or _time_bars(report)
    return [chart] if chart else []


def needs_log_axis(values: Sequence[float], times: float) -> bool:
    """Return whether the values are positive, and the largest is at least so many `times` the smallest."""
    return min(values) > 0 and max(values) >= times * min(values)


def _row_chart(
    kind: Literal["forest", "bars"], title: str, axis: Axis, rows: list[Point], caption: str
) -> Chart | None:
    if not rows:
        return None
    if len(rows) > MAX_BARS:
        caption += f" These are the first {MAX_BARS} of {len(rows):,}; the table has them all."
    return Chart(kind, title, Axis(""), axis, [Series(title, rows[:MAX_BARS])], caption.strip())


def ratio_chart(report: Report, against: str) -> Chart | None:
    """Return a chart of each line's ratio with its interval. `against` names the baseline in the title."""
    rows = [
        Point(0, cell.value, line.full_name, f"{cell.text} {line.verdict}", cell.interval, line.tone, line.verdict)
        for group in report.groups
        for line in group.lines
        if (cell := line.cells[-1]).value and cell.value > 0
    ]
    return _row_chart("forest", f"Change against {against}", Axis("change"), rows, "Each line is a 95% interval.")


def _seconds(row: Row) -> float:
    """Return the time to draw for a row, or 0 for none. A wrong output has none, or it might be drawn as the best."""
    if "time" not in row["metrics"] or row["outputs"] == "differ":
        return 0
    return main_value(row["metrics"]["time"]) or 0


def _time_scale(rows: Sequence[Row]) -> tuple[float, str]:
    """Return the unit that suits the median time, as its size in seconds and its name."""
    times = sorted(map(_seconds, rows))
    return numbers.scale(times[len(times) // 2], "s")


def _time_point(row: Row, factor: float, x: float, label: str = "", prefix: str = "") -> Point:
    interval = row["metrics"]["time"].get("mean_interval")
    text = prefix + numbers.quantity(_seconds(row), "s")
    return Point(x, _seconds(row) / factor, label, text, interval and [end / factor for end in interval])


def _time_bars(report: Report) -> Chart | None:
    timed = [(group.name, row) for group in report.groups for row in group.rows if _seconds(row)]
    if not timed:
        return None
    factor, unit = _time_scale([row for _, row in timed])
    points = [_time_point(row, factor, 0, cases.row_name(report.run, name, row)) for name, row in timed]
    axis = Axis(f"time ({unit})", needs_log_axis([point.y for point in points[:MAX_BARS]], _LOG_SPAN_OF_BARS))
    return _row_chart("bars", "Time for one call", axis, points, "")


def _scaling_charts(report: Report) -> Iterator[Chart]:
    """Yield a chart of time against size for each benchmark that has a numeric parameter."""
    benchmarks: dict[str, list[Row]] = {}
    for group in report.groups:
        for row in filter(_seconds, group.rows):
            benchmarks.setdefault(benchmark_of(row), []).append(row)
    for name, rows in benchmarks.items():
        if (size := _size_param(rows)) is not None and (chart := _scaling_chart(name, size, rows)):
            yield chart


def _size_param(rows: list[Row]) -> str | None:
    """Return the numeric parameter that has the most values, or None if none has more than one."""
    value_counts = {}
    for param in rows[0]["params"]:
        values = [row["params"].get(param) for row in rows]
        if param != "seed" and all(type(value) in (int, float) for value in values) and len(set(values)) > 1:
            value_counts[param] = len(set(values))
    return max(value_counts, key=value_counts.__getitem__, default=None)


def _scaling_chart(benchmark: str, size: str, rows: list[Row]) -> Chart | None:
    factor, unit = _time_scale(rows)
    varying = [
        param
        for param in rows[0]["params"]
        if param != size and len({repr(row["params"].get(param)) for row in rows}) > 1
    ]
    has_several_sources = len({row.get("source") for row in rows}) > 1
    lines: dict[str, dict[float, Point]] = {}
    for row in rows:
        points = lines.setdefault(_series_name(row, varying, has_several_sources), {})
        x = row["params"][size]
        if x in points:  # The cases differ in something that their parameters do not show.
            return None
        points[x] = _time_point(row, factor, x, prefix=f"{size}={x}: ")
    series = [Series(name, sorted(points.values())) for name, points in lines.items()]
    return line_chart(CaseId.parse(benchmark).name, size, f"time ({unit})", series, _LOG_SPAN_OF_LINES)


def _series_name(row: Row, params: list[str], with_source: bool) -> str:
    parts = [f"{param}={row['params'].get(param)}" for param in params]
    variant_is_in_params = set(row["variant"].split(",")) <= {str(value) for value in row["params"].values()}
    if row["variant"] != NO_VARIANT and not variant_is_in_params:
        parts.append(row["variant"])
    if with_source:
        parts.append(row["source"])
    return ", ".join(parts) or "time"


def line_chart(title: str, x: str, y: str, series: list[Series], wide: float) -> Chart:
    """Return a chart of lines. An axis is logarithmic if its values span `wide` times or more."""
    caption = f"These are the first {MAX_SERIES} of {len(series):,} lines." if len(series) > MAX_SERIES else ""
    points = [point for line in series[:MAX_SERIES] for point in line.points]
    x_values = [point.x for point in points]
    is_log_y = needs_log_axis([point.y for point in points], wide)
    # With a logarithmic y axis alone, linear growth would be drawn as a curve.
    is_log_x = needs_log_axis(x_values, _ALWAYS_LOGARITHMIC if is_log_y else wide)
    return Chart("lines", title, Axis(x, is_log_x), Axis(y, is_log_y), series[:MAX_SERIES], caption)


def rooflines(report: Report) -> Iterator[Chart]:
    """Yield a roofline chart for each dtype and device."""
    points_by_roof: dict[_Roof, dict[str, list[Point]]] = {}
    for row in report.run.rows:
        bound = row.get("bound")
        if not bound or not bound["flops_per_byte"]:
            continue
        roof = _Roof(
            bound["dtype"], bound["flop_per_s"] / RATES["flops"].per, bound["main_bytes_per_s"] / RATES["bytes"].per
        )
        share = row["metrics"]["share_of_bound"]["value"]
        text = f"{cases.row_name(report.run, row['case'], row)}: {share:.0f}% of its {bound['limit']} bound"
        point = Point(bound["flops_per_byte"], row["metrics"]["gflop_per_s"]["value"], "", text)
        name = cases.row_name(report.run, without_params(row["case"]), row)
        points_by_roof.setdefault(roof, {}).setdefault(name, []).append(point)
    for roof, lines in points_by_roof.items():
        yield _roofline(roof, lines)


def _roofline(roof: _Roof, lines: dict[str, list[Point]]) -> Chart:
    ridge = roof.gflop_per_s / roof.gb_per_s  # Here the limit changes from memory to compute.
    intensities = [ridge, *(point.x for points in lines.values() for point in points)]
    compute = numbers.significant(roof.gflop_per_s)
    text = f"{compute} GFLOP/s, and {numbers.significant(roof.gb_per_s)} GB/s from main memory"
    corners = (min(intensities) / 2, ridge, 2 * max(intensities))
    peak = [Point(x, min(roof.gflop_per_s, x * roof.gb_per_s), "", text) for x in corners]
    series = [Series("peak", peak), *(Series(name, sorted(points)) for name, points in lines.items())]
    y_title = spec_of("gflop_per_s").unit
    chart = line_chart(f"Roofline, {roof.dtype}", "FLOP for each byte", y_title, series, _ALWAYS_LOGARITHMIC)
    caption = f"The peak is {text}. Data that fits in a cache can lie above the slope. {chart.caption}"
    return chart._replace(caption=caption.strip())
