"""Tables that any format can write: each cell has its text and, for sheets and sorting, its number."""

import re
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Literal, NamedTuple

from abreast.reporting import numbers
from abreast.results.row import Metric, main_value

Tone = Literal["plain", "bad", "good", "unsure"]
TONES: tuple[Tone, ...] = ("bad", "good", "unsure", "plain")
"""From the most urgent to the least, which is their order in a report."""

RATIO = "ratio"
FEW_SAMPLES_MARK = "~"  # marks a percentile that rests on too few requests
SHARE = "share"
_PAGE_COLUMNS = 12
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


class Cell(NamedTuple):
    text: str = ""
    value: float | None = None
    unit: str = ""  # a metric's, RATIO or SHARE; empty where the column names it
    interval: Sequence[float] | None = None
    digits: int = 3
    has_few_samples: bool = False  # it rests on too few requests


class Column(NamedTuple):
    heading: str
    unit: str = ""  # of all its cells, which then show bare numbers
    rank: int = 0  # In a narrow space, the columns of the highest rank are dropped first. Rank 0 always stays.
    is_text: bool = False

    @property
    def label(self) -> str:
        return f"{self.heading} ({self.unit})" if self.unit else self.heading


class Line(NamedTuple):
    name: str
    cells: Sequence[Cell]
    verdict: str = ""  # in capitals for a fault, such as FAILED or OUTPUT DIFFERS
    tone: Tone = "plain"
    details: Sequence[str] = ()
    number: float | None = None  # the name as a number, such as a concurrency, for sorting and for sheets
    parent: str = ""  # the case, where the name is that of one of its further metrics
    view: str = ""  # the name of the samples or the charts that the page shows when the line is clicked

    @property
    def is_fault(self) -> bool:
        return self.verdict.isupper()

    @property
    def full_name(self) -> str:
        """The name together with its parent's, for use outside its table."""
        return f"{self.parent}: {self.name.strip()}" if self.parent else self.name


class Table(NamedTuple):
    columns: Sequence[Column] = ()
    lines: Sequence[Line] = ()
    title: str = ""
    subject: str = "case"  # the heading of the column of names

    @property
    def has_verdicts(self) -> bool:
        return any(line.verdict or line.details for line in self.lines)

    def select_columns(self, indices: Sequence[int]) -> Table:
        """Return the table with only the columns at these indices."""
        lines = [line._replace(cells=[line.cells[index] for index in indices]) for line in self.lines]
        return self._replace(columns=[self.columns[index] for index in indices], lines=lines)

    def split(self, counts: Mapping[str, int]) -> list[Table]:
        """Split the table into several. `counts` gives the title of each one, and its number of lines."""
        rest = iter(self.lines)
        return [self._replace(title=title, lines=list(islice(rest, count))) for title, count in counts.items()]

    def columns_that_fit(self, room: int, widths: Sequence[int] | None = None) -> list[int]:
        """Return the indices of the columns that stay after dropping the least important until the rest fit."""
        kept = dict(enumerate(widths or [1] * len(self.columns)))
        for rank in sorted({column.rank for column in self.columns} - {0}, reverse=True):
            if sum(kept.values()) > room:
                kept = {index: size for index, size in kept.items() if self.columns[index].rank != rank}
        return list(kept)

    def fit_to_page(self) -> Table:
        """Return the table with no more columns than a page can show, as far as their ranks allow."""
        return self.select_columns(self.columns_that_fit(_PAGE_COLUMNS)) if len(self.columns) > _PAGE_COLUMNS else self

    def without_empty_columns(self) -> Table:
        """Return the table without its empty columns."""
        return self.select_columns(
            [index for index in range(len(self.columns)) if any(line.cells[index].text for line in self.lines)]
        )


def printable(text: str) -> str:
    """Escape the control characters in a user's text, which could control the terminal or break a table."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def statistic(metric: Metric | None, name: str | None = None, in_unit: str = "") -> Cell:
    """Return the cell for the named statistic of a metric, or else for its main number.

    `in_unit` is the unit in the column's heading, if it has one. The cell then shows a bare number.
    """
    if not metric:
        return Cell()
    value = metric.get(name) if name else main_value(metric)
    if not isinstance(value, (int, float)):
        return Cell()
    if not in_unit:
        digits = 2 if name == "stdev" else numbers.supported_digits(metric)
        return Cell(numbers.quantity(value, metric["unit"], digits), value, metric["unit"], None, digits)
    if metric["unit"] == "s" and in_unit == "ms":
        value *= 1e3
    is_thin = name in metric.get("thin", ())
    mark = FEW_SAMPLES_MARK if is_thin else ""
    if abs(value) >= 1000 or (metric["unit"] in ("requests", "tokens") and float(value).is_integer()):
        return Cell(f"{mark}{value:,.0f}", value, digits=0, has_few_samples=is_thin)
    return Cell(mark + numbers.significant(value), value, has_few_samples=is_thin)


def with_full_digits(lines: Sequence[Line]) -> list[Line]:
    """Return lines that were compared with three digits in each figure, so that the figures agree with their change.

    What makes a single figure uncertain hits both sides alike, so the change is known better than either figure.
    """
    if not any(cell.unit == RATIO for line in lines for cell in line.cells):
        return list(lines)

    def full(cell: Cell) -> Cell:
        if cell.digits != 2 or cell.value is None or cell.text != numbers.quantity(cell.value, cell.unit, 2):
            return cell
        return cell._replace(text=numbers.quantity(cell.value, cell.unit), digits=3)

    return [line._replace(cells=[full(cell) for cell in line.cells]) for line in lines]


def change(ratio: float | None, interval: Sequence[float] | None) -> Cell:
    return Cell() if ratio is None else Cell(numbers.change(ratio, interval), ratio, RATIO, interval)
