"""The order of one pair's visits. Work that a busy neighbour would spoil is fitted into the quiet moments."""

from collections import deque
from collections.abc import Iterable

from abreast.engine.contest import Contest
from abreast.engine.crew import Crew

_PATIENCE = 1.0  # seconds to wait for a neighbour to go
_VAIN_WAITS = 3  # in a row, after which the machine is taken to be always busy


class Agenda:
    def __init__(self, crew: Crew) -> None:
        self._crew = crew
        self._robust: deque[tuple[Contest, int]] = deque()
        self._fragile: deque[tuple[Contest, int]] = deque()
        self._vain_waits = 0

    def __bool__(self) -> bool:
        return bool(self._robust or self._fragile)

    def add(self, contests: Iterable[Contest], visit: int) -> None:
        for contest in contests:
            is_fragile = contest.pace.was_disturbed and not contest.pace.never_quiet
            (self._fragile if is_fragile else self._robust).append((contest, visit))

    def next(self) -> tuple[Contest, int]:
        if not self._fragile:
            return self._robust.popleft()
        if self._robust:
            return (self._fragile if self._crew.await_quiet(0) else self._robust).popleft()
        if self._vain_waits < _VAIN_WAITS:
            self._vain_waits = 0 if self._crew.await_quiet(_PATIENCE) else self._vain_waits + 1
        return self._fragile.popleft()
