"""The order of one pair's visits. Work that a busy neighbour would spoil is fitted into the quiet moments."""

from collections import deque
from collections.abc import Iterable

from abreast.engine.comparison import Comparison
from abreast.engine.pool import WorkerPool

_PATIENCE = 1.0  # seconds to wait for a neighbour to go
_VAIN_WAITS = 3  # in a row, after which the machine is taken to be always busy


class VisitQueue:
    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool
        self._robust: deque[tuple[Comparison, int]] = deque()
        self._fragile: deque[tuple[Comparison, int]] = deque()
        self._vain_waits = 0

    def __bool__(self) -> bool:
        return bool(self._robust or self._fragile)

    def add(self, comparisons: Iterable[Comparison], visit: int) -> None:
        for comparison in comparisons:
            is_fragile = comparison.pace.was_disturbed and not comparison.pace.never_quiet
            (self._fragile if is_fragile else self._robust).append((comparison, visit))

    def next(self) -> tuple[Comparison, int]:
        if not self._fragile:
            return self._robust.popleft()
        if self._robust:
            return (self._fragile if self._pool.await_quiet(0) else self._robust).popleft()
        if self._vain_waits < _VAIN_WAITS:
            self._vain_waits = 0 if self._pool.await_quiet(_PATIENCE) else self._vain_waits + 1
        return self._fragile.popleft()
