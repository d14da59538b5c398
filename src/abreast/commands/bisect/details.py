"""What `abreast bisect` adds to a run."""

from typing import Literal, TypedDict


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
