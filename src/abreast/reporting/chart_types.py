"""Charts as plain data, which the page and the workbook both draw."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from abreast.reporting.tables import Tone

PALETTE_SIZE = 8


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
    verdict: str = ""  # its entry in the legend of a forest plot


class Series(NamedTuple):
    name: str
    points: list[Point]


class Level(NamedTuple):
    """A horizontal line, such as the limit of an SLO."""

    label: str
    y: float


class Chart(NamedTuple):
    """A chart.

    In a `forest` plot of ratios and in `bars`, each point is a labelled row, with the value `y`. In `lines`, a point
    that has a label is marked. In a `scatter` plot, colours come from the points' tones, and a rejected point, whose
    tone is `bad` or `unsure`, is a cross.
    """

    kind: Literal["forest", "bars", "lines", "scatter"]
    title: str
    x: Axis
    y: Axis
    series: list[Series]
    caption: str = ""
    levels: Sequence[Level] = ()
    band: Sequence[float] | None = None  # a range of x that the page shades


class View(NamedTuple):
    """The charts of one line of a table. The page shows one view at a time."""

    name: str
    charts: list[Chart]


def series_colours(names_by_chart: Iterable[Iterable[str]]) -> dict[str, int]:
    """Give each series a place in the palette that it keeps in every chart, and that its neighbours do not have."""
    neighbours: dict[str, set[str]] = {}
    for names in dict.fromkeys(map(tuple, names_by_chart)):
        for name in names:
            neighbours.setdefault(name, set()).update(names)
    colours: dict[str, int] = {}
    uses: Counter[int] = Counter()
    for name, others in neighbours.items():
        taken = {colours.get(other) for other in others}
        _, _, colours[name] = min((place in taken, uses[place], place) for place in range(PALETTE_SIZE))
        uses[colours[name]] += 1
    return colours


def line_names(charts: Iterable[Chart]) -> list[list[str]]:
    """Return the names of the series in each chart that takes its colours from the palette."""
    return [[series.name for series in chart.series] for chart in charts if chart.kind == "lines"]
