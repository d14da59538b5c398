"""How long to time a case in one pair of processes: past its warm-up, and long enough to meet its slow calls."""

import math
import random
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from abreast.engine.calibration import Calibration, CallStatistics
from abreast.results.row import Use
from abreast.worker.protocol import Block, OpenedCase, TimeCalls
from abreast.worker.timer import UNROLL

Round = Sequence[Block]
"""One block from each variant."""

LOOK_CALLS = 32
"""No verdict is given before one process has made this many calls in a row, time allowing."""

_BATCH_UNDER, _BATCH_SECONDS = 5e-6, 5e-5  # calls too short to time singly, and the length of their samples
_BLOCK_SECONDS = (1.5e-3, 1e-2)
_MAX_SAMPLES = 2000  # in a visit, unless slow calls are so rare that it takes more
_BLOCKED_SECONDS = 0.03
_LIKE = 10  # the factor within which variants make the same calls
_SETTLED = 1.05
_SLOW_CALL = 1.0  # seconds, past which a warm-up call is worth saving


class Span(NamedTuple):
    """Seconds for each variant of a comparison."""

    visit: float  # an ordinary visit
    look: float  # the one long visit that every case gets
    limit: float  # the most that any visit plans for


class Schedule:
    """Plans one visit round by round, from what the rounds so far have shown."""

    def __init__(
        self,
        pace: Calibration,
        span: Span,
        threshold: float,
        slots: Sequence[int],
        opened: Sequence[OpenedCase],
        renews: bool,
        draw: random.Random,
    ) -> None:
        self._pace, self._span, self._slots, self._draw = pace, span, slots, draw
        self._firsts = [variant.first for variant in opened]
        self._batchable = all(variant.batchable for variant in opened)
        self._renewed = renews and any(variant.renewable for variant in opened)
        self._share = min(threshold, 0.02) / 2
        self._looking = not pace.looked.issuperset(slots)
        self._costs = [
            pace.costs.get(slot, max(first.wall, 1e-9)) for slot, first in zip(slots, self._firsts, strict=True)
        ]
        self._stretch = draw.uniform(1, 1.25)
        self._warm = [max((seen.get(slot, 0) for seen in pace.warm_ups[-2:]), default=0) for slot in slots]
        # Start at a random point between two slow calls, or every process would meet the same number of them.
        phase = draw.random()
        tallies = [pace.tallies.get(slot, CallStatistics()) for slot in slots]
        self._skip = [phase * self._period(*variant) for variant in zip(tallies, self._like_costs(), strict=True)]
        self._rounds: list[Round] = []
        self._levels: list[list[float]] = []
        self._review_at = self._start = self._settled = 0
        self._enough = False
        self._taper = 1.0  # shortens the last blocks to what is still lacking

    def requests(self) -> list[TimeCalls]:
        """The next round. Variants of like speed make the same calls, so that their state keeps in step."""
        jitter = self._draw.uniform(0.8, 1.25)  # or blocks might fall in step with the work's own period
        samples = [max(1, round(self._block_samples(cost) * jitter * self._taper)) for cost in self._like_costs()]
        return [TimeCalls(count, self._batch(cost)) for count, cost in zip(samples, self._like_costs(), strict=True)]

    def add(self, blocks: Round) -> None:
        self._rounds.append(blocks)
        self._levels.append([median(block.seconds) for block in blocks])
        recent = [blocks for blocks in self._rounds[-5:] if _is_quiet(blocks)] or self._rounds[-5:]
        if _is_quiet(recent[0]) or not self._pace.costs:
            walls = ([blocks[variant].wall for blocks in recent] for variant in range(len(self._slots)))
            self._costs = [max(sorted(variant)[(len(variant) - 1) // 2], 1e-9) for variant in walls]

    def is_over(self) -> bool:
        count, slowest = len(self._rounds), max(self._costs)
        least = 4 if slowest < 0.02 else 3 if self._looking else 2 if slowest < _SLOW_CALL else 1
        if count < max(least, self._review_at) or (count % 2 and slowest < _SLOW_CALL):
            return False
        self._review_at = count + count // 8
        usable = [place for place in range(count) if self._pace.never_quiet or _is_quiet(self._rounds[place])]
        self._settled = self._first_settled(usable)
        self._start = max([self._settled, *(self._reach(variant, calls) for variant, calls in enumerate(self._skip))])
        kept = [self._rounds[place] for place in usable if place >= self._start]
        planned = self._take_stock(kept, least)
        if self._enough:
            return True
        if self._is_spoilt(planned):  # come back when the neighbour has gone
            self._enough = not self._looking and len(kept) >= max(2, least - 1) and not any(self._skip)
            return True
        if _seconds(self._rounds) > max(4 * planned, self._span.limit):
            self._pace.unsettled = self._enough = True
            self._start = min(self._start, count // 2)
        return self._enough

    def _take_stock(self, kept: Sequence[Round], least: int) -> float:
        """Whether the rounds so far are enough, and how long the next may be. Returns the seconds planned in all."""
        planned = lacking = 0.0
        self._enough = len(kept) >= max(1, least - 1)
        for variant, cost in enumerate(self._like_costs()):
            wanted = self._wanted(variant, cost, kept)
            in_all = wanted + min(1.5 * self._warm[variant], self._span.limit / cost) + self._skip[variant]
            self._enough &= _calls(kept, variant) >= wanted and _calls(self._rounds, variant) >= in_all - 1
            short = max(wanted - _calls(kept, variant), in_all - _calls(self._rounds, variant))
            lacking = max(lacking, short / self._block_samples(cost) / self._batch(cost))
            planned = max(planned, max(in_all, least) * cost, least * _BLOCK_SECONDS[0])
        self._taper = min(1.0, max(0.25, 0.6 * lacking))
        return planned

    def finish(self, fresh: bool) -> list[Use]:
        """What each round is good for. `fresh` marks a case's first visit in these processes."""
        pace = self._pace
        uses: list[Use] = [
            "warmup" if place < self._start else "kept" if self._enough and _is_quiet(blocks) else "disturbed"
            for place, blocks in enumerate(self._rounds)
        ]
        pace.costs |= zip(self._slots, self._costs, strict=True)
        counted = [blocks for blocks, use in zip(self._rounds, uses, strict=True) if use == "kept"]
        if not pace.never_quiet:
            pace.count_visit(self._enough, _seconds(self._rounds))
        else:
            counted = self._rounds[self._start :]
        if not self._enough:
            return uses
        for variant, slot in enumerate(self._slots):
            pace.tallies[slot] = self._tally(variant, counted)
        if fresh:
            warming = self._rounds[: self._settled]
            pace.warm_ups.append({slot: _calls(warming, variant) for variant, slot in enumerate(self._slots)})
        if self._looking:
            pace.looked.update(self._slots)
            variants = enumerate(self._slots) if fresh and not self._start else ()
            pace.warm_from_the_start.update(slot for variant, slot in variants if self._needs_no_warm_up(variant))
        return uses

    def _is_spoilt(self, planned: float) -> bool:
        spoilt = [blocks for blocks in self._rounds if not _is_quiet(blocks) and not self._pace.never_quiet]
        blocked = len(spoilt) >= 4 and not any(map(_is_quiet, self._rounds[-4:]))
        return _seconds(spoilt) > (_BLOCKED_SECONDS if blocked else 2 * planned + 0.01)

    def _needs_no_warm_up(self, variant: int) -> bool:
        steady = [self._firsts[variant].seconds[0], *(level[variant] for level in self._levels)]
        return min(steady) > _SLOW_CALL and max(steady) < 1.03 * min(steady)

    def _like_costs(self) -> list[float]:
        slowest = max(*self._costs, 1e-9)
        return [slowest if cost > slowest / _LIKE else max(cost, 1e-9) for cost in self._costs]

    def _batch(self, cost: float) -> int:
        if cost > (bar := max(self._costs) / _LIKE):
            cost = max(min(other for other in self._costs if other > bar), 1e-9)
        return UNROLL * math.ceil(_BATCH_SECONDS / cost / UNROLL) if self._batchable and cost < _BATCH_UNDER else 1

    def _block_samples(self, cost: float) -> float:
        """Beside a far slower variant, a fast one takes longer turns, so as not to call for more of the slow one's."""
        seconds = (self._span.look if self._looking else self._span.visit) / 8
        seconds = max(min(max(seconds, _BLOCK_SECONDS[0]), _BLOCK_SECONDS[1]), max(self._costs) / 4)
        return min(max(1, seconds / cost / self._batch(cost)), _MAX_SAMPLES / 16)

    def _is_mostly_set_up(self) -> bool:
        """Calls that each follow a dear set-up have no warm-up or period, and looking for one would take minutes."""
        return self._renewed and min(self._costs) > max(0.01, 3 * max(self._levels[-1]))

    def _tally(self, variant: int, rounds: Sequence[Round]) -> CallStatistics:
        if self._is_mostly_set_up():
            return CallStatistics()
        return self._pace.tallies.get(self._slots[variant], CallStatistics()).plus(
            [blocks[variant] for blocks in rounds]
        )

    def _calls_in(self, seconds: float, cost: float) -> float:
        """How many calls a variant gets to make in so long, if the others' turns are as long as the slowest's."""
        return seconds / max(cost, max(self._costs) / self._block_samples(cost) / self._batch(cost))

    def _look_calls(self, cost: float) -> float:
        return max(LOOK_CALLS, min(self._calls_in(self._span.look, cost), _MAX_SAMPLES * self._batch(cost)))

    def _period(self, tally: CallStatistics, cost: float) -> float:
        return tally.period(self._share, horizon=2.5 * self._look_calls(cost))

    def _wanted(self, variant: int, cost: float, kept: Sequence[Round]) -> float:
        """Calls to keep. They are counted, not timed: a clock would tend to run out just after a slow call."""
        tally = self._tally(variant, kept)
        wanted = max(
            min(self._calls_in(self._span.visit, cost), _MAX_SAMPLES / 4 * self._batch(cost)),
            self._look_calls(cost) if self._looking else 0,
            self._period(tally, cost) * (4 if tally.is_weighty else 1.25) * self._stretch,
        )
        return min(wanted, self._calls_in(self._span.limit, cost))

    def _first_settled(self, usable: list[int]) -> int:
        """The first round by which every variant has come down to the level of its last rounds."""
        if len(usable) < 3 or self._is_mostly_set_up():
            return 0
        last = usable[-max(3, len(usable) // 4) :]
        settled = 0
        for variant in range(len(self._slots)):
            bar = _SETTLED * median(self._levels[place][variant] for place in last)
            reached = next(place for place in usable if self._levels[place][variant] <= bar)
            settled = max(settled, 0 if reached == usable[0] else reached)
        return settled

    def _reach(self, variant: int, calls: float) -> int:
        """How many rounds it took the variant to make so many calls."""
        for place, blocks in enumerate(self._rounds):
            if calls < 1:
                return place
            calls -= _calls([blocks], variant)
        return len(self._rounds)


def _is_quiet(blocks: Round) -> bool:
    return not any(block.disturbed for block in blocks)


def _calls(rounds: Sequence[Round], variant: int) -> int:
    return sum(len(blocks[variant].seconds) * blocks[variant].batch for blocks in rounds)


def _seconds(rounds: Sequence[Round]) -> float:
    """Taken by the slowest variant."""
    return sum(max(block.wall * len(block.seconds) * block.batch for block in blocks) for blocks in rounds)
