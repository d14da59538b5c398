"""What `abreast history` adds to a run."""

from typing import Literal, NamedTuple, TypedDict

from abreast.results.facts import FactDifference, short_revision


class TimelinePoint(TypedDict):
    """One side of one saved run."""

    commit: str | None
    uncommitted: bool
    started: str
    file: str


class Trend(TypedDict):
    """The values of one metric of one case on one machine."""

    id: str  # of its row, whose variant is the machine
    machine: str
    metric: str
    unit: str
    moments: list[int]  # positions in the timeline
    values: list[float]
    steps: list[int]  # positions in `values`


class Change(TypedDict):
    """A step in a trend."""

    id: str
    case: str
    machine: str
    metric: str
    unit: str
    before: float
    after: float
    ratio: float
    interval: list[float]
    verdict: Literal["worse", "better"]
    commit: str | None  # the first measured commit that most likely has the step
    started: str
    good: str | None  # a commit that is very likely before the step
    bad: str | None  # a commit that is very likely after the step
    differences: list[FactDifference]  # the versions that differ between `good` and `bad`


class History(NamedTuple):
    timeline: list[TimelinePoint]
    trends: list[Trend]
    changes: list[Change]


def commit_or_date(point: TimelinePoint | Change) -> str:
    """Return the short commit, or else the start to the minute, such as `2026-01-31 09:30`."""
    return short_revision(point["commit"] or "") or point["started"][: len("2026-01-31T09:30")].replace("T", " ")


def date_of(point: TimelinePoint) -> str:
    return point["started"][: len("2026-01-31")]
