"""Times trials quickly, well enough to rank them.

Each trial alternates with an anchor, which is an earlier trial whose worker is kept alive. Its times are scaled by
the anchor's, so that a machine that warms up or slows down favours no trial.
"""

import logging
import math
import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

from abreast.engine.pool import WorkerFailed
from abreast.engine.process_pool import ProcessPool
from abreast.worker.protocol import OpenedCase, TimeCalls
from abreast.worker.timer import UNROLL

logger = logging.getLogger(__name__)

_ROUNDS = 9  # The first third is warm-up, which leaves six for the median.
_MIN_ROUNDS = 3  # for a trial that has used up its time
_TRIAL_SECONDS = 1.0
_BLOCK_SECONDS = 0.006  # A block is short, so that the trial and the anchor meet the same state of the machine.
_MIN_BLOCK_SAMPLES = 3
_MAX_BLOCK_SAMPLES = 200  # Faster calls are timed in batches.
_SINGLE_CALL_SECONDS = 0.1  # A longer call makes a block by itself.
_MIN_FIRST_CALL_SECONDS = 1e-4  # One call is a poor estimate, so the first block has at most 60 calls.
_MIN_CALL_SECONDS = 1e-8  # for sizing a block
_MIN_TIME = 1e-12  # Times are divided by each other, so none may be zero.
_DROP_FACTOR = 1.5  # A trial this many times slower than the best cannot owe that to noise.
_STILL_WARMING = 0.8  # A round that takes this share of the one before, or less, shows that warm-up is not over.
_NEW_ANCHOR_SPEEDUP = 2  # A slow anchor wastes time, but each change passes one trial's luck on to all later ones.


class TrialTime(NamedTuple):
    seconds: float  # for one call
    is_dropped: bool


class _TimedWorker:
    """Times blocks of one worker's calls, each sized from the block before."""

    def __init__(self, pool: ProcessPool, slot: int, opened: OpenedCase) -> None:
        self.slot = slot
        self._pool = pool
        self._is_batchable = opened.batchable
        self._call_seconds = max(opened.first.wall, _MIN_FIRST_CALL_SECONDS)

    def time_block(self, cpu: int | None, timeout: float) -> tuple[float, int | None]:
        """Return the mean time of a call, and the core that the block started on."""
        block = self._pool.ask(self.slot, self._request(cpu), timeout)
        self._call_seconds = block.wall
        return max(statistics.fmean(block.seconds), _MIN_TIME), block.cpu

    def _request(self, cpu: int | None) -> TimeCalls:
        if self._call_seconds > _SINGLE_CALL_SECONDS:
            return TimeCalls(1, 1, cpu)
        calls = math.ceil(_BLOCK_SECONDS / max(self._call_seconds, _MIN_CALL_SECONDS))
        if self._is_batchable and calls > _MAX_BLOCK_SAMPLES:
            return TimeCalls(_MIN_BLOCK_SAMPLES, UNROLL * math.ceil(calls / _MIN_BLOCK_SAMPLES / UNROLL), cpu)
        return TimeCalls(min(max(calls, _MIN_BLOCK_SAMPLES), _MAX_BLOCK_SAMPLES), 1, cpu)


class _Anchor(NamedTuple):
    worker: _TimedWorker
    seconds: float  # for one call, when it was a trial itself


class TrialTimer:
    def __init__(self, pool: ProcessPool, may_drop: bool) -> None:
        """With `may_drop`, a trial that is clearly slower than the best is not timed to its end."""
        self._pool = pool
        self._may_drop = may_drop
        self._anchor: _Anchor | None = None
        self._best_rounds: list[float] = []  # All are kept, so that a cold start is compared with a cold start.

    def is_anchor(self, slot: int) -> bool:
        return self._anchor is not None and self._anchor.worker.slot == slot

    def time(self, slot: int, opened: OpenedCase, timeout: float, name: str) -> TrialTime:
        """Time the case that is open in a slot. It may become the anchor. `name` is for the log."""
        worker = _TimedWorker(self._pool, slot, opened)
        rounds: list[float] = []
        deadline = time.monotonic() + _TRIAL_SECONDS
        while len(rounds) < _MIN_ROUNDS or (len(rounds) < _ROUNDS and time.monotonic() < deadline):
            rounds.append(self._time_round(worker, timeout))
            if self._may_drop and self._is_clearly_slower(rounds):
                logger.info(
                    "The trial %s is dropped, because it is steady and was over %g times slower than the best "
                    "in all %d rounds.",
                    name,
                    _DROP_FACTOR,
                    len(rounds),
                )
                return TrialTime(rounds[-1], is_dropped=True)

        seconds = _time_after_warm_up(rounds)
        if not self._best_rounds or seconds < _time_after_warm_up(self._best_rounds):
            self._best_rounds = rounds
        if self._anchor is None or seconds < self._anchor.seconds / _NEW_ANCHOR_SPEEDUP:
            self._release_anchor()
            self._anchor = _Anchor(worker, seconds)
        return TrialTime(seconds, is_dropped=False)

    def _time_round(self, worker: _TimedWorker, timeout: float) -> float:
        """Return the time of a call, corrected by how much the anchor's has changed."""
        seconds, cpu = worker.time_block(None, timeout)
        if self._anchor is None:
            return seconds
        try:
            anchor_seconds, _ = self._anchor.worker.time_block(cpu, timeout)
        except WorkerFailed:  # That is not this trial's fault.
            self._release_anchor()
            return seconds
        return seconds * self._anchor.seconds / anchor_seconds

    def _is_clearly_slower(self, rounds: Sequence[float]) -> bool:
        if not self._best_rounds or len(rounds) < 2 or rounds[-1] <= _STILL_WARMING * rounds[-2]:
            return False
        return all(seconds > _DROP_FACTOR * best for seconds, best in zip(rounds, self._best_rounds, strict=False))

    def _release_anchor(self) -> None:
        if self._anchor:
            self._pool.stop_worker(self._anchor.worker.slot)
            self._anchor = None


def _time_after_warm_up(rounds: Sequence[float]) -> float:
    """Return the median of the rounds after the first third."""
    return statistics.median(rounds[len(rounds) // 3 :])
