"""A report as a workbook: a summary, charts, the flat data, and the facts."""

import io
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import xlsxwriter

from abreast.common.errors import UsageError
from abreast.reporting import excel_charts, numbers
from abreast.reporting.facts import fact_table
from abreast.reporting.flat import flat_table
from abreast.reporting.layout import Report
from abreast.reporting.sheets import CHANGE_PATTERN, COLOURS, FAINT, MAX_ROW_HEIGHT, Book, Sheet, Style
from abreast.reporting.tables import FEW_SAMPLES_MARK, RATIO, SHARE, Cell, Table, printable
from abreast.results.run import RunRecord

# Excel's limits. That of the rows is rounded down, to leave room for the headings and the notes.
_MAX_ROWS = 1_000_000
_MAX_COLUMNS = 16_384
_MAX_SHEET_STEM = 24  # Of 31 characters, the rest may be needed for a number.
_MAX_EXACT_INTEGER = 2**53

# Excel's defaults.
_COLUMN_WIDTH = 8.43
_FONT_SIZE = 11

# A paragraph is as wide as the table above it, within these limits.
_MIN_PARAGRAPH_WIDTH = 100
_MAX_PARAGRAPH_WIDTH = 160
_LINE_SPACING = 5  # points

_WRAPPED = {"text_wrap": True}
_TABLE_TITLE = {"bold": True, "font_color": "#FFFFFF", "bg_color": "#39424E"}


class _Field(NamedTuple):
    """A column of the sheet. A table's column becomes several if its cells differ in unit, or have intervals."""

    heading: str
    cell_index: int
    unit: str | None  # of the cells that it takes; None for text
    factor: float = 1.0
    interval_end: int | None = None  # 0 or 1, in a column for an end of the interval


def as_xlsx(run: RunRecord, reports: Sequence[Report]) -> bytes:
    file = io.BytesIO()
    workbook = xlsxwriter.Workbook(file, {"in_memory": True})
    book = Book(workbook)
    for number, report in enumerate(reports, 1):
        _write_summary(Sheet(book, "Summary" if number == 1 else f"Summary {number}"), report)
    charts = [
        (report.title if len(reports) > 1 else "", chart) for report in reports for chart in report.drawn_charts()
    ]
    chart_sheet = Sheet(book, "Charts") if charts else None
    _write_data(Sheet(book, "Data"), run)
    long_tables = [table for report in reports for table in report.sheets()]
    for name, table in zip(_sheet_names(long_tables), long_tables, strict=True):
        _write_plain_table(Sheet(book, name), table)
    _write_plain_table(Sheet(book, "Machine"), fact_table(run))
    if chart_sheet:  # Drawing adds a hidden sheet, which should come last.
        excel_charts.draw(chart_sheet, charts)
    workbook.close()
    return file.getvalue()


def _sheet_names(tables: Sequence[Table]) -> Iterator[str]:
    """Yield a name that Excel accepts for each table's sheet. It ignores case, and allows few characters."""
    taken = {"summary", "charts", "data", "machine", "chart figures", "history"}
    for table in tables:
        name = stem = " ".join(re.findall(r"\w+", table.title))[:_MAX_SHEET_STEM].strip() or "Table"
        for number in itertools.count(2):
            if name.lower() not in taken and not re.fullmatch(r"summary \d+", name.lower()):
                break
            name = f"{stem} ({number})"
        taken.add(name.lower())
        yield name


def _write_plain_table(sheet: Sheet, table: Table) -> None:
    _write_table(sheet, 0, table, list(_fields([table])), _verdict_column_count(table))
    sheet.worksheet.freeze_panes(1, 1)
    sheet.finish()


def _write_summary(sheet: Sheet, report: Report) -> None:
    sheet.worksheet.hide_gridlines(2)
    tables = report.full_tables
    header = _header_paragraphs(report)
    row = len(header) + 1
    is_single_table = len(tables) == 1
    if is_single_table:
        heading_rows = 2 if tables[0].title else 1
        sheet.worksheet.freeze_panes(row + heading_rows, 0)
    else:
        sheet.worksheet.freeze_panes(len(header), 0)

    fields_by_columns = {
        tuple(columns): list(_fields(list(group)))
        for columns, group in itertools.groupby(tables, lambda table: table.columns)
    }
    verdict_columns = max(map(_verdict_column_count, tables))
    for table in tables:
        fields = fields_by_columns[tuple(table.columns)]
        if table.title:
            _write_title(sheet, row, table.title, last_column=len(fields) + verdict_columns)
            row += 1
        row = _write_table(sheet, row, table, fields, verdict_columns, with_filter=is_single_table) + 1
    if report.scores.lines:
        row = _write_table(sheet, row, report.scores, list(_fields([report.scores]))) + 1
    # Paragraphs are written last, because their heights depend on the widths of the columns.
    _write_paragraphs(sheet, 0, header)
    _write_paragraphs(sheet, row, [(note, FAINT) for note in [report.folded_summary, *report.notes] if note])
    sheet.finish()


def _header_paragraphs(report: Report) -> list[tuple[str, Style]]:
    colour = {"font_color": COLOURS["bad"]} if report.tone == "bad" else {}
    paragraphs: list[tuple[str, Style]] = [
        (f"{report.heading}: {report.title}".removesuffix(": "), {"bold": True, "font_size": 14}),
        (report.conclusion, {"bold": True, **colour}),
        *((caveat, {"italic": True}) for caveat in report.caveats),
        (" · ".join(filter(None, [report.environment, report.machine])), FAINT),
    ]
    return [(text, style) for text, style in paragraphs if text]


def _verdict_column_count(table: Table) -> int:
    """Return how many of the columns `verdict` and `details` a table needs."""
    if any(line.details for line in table.lines):
        return 2
    return 1 if table.has_verdicts else 0


def _write_title(sheet: Sheet, row: int, title: str, last_column: int) -> None:
    cell_format = sheet.book.format(_TABLE_TITLE)
    if last_column:
        sheet.worksheet.merge_range(row, 0, row, last_column, "", cell_format)
    sheet.worksheet.write_string(row, 0, printable(title), cell_format)


def _write_paragraphs(sheet: Sheet, first_row: int, paragraphs: Sequence[tuple[str, Style]]) -> None:
    """Write each paragraph into merged cells, and set their height, which Excel does not work out for those."""
    columns = 0
    width = 0.0
    while width < _MIN_PARAGRAPH_WIDTH or (columns in sheet.widths and width < _MAX_PARAGRAPH_WIDTH):
        width += sheet.widths.get(columns, _COLUMN_WIDTH)
        columns += 1
    for row, (text, style) in enumerate(paragraphs, first_row):
        wrapped = {**style, **_WRAPPED}
        sheet.worksheet.merge_range(row, 0, row, columns - 1, "", sheet.book.format(wrapped))
        sheet.text(row, 0, text, wrapped, fit=False)
        font_size = style.get("font_size", _FONT_SIZE)
        lines = math.ceil(len(text) * font_size / _FONT_SIZE / width)
        sheet.worksheet.set_row(row, min(MAX_ROW_HEIGHT, (font_size + _LINE_SPACING) * lines))


def _fields(tables: Sequence[Table]) -> Iterator[_Field]:
    """Yield the sheet's columns. Quantities of one kind share a unit, so that columns can be compared."""
    lines = [line for table in tables for line in table.lines]
    by_unit: dict[str, list[float]] = {}
    for cell in (cell for line in lines for cell in line.cells if cell.value):
        by_unit.setdefault(cell.unit, []).append(abs(cell.value or 0))
    for index, column in enumerate(tables[0].columns):
        cells = [line.cells[index] for line in lines]
        if column.is_text or (any(cell.text for cell in cells) and all(cell.value is None for cell in cells)):
            yield _Field(column.label, index, None)
        for unit in dict.fromkeys(cell.unit for cell in cells if cell.value is not None):
            if unit in ("", SHARE, RATIO):
                yield _Field(column.label, index, unit)
            else:
                sizes = sorted(by_unit.get(unit, [1.0]))
                factor, name = numbers.scale(sizes[len(sizes) // 2], unit)
                yield _Field(f"{column.heading} ({name})" if name else column.heading, index, unit, factor)
            if unit == RATIO and any(cell.interval for cell in cells):
                yield from (_Field(f"95% {word}", index, unit, 1, end) for end, word in enumerate(("low", "high")))


def _write_table(
    sheet: Sheet, top: int, table: Table, fields: Sequence[_Field], verdict_columns: int = 0, with_filter: bool = False
) -> int:
    """Write a table, and return the number of the row below it."""
    headings = [(table.subject, False), *((field.heading, field.unit is not None) for field in fields)]
    headings += [("verdict", False), ("details", False)][:verdict_columns]
    _check_size(top + len(table.lines), len(headings))
    for column, (heading, is_number) in enumerate(headings):
        sheet.heading(top, column, heading, is_number)
    for row, line in enumerate(table.lines, top + 1):
        if line.number is None:
            sheet.text(row, 0, line.name if table.title else line.full_name, _WRAPPED)
        else:
            sheet.worksheet.write_number(row, 0, line.number, sheet.book.format({"align": "left"}))
        for column, field in enumerate(fields, 1):
            _write_cell(sheet, row, column, line.cells[field.cell_index], field)
        if line.verdict:
            style = {} if line.tone == "plain" else {"font_color": COLOURS[line.tone], "bold": line.tone != "unsure"}
            sheet.text(row, len(fields) + 1, line.verdict, style)
        if line.details:
            sheet.text(row, len(fields) + 2, " ".join(line.details), _WRAPPED)
    if with_filter:
        sheet.worksheet.autofilter(top, 0, top + len(table.lines), len(headings) - 1)
        sheet.worksheet.repeat_rows(top)
    return top + 1 + len(table.lines)


def _write_cell(sheet: Sheet, row: int, column: int, cell: Cell, field: _Field) -> None:
    if field.unit is None:
        sheet.text(row, column, cell.text, _WRAPPED)
    elif cell.value is None or cell.unit != field.unit:
        return
    elif field.unit == RATIO:
        if field.interval_end is None:
            sheet.number(row, column, cell.value - 1, pattern=CHANGE_PATTERN)
        elif cell.interval:
            sheet.number(row, column, cell.interval[field.interval_end] - 1, pattern=CHANGE_PATTERN)
    elif field.unit == SHARE:
        sheet.number(row, column, cell.value, pattern="0.0%")
    else:
        value = cell.value / field.factor
        is_count = field.unit not in ("s", "") and float(value).is_integer()
        sheet.number(
            row, column, value, 0 if is_count else cell.digits, mark=FEW_SAMPLES_MARK if cell.has_few_samples else ""
        )


def _write_data(sheet: Sheet, run: RunRecord) -> None:
    headings, lines = flat_table(run)
    _check_size(len(lines), len(headings))
    for column, heading in enumerate(headings):
        sheet.heading(0, column, heading, any(type(line[column]) in (int, float) for line in lines))
    for row, line in enumerate(lines, 1):
        for column, value in enumerate(line):
            if isinstance(value, bool):
                sheet.worksheet.write_boolean(row, column, value)
            elif isinstance(value, float) or (isinstance(value, int) and abs(value) < _MAX_EXACT_INTEGER):
                sheet.number(row, column, value, 0 if isinstance(value, int) or value >= 1000 else 4)
            elif value is not None:
                sheet.text(row, column, str(value))
    sheet.worksheet.autofilter(0, 0, len(lines), len(headings) - 1)
    sheet.worksheet.freeze_panes(1, 0)
    sheet.finish()


def _check_size(rows: int, columns: int) -> None:
    if rows > _MAX_ROWS or columns > _MAX_COLUMNS:
        raise UsageError(
            f"A table of {rows:,} rows and {columns:,} columns does not fit a sheet. Write a .csv file instead."
        )
