"""Decides how long to time a case in one visit: past its warm-up, and long enough to meet its occasional slow calls.

Variants are identified here by their index in the visit.
"""

import math
import random
from collections.abc import Sequence
from enum import Enum
from statistics import median, median_low
from typing import NamedTuple

from abreast.engine import constants
from abreast.engine.calibration import Calibration, CallStatistics
from abreast.results.row import Use
from abreast.worker.protocol import Block, OpenedCase, TimeCalls
from abreast.worker.timer import UNROLL

Round = Sequence[Block]
"""One block from each variant."""


class VisitLengths(NamedTuple):
    """The seconds for which each variant of a comparison is timed."""

    ordinary: float
    long: float  # the one long visit that every case gets
    limit: float  # the most that any visit plans for


class StopReason(Enum):
    """Why a visit's timing ended. The values are for the log."""

    COMPLETE = "it has enough calls after warm-up"
    CUT_SHORT = "other processes disturbed it, though enough rounds were quiet"
    DISTURBED = "other processes disturbed too many rounds"
    UNSETTLED = "it ran out of time before its times had settled"


class _CallCount(NamedTuple):
    has_enough_calls: bool
    missing_blocks: float  # for the variant that lacks the most
    planned_seconds: float  # for the whole visit


def minimum_rounds(call_seconds: float, is_long_visit: bool) -> int:
    """Return how many rounds a visit needs. Slow calls get fewer, because each already averages out short noise."""
    if call_seconds < constants.FAST_CALL_SECONDS:
        return 4  # two full A B B A cycles
    if is_long_visit:
        return 3  # the fewest from which the end of warm-up can be told
    if call_seconds < constants.SLOW_CALL_SECONDS:
        return 2  # one A B B A cycle
    return 1


class Schedule:
    """Plans one visit round by round, from what the rounds so far have shown.

    Until `stop_reason` is set, time the blocks of `next_requests` and pass them to `add_round`. Then call `finish`.
    """

    def __init__(
        self,
        calibration: Calibration,
        lengths: VisitLengths,
        threshold: float,
        slots: Sequence[int],
        opened: Sequence[OpenedCase],
        repeats_setups: bool,
        rng: random.Random,
    ) -> None:
        self.stop_reason: StopReason | None = None
        self.is_long_visit = not calibration.had_long_visit.issuperset(slots)
        self._calibration = calibration
        self._lengths = lengths
        self._slots = slots
        self._rng = rng
        self._first_calls = [case.first for case in opened]
        self._is_batchable = all(case.batchable for case in opened)
        self._repeats_setups = repeats_setups and any(case.repeats_setup for case in opened)
        self._ignored_slow_share = min(threshold / 2, constants.MAX_IGNORED_SLOW_SHARE)
        self._call_seconds = [
            calibration.call_seconds.get(slot, max(first_call.wall, constants.MIN_CALL_SECONDS))
            for slot, first_call in zip(slots, self._first_calls, strict=True)
        ]
        recent_warm_ups = calibration.warm_up_calls[-constants.RECENT_WARM_UPS :]
        self._earlier_warm_up_calls = [
            max((calls.get(slot, 0) for calls in recent_warm_ups), default=0) for slot in slots
        ]
        self._period_jitter = rng.uniform(*constants.PERIOD_JITTER)
        # Start at a random point between two slow calls, or every process would meet the same number of them.
        phase = rng.random()
        self._skipped_calls = [
            phase * self._slow_call_period(calibration.call_statistics.get(slot, CallStatistics()), seconds)
            for slot, seconds in zip(slots, self._planning_seconds(), strict=True)
        ]
        self._rounds: list[Round] = []
        self._round_medians: list[list[float]] = []  # by round, then by variant
        self._next_review = 0  # a number of rounds
        self._first_settled_round = 0
        self._first_kept_round = 0  # later than the first settled one where calls are skipped
        self._block_scale = 1.0  # shortens the last blocks to the calls that are still missing

    def next_requests(self) -> list[TimeCalls]:
        """Return each variant's request for the next round."""
        jitter = self._rng.uniform(*constants.BLOCK_JITTER)
        requests = []
        for seconds in self._planning_seconds():
            samples = round(self._samples_per_block(seconds) * jitter * self._block_scale)
            requests.append(TimeCalls(max(1, samples), self._calls_per_sample(seconds)))
        return requests

    def add_round(self, blocks: Round) -> None:
        """Take in a round that has been timed, and set `stop_reason` if the visit should end."""
        self._rounds.append(blocks)
        self._round_medians.append([median(block.seconds) for block in blocks])
        self._update_call_seconds()
        if self._is_review_due():
            self._next_review = len(self._rounds) + len(self._rounds) // constants.REVIEW_SPACING
            self.stop_reason = self._review()

    def finish(self, is_first_visit: bool) -> list[Use]:
        """Update the calibration, and return the use of each round. `is_first_visit` is within this pair."""
        calibration = self._calibration
        is_usable = self.stop_reason is not StopReason.DISTURBED
        uses: list[Use] = ["warmup"] * self._first_kept_round
        after_warm_up = self._rounds[self._first_kept_round :]
        uses.extend("kept" if is_usable and _is_quiet(blocks) else "disturbed" for blocks in after_warm_up)

        calibration.call_seconds.update(zip(self._slots, self._call_seconds, strict=True))
        if self.stop_reason is StopReason.UNSETTLED:
            calibration.is_unsettled = True
        if calibration.is_never_quiet:
            counted_rounds = after_warm_up
        else:
            counted_rounds = [blocks for blocks, use in zip(self._rounds, uses, strict=True) if use == "kept"]
            calibration.count_visit(is_usable, _seconds_of(self._rounds))
        if is_usable:
            self._calibrate(counted_rounds, is_first_visit)
        return uses

    def describe_warm_up(self) -> str:
        """Return why warm-up ended where it did, for the log."""
        rounds = f"warm-up was the first call and {self._first_kept_round} of {len(self._rounds)} rounds"
        if self.stop_reason is StopReason.UNSETTLED:
            return f"{rounds}, because it may take at most half of them"
        if self._first_kept_round > self._first_settled_round:
            return f"{rounds}, so as to start at a random point between two slow calls"
        if self._is_mostly_setup():
            return f"{rounds}, because each call follows a new set-up"
        if len(self._counted_round_numbers()) < constants.MIN_SETTLED_ROUNDS:
            return f"{rounds}, because there were too few quiet rounds to show a trend"
        return f"{rounds}, because times were then within {constants.SETTLED_FACTOR - 1:.0%} of the last rounds"

    def _calibrate(self, counted_rounds: Sequence[Round], is_first_visit: bool) -> None:
        """Keep what this visit has shown about slow calls and warm-up, for later visits."""
        calibration = self._calibration
        for index, slot in enumerate(self._slots):
            calibration.call_statistics[slot] = self._call_statistics(index, counted_rounds)
        if is_first_visit:
            warm_up = self._rounds[: self._first_settled_round]
            calibration.warm_up_calls.append(
                {slot: _calls_of(warm_up, index) for index, slot in enumerate(self._slots)}
            )
        if self.is_long_visit:
            calibration.had_long_visit.update(self._slots)
            if is_first_visit and self._first_kept_round == 0:
                calibration.needs_no_warm_up.update(
                    slot for index, slot in enumerate(self._slots) if self._is_slow_and_steady(index)
                )

    def _update_call_seconds(self) -> None:
        """Estimate each variant's time for a call from the recent quiet rounds, or from any if there is no estimate."""
        recent_rounds = self._rounds[-constants.RECENT_ROUNDS :]
        quiet_rounds = [blocks for blocks in recent_rounds if _is_quiet(blocks)]
        if quiet_rounds or not self._calibration.call_seconds:
            rounds = quiet_rounds or recent_rounds
            self._call_seconds = [
                max(median_low(blocks[index].wall for blocks in rounds), constants.MIN_CALL_SECONDS)
                for index in range(len(self._slots))
            ]

    # When to stop.

    @property
    def _minimum_rounds(self) -> int:
        return minimum_rounds(max(self._call_seconds), self.is_long_visit)

    def _is_review_due(self) -> bool:
        count = len(self._rounds)
        if count < max(self._minimum_rounds, self._next_review):
            return False
        # An even number of rounds completes an A B B A cycle. Only slow calls are worth stopping halfway.
        return count % 2 == 0 or max(self._call_seconds) >= constants.SLOW_CALL_SECONDS

    def _review(self) -> StopReason | None:
        """Find where warm-up ended, and return why the visit should stop, or None if it should go on."""
        kept_rounds = self._discard_warm_up()
        count = self._count_calls(kept_rounds)
        rounds_to_keep = self._minimum_rounds - 1  # One of the minimum may be lost to warm-up or a disturbance.
        if count.has_enough_calls and len(kept_rounds) >= max(1, rounds_to_keep):
            return StopReason.COMPLETE

        if self._is_too_disturbed(count.planned_seconds):
            # A visit that must meet slow calls is of no use unless it is whole.
            must_be_whole = self.is_long_visit or any(self._skipped_calls)
            if not must_be_whole and len(kept_rounds) >= max(2, rounds_to_keep):
                return StopReason.CUT_SHORT
            return StopReason.DISTURBED

        if _seconds_of(self._rounds) > max(constants.OVERRUN_FACTOR * count.planned_seconds, self._lengths.limit):
            self._first_kept_round = min(self._first_kept_round, len(self._rounds) // 2)
            return StopReason.UNSETTLED

        scale = constants.LAST_BLOCKS_SHARE * count.missing_blocks
        self._block_scale = min(1.0, max(constants.MIN_BLOCK_SCALE, scale))
        return None

    def _count_calls(self, kept_rounds: Sequence[Round]) -> _CallCount:
        """Compare each variant's calls with the number that it should keep, and the number it should make in all."""
        has_enough_calls = True
        missing_blocks = 0.0
        planned_seconds = self._minimum_rounds * constants.MIN_BLOCK_SECONDS
        for index, seconds in enumerate(self._planning_seconds()):
            calls_to_keep = self._calls_to_keep(index, seconds, kept_rounds)
            warm_up_calls = constants.WARM_UP_MARGIN * self._earlier_warm_up_calls[index]
            warm_up_calls = min(warm_up_calls, self._lengths.limit / seconds)
            calls_to_make = calls_to_keep + warm_up_calls + self._skipped_calls[index]
            calls_kept = _calls_of(kept_rounds, index)
            calls_made = _calls_of(self._rounds, index)
            if calls_kept < calls_to_keep or calls_made < calls_to_make - 1:  # The first call precedes the rounds.
                has_enough_calls = False
            missing_calls = max(calls_to_keep - calls_kept, calls_to_make - calls_made)
            missing_blocks = max(
                missing_blocks, missing_calls / self._samples_per_block(seconds) / self._calls_per_sample(seconds)
            )
            planned_seconds = max(planned_seconds, max(calls_to_make, self._minimum_rounds) * seconds)
        return _CallCount(has_enough_calls, missing_blocks, planned_seconds)

    def _calls_to_keep(self, index: int, call_seconds: float, kept_rounds: Sequence[Round]) -> float:
        """Return how many calls to keep. They are counted, because a clock would tend to run out after a slow call."""
        calls = min(
            self._calls_within(self._lengths.ordinary, call_seconds),
            constants.MAX_ORDINARY_SAMPLES * self._calls_per_sample(call_seconds),
        )
        if self.is_long_visit:
            calls = max(calls, self._long_visit_calls(call_seconds))
        statistics = self._call_statistics(index, kept_rounds)
        periods = constants.HEAVY_PERIODS_PER_VISIT if statistics.has_heavy_slow_calls else constants.PERIODS_PER_VISIT
        calls = max(calls, self._slow_call_period(statistics, call_seconds) * periods * self._period_jitter)
        return min(calls, self._calls_within(self._lengths.limit, call_seconds))

    def _is_too_disturbed(self, planned_seconds: float) -> bool:
        """Return whether other processes have cost so much time that it is better to come back later."""
        if self._calibration.is_never_quiet:
            return False
        disturbed_rounds = [blocks for blocks in self._rounds if not _is_quiet(blocks)]
        last_rounds = self._rounds[-constants.BLOCKED_ROUNDS :]
        if len(last_rounds) == constants.BLOCKED_ROUNDS and not any(map(_is_quiet, last_rounds)):
            allowance = constants.BLOCKED_SECONDS
        else:
            allowance = constants.DISTURBED_PER_PLANNED * planned_seconds + constants.DISTURBED_GRACE_SECONDS
        return _seconds_of(disturbed_rounds) > allowance

    # Warm-up.

    def _counted_round_numbers(self) -> list[int]:
        is_never_quiet = self._calibration.is_never_quiet
        return [number for number, blocks in enumerate(self._rounds) if is_never_quiet or _is_quiet(blocks)]

    def _discard_warm_up(self) -> list[Round]:
        """Set the first round to keep, and return the rounds from there on that count."""
        numbers = self._counted_round_numbers()
        self._first_settled_round = self._find_first_settled_round(numbers)
        skipped_rounds = max(self._rounds_for(index, calls) for index, calls in enumerate(self._skipped_calls))
        self._first_kept_round = max(self._first_settled_round, skipped_rounds)
        return [self._rounds[number] for number in numbers if number >= self._first_kept_round]

    def _find_first_settled_round(self, numbers: list[int]) -> int:
        """Return the first of these rounds by which every variant has come down to the level of its last rounds."""
        if len(numbers) < constants.MIN_SETTLED_ROUNDS or self._is_mostly_setup():
            return 0
        last_numbers = numbers[-max(constants.MIN_SETTLED_ROUNDS, len(numbers) // constants.SETTLED_ROUNDS_DIVISOR) :]
        first_settled = 0
        for index in range(len(self._slots)):
            level = constants.SETTLED_FACTOR * median(self._round_medians[number][index] for number in last_numbers)
            reached = next(number for number in numbers if self._round_medians[number][index] <= level)
            if reached != numbers[0]:
                first_settled = max(first_settled, reached)
        return first_settled

    def _rounds_for(self, index: int, calls: float) -> int:
        """Return how many rounds it took a variant to make so many calls."""
        for number, blocks in enumerate(self._rounds):
            if calls < 1:
                return number
            calls -= _calls_of([blocks], index)
        return len(self._rounds)

    def _is_slow_and_steady(self, index: int) -> bool:
        times = [self._first_calls[index].seconds[0], *(medians[index] for medians in self._round_medians)]
        return min(times) > constants.SLOW_CALL_SECONDS and max(times) < constants.NO_WARM_UP_SPREAD * min(times)

    def _is_mostly_setup(self) -> bool:
        """Return whether each call follows a costly set-up. Such calls have no warm-up and no period."""
        if not self._repeats_setups:
            return False
        timed_seconds = max(self._round_medians[-1])
        limit = max(constants.DOMINANT_SETUP_SECONDS, constants.DOMINANT_SETUP_FACTOR * timed_seconds)
        return min(self._call_seconds) > limit

    # Occasional slow calls.

    def _call_statistics(self, index: int, rounds: Sequence[Round]) -> CallStatistics:
        """Return a variant's statistics from earlier visits, with these rounds added."""
        if self._is_mostly_setup():
            return CallStatistics()
        earlier = self._calibration.call_statistics.get(self._slots[index], CallStatistics())
        return earlier.plus([blocks[index] for blocks in rounds])

    def _slow_call_period(self, statistics: CallStatistics, call_seconds: float) -> float:
        horizon = constants.STALL_HORIZON * self._long_visit_calls(call_seconds)
        return statistics.period(self._ignored_slow_share, horizon)

    def _long_visit_calls(self, call_seconds: float) -> float:
        most_calls = constants.MAX_SAMPLES * self._calls_per_sample(call_seconds)
        return max(constants.LONG_VISIT_CALLS, min(self._calls_within(self._lengths.long, call_seconds), most_calls))

    # The size of a block.

    def _planning_seconds(self) -> list[float]:
        """Return each variant's time for a call. Those of similar speed get the slowest's, to make the same calls."""
        slowest = max(self._call_seconds)
        similar = slowest / constants.SIMILAR_SPEED_FACTOR
        return [slowest if seconds > similar else seconds for seconds in self._call_seconds]

    def _calls_per_sample(self, call_seconds: float) -> int:
        """Return the size of a batch. Variants of similar speed all get the size that the fastest of them needs."""
        similar = max(self._call_seconds) / constants.SIMILAR_SPEED_FACTOR
        if call_seconds > similar:
            call_seconds = min(seconds for seconds in self._call_seconds if seconds > similar)
        if not self._is_batchable or call_seconds >= constants.BATCH_BELOW_SECONDS:
            return 1
        return UNROLL * math.ceil(constants.BATCH_SECONDS / call_seconds / UNROLL)

    def _samples_per_block(self, call_seconds: float) -> float:
        visit_seconds = self._lengths.long if self.is_long_visit else self._lengths.ordinary
        seconds = visit_seconds / constants.BLOCKS_PER_VISIT
        seconds = min(max(seconds, constants.MIN_BLOCK_SECONDS), constants.MAX_BLOCK_SECONDS)
        seconds = max(seconds, constants.MIN_BLOCK_SHARE * max(self._call_seconds))
        samples = seconds / call_seconds / self._calls_per_sample(call_seconds)
        return min(max(1, samples), constants.MAX_BLOCK_SAMPLES)

    def _calls_within(self, seconds: float, call_seconds: float) -> float:
        """Return how many calls a variant makes in so long, if each round lasts at least the slowest variant's call."""
        slowest = max(self._call_seconds)
        round_share = slowest / self._samples_per_block(call_seconds) / self._calls_per_sample(call_seconds)
        return seconds / max(call_seconds, round_share)


def _is_quiet(blocks: Round) -> bool:
    return not any(block.disturbed for block in blocks)


def _calls_of(rounds: Sequence[Round], index: int) -> int:
    return sum(len(blocks[index].seconds) * blocks[index].batch for blocks in rounds)


def _seconds_of(rounds: Sequence[Round]) -> float:
    """Return the time that the slowest variant of each round took, in all."""
    return sum(max(block.wall * len(block.seconds) * block.batch for block in blocks) for blocks in rounds)
