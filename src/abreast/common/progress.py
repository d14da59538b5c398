"""How a running command tells its caller how far it has come."""

from collections.abc import Callable
from typing import NamedTuple


class Progress(NamedTuple):
    """What a `progress=` callback receives. A `total` of 0 announces a stage, such as a build, that has no count."""

    case: str  # the case or the stage that is running
    done: int  # how many of `total` are finished
    total: int
    seconds_left: float | None
    count_label: str = "cases decided"  # the words that follow "3 of 10"


ProgressCallback = Callable[[Progress], None]
