"""A report's charts as Excel's own, with their figures on a hidden sheet."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from abreast.reporting.chart_types import Axis, Chart, Point, Series, line_names, series_colours
from abreast.reporting.sheets import COLOURS, FAINT, Book, Sheet

_SERIES_COLOURS = ("#2F6FD0", "#D9730D", "#7A4FC9", "#0F8B8D", "#C2408F", "#6B7A1E", "#59636E", "#8A5A33")
_GRID = {"visible": True, "line": {"color": "#E3E6EA"}}
_MAX_LABEL_LENGTH = 69

# Sizes in pixels.
_ROW_HEIGHT = 20
_WIDTH = 900
_PAGE_HEIGHT = 1.25 * _WIDTH
_LINE_CHART_HEIGHT = 400
_BAR_CHART_FRAME = 130  # for its title and its axis
_BAR_HEIGHT = 22


def draw(sheet: Sheet, charts: Sequence[tuple[str, Chart]]) -> None:
    """Draw the charts one below the other. Each comes with its run's title, which is empty for a single run."""
    book = sheet.book
    data = _ChartData(Sheet(book, "Chart figures"))
    sheet.worksheet.hide_gridlines(2)
    sheet.worksheet.set_portrait()
    row = page_top = 0
    breaks = []
    colours = series_colours(line_names(chart for _, chart in charts))
    for run_title, chart in charts:
        if chart.kind in ("lines", "scatter"):
            excel_chart = _xy_chart(book, data, chart, colours)
            height = _LINE_CHART_HEIGHT
        else:
            excel_chart = _bar_chart(book, data, chart)
            height = _BAR_CHART_FRAME + _BAR_HEIGHT * len(chart.series[0].points)
        excel_chart.set_size({"width": _WIDTH, "height": height})
        title = data.text(": ".join(filter(None, [run_title, chart.title])))
        excel_chart.set_title({"name": title, "name_font": {"size": 13, "bold": True}})
        excel_chart.set_chartarea({"border": {"color": "#D9DEE4"}})
        rows = math.ceil(height / _ROW_HEIGHT)
        if row > page_top and (row + rows - page_top) * _ROW_HEIGHT > _PAGE_HEIGHT:  # No chart is cut in print.
            page_top = row
            breaks.append(row)
        sheet.worksheet.insert_chart(row, 0, excel_chart, {"x_offset": 6, "y_offset": 6, "description": "Chart"})
        if chart.caption:
            sheet.text(row + rows + 1, 0, chart.caption, FAINT, fit=False)
        row += rows + 3
    sheet.worksheet.set_h_pagebreaks(breaks)
    data.sheet.finish()


class _ChartData:
    """The hidden sheet from which the charts read. Text that a chart is given directly may be run as a formula."""

    def __init__(self, sheet: Sheet) -> None:
        self.sheet = sheet
        self._row = 1
        for column, heading in enumerate(("name", "x", "y", "error below", "error above")):
            sheet.heading(0, column, heading, column > 0)
        sheet.worksheet.hide()

    def text(self, text: str) -> list[Any]:
        """Write a text, and return a reference to its cell."""
        self.sheet.text(self._row, 0, text)
        self._row += 1
        return [self.sheet.name, self._row - 1, 0]

    def series(self, series: Series, origin: float = 0.0) -> tuple[list[list[Any]], dict[str, Any]]:
        """Write a series. Return the ranges of its labels, its x and its y, and the options for its error bars."""
        first = self._row
        for point in series.points:
            self.sheet.text(self._row, 0, _shortened(point.label))
            low, high = point.interval or (point.y, point.y)
            for column, value in enumerate((point.x, point.y - origin, point.y - low, high - point.y), 1):
                self.sheet.number(self._row, column, value, 4)
            self._row += 1
        ranges = [[self.sheet.name, first, column, self._row - 1, column] for column in range(3)]
        ends = [f"='{self.sheet.name}'!${letter}${first + 1}:${letter}${self._row}" for letter in "DE"]
        errors = {"type": "custom", "minus_values": ends[0], "plus_values": ends[1], "line": {"color": "#39424E"}}
        return ranges, {"y_error_bars": errors} if any(point.interval for point in series.points) else {}


def _shortened(label: str) -> str:
    half = _MAX_LABEL_LENGTH // 2
    return label if len(label) <= _MAX_LABEL_LENGTH else f"{label[:half]}…{label[-half:]}"


def _axis(data: _ChartData, axis: Axis, values: Sequence[float]) -> dict[str, Any]:
    """Return XlsxWriter's options for an axis that shows these values."""
    options: dict[str, Any] = {
        "name": data.text(axis.title),
        "name_font": {"bold": False},
        "major_gridlines": _GRID,
        "num_format": "General",
        "line": {"color": "#9BA6B2"},
    }
    if axis.logarithmic:
        options |= _logarithmic_range(values)
    elif min(values) >= 0:
        options["min"] = 0
    return options


def _logarithmic_range(values: Sequence[float]) -> dict[str, float]:
    base = 2 if all(math.log2(value).is_integer() for value in values) else 10
    # An axis of powers of two starts at its first value. A decimal one starts below it, to keep points off the edge.
    rounding_error = 1e-9
    nudge = rounding_error if base == 2 else -rounding_error
    start = base ** math.floor(math.log(min(values), base) + nudge)
    end = base ** math.ceil(math.log(max(values), base) - rounding_error)
    return {"log_base": base, "major_unit": base, "min": start, "max": 1.1 * end, "crossing": start}


def _bar_chart(book: Book, data: _ChartData, chart: Chart) -> Any:
    excel_chart = book.workbook.add_chart({"type": "bar"})
    points = chart.series[0].points
    is_forest = chart.kind == "forest"
    origin = 1.0 if is_forest else 0.0  # Ratios are drawn as changes.
    (labels, _, values), errors = data.series(chart.series[0], origin)
    fills = [{"fill": {"color": COLOURS[point.tone] if is_forest else _SERIES_COLOURS[0]}} for point in points]
    series = {"categories": labels, "values": values, "points": fills, "gap": 60, **errors}
    # A bar's length means something only on a linear axis.
    value_axis = _axis(data, chart.y._replace(logarithmic=False), [point.y - origin for point in points])
    value_axis["label_position"] = "high"
    if is_forest:
        is_near_zero = min(point.y for point in points) < 0.2  # Excel would then go on below −100%.
        value_axis |= {"num_format": "+0%;−0%;0%", "min": -1 if is_near_zero else None, "name": None}
    else:
        series["data_labels"] = {"value": True}  # The shortest bars may be too short to see.
    excel_chart.add_series(series)
    excel_chart.set_x_axis(value_axis)
    excel_chart.set_y_axis({"reverse": True, "label_position": "low", "interval_unit": 1, "major_tick_mark": "none"})
    excel_chart.set_legend({"none": True})
    return excel_chart


def _xy_chart(book: Book, data: _ChartData, chart: Chart, colours: Mapping[str, int]) -> Any:
    excel_chart = book.workbook.add_chart({"type": "scatter", "subtype": "straight_with_markers"})
    is_scatter = chart.kind == "scatter"
    for series in chart.series:
        if not series.points:
            continue
        name = data.text(series.name)
        (_, x, y), errors = data.series(series)
        tone = series.points[0].tone
        colour = COLOURS[tone] if is_scatter else _SERIES_COLOURS[colours[series.name]]
        marker = {"type": "circle", "size": 6, "fill": {"color": colour}, "border": {"color": colour}}
        if is_scatter and tone in ("bad", "unsure"):
            marker |= {"type": "x", "size": 8, "fill": {"none": True}}
        line = {"none": True} if is_scatter else {"color": colour, "width": 1.75}
        options = {"name": name, "categories": x, "values": y, "line": line, "marker": marker}
        excel_chart.add_series(options | errors | _point_labels(data, series))
    x_values = [point.x for series in chart.series for point in series.points]
    y_values = [point.y for series in chart.series for point in series.points]
    for level in chart.levels:
        name = data.text(level.label)
        (_, x, y), _ = data.series(Series(level.label, [Point(min(x_values), level.y), Point(max(x_values), level.y)]))
        line = {"color": COLOURS["bad"], "width": 1.25, "dash_type": "dash"}
        excel_chart.add_series({"name": name, "categories": x, "values": y, "line": line, "marker": {"type": "none"}})
        y_values.append(level.y)
    excel_chart.set_x_axis(_axis(data, chart.x, x_values))
    excel_chart.set_y_axis(_axis(data, chart.y, y_values))
    excel_chart.set_legend(
        {"none": True} if [series.name for series in chart.series] == ["time"] else {"position": "bottom"}
    )
    return excel_chart


def _point_labels(data: _ChartData, series: Series) -> dict[str, Any]:
    """Return the options that write the points' labels beside them."""
    if not any(point.label for point in series.points):
        return {}
    custom: list[dict[str, Any]] = []
    for point in series.points:
        if point.label:
            sheet, row, _ = data.text(_shortened(point.label))
            custom.append({"value": f"='{sheet}'!$A${row + 1}"})
        else:
            custom.append({"delete": True})
    return {"data_labels": {"value": True, "position": "above", "custom": custom}}
