"""Cells of a workbook: text that stays text, numbers with fitting formats, and columns as wide as they need."""

import math
import textwrap
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from rich.cells import cell_len

from abreast.reporting import numbers
from abreast.reporting.tables import Tone, printable

COLOURS: dict[Tone, str] = {"bad": "#C4232D", "good": "#1A7A3C", "unsure": "#8A6100", "plain": "#6E7781"}
FAINT = {"font_color": "#59636E"}
CHANGE_PATTERN = "+0.0%;−0.0%;0.0%"
Style = Mapping[str, Any]

# Excel's limits.
MAX_ROW_HEIGHT = 409  # points
_MAX_TEXT_LENGTH = 32_767
_MAX_WRAPPED_LENGTH = 3000  # A longer text fills the tallest row anyway.

# Widths are in Excel's unit, the width of a digit. A file holds no font metrics, so those of text are estimates.
_MAX_COLUMN_WIDTH = 70
_MAX_NUMBER_WIDTH = 20
_TEXT_MARGIN = 1.5
_MARGIN = 4.5  # leaves room for a filter's button
_BOLD_CHARACTER_WIDTH = 1.15
_HEADING_CHARACTER_WIDTH = 1.1
_WRAPPED_CHARACTER_WIDTH = 1.09
_SHORT_HEADING = 12  # A heading of fewer characters stays on one line.
_LINE_HEIGHT = 15  # points

_HEADER = {"bold": True, "bg_color": "#E8EAED", "bottom": 1, "text_wrap": True, "valign": "bottom"}
_NUMBER = {"align": "right", "indent": 2}


class Book:
    """An XlsxWriter workbook that makes each cell format only once."""

    def __init__(self, workbook: Any) -> None:
        self.workbook = workbook
        self._formats: dict[tuple[tuple[str, Any], ...], Any] = {}

    def format(self, style: Style) -> Any:
        if (key := tuple(style.items())) not in self._formats:
            self._formats[key] = self.workbook.add_format({"valign": "top", **style})
        return self._formats[key]


class Sheet:
    """A worksheet that tracks how wide its columns must be. Call `finish` after the last cell."""

    def __init__(self, book: Book, name: str) -> None:
        self.book = book
        self.name = name
        self.worksheet = book.workbook.add_worksheet(name)
        self.worksheet.set_landscape()
        self.worksheet.fit_to_pages(1, 0)
        self.worksheet.ignore_errors({"number_stored_as_text": "A1:XFD1048576"})
        self.widths: dict[int, float] = {}
        self._wrapped: list[tuple[int, int, str, float]] = []  # the row, column, text and margin of each wrapped cell

    def text(self, row: int, column: int, text: str, style: Style = MappingProxyType({}), fit: bool = True) -> None:
        """Write a text, which is never read as a formula or a link. With `fit`, its column widens to hold it."""
        text = printable(text)[:_MAX_TEXT_LENGTH]
        if fit:
            width = cell_len(text) * (_BOLD_CHARACTER_WIDTH if style.get("bold") else 1) + _TEXT_MARGIN
            self._widen(column, width)
            if width > _MAX_COLUMN_WIDTH and style.get("text_wrap"):
                self._wrapped.append((row, column, text, _TEXT_MARGIN))
        self.worksheet.write_string(row, column, text, self.book.format(style))

    def heading(self, row: int, column: int, text: str, is_number: bool = False) -> None:
        """Write a column's heading. A long one takes two lines."""
        self.text(row, column, text, _HEADER | (_NUMBER if is_number else {}), fit=False)
        if len(text) < _SHORT_HEADING:
            characters: float = len(text)
        else:
            characters = max([len(text) / 2 + 2, *map(len, text.split())])
        self._widen(column, _HEADING_CHARACTER_WIDTH * characters + _MARGIN)
        self._wrapped.append((row, column, text, _MARGIN))

    def number(self, row: int, column: int, value: float, digits: int = 3, pattern: str = "", mark: str = "") -> None:
        """Write a number with so many digits, or with a percentage's `pattern`. A `digits` of 0 shows it whole."""
        if not math.isfinite(value):
            return
        if pattern:
            self._widen(column, len(f"{value:+.1%}") + _MARGIN)
        else:
            places = numbers.decimals(float(f"{value:.{digits}g}"), digits) if digits else 0
            pattern = _number_pattern(value, places)
            self._widen(column, min(len(f"{value:,.{places}f}"), _MAX_NUMBER_WIDTH) + _MARGIN)
        if mark:
            pattern = f'"{mark}"{pattern}'
        padded = ";".join(f"{part}_W_i" for part in pattern.split(";"))  # This padding aligns it with its heading.
        self.worksheet.write_number(row, column, value, self.book.format({"num_format": padded}))

    def _widen(self, column: int, width: float) -> None:
        if width > self.widths.get(column, 0):
            self.widths[column] = min(width, _MAX_COLUMN_WIDTH)

    def finish(self) -> None:
        """Set the columns' widths, and the heights of rows with wrapped text, which not every program works out."""
        for column, width in self.widths.items():
            self.worksheet.set_column(column, column, width)
        heights: dict[int, int] = {}
        for row, column, text, margin in self._wrapped:
            characters = int((self.widths[column] - margin) / _WRAPPED_CHARACTER_WIDTH + 0.5) or 1
            lines = len(textwrap.wrap(text[:_MAX_WRAPPED_LENGTH], characters))
            heights[row] = max(heights.get(row, 1), lines)
        for row, lines in heights.items():
            self.worksheet.set_row(row, min(_LINE_HEIGHT * lines + 2, MAX_ROW_HEIGHT))


def _number_pattern(value: float, places: int) -> str:
    if places > 12 or abs(value) >= 1e15:  # Excel keeps only 15 digits.
        return "0.00E+00"
    return f"#,##0.{'0' * places}" if places else "#,##0"
