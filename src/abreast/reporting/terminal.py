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
_LEAST_NAME = 16
Printed = list[Segment]
"""One line."""


def show(reports: Sequence[Report], console: Console) -> None:
    blocks = [block for said in reports for block in _blocks(said, console.width) if block]
    lines = [line for block in blocks for line in [[], *block]][1:]
    console.print(Segments([part for line in lines for part in [*line, Segment.line()]]), crop=False, end="")


def as_text(reports: Sequence[Report], width: int = 80) -> str:
    show(reports, Console(file=(text := io.StringIO()), width=width, color_system=None, force_jupyter=False))
    return text.getvalue()


def _blocks(said: Report, width: int) -> Iterator[list[Printed]]:
    caveats = [line for text in said.caveats for line in _paragraph(text, width, 0, _STYLES["unsure"])]
    yield [*_paragraph(said.title, width, 0, _BOLD), *_paragraph(said.environment, width, 0), *caveats]
    for _, alike in itertools.groupby(said.tables, lambda table: table.columns):
        yield from (list(_table(table, width)) for table in _narrowed(list(alike), width))
    yield list(_table(said.scores, width))
    prose = [line for text in [said.folded_summary, *said.notes] for line in _paragraph(text, width, 1)]
    advice = [[Segment(f" {printable(said.advice)}")]] * bool(said.advice)
    yield prose + _paragraph(said.closing, width, 1, _STYLES[said.tone]) + advice


def _paragraph(text: str, width: int, indent: int, style: Style | None = None) -> list[Printed]:
    lines = _broken(printable(text), width - indent, r"(?= )")
    return [[Segment(" " * indent + line.strip(), style)] for line in lines if line.strip()]


def _broken(text: str, width: int, between: str) -> list[str]:
    lines, used = [""], 0
    for piece in re.split(between, text):
        if used and used + cell_len(piece) > width:
            lines.append("")
            used, piece = 0, piece.lstrip()
        lines[-1] += piece
        used += cell_len(piece)
    return [part for line in lines for part in chop_cells(line, max(width, 2))]


def _with_details_once(lines: Sequence[Line]) -> Iterator[Line]:
    """One cause often fails many cases."""
    for details, group in itertools.groupby(lines, lambda line: line.details):
        *others, last = group
        yield from (line._replace(details=[]) for line in others)
        yield last._replace(details=[f"These {len(others) + 1}: {text}" for text in details]) if others else last


def _heading(column: Column) -> list[str]:
    """A column that has a unit is narrow, and gets a line for each word."""
    words = column.heading.replace(" Throughput", "").replace(" per ", "/").split()
    return [*words, column.unit] if column.unit else [column.heading]


def _widths(table: Table) -> list[int]:
    return [
        max(map(cell_len, [*_heading(column), *(printable(line.cells[place].text) for line in table.lines)]))
        for place, column in enumerate(table.columns)
    ]


def _narrowed(tables: Sequence[Table], width: int) -> list[Table]:
    """The tables share their columns. Those of text join the names, unless they may be dropped."""
    tables = [table._replace(lines=[_with_text(table, line) for line in table.lines]) for table in tables]
    whole = tables[0]._replace(lines=[line for table in tables for line in table.lines])
    names = sorted(cell_len(line.name) for line in whole.lines) or [0]
    room = width - 1 - max(min(names[len(names) * 3 // 4], width // 3), min(names[-1], _LEAST_NAME), len(whole.subject))
    room -= max((len(line.verdict) + 2 for line in whole.lines if line.verdict), default=0)
    widths = [0 if column.is_text else size + 2 for column, size in zip(whole.columns, _widths(whole), strict=True)]
    kept = [place for place in whole.narrowed(room, widths) if widths[place]]
    return [table.only(kept) for table in tables]


def _with_text(table: Table, line: Line) -> Line:
    texts = [
        cell.text
        for cell, column in zip(line.cells, table.columns, strict=True)
        if column.is_text and not column.rank and cell.text
    ]
    return line._replace(name=f"{line.name} ({', '.join(texts)})") if texts else line


def _table(table: Table, width: int) -> Iterator[Printed]:
    """A name that does not fit stands whole on a line of its own, since it is what `-k` and `--accept` take."""
    if not table.lines:
        return
    widths = _widths(table)
    numbers_width = 1 + sum(widths) + 2 * len(widths)
    room = width - numbers_width - max((len(line.verdict) + 2 for line in table.lines if line.verdict), default=0)
    lengths = [cell_len(printable(line.name)) for line in table.lines]
    fits = room >= min(_LEAST_NAME, max(len(table.subject), *lengths))
    name_width = max([len(table.subject), *(length for length in lengths if length <= room)]) if fits else 0

    def row(name: str, texts: Sequence[str]) -> str:
        columns = (" " * (2 + size - cell_len(text)) + text for text, size in zip(texts, widths, strict=True))
        return f" {name}{' ' * (name_width - cell_len(name))}{''.join(columns)}"

    yield from _paragraph(table.title, width, 1, _BOLD)
    upward = list(itertools.zip_longest(*(_heading(column)[::-1] for column in table.columns), fillvalue="")) or [()]
    for level in reversed(range(len(upward))):
        yield [Segment(row(table.subject if name_width and not level else "", upward[level]).rstrip(), _BOLD)]
    for line in _with_details_once(table.lines):
        name = printable(line.name)
        if (length := cell_len(name)) > name_width:
            yield from ([Segment(f" {part}")] for part in _broken(name, width - 1, r"(?<=[,\[])|(?<=::)|(?= )"))
        text = row(name if length <= name_width else "", [printable(cell.text) for cell in line.cells])
        if line.verdict and cell_len(text) + 2 + len(line.verdict) <= width:
            yield [Segment(f"{text}  "), Segment(line.verdict, _STYLES[line.tone])]
        else:
            yield from ([Segment(part)] for part in chop_cells(text.rstrip(), width))
            yield from _paragraph(line.verdict, width, 5, _STYLES[line.tone])
        for detail in line.details:
            yield from _paragraph(detail, width, 5)
