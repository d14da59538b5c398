"""A pool with a clock of its own, so that the whole engine can be tested without timing anything."""

import random
from collections import Counter

from abreast.engine import rows
from abreast.engine.comparison import Comparison, Variant
from abreast.engine.engine import Budget, Engine
from abreast.engine.pool import WorkerFailed, WorkerPool
from abreast.worker.protocol import (
    Block,
    CapturedOutputs,
    CaseInfo,
    CloseCase,
    ClosedCase,
    Failure,
    OpenCase,
    OpenedCase,
    Snapshot,
)

BASE, HEAD = 0, 1  # their slots
START_SECONDS = 0.1


class FakePool(WorkerPool):
    """`cost(pool, slot, call)` gives the seconds of a side's nth call since its set-up.

    Opening more than `max_open` cases at once fails for lack of memory.
    """

    def __init__(self, cost, seed=0, is_disturbed=lambda pool: False, max_open=None):
        self.cost = cost
        self.is_disturbed = is_disturbed
        self.max_open = max_open
        self.rng = random.Random(seed)
        self.clock = 0.0
        self.process_bias = {}  # a random number from 0 to 1 for each live process, by slot
        self.calls_since_setup = {}  # for each open case, by slot
        self.total_calls = Counter()  # by case and slot
        self.timed_slots = []  # the slot of each block, in order
        self.case = None  # the id of the last case that was opened

    def now(self):
        return self.clock

    def start(self, slots, files):
        self.clock += START_SECONDS
        self.process_bias = {slot: self.rng.random() for slot in slots} | self.process_bias

    def restart_if_any_died(self):
        pass

    def stop(self):
        self.process_bias = {}
        self.calls_since_setup = {}

    def wait_until_quiet(self, seconds):
        deadline = self.clock + seconds
        while self.is_disturbed(self) and self.clock < deadline:
            self.clock += 0.005
        return not self.is_disturbed(self)

    def is_short_of_memory(self, size, workers):
        return False

    def _exchange(self, slot, request, timeout):
        assert slot in self.process_bias, "no worker was started in this slot"
        if isinstance(request, CloseCase):
            del self.calls_since_setup[slot]
            return ClosedCase()
        if isinstance(request, OpenCase):
            if self.max_open and len(self.calls_since_setup) >= self.max_open:
                raise WorkerFailed(slot, Failure("failed", "MemoryError", "memory"))
            self.calls_since_setup[slot] = 0
            self.case = request.id
            no_output = CapturedOutputs({}, (), Snapshot({"output": None}, False, ()), None, {})
            return OpenedCase(self._block(slot, 1, 1), captured=no_output if request.check else None)
        self.timed_slots.append(slot)
        return self._block(slot, request.samples, request.batch)

    def _block(self, slot, samples, batch):
        seconds = []
        disturbed = False
        for _ in range(samples):
            disturbed |= self.is_disturbed(self)
            batch_seconds = sum(self.cost(self, slot, self.calls_since_setup[slot] + call) for call in range(batch))
            self.calls_since_setup[slot] += batch
            self.total_calls[self.case, slot] += batch
            self.clock += batch_seconds
            seconds.append(batch_seconds / batch)
        return Block(seconds, batch, sum(seconds) / samples, disturbed)


def fake_ab(pool, folder, cases=1, side=HEAD, **budget):
    """Return one side's rows from an A/B test of so many cases, which are named 0, 1 and so on."""
    comparisons = []
    for name in map(str, range(cases)):
        case = CaseInfo(name, name, "file", {}, name)
        variants = [Variant(BASE, case, name, "base", is_base=True), Variant(HEAD, case, name, "head")]
        comparisons.append(Comparison(name, variants, threshold=0.02, timeout=600, runs_same_benchmark=True))
    Engine(comparisons, pool, Budget(**budget), folder, pool.rng).measure(lambda progress: None)
    return [rows.rows(comparison, False, "")[side] for comparison in comparisons]
