"""What `abreast tune` adds to a run."""

from typing import Any, Literal, NotRequired, TypedDict

from abreast.results.metrics import Direction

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


class Trial(TypedDict):
    """One configuration that a search tried, and what became of it."""

    knobs: dict[str, Any]
    outcome: Outcome
    value: float | None  # a quick estimate, good for ranking alone
    reason: str | None
    timeout: NotRequired[float]  # the limit in seconds, on a trial that ran into it


class SearchSummary(TypedDict):
    case: str
    strategy: str
    seed: int
    metric: str
    unit: str
    better: Direction
    resumed: int  # trials from an earlier run
    importance: dict[str, float]
    trials: list[Trial]
