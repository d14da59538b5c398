"""A report as a workbook: a summary, charts, the flat data, and the facts."""

import io
import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import xlsxwriter

from abreast.common.errors import UsageError
from abreast.reporting import excel_charts, numbers
from abreast.reporting.facts import fact_table
from abreast.reporting.flat import flat
from abreast.reporting.layout import Report
from abreast.reporting.sheets import CHANGE, COLOURS, TALLEST, Book, Sheet
from abreast.reporting.tables import RATIO, SHARE, THIN, Cell, Table, printable
from abreast.results.run import RunRecord

_MOST_ROWS, _MOST_COLUMNS = 1_000_000, 16_384
_WRAPPED = {"text_wrap": True}
_FAINT = {"font_color": "#59636E"}


class Field(NamedTuple):
    """A column of the sheet. One of the table's becomes several if its cells differ in unit, or have intervals."""

    heading: str
    place: int
    unit: str | None  # of the cells that it takes; None for text
    factor: float = 1.0
    end: int | None = None  # of the interval


def as_xlsx(run: RunRecord, reports: Sequence[Report]) -> bytes:
    workbook = xlsxwriter.Workbook(file := io.BytesIO(), {"in_memory": True})
    book, every = Book(workbook), reports
    for place, said in enumerate(every, 1):
        _summary(Sheet(book, "Summary" if place == 1 else f"Summary {place}"), said)
    drawn = [(said.title if len(every) > 1 else "", chart) for said in every for chart in said.drawn_charts()]
    canvas = Sheet(book, "Charts") if drawn else None
    _data(Sheet(book, "Data"), run)
    facts = Sheet(book, "Machine")
    _table(facts, 0, table := fact_table(run), list(_fields([table])))
    facts.worksheet.freeze_panes(1, 1)
    facts.finish()
    if canvas:
        excel_charts.draw(canvas, drawn)
    workbook.close()
    return file.getvalue()


def _summary(sheet: Sheet, said: Report) -> None:
    sheet.worksheet.hide_gridlines(2)
    lead: list[tuple[str, dict[str, Any]]] = [
        (f"{said.heading}: {said.title}".removesuffix(": "), {"bold": True, "font_size": 14}),
        (said.conclusion, {"bold": True} | ({"font_color": COLOURS["bad"]} if said.tone == "bad" else {})),
        *((caveat, {"italic": True}) for caveat in said.caveats),
        (" · ".join(filter(None, [said.environment, said.machine])), _FAINT),
    ]
    lead = [(text, style) for text, style in lead if text]
    row = len(lead) + 1
    by_columns = {
        tuple(key): list(_fields(list(alike))) for key, alike in groupby(said.whole, lambda table: table.columns)
    }
    is_single = len(said.whole) == 1
    sheet.worksheet.freeze_panes(row + 1 + bool(said.whole[0].title) if is_single else len(lead), 0)
    verdicts = max(_verdict_columns(table) for table in said.whole)
    for table in said.whole:
        fields = by_columns[tuple(table.columns)]
        if table.title:
            title = sheet.book.format({"bold": True, "font_color": "#FFFFFF", "bg_color": "#39424E"})
            if last := len(fields) + verdicts:
                sheet.worksheet.merge_range(row, 0, row, last, "", title)
            sheet.worksheet.write_string(row, 0, printable(table.title), title)
            row += 1
        row = _table(sheet, row, table, fields, verdicts, is_single) + 1
    if said.scores.lines:
        row = _table(sheet, row, said.scores, list(_fields([said.scores]))) + 1
    notes = [(note, _FAINT) for note in [said.folded_summary, *said.notes] if note]
    _prose(sheet, 0, lead)
    _prose(sheet, row, notes)
    sheet.finish()


def _verdict_columns(table: Table) -> int:
    return 2 if any(line.details for line in table.lines) else int(table.has_verdicts)


def _prose(sheet: Sheet, first: int, paragraphs: Sequence[tuple[str, dict[str, Any]]]) -> None:
    """Across the table's width or a little more. Merged cells do not find their own height."""
    last, width = -1, 0.0
    while width < 100 or (last + 1 in sheet.widths and width < 160):
        width += sheet.widths.get(last := last + 1, 8.43)
    for row, (text, style) in enumerate(paragraphs, first):
        size = style.get("font_size", 11)
        sheet.worksheet.merge_range(row, 0, row, last, "", sheet.book.format(style | _WRAPPED))
        sheet.text(row, 0, text, style | _WRAPPED, fit=False)
        sheet.worksheet.set_row(row, min(TALLEST, (size + 5) * math.ceil(len(text) * size / 11 / width)))


def _fields(tables: Sequence[Table]) -> Iterator[Field]:
    """Quantities of one kind share a unit, so that columns can be read against each other."""
    lines = [line for table in tables for line in table.lines]
    by_unit: dict[str, list[float]] = {}
    for cell in (cell for line in lines for cell in line.cells if cell.value):
        by_unit.setdefault(cell.unit, []).append(abs(cell.value or 0))
    for place, column in enumerate(tables[0].columns):
        cells = [line.cells[place] for line in lines]
        if column.is_text or (any(cell.text for cell in cells) and all(cell.value is None for cell in cells)):
            yield Field(column.label, place, None)
        for unit in dict.fromkeys(cell.unit for cell in cells if cell.value is not None):
            if unit in ("", SHARE, RATIO):
                yield Field(column.label, place, unit)
            else:
                sizes = sorted(by_unit.get(unit, [1.0]))
                factor, name = numbers.scale(sizes[len(sizes) // 2], unit)
                yield Field(f"{column.heading} ({name})" if name else column.heading, place, unit, factor)
            if unit == RATIO and any(cell.interval for cell in cells):
                yield from (Field(f"95% {word}", place, unit, 1, end) for end, word in enumerate(("low", "high")))


def _table(
    sheet: Sheet, top: int, table: Table, fields: Sequence[Field], verdicts: int = 0, filters: bool = False
) -> int:
    """Returns the row after its last."""
    headings = [(table.subject, False), *((field.heading, field.unit is not None) for field in fields)]
    headings += [("verdict", False), ("details", False)][:verdicts]
    _check_size(top + len(table.lines), len(headings))
    for column, (heading, is_number) in enumerate(headings):
        sheet.heading(top, column, heading, is_number)
    for row, line in enumerate(table.lines, top + 1):
        if line.number is None:
            sheet.text(row, 0, line.name if table.title else line.whole_name, _WRAPPED)
        else:
            sheet.worksheet.write_number(row, 0, line.number, sheet.book.format({"align": "left"}))
        for column, field in enumerate(fields, 1):
            _cell(sheet, row, column, line.cells[field.place], field)
        if line.verdict:
            style = {} if line.tone == "plain" else {"font_color": COLOURS[line.tone], "bold": line.tone != "unsure"}
            sheet.text(row, len(fields) + 1, line.verdict, style)
        if line.details:
            sheet.text(row, len(fields) + 2, " ".join(line.details), _WRAPPED)
    if filters:
        sheet.worksheet.autofilter(top, 0, top + len(table.lines), len(headings) - 1)
        sheet.worksheet.repeat_rows(top)
    return top + 1 + len(table.lines)


def _cell(sheet: Sheet, row: int, column: int, cell: Cell, field: Field) -> None:
    if field.unit is None:
        sheet.text(row, column, cell.text, _WRAPPED)
    elif cell.value is None or cell.unit != field.unit:
        return
    elif field.unit == RATIO:
        if field.end is None or cell.interval:
            ratio = cell.interval[field.end] if cell.interval and field.end is not None else cell.value
            sheet.number(row, column, ratio - 1, pattern=CHANGE)
    elif field.unit == SHARE:
        sheet.number(row, column, cell.value, pattern="0.0%")
    else:
        value = cell.value / field.factor
        is_count = field.unit not in ("s", "") and float(value).is_integer()
        sheet.number(row, column, value, 0 if is_count else cell.digits, mark=THIN * cell.is_thin)


def _data(sheet: Sheet, run: RunRecord) -> None:
    headings, lines = flat(run)
    _check_size(len(lines), len(headings))
    for column, heading in enumerate(headings):
        sheet.heading(0, column, heading, any(type(line[column]) in (int, float) for line in lines))
    for row, line in enumerate(lines, 1):
        for column, value in enumerate(line):
            if isinstance(value, bool):
                sheet.worksheet.write_boolean(row, column, value)
            elif isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**53):
                sheet.number(row, column, value, 0 if isinstance(value, int) or value >= 1000 else 4)
            elif value is not None:
                sheet.text(row, column, str(value))
    sheet.worksheet.autofilter(0, 0, len(lines), len(headings) - 1)
    sheet.worksheet.freeze_panes(1, 0)
    sheet.finish()


def _check_size(rows: int, columns: int) -> None:
    if rows > _MOST_ROWS or columns > _MOST_COLUMNS:
        raise UsageError(f"A table of {rows:,} rows and {columns:,} columns does not fit a sheet. Write .csv.")
