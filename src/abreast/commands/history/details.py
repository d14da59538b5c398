"""What `abreast history` adds to a run."""

from typing import Literal, NamedTuple, TypedDict

from abreast.results.facts import FactDifference, short


class TimelinePoint(TypedDict):
    """One side of one saved run."""

    commit: str | None
    uncommitted: bool
    started: str
    file: str


class Trend(TypedDict):
    id: str  # of its row, whose variant is the machine
    machine: str
    metric: str
    unit: str
    moments: list[int]  # places in the timeline
    values: list[float]
    steps: list[int]  # places in `values`


class Change(TypedDict):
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
    commit: str | None  # the likeliest to be the first that was measured after it
    started: str
    good: str | None  # very likely before it
    bad: str | None  # and after it
    differences: list[FactDifference]  # of versions


class History(NamedTuple):
    timeline: list[TimelinePoint]
    trends: list[Trend]
    changes: list[Change]


def when(moment: TimelinePoint | Change) -> str:
    return short(moment["commit"] or "") or moment["started"][:16].replace("T", " ")
