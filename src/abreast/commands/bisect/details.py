"""What `abreast bisect` adds to a run."""

from typing import Literal, TypedDict


class Culprit(TypedDict):
    """The commit, or the range of commits, that changed one metric of one case."""

    commit: str | None  # None where there are several suspects
    subject: str
    case: str
    metric: str  # or `outputs`, or `timeout`
    ratio: float | None
    interval: list[float] | None
    good: str  # the commit that it was compared with
    suspects: list[str]
    why_several: Literal["broken", "spread"] | None
