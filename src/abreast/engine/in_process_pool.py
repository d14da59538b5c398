"""A pool that runs its work in this process, for notebooks."""

import time
from collections.abc import Iterable, Sequence
from typing import Any

from abreast.common.errors import OutOfTime
from abreast.engine.pool import WorkerFailed
from abreast.worker import gradients, seeds
from abreast.worker.api import Work
from abreast.worker.case_runner import CaseRunner, Job
from abreast.worker.protocol import CloseCase, ClosedCase, OpenCase, TimeCalls
from abreast.worker.suites.case import failure
from abreast.worker.system import memory


class InProcessPool:
    """Slots share their arguments here, so each request leaves them as it found them."""

    def __init__(self, works: Sequence[Work], deadline: float) -> None:
        self._works, self._deadline = works, deadline
        self._open: dict[int, CaseRunner] = {}
        self._restore_gradients = list(map(gradients.keep, works))

    def now(self) -> float:
        return time.monotonic()

    def start(self, slots: Sequence[int], files: Iterable[str]) -> None:
        pass

    def revive(self) -> None:
        pass

    def stop(self) -> None:
        pass

    def await_quiet(self, seconds: float) -> bool:
        return True

    def is_crowded(self, peak: int, others: int) -> bool:
        return False

    def ask(self, slot: int, request: OpenCase | TimeCalls | CloseCase, timeout: float) -> Any:
        if isinstance(request, CloseCase):
            return ClosedCase()
        if self.now() > self._deadline:
            raise OutOfTime
        try:
            if isinstance(request, TimeCalls):
                return self._open[slot].time(request._replace(cpu=None))
            # The caller's own seeds would be lost, so only the calls whose results are compared are seeded.
            self._open[slot] = CaseRunner(Job(self._works[slot]), seeds.seed if request.check else lambda _: None)
            scale = memory.PeakMemoryMeter.if_possible() if request.measure_memory and request.check else None
            return self._open[slot].open(request, scale)
        except Exception as error:
            raise WorkerFailed(slot, failure(error)._replace(code="error")) from error
        finally:
            self._open[slot].restore()
            self._restore_gradients[slot]()
