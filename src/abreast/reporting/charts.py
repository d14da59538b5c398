"""Which charts a report has, as plain data that the page and the workbook both draw."""

from collections.abc import Iterator, Sequence
from typing import Literal

from abreast.reporting import cases, numbers
from abreast.reporting.chart_types import Axis, Chart, Point, Series
from abreast.reporting.layout import Report
from abreast.results.row import NO_VARIANT, Row, benchmark_of, figure

MOST_BARS = 40
MOST_SERIES = 8
MOST_CHARTS = 12  # of each kind


def suite_charts(said: Report) -> list[Chart]:
    """Return the charts of a suite: an overview, the rooflines, and time against each benchmark's size."""
    return [*overview(said), *rooflines(said), *list(_scaling(said))[:MOST_CHARTS]]


def overview(said: Report) -> list[Chart]:
    """Return a chart of the ratios or, where there are none, of the times."""
    chart = ratio_chart(said, "the base" if said.run.is_pair else "each case's baseline") or _bars(said)
    return [chart] if chart else []


def is_wide(values: Sequence[float], times: float) -> bool:
    return min(values) > 0 and max(values) >= times * min(values)


def _some(kind: Literal["forest", "bars"], title: str, axis: Axis, rows: list[Point], caption: str) -> Chart | None:
    if len(rows) > MOST_BARS:
        caption += f" These are the first {MOST_BARS} of {len(rows):,}; the table has them all."
    return Chart(kind, title, Axis(""), axis, [Series(title, rows[:MOST_BARS])], caption.strip()) if rows else None


def ratio_chart(said: Report, against: str) -> Chart | None:
    rows = [
        Point(0, cell.value, line.whole_name, f"{cell.text} {line.verdict}", cell.interval, line.tone)
        for group in said.groups
        for line in group.lines
        if (cell := line.cells[-1]).value and cell.value > 0
    ]
    return _some("forest", f"Change against {against}", Axis("change"), rows, "Each line is a 95% interval.")


def _time(row: Row) -> float | None:
    """A wrong answer's is left out, or it might be drawn as the best."""
    return figure(row["metrics"]["time"]) if "time" in row["metrics"] and row["outputs"] != "differ" else None


def _unit(seconds: Sequence[float]) -> tuple[float, str]:
    return numbers.scale(sorted(seconds)[len(seconds) // 2], "s")


def _bars(said: Report) -> Chart | None:
    timed = [(group, row, time) for group in said.groups for row in group.rows if (time := _time(row))]
    if not timed:
        return None
    factor, unit = _unit([time for *_, time in timed])
    rows = []
    for group, row, time in timed:
        interval = row["metrics"]["time"].get("mean_interval")
        name, text = cases.row_name(said.run, group.name, row), numbers.quantity(time, "s")
        rows.append(Point(0, time / factor, name, text, interval and [end / factor for end in interval]))
    axis = Axis(f"time ({unit})", is_wide([point.y for point in rows[:MOST_BARS]], 100))
    return _some("bars", "Time for one call", axis, rows, "")


def _scaling(said: Report) -> Iterator[Chart]:
    """For each benchmark with a numeric parameter, time against the one that has the most values."""
    benchmarks: dict[str, list[Row]] = {}
    for group in said.groups:
        for row in filter(_time, group.rows):
            benchmarks.setdefault(benchmark_of(row), []).append(row)
    for name, rows in benchmarks.items():
        values = {key: [row["params"].get(key) for row in rows] for key in rows[0]["params"] if key != "seed"}
        sizes = {key: len(set(own)) for key, own in values.items() if all(type(n) in (int, float) for n in own)}
        if max(sizes.values(), default=0) > 1 and (chart := _against(name, max(sizes, key=sizes.__getitem__), rows)):
            yield chart


def _against(name: str, size: str, rows: list[Row]) -> Chart | None:
    factor, unit = _unit([_time(row) or 0 for row in rows])
    others = [key for key in rows[0]["params"] if key != size and len({repr(r["params"].get(key)) for r in rows}) > 1]
    sources = len({row.get("source") for row in rows}) > 1
    lines: dict[str, dict[float, Point]] = {}
    for row in rows:
        parts = [f"{key}={row['params'].get(key)}" for key in others]
        in_params = set(row["variant"].split(",")) <= {str(value) for value in row["params"].values()}
        parts += [] if in_params or row["variant"] == NO_VARIANT else [row["variant"]]
        line = lines.setdefault(", ".join(parts + [row["source"]] * sources if sources else parts) or "time", {})
        x, time, interval = row["params"][size], _time(row) or 0, row["metrics"]["time"].get("mean_interval")
        if x in line:  # the cases differ in something that their params do not tell
            return None
        text = f"{size}={x}: {numbers.quantity(time, 's')}"
        line[x] = Point(x, time / factor, "", text, interval and [end / factor for end in interval])
    series = [Series(label, sorted(line.values())) for label, line in lines.items()]
    return line_chart(name.partition("::")[2] or name, size, f"time ({unit})", series, 16)


def line_chart(title: str, x: str, y: str, series: list[Series], wide: float) -> Chart:
    """An axis is logarithmic where its values span `wide` times or more."""
    caption = f"These are the first {MOST_SERIES} of {len(series):,} lines." if len(series) > MOST_SERIES else ""
    drawn = [point for one in series[:MOST_SERIES] for point in one.points]
    axes = [Axis(name, is_wide([point[n] for point in drawn], wide)) for n, name in enumerate((x, y))]  # type: ignore[misc]
    if axes[1].logarithmic and min(point.x for point in drawn) > 0:  # or a straight line would look exponential
        axes[0] = Axis(x, True)
    return Chart("lines", title, axes[0], axes[1], series[:MOST_SERIES], caption)


def rooflines(said: Report) -> Iterator[Chart]:
    """One for each dtype and device."""
    roofs: dict[tuple[str, float, float], dict[str, list[Point]]] = {}
    for row in said.run.rows:
        if (bound := row.get("bound")) and bound["flops_per_byte"]:
            lines = roofs.setdefault((bound["dtype"], bound["flop_per_s"] / 1e9, bound["main_bytes_per_s"] / 1e9), {})
            speed, share = (row["metrics"][name]["value"] for name in ("gflop_per_s", "share_of_bound"))
            text = f"{cases.row_name(said.run, row['case'], row)}: {share:.0f}% of its {bound['limit']} bound"
            name = cases.row_name(said.run, row["case"].partition("[")[0], row)
            lines.setdefault(name, []).append(Point(bound["flops_per_byte"], speed, "", text))
    for (dtype, flops, bandwidth), lines in roofs.items():
        ends = [flops / bandwidth, *(point.x for line in lines.values() for point in line)]
        text = f"{numbers.significant(flops)} GFLOP/s, and {numbers.significant(bandwidth)} GB/s from main memory"
        roof = [Point(x, min(flops, x * bandwidth), "", text) for x in (min(ends) / 2, ends[0], 2 * max(ends))]
        series = [Series("peak", roof), *(Series(name, sorted(line)) for name, line in lines.items())]
        chart = line_chart(f"Roofline, {dtype}", "FLOP for each byte", "GFLOP/s", series, 1)
        caption = f"The peak is {text}. Data that fits in a cache can lie above the slope. {chart.caption}"
        yield chart._replace(caption=caption.strip())
