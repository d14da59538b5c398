"""Charts as plain data, which the page and the workbook both draw."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from abreast.reporting.tables import Tone


class Axis(NamedTuple):
    title: str
    logarithmic: bool = False


class Point(NamedTuple):
    x: float
    y: float
    label: str = ""
    text: str = ""  # its figures as people read them
    interval: Sequence[float] | None = None  # of y
    tone: Tone = "plain"


class Series(NamedTuple):
    name: str
    points: list[Point]


class Chart(NamedTuple):
    """A chart. In a `forest` plot of ratios and in `bars`, each point is a labelled row, with the value `y`."""

    kind: Literal["forest", "bars", "lines"]
    title: str
    x: Axis
    y: Axis
    series: list[Series]
    caption: str = ""
