"""The chart of `abreast model`: each row's accuracy against its speed."""

from collections.abc import Iterator, Sequence

from abreast.commands.model import standing
from abreast.reporting import numbers
from abreast.reporting.chart_types import Axis, Chart, Point, Series
from abreast.reporting.charts import MAX_CHARTS, needs_log_axis, suite_charts
from abreast.reporting.layout import Report
from abreast.reporting.tables import Tone
from abreast.results.metrics import spec_of
from abreast.results.row import Row, metric_value

_ACCURACY_METRICS = ("accuracy", "top1_agreement", "neighbor_agreement", "cosine_similarity", "relative_error")
"""A chart shows the first of these that its rows have."""
_LOG_SPAN = 16
_SERIES: dict[str, Tone] = {
    "fastest that matches": "good",
    "matches": "plain",
    "not known to be right": "plain",
    "too lossy": "unsure",
    "wrong": "bad",
}


def model_charts(report: Report) -> list[Chart]:
    return [*list(_accuracy_charts(report))[:MAX_CHARTS], *suite_charts(report)]


def _accuracy_charts(report: Report) -> Iterator[Chart]:
    for group in report.groups:
        timed = [row for row in group.rows if metric_value(row, "time")]
        name = next((name for name in _ACCURACY_METRICS if any(name in row["metrics"] for row in timed)), None)
        if name and len(timed) > 1:
            yield _accuracy_chart(group.name, timed, name)


def _accuracy_chart(case: str, rows: Sequence[Row], name: str) -> Chart:
    winner = standing.winner(rows)
    drawn = [row for row in rows if name in row["metrics"]]
    factor, unit = numbers.scale(min(metric_value(row, "time") for row in drawn), "s")
    label = spec_of(name).label
    points: dict[str, list[Point]] = {series: [] for series in _SERIES}
    for row in drawn:
        series = "fastest that matches" if winner and row is winner.row else _series_of(row)
        seconds, accuracy = metric_value(row, "time"), metric_value(row, name)
        text = f"{numbers.quantity(seconds, 's')}, {label} {accuracy:.4g}: {series}"
        points[series].append(Point(seconds / factor, accuracy, row["variant"], text, tone=_SERIES[series]))
    caption = f"Left is faster, and {spec_of(name).better} is more accurate."
    if missing := [row["variant"] for row in rows if name not in row["metrics"]]:
        caption += f" These rows have no {label}: {', '.join(missing)}."
    x_axis = Axis(f"time ({unit})", needs_log_axis([metric_value(row, "time") for row in drawn], _LOG_SPAN))
    all_series = [Series(series, members) for series, members in points.items() if members]
    return Chart("scatter", f"Accuracy against speed, {case}", x_axis, Axis(label), all_series, caption)


def _series_of(row: Row) -> str:
    if row["outputs"] == "differ":
        return "too lossy" if row.get("lossy") else "wrong"
    return "matches" if standing.is_known_to_be_right(row) else "not known to be right"
