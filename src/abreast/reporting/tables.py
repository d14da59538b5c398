"""Tables that any format can write: each cell has its text and, for sheets and sorting, its number."""

import re
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Literal, NamedTuple

from abreast.reporting import numbers
from abreast.results.row import Metric, figure

Tone = Literal["plain", "bad", "good", "unsure"]
TONES: tuple[Tone, ...] = ("bad", "good", "unsure", "plain")
"""In the order in which they are told."""

RATIO = "ratio"
THIN = "~"
SHARE = "share"
_PAGE_COLUMNS = 12
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


class Cell(NamedTuple):
    text: str = ""
    value: float | None = None
    unit: str = ""  # a metric's, RATIO or SHARE; empty where the column names it
    interval: Sequence[float] | None = None
    digits: int = 3
    is_thin: bool = False  # too few requests are behind it


class Column(NamedTuple):
    heading: str
    unit: str = ""  # of all its cells, which then show bare numbers
    rank: int = 0  # where room is short the highest goes first, and 0 never
    is_text: bool = False

    @property
    def label(self) -> str:
        return f"{self.heading} ({self.unit})" if self.unit else self.heading


class Line(NamedTuple):
    name: str
    cells: Sequence[Cell]
    verdict: str = ""
    tone: Tone = "plain"
    details: Sequence[str] = ()
    number: float | None = None  # that the name stands for
    parent: str = ""  # the case, where the name is that of one of its further metrics

    @property
    def whole_name(self) -> str:
        return f"{self.parent}: {self.name.strip()}" if self.parent else self.name


class Table(NamedTuple):
    columns: Sequence[Column] = ()
    lines: Sequence[Line] = ()
    title: str = ""
    subject: str = "case"  # heads the names

    @property
    def has_verdicts(self) -> bool:
        return any(line.verdict or line.details for line in self.lines)

    def only(self, places: Sequence[int]) -> Table:
        lines = [line._replace(cells=[line.cells[place] for place in places]) for line in self.lines]
        return self._replace(columns=[self.columns[place] for place in places], lines=lines)

    def split(self, counts: Mapping[str, int]) -> list[Table]:
        """Tables of so many lines each, by their titles."""
        rest = iter(self.lines)
        return [self._replace(title=title, lines=list(islice(rest, count))) for title, count in counts.items()]

    def narrowed(self, room: int, widths: Sequence[int] | None = None) -> list[int]:
        """The places of the columns that stay when those that matter least go until the rest fit."""
        kept = dict(enumerate(widths or [1] * len(self.columns)))
        for rank in sorted({column.rank for column in self.columns} - {0}, reverse=True):
            if sum(kept.values()) > room:
                kept = {place: size for place, size in kept.items() if self.columns[place].rank != rank}
        return list(kept)

    def for_a_page(self) -> Table:
        return self.only(self.narrowed(_PAGE_COLUMNS)) if len(self.columns) > _PAGE_COLUMNS else self

    def trimmed(self) -> Table:
        """Without its empty columns."""
        return self.only([n for n in range(len(self.columns)) if any(line.cells[n].text for line in self.lines)])


def printable(text: str) -> str:
    """Control characters in a user's text would steer the terminal, or break a table's row."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def statistic(metric: Metric | None, name: str | None = None, in_unit: str = "") -> Cell:
    """The metric's figure, or the statistic named. `in_unit` is the column's, if it has one."""
    value = metric and (metric.get(name) if name else figure(metric))
    if metric is None or not isinstance(value, (int, float)):
        return Cell()
    if not in_unit:
        digits = 2 if name == "stdev" else numbers.supported_digits(metric)
        return Cell(numbers.quantity(value, metric["unit"], digits), value, metric["unit"], None, digits)
    value *= 1e3 if (metric["unit"], in_unit) == ("s", "ms") else 1
    is_thin = name in metric.get("thin", ())
    if abs(value) >= 1000 or (metric["unit"] in ("requests", "tokens") and float(value).is_integer()):
        return Cell(f"{THIN * is_thin}{value:,.0f}", value, digits=0, is_thin=is_thin)
    return Cell(THIN * is_thin + numbers.significant(value), value, is_thin=is_thin)


def change(ratio: float | None, interval: Sequence[float] | None) -> Cell:
    return Cell() if ratio is None else Cell(numbers.change(ratio, interval), ratio, RATIO, interval)
