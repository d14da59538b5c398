"""A report for the terminal. Colour marks findings only."""

import io
import itertools
import re
import textwrap
from collections.abc import Iterator

from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.text import Text

from abreast.render.report import Line, Table, Tone, printable, report
from abreast.results.run import Run

_STYLES: dict[Tone, str] = {"plain": "", "bad": "bold red", "good": "green", "unsure": "yellow"}
_LEAST_NAME = 16


def show(run: Run, console: Console) -> None:
    said = report(run)
    heading = [Text(printable(said.title), "bold"), *_paragraph(said.environment, console.width, 0)]
    prose = [line for text in [said.folded_summary, *said.notes] for line in _paragraph(text, console.width, 1)]
    prose += _paragraph(said.closing, console.width, 1, _STYLES[said.tone])
    blocks = [[line for line in heading if line], list(_table(said.table, console.width)), prose]
    console.print(Text("\n\n").join(Text("\n").join(block) for block in blocks if block), soft_wrap=True)


def as_text(run: Run, width: int = 100) -> str:
    show(run, Console(file=(text := io.StringIO()), width=width, color_system=None, force_jupyter=False))
    return text.getvalue()


def _paragraph(text: str, width: int, indent: int, style: str = "") -> list[Text]:
    lines = textwrap.wrap(printable(text), width - indent, break_long_words=False, break_on_hyphens=False)
    return [Text(" " * indent + line, style) for line in lines]


def _broken(name: str, width: int) -> list[str]:
    lines = [""]
    for piece in re.split(r"(?<=[,\[])|(?<=::)", name):
        if lines[-1] and cell_len(lines[-1] + piece) > width:
            lines.append("")
        lines[-1] += piece
    return [part for line in lines for part in chop_cells(line, width)]


def _with_details_once(lines: list[Line]) -> Iterator[Line]:
    """One cause often fails many cases."""
    for details, group in itertools.groupby(lines, lambda line: line.details):
        *others, last = group
        yield from (line._replace(details=[]) for line in others)
        yield last._replace(details=[f"These {len(others) + 1}: {text}" for text in details]) if others else last


def _table(table: Table, width: int) -> Iterator[Text]:
    """A name that does not fit stands whole on a line of its own, since it is what `-k` and `--accept` take."""
    if not table.lines:
        return
    rows = [table.headings, *(line.cells for line in table.lines)]
    widths = [max(cell_len(printable(cell)) for cell in column) for column in zip(*rows, strict=True)]
    room = width - 1 - sum(widths) - 2 * len(widths) - 2 - max(len(line.verdict) for line in table.lines)
    lengths = [cell_len(printable(line.name)) for line in table.lines]
    name_width = max([4, *(length for length in lengths if length <= room)]) if room >= _LEAST_NAME else 0

    def row(name: str, cells: list[str]) -> str:
        columns = "".join(f"  {printable(cell):>{size}}" for cell, size in zip(cells, widths, strict=True))
        return f" {name}{' ' * (name_width - cell_len(name))}{columns}"

    yield Text(row("case" if name_width else "", table.headings).rstrip(), "bold")
    for line in _with_details_once(table.lines):
        name = printable(line.name)
        if (length := cell_len(name)) > name_width:
            yield from (Text(f" {part}") for part in _broken(name, width - 1))
        text = Text.assemble(
            row(name if length <= name_width else "", line.cells), "  ", (line.verdict, _STYLES[line.tone])
        )
        text.rstrip()
        yield text
        for detail in line.details:
            yield from _paragraph(detail, width, 5)
