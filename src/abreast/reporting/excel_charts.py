"""A report's charts as Excel's own, with their figures on a hidden sheet."""

import math
from collections.abc import Sequence
from typing import Any

from abreast.reporting.chart_types import Axis, Chart, Series
from abreast.reporting.sheets import COLOURS, Book, Sheet

_SERIES = ("#2F6FD0", "#D9730D", "#7A4FC9", "#0F8B8D", "#C2408F", "#6B7A1E", "#59636E", "#8A5A33")
_GRID = {"visible": True, "line": {"color": "#E3E6EA"}}
_ROW_PIXELS = 20
_WIDTH = 900


def draw(canvas: Sheet, charts: Sequence[tuple[str, Chart]]) -> None:
    """Each chart comes with the title of its run, where there are several."""
    book = canvas.book
    figures = Figures(Sheet(book, "Chart figures"))
    canvas.worksheet.hide_gridlines(2)
    canvas.worksheet.set_portrait()
    row, page_top, breaks = 0, 0, []
    for owner, chart in charts:
        made = _lines(book, figures, chart) if chart.kind == "lines" else _bars(book, figures, chart)
        height = 400 if chart.kind == "lines" else 130 + 22 * len(chart.series[0].points)
        made.set_size({"width": _WIDTH, "height": height})
        title = figures.text(": ".join(filter(None, [owner, chart.title])))
        made.set_title({"name": title, "name_font": {"size": 13, "bold": True}})
        made.set_chartarea({"border": {"color": "#D9DEE4"}})
        rows = math.ceil(height / _ROW_PIXELS)
        if row > page_top and (row + rows - page_top) * _ROW_PIXELS > 1.25 * _WIDTH:  # no chart is cut in print
            breaks.append(page_top := row)
        canvas.worksheet.insert_chart(row, 0, made, {"x_offset": 6, "y_offset": 6, "description": "Chart"})
        if chart.caption:
            canvas.text(row + rows + 1, 0, chart.caption, {"font_color": "#59636E"}, fit=False)
        row += rows + 3
    canvas.worksheet.set_h_pagebreaks(breaks)
    figures.sheet.finish()


class Figures:
    """A chart takes users' text from cells, since text given to it directly may be read as a formula."""

    def __init__(self, sheet: Sheet) -> None:
        self.sheet, self._row = sheet, 1
        for column, heading in enumerate(("name", "x", "y", "error below", "error above")):
            sheet.heading(0, column, heading, column > 0)
        sheet.worksheet.hide()

    def text(self, text: str) -> list[Any]:
        self.sheet.text(self._row, 0, text)
        self._row += 1
        return [self.sheet.name, self._row - 1, 0]

    def series(self, series: Series, origin: float = 0.0) -> tuple[list[list[Any]], dict[str, Any]]:
        """The ranges of the labels, of x and of y, and the error bars."""
        first = self._row
        for point in series.points:
            self.sheet.text(
                self._row, 0, point.label if len(point.label) < 70 else f"{point.label[:34]}…{point.label[-34:]}"
            )
            low, high = point.interval or (point.y, point.y)
            for column, value in enumerate((point.x, point.y - origin, point.y - low, high - point.y), 1):
                self.sheet.number(self._row, column, value, 4)
            self._row += 1
        ranges = [[self.sheet.name, first, column, self._row - 1, column] for column in range(3)]
        ends = [f"='{self.sheet.name}'!${letter}${first + 1}:${letter}${self._row}" for letter in "DE"]
        errors = {"type": "custom", "minus_values": ends[0], "plus_values": ends[1], "line": {"color": "#39424E"}}
        return ranges, {"y_error_bars": errors} if any(point.interval for point in series.points) else {}


def _axis(figures: Figures, axis: Axis, values: Sequence[float]) -> dict[str, Any]:
    found = {"name": figures.text(axis.title), "name_font": {"bold": False}, "major_gridlines": _GRID}
    found |= {"num_format": "General", "line": {"color": "#9BA6B2"}}
    if not axis.logarithmic:
        return found | ({"min": 0} if min(values) >= 0 else {})
    base = 2 if all(math.log2(value).is_integer() for value in values) else 10
    least = base ** math.floor(math.log(min(values), base) + (1e-9 if base == 2 else -1e-9))
    most = 1.1 * base ** math.ceil(math.log(max(values), base) - 1e-9)
    return found | {"log_base": base, "major_unit": base, "min": least, "max": most, "crossing": least}


def _bars(book: Book, figures: Figures, chart: Chart) -> Any:
    made, points = book.workbook.add_chart({"type": "bar"}), chart.series[0].points
    is_forest = chart.kind == "forest"
    (labels, _, values), errors = figures.series(chart.series[0], 1.0 if is_forest else 0.0)
    fills = [{"fill": {"color": COLOURS[point.tone] if is_forest else _SERIES[0]}} for point in points]
    told = (
        {} if is_forest else {"data_labels": {"value": True}}
    )  # a bar's length needs a linear axis, where some vanish
    made.add_series({"categories": labels, "values": values, "points": fills, "gap": 60, **errors, **told})
    made.set_y_axis({"reverse": True, "label_position": "low", "interval_unit": 1, "major_tick_mark": "none"})
    across = _axis(figures, chart.y._replace(logarithmic=False), [point.y - is_forest for point in points]) | {
        "label_position": "high"
    }
    least = -1 if min(point.y for point in points) < 0.2 else None
    made.set_x_axis(across | ({"num_format": "+0%;−0%;0%", "min": least, "name": None} if is_forest else {}))
    made.set_legend({"none": True})
    return made


def _lines(book: Book, figures: Figures, chart: Chart) -> Any:
    made = book.workbook.add_chart({"type": "scatter", "subtype": "straight_with_markers"})
    for series, colour in zip(chart.series, _SERIES, strict=False):
        name = figures.text(series.name)
        (_, x, y), errors = figures.series(series)
        marker = {"type": "circle", "size": 6, "fill": {"color": colour}, "border": {"color": colour}}
        line = {"color": colour, "width": 1.75}
        made.add_series({"name": name, "categories": x, "values": y, "line": line, "marker": marker, **errors})
    points = [point for series in chart.series for point in series.points]
    made.set_x_axis(_axis(figures, chart.x, [point.x for point in points]))
    made.set_y_axis(_axis(figures, chart.y, [point.y for point in points]))
    made.set_legend({"none": True} if [series.name for series in chart.series] == ["time"] else {"position": "bottom"})
    return made
