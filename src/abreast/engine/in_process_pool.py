"""A pool that runs its work in this process, for notebooks."""

import time
from collections.abc import Iterable, Sequence

from abreast.common.errors import OutOfTime
from abreast.engine.pool import WorkerFailed, WorkerPool, WorkerRequest
from abreast.worker import gradients, seeds
from abreast.worker.api import Work
from abreast.worker.case_runner import CaseRunner, Job
from abreast.worker.failures import failure_of
from abreast.worker.protocol import CaptureOutput, CloseCase, ClosedCase, OpenCase, OpenedCase, TimeCalls
from abreast.worker.system import memory


class InProcessPool(WorkerPool):
    """Runs one `Work` in each slot. The slots share their arguments, so each request restores them."""

    def __init__(self, works: Sequence[Work], deadline: float) -> None:
        self._works = works
        self._deadline = deadline
        self._runners: dict[int, CaseRunner] = {}
        self._restore_gradients = list(map(gradients.save_gradients, works))

    def now(self) -> float:
        return time.monotonic()

    def start(self, slots: Sequence[int], files: Iterable[str]) -> None:
        pass

    def restart_if_any_died(self) -> None:
        pass

    def stop(self) -> None:
        pass

    def wait_until_quiet(self, seconds: float) -> bool:
        return True

    def is_short_of_memory(self, size: int, workers: int) -> bool:
        return False

    def _exchange(self, slot: int, request: WorkerRequest, timeout: float) -> object:
        if isinstance(request, CloseCase):
            return ClosedCase()
        assert isinstance(request, OpenCase | TimeCalls | CaptureOutput), "The engine sends no other requests."
        if self.now() > self._deadline:
            raise OutOfTime
        try:
            if isinstance(request, TimeCalls):
                return self._runners[slot].time(request._replace(cpu=None))
            if isinstance(request, CaptureOutput):
                return self._runners[slot].capture_output(request)
            return self._open(slot, request)
        except Exception as error:
            raise WorkerFailed(slot, failure_of(error)._replace(code="error")) from error
        finally:
            self._runners[slot].restore()
            self._restore_gradients[slot]()

    def _open(self, slot: int, request: OpenCase) -> OpenedCase:
        # The caller's own seeds would be lost, so only the calls whose results are compared are seeded.
        set_seed = seeds.seed if request.check else lambda _: None
        self._runners[slot] = CaseRunner(Job(self._works[slot]), set_seed)
        memory_meter = memory.PeakMemoryMeter.if_possible() if request.measure_memory and request.check else None
        return self._runners[slot].open(request, memory_meter)
