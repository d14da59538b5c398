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
CHANGE = "+0.0%;−0.0%;0.0%"
WIDEST = 70
TALLEST = 409
_HEADER = {"bold": True, "bg_color": "#E8EAED", "bottom": 1, "text_wrap": True, "valign": "bottom"}
_NUMBER = {"align": "right", "indent": 2}
_MARGIN = 4.5
Style = Mapping[str, Any]
_LONGEST = 32_767  # characters in a cell


class Book:
    def __init__(self, workbook: Any) -> None:
        self.workbook = workbook
        self._formats: dict[tuple[tuple[str, Any], ...], Any] = {}

    def format(self, style: Style) -> Any:
        if (key := tuple(style.items())) not in self._formats:
            self._formats[key] = self.workbook.add_format({"valign": "top", **style})
        return self._formats[key]


class Sheet:
    def __init__(self, book: Book, name: str) -> None:
        self.book, self.name = book, name
        self.worksheet = book.workbook.add_worksheet(name)
        self.worksheet.set_landscape()
        self.worksheet.fit_to_pages(1, 0)
        self.worksheet.ignore_errors({"number_stored_as_text": "A1:XFD1048576"})
        self.widths: dict[int, float] = {}
        self._wrapped: list[tuple[int, int, str, float]] = []  # with each, the width that its text cannot use

    def text(self, row: int, column: int, text: str, style: Style = MappingProxyType({}), fit: bool = True) -> None:
        text = printable(text)[:_LONGEST]
        if fit:
            self._widen(column, length := cell_len(text) * (1.15 if style.get("bold") else 1) + 1.5)
            if length > WIDEST and style.get("text_wrap"):
                self._wrapped.append((row, column, text, 1.5))
        self.worksheet.write_string(row, column, text, self.book.format(style))

    def heading(self, row: int, column: int, text: str, is_number: bool = False) -> None:
        """It may take two lines, and leaves room for the filter's button."""
        self.text(row, column, text, _HEADER | (_NUMBER if is_number else {}), False)
        least = len(text) if len(text) < 12 else max(len(text) / 2 + 2, *map(len, text.split()), 4)
        self._widen(column, 1.1 * least + _MARGIN)
        self._wrapped.append((row, column, text, _MARGIN))

    def number(self, row: int, column: int, value: float, digits: int = 3, pattern: str = "", mark: str = "") -> None:
        """`digits` of 0 means a whole number."""
        if not math.isfinite(value):
            return
        if pattern:
            self._widen(column, len(f"{value:+.1%}") + _MARGIN)
        else:
            places = numbers.decimals(float(f"{value:.{digits}g}"), digits) if digits else 0
            pattern = "0.00E+00" if places > 12 or abs(value) >= 1e15 else f"#,##0{'.' * bool(places)}{'0' * places}"
            self._widen(column, min(len(f"{value:,.{places}f}"), 20) + _MARGIN)
        pattern = f'"{mark}"{pattern}' if mark else pattern
        padded = ";".join(f"{part}_W_i" for part in pattern.split(";"))  # to line up with its heading
        self.worksheet.write_number(row, column, value, self.book.format({"num_format": padded}))

    def _widen(self, column: int, width: float) -> None:
        if width > self.widths.get(column, 0):
            self.widths[column] = min(width, WIDEST)

    def finish(self) -> None:
        """Not every program finds the height of wrapped text by itself."""
        for column, width in self.widths.items():
            self.worksheet.set_column(column, column, width)
        heights: dict[int, int] = {}
        for row, column, text, margin in self._wrapped:
            lines = len(textwrap.wrap(text[:3000], int((self.widths[column] - margin) / 1.09 + 0.5) or 1))
            heights[row] = max(heights.get(row, 1), lines)
        for row, lines in heights.items():
            self.worksheet.set_row(row, min(15 * lines + 2, TALLEST))
