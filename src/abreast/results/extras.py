"""What particular commands add to a Run."""

from typing import Any, Literal, TypedDict

from abreast.results.row import Direction

Outcome = Literal[
    "ok",
    "dropped",
    "wrong output",
    "disagrees",
    "error",
    "crash",
    "out of memory",
    "timeout",
    "set-up timeout",
    "skipped",
]


class Loosened(TypedDict):
    case: str  # an id, or the settings table
    setting: str
    base: float | str | None
    head: float | str | None


class Capacity(TypedDict):
    """The highest load that met the SLO twice. Its `id` and load are None if none did."""

    variant: str
    block: str
    id: str | None
    concurrency: int | None
    rate: float | None
    is_limit: bool  # a little more missed; otherwise the client or the search ran out first


class Trial(TypedDict):
    knobs: dict[str, Any]
    outcome: Outcome
    value: float | None  # a quick estimate, good for ranking alone
    reason: str | None


class Searched(TypedDict):
    case: str
    strategy: str
    seed: int
    metric: str
    unit: str
    better: Direction
    resumed: int  # trials from an earlier run
    importance: dict[str, float]
    trials: list[Trial]


class Culprit(TypedDict):
    commit: str | None  # None where there are several suspects
    subject: str
    case: str
    metric: str  # or `outputs`, or `timeout`
    ratio: float | None
    interval: list[float] | None
    good: str  # that it was compared with
    suspects: list[str]
    why_several: Literal["broken", "spread"] | None


class Difference(TypedDict):
    fact: str
    base: str
    head: str


class Moment(TypedDict):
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
    differences: list[Difference]  # of versions


class Noise(TypedDict):
    check: str
    state: str
    remedy: str | None  # where it adds noise


class Shard(TypedDict):
    number: int  # from 1
    of: int
    suite: str  # a digest of what all its shards have in common
    places: dict[str, int]  # of its comparisons, in the whole suite
