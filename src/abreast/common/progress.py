"""How a running command tells its caller how far it has come."""

from collections.abc import Callable
from typing import NamedTuple


class Progress(NamedTuple):
    case: str
    decided: int
    total: int
    seconds_left: float | None
    counted: str = "cases decided"


ProgressCallback = Callable[[Progress], None]
