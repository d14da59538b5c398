"""A pool with a clock of its own, so that the whole engine can be tested without timing anything."""

import random
from collections import Counter

from abreast.engine import rows
from abreast.engine.comparison import Comparison, Variant
from abreast.engine.engine import Budget, Engine
from abreast.engine.pool import WorkerFailed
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


class FakePool:
    """`cost(pool, slot, call)` gives the seconds of a side's nth call since set-up."""

    def __init__(self, cost, seed=0, is_disturbed=lambda pool: False, fits=None):
        self.cost, self.is_disturbed, self.fits = cost, is_disturbed, fits
        self.draw = random.Random(seed)
        self.clock = 0.0
        self.luck = {}  # a random number for each live process
        self.calls = {}  # for each open case
        self.total_calls = Counter()
        self.order = []
        self.case = None

    def now(self):
        return self.clock

    def start(self, slots, files):
        self.clock += 0.1
        self.luck = {slot: self.draw.random() for slot in slots} | self.luck

    def revive(self):
        pass

    def stop(self):
        self.luck, self.calls = {}, {}

    def await_quiet(self, seconds):
        end = self.clock + seconds
        while self.is_disturbed(self) and self.clock < end:
            self.clock += 0.005
        return not self.is_disturbed(self)

    def is_crowded(self, peak, others):
        return False

    def ask(self, slot, request, timeout):
        assert slot in self.luck, "no worker was started in this slot"
        if isinstance(request, CloseCase):
            del self.calls[slot]
            return ClosedCase()
        if isinstance(request, OpenCase):
            if self.fits and len(self.calls) >= self.fits:
                raise WorkerFailed(slot, Failure("failed", "MemoryError", "memory"))
            self.calls[slot], self.case = 0, request.id
            nothing = CapturedOutputs({}, (), Snapshot({"output": None}, False, ()), None, {})
            return OpenedCase(self._block(slot, 1, 1), captured=nothing if request.check else None)
        self.order.append(slot)
        return self._block(slot, request.samples, request.batch)

    def _block(self, slot, samples, batch):
        seconds, disturbed = [], False
        for _ in range(samples):
            disturbed |= self.is_disturbed(self)
            spent = sum(self.cost(self, slot, self.calls[slot] + call) for call in range(batch))
            self.calls[slot] += batch
            self.total_calls[self.case, slot] += batch
            self.clock += spent
            seconds.append(spent / batch)
        return Block(seconds, batch, sum(seconds) / samples, disturbed)


def race(pool, folder, cases=1, side=1, **budget):
    """One side's rows from an A/B test of so many cases, named 0, 1 and so on."""
    comparisons = []
    for name in map(str, range(cases)):
        case = CaseInfo(name, name, "file", {}, name)
        comparisons.append(
            Comparison(
                name, [Variant(0, case, name, "base", optional=True), Variant(1, case, name, "head")], 0.02, 600, True
            )
        )
    Engine(comparisons, pool, Budget(**budget), folder, pool.draw).measure(lambda progress: None)
    return [rows.rows(comparison, False, "")[side] for comparison in comparisons]
