"""The charts of a load test."""

from collections.abc import Iterator

from abreast.commands.load import labels
from abreast.reporting import charts, numbers
from abreast.reporting.chart_types import Chart, Point, Series
from abreast.reporting.layout import Report
from abreast.results.row import Row, figure


def load_charts(said: Report) -> list[Chart]:
    return [*filter(None, [charts.ratio_chart(said, "the base")]), *_load_charts(said)]


def _load_charts(said: Report) -> Iterator[Chart]:
    blocks = labels.blocks(said.run)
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
            yield charts.line_chart(title, x[1], y[1], series, wide)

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
    return Point(x, y, "", f"{labels.load(row)}: {numbers.significant(x)}, {numbers.significant(y)}")
