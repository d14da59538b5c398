"""A report for the terminal. Colour marks findings only."""

import io
import itertools
import re
from collections.abc import Iterator, Sequence

from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style

from abreast.reporting.layout import Report
from abreast.reporting.tables import Column, Line, Table, Tone, printable

_BOLD = Style(bold=True)
_STYLES: dict[Tone, Style | None] = {
    "plain": None,
    "bad": Style(bold=True, color="red"),
    "good": Style(color="green"),
    "unsure": Style(color="yellow"),
}
_MIN_NAME_WIDTH = 16  # With less room than this, every name gets a line of its own.
_INDENT = 1
_DETAIL_INDENT = 5
_COLUMN_GAP = 2
# The places where a text may be broken over lines.
_BEFORE_SPACES = r"(?= )"
_BETWEEN_NAME_PARTS = r"(?<=[,\[])|(?<=::)|(?= )"

_StyledLine = list[Segment]


def show(reports: Sequence[Report], console: Console) -> None:
    """Print the reports, with an empty line between their blocks."""
    segments: list[Segment] = []
    for report in reports:
        for block in filter(None, _blocks(report, console.width)):
            if segments:
                segments.append(Segment.line())
            for line in block:
                segments += [*line, Segment.line()]
    console.print(Segments(segments), crop=False, end="")


def as_text(reports: Sequence[Report], width: int = 80) -> str:
    text = io.StringIO()
    show(reports, Console(file=text, width=width, color_system=None, force_jupyter=False))
    return text.getvalue()


def _blocks(report: Report, width: int) -> Iterator[list[_StyledLine]]:
    header = _paragraph(report.title, width, 0, _BOLD) + _paragraph(report.environment, width, 0)
    for caveat in report.caveats:
        header += _paragraph(caveat, width, 0, _STYLES["unsure"])
    yield header

    for _, tables in itertools.groupby(report.tables, lambda table: table.columns):
        for table in _fit_columns(list(tables), width):
            yield list(_table(table, width))
    yield list(_table(report.scores, width))

    footer = [line for text in [report.folded_summary, *report.notes] for line in _paragraph(text, width, _INDENT)]
    footer += _paragraph(report.closing, width, _INDENT, _STYLES[report.tone])
    if report.advice:  # It is not wrapped, so that its command can be copied.
        footer.append([Segment(f" {printable(report.advice)}")])
    yield footer


def _paragraph(text: str, width: int, indent: int, style: Style | None = None) -> list[_StyledLine]:
    lines = _wrap(printable(text), width - indent, _BEFORE_SPACES)
    return [[Segment(" " * indent + line.strip(), style)] for line in lines if line.strip()]


def _wrap(text: str, width: int, break_pattern: str) -> list[str]:
    """Break a text into lines where the pattern allows. A piece that is still too long is cut."""
    lines = [""]
    used = 0
    for piece in re.split(break_pattern, text):
        if used and used + cell_len(piece) > width:
            lines.append("")
            used = 0
            piece = piece.lstrip()
        lines[-1] += piece
        used += cell_len(piece)
    return [part for line in lines for part in chop_cells(line, max(width, 2))]  # A character can take two cells.


def _with_details_once(lines: Sequence[Line]) -> Iterator[Line]:
    """Yield the lines, with details that neighbours share only on the last. One cause often fails many cases."""
    for details, group in itertools.groupby(lines, lambda line: line.details):
        *others, last = group
        yield from (line._replace(details=[]) for line in others)
        yield last._replace(details=[f"These {len(others) + 1}: {text}" for text in details]) if others else last


def _heading_lines(column: Column) -> list[str]:
    """Return a column's heading. One that has a unit holds short numbers, so it is shortened to a word a line."""
    if not column.unit:
        return [column.heading]
    return [*column.heading.replace(" Throughput", "").replace(" per ", "/").split(), column.unit]


def _column_widths(table: Table) -> list[int]:
    return [
        max(map(cell_len, [*_heading_lines(column), *(printable(line.cells[index].text) for line in table.lines)]))
        for index, column in enumerate(table.columns)
    ]


def _verdict_width(table: Table) -> int:
    return max((_COLUMN_GAP + len(line.verdict) for line in table.lines if line.verdict), default=0)


def _fit_columns(tables: Sequence[Table], width: int) -> list[Table]:
    """Return tables that share their columns, with only the numeric columns that fit the width."""
    tables = [table._replace(lines=[_with_text_in_name(table, line) for line in table.lines]) for table in tables]
    combined = tables[0]._replace(lines=[line for table in tables for line in table.lines])
    lengths = sorted(cell_len(line.name) for line in combined.lines) or [0]
    # Three quarters of the names should fit on their lines, if that takes at most a third of the width.
    usual_length = min(lengths[len(lengths) * 3 // 4], width // 3)
    name_width = max(usual_length, min(lengths[-1], _MIN_NAME_WIDTH), len(combined.subject))
    room = width - _INDENT - name_width - _verdict_width(combined)
    widths = [
        0 if column.is_text else _COLUMN_GAP + size
        for column, size in zip(combined.columns, _column_widths(combined), strict=True)
    ]
    kept = [index for index in combined.columns_that_fit(room, widths) if widths[index]]
    return [table.select_columns(kept) for table in tables]


def _with_text_in_name(table: Table, line: Line) -> Line:
    """Return the line with its text cells after its name, apart from those of columns that may be dropped."""
    texts = [
        cell.text
        for cell, column in zip(line.cells, table.columns, strict=True)
        if column.is_text and not column.rank and cell.text
    ]
    return line._replace(name=f"{line.name} ({', '.join(texts)})") if texts else line


def _name_width(table: Table, room: int) -> int:
    """Return the width of the column of names, or 0 if there is no room for one."""
    lengths = [cell_len(printable(line.name)) for line in table.lines]
    if room < min(_MIN_NAME_WIDTH, max(len(table.subject), *lengths)):
        return 0
    return max([len(table.subject), *(length for length in lengths if length <= room)])


def _table(table: Table, width: int) -> Iterator[_StyledLine]:
    """Yield a table's lines. A long name gets a line of its own and is not shortened, since `-k` takes it."""
    if not table.lines:
        return
    widths = [_COLUMN_GAP + size for size in _column_widths(table)]
    name_width = _name_width(table, room=width - _INDENT - sum(widths) - _verdict_width(table))

    def aligned(name: str, texts: Sequence[str]) -> str:
        columns = (" " * (size - cell_len(text)) + text for text, size in zip(texts, widths, strict=True))
        return f" {name}{' ' * (name_width - cell_len(name))}{''.join(columns)}"

    yield from _paragraph(table.title, width, _INDENT, _BOLD)
    *upper_rows, last_row = _heading_rows(table)
    for headings in upper_rows:
        yield [Segment(aligned("", headings).rstrip(), _BOLD)]
    yield [Segment(aligned(table.subject if name_width else "", last_row).rstrip(), _BOLD)]

    for line in _with_details_once(table.lines):
        name = printable(line.name)
        if cell_len(name) > name_width:
            yield from ([Segment(f" {part}")] for part in _wrap(name, width - _INDENT, _BETWEEN_NAME_PARTS))
            name = ""
        text = aligned(name, [printable(cell.text) for cell in line.cells])
        if line.verdict and cell_len(text) + _COLUMN_GAP + len(line.verdict) <= width:
            yield [Segment(text + " " * _COLUMN_GAP), Segment(line.verdict, _STYLES[line.tone])]
        else:
            yield from ([Segment(part)] for part in chop_cells(text.rstrip(), width))
            yield from _paragraph(line.verdict, width, _DETAIL_INDENT, _STYLES[line.tone])
        for detail in line.details:
            yield from _paragraph(detail, width, _DETAIL_INDENT)


def _heading_rows(table: Table) -> list[Sequence[str]]:
    """Return the rows of a table's head, from the top. All headings end on the last row."""
    bottom_up = itertools.zip_longest(*(reversed(_heading_lines(column)) for column in table.columns), fillvalue="")
    return list(reversed(list(bottom_up))) or [()]
