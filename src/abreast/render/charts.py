"""Which charts a report has, as plain data that the page and the workbook both draw."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from abreast.render import cases, numbers, points, tuning
from abreast.render.report import Report
from abreast.render.tables import Tone
from abreast.results.extras import Searched
from abreast.results.row import NO_VARIANT, SIGNS, Row, benchmark_of, figure

MOST_BARS = 40
MOST_SERIES = 8
_MOST_CHARTS = 12  # of each kind


class Axis(NamedTuple):
    title: str
    logarithmic: bool = False


class Point(NamedTuple):
    x: float
    y: float
    label: str = ""
    text: str = ""  # its figures as people read them
    interval: Sequence[float] | None = None  # of y
    tone: Tone = "plain"


class Series(NamedTuple):
    name: str
    points: list[Point]


class Chart(NamedTuple):
    """In a `forest` of ratios and in `bars`, each point is a labelled row, and `y` its figure."""

    kind: Literal["forest", "bars", "lines"]
    title: str
    x: Axis
    y: Axis
    series: list[Series]
    caption: str = ""


def charts(said: Report) -> list[Chart]:
    if said.run.smoke:
        return []
    if said.run.kind == "load":
        return [*filter(None, [_forest(said)]), *_load_charts(said)]
    overview = _forest(said) or _bars(said)
    searches = filter(None, map(_best_so_far, said.run.searches[:_MOST_CHARTS]))
    scaling = list(_scaling(said))[:_MOST_CHARTS] if said.run.kind != "tune" else []
    return [*searches, *filter(None, [overview]), *_rooflines(said), *scaling]


def _is_wide(values: Sequence[float], times: float) -> bool:
    return min(values) > 0 and max(values) >= times * min(values)


def _some(kind: Literal["forest", "bars"], title: str, axis: Axis, rows: list[Point], caption: str) -> Chart | None:
    if len(rows) > MOST_BARS:
        caption += f" These are the first {MOST_BARS} of {len(rows):,}; the table has them all."
    return Chart(kind, title, Axis(""), axis, [Series(title, rows[:MOST_BARS])], caption.strip()) if rows else None


def _forest(said: Report) -> Chart | None:
    rows = [
        Point(0, cell.value, line.whole_name, f"{cell.text} {line.verdict}", cell.interval, line.tone)
        for group in said.groups
        for line in group.lines
        if (cell := line.cells[-1]).value and cell.value > 0
    ]
    against = "the base" if said.run.is_pair or said.run.kind == "load" else "each case's baseline"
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
    axis = Axis(f"time ({unit})", _is_wide([point.y for point in rows[:MOST_BARS]], 100))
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
    return _lines(name.partition("::")[2] or name, size, f"time ({unit})", series, 16)


def _lines(title: str, x: str, y: str, series: list[Series], wide: float) -> Chart:
    """An axis is logarithmic where its values span `wide` times or more."""
    caption = f"These are the first {MOST_SERIES} of {len(series):,} lines." if len(series) > MOST_SERIES else ""
    drawn = [point for one in series[:MOST_SERIES] for point in one.points]
    axes = [Axis(name, _is_wide([point[n] for point in drawn], wide)) for n, name in enumerate((x, y))]  # type: ignore[misc]
    if axes[1].logarithmic and min(point.x for point in drawn) > 0:  # or a straight line would look exponential
        axes[0] = Axis(x, True)
    return Chart("lines", title, axes[0], axes[1], series[:MOST_SERIES], caption)


def _best_so_far(search: Searched) -> Chart | None:
    good = [(n, trial, trial["value"]) for n, trial in enumerate(search["trials"], 1) if trial["value"] is not None]
    if not good:
        return None
    factor, unit = numbers.scale(good[0][2], search["unit"]) if search["unit"] in ("s", "B") else (1, search["unit"])
    steps: list[Point] = []
    for number, trial, value in good:
        if not steps or (value / factor - steps[-1].y) * SIGNS[search["better"]] < 0:
            steps += [steps[-1]._replace(x=number - 1)] if steps and steps[-1].x < number - 1 else []
            text = f"{tuning.knobs(trial['knobs'])}: {numbers.quantity(value, search['unit'])}"
            steps.append(Point(number, value / factor, "", text))
    steps += [steps[-1]._replace(x=len(search["trials"]))] if steps[-1].x < len(search["trials"]) else []
    axis = Axis(search["metric"] + f" ({unit})" * bool(unit), _is_wide([step.y for step in steps], 16))
    caption = "The search's own quick estimates. The finalists' figures are the ones to quote."
    return Chart("lines", f"{search['case']}: best so far", Axis("trials"), axis, [Series("best", steps)], caption)


def _rooflines(said: Report) -> Iterator[Chart]:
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
        chart = _lines(f"Roofline, {dtype}", "FLOP for each byte", "GFLOP/s", series, 1)
        caption = f"The peak is {text}. Data that fits in a cache can lie above the slope. {chart.caption}"
        yield chart._replace(caption=caption.strip())


def _load_charts(said: Report) -> Iterator[Chart]:
    blocks = points.blocks(said.run)
    by_rate = not all(row["params"].get("concurrency") for row in said.run.rows)
    per_gpu = all("gpu_throughput" in row["metrics"] for row in said.run.rows if row["status"] == "ok")

    def value(row: Row, name: str) -> float | None:
        metric, _, key = name.partition(".")
        own = row["metrics"].get(metric)
        found = own and (own.get(key) if key else figure(own))
        return row["params"].get(name) if not own else found * (1e3 if key else 1) if isinstance(found, float) else None

    def chart(title: str, x: tuple[str, str], y: tuple[str, str], wide: float) -> Iterator[Chart]:
        series = []
        for name, rows in blocks.items():
            pairs = [(row, value(row, x[0]), value(row, y[0])) for row in reversed(rows)]
            if own := [_load_point(row, a, b) for row, a, b in pairs if a is not None and b is not None]:
                series.append(Series(name, own))
        if series:
            yield _lines(title, x[1], y[1], series, wide)

    load = ("rate", "requests/s") if by_rate else ("concurrency", "concurrency")
    output = ("output_throughput", "output tokens/s")
    throughput = ("gpu_throughput", "total tokens/s for each GPU") if per_gpu else output
    yield from chart(
        "Throughput against a user's speed", ("user_throughput", "tokens/s for each user"), throughput, 1e3
    )
    if any(len(rows) > 1 for rows in blocks.values()):
        yield from chart("Throughput against load", load, output, 30)
        yield from chart("Time to the first token, p99", load, ("ttft.p99", "p99 TTFT (ms)"), 30)
        yield from chart("Time for each further token, p99", load, ("tpot.p99", "p99 TPOT (ms)"), 30)


def _load_point(row: Row, x: float, y: float) -> Point:
    return Point(x, y, "", f"{points.load(row)}: {numbers.significant(x)}, {numbers.significant(y)}")
