"""The order of one pair's visits. Cases that other processes have disturbed are fitted into the quiet moments."""

from collections import deque
from typing import NamedTuple

from abreast.engine import constants
from abreast.engine.comparison import Comparison
from abreast.engine.pool import WorkerPool


class PlannedVisit(NamedTuple):
    comparison: Comparison
    number: int = 1  # among the comparison's visits in this pair

    @property
    def is_first(self) -> bool:
        return self.number == 1


class VisitQueue:
    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool
        self._ordinary: deque[PlannedVisit] = deque()
        self._sensitive: deque[PlannedVisit] = deque()
        self._failed_waits = 0  # in a row

    def __bool__(self) -> bool:
        return bool(self._ordinary or self._sensitive)

    def add(self, visit: PlannedVisit) -> None:
        calibration = visit.comparison.calibration
        if calibration.was_disturbed and not calibration.is_never_quiet:
            self._sensitive.append(visit)
        else:
            self._ordinary.append(visit)

    def pop(self) -> PlannedVisit:
        """Return a sensitive visit if the machine is quiet, or else an ordinary one. With none of those left, wait."""
        if not self._sensitive:
            return self._ordinary.popleft()
        if self._ordinary:
            queue = self._sensitive if self._pool.wait_until_quiet(0) else self._ordinary
            return queue.popleft()
        if self._failed_waits < constants.MAX_FAILED_WAITS:
            is_quiet = self._pool.wait_until_quiet(constants.QUIET_WAIT_SECONDS)
            self._failed_waits = 0 if is_quiet else self._failed_waits + 1
        return self._sensitive.popleft()
