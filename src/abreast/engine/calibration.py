"""What earlier visits to a comparison have shown about how to time it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

from abreast.engine import constants
from abreast.worker.protocol import Block


@dataclass
class CallStatistics:
    """Counts a variant's calls so far, and those among them that were far slower than the rest of their visit."""

    calls: int = 0
    seconds: float = 0.0
    slow_calls: int = 0
    slow_seconds: float = 0.0  # what the slow calls took beyond the usual time

    def plus(self, blocks: Sequence[Block]) -> CallStatistics:
        """Return these statistics with one more visit's blocks added."""
        samples = [(seconds, block.batch) for block in blocks for seconds in block.seconds]
        if len(samples) < constants.MIN_SAMPLES_FOR_SLOW_CALLS:
            return self
        usual = median(seconds for seconds, _ in samples)
        deviation = median(abs(seconds - usual) for seconds, _ in samples)
        limit = usual + max(constants.SLOW_CALL_EXCESS * usual, constants.SLOW_CALL_DEVIATIONS * deviation)
        excesses = [(seconds - usual) * batch for seconds, batch in samples if seconds > limit]
        return CallStatistics(
            self.calls + sum(batch for _, batch in samples),
            self.seconds + sum(seconds * batch for seconds, batch in samples),
            self.slow_calls + len(excesses),
            self.slow_seconds + sum(excesses),
        )

    def period(self, share: float, horizon: float) -> float:
        """Return the number of calls from one slow call to the next, or zero if slow calls can be ignored.

        They can be ignored if they add less than `share` to the mean, or if the period reaches `horizon`. After a
        single stall of the machine, the period grows with every further call, and so reaches the horizon.
        """
        if self.slow_seconds <= share * self.seconds:
            return 0.0
        period = self.calls / self.slow_calls
        return period if period < horizon else 0.0

    @property
    def has_heavy_slow_calls(self) -> bool:
        """Whether slow calls recur, and take so long that one more or less in a visit would show."""
        return self.slow_calls > 1 and self.slow_seconds > constants.HEAVY_SLOW_SHARE * self.seconds


@dataclass
class Calibration:
    """What one comparison's visits have shown. Its dicts and sets identify each variant by its slot."""

    call_seconds: dict[int, float] = field(default_factory=dict)  # with any untimed work around a call
    call_statistics: dict[int, CallStatistics] = field(default_factory=dict)
    warm_up_calls: list[dict[int, int]] = field(default_factory=list)  # in each pair's first visit
    had_long_visit: set[int] = field(default_factory=set)
    needs_no_warm_up: set[int] = field(default_factory=set)  # slow variants whose first call is like the later ones
    is_unsettled: bool = False  # a visit ran out of time before its times had settled
    quiet_visits: int = 0
    disturbed_visits: int = 0
    disturbed_seconds: float = 0.0
    was_disturbed: bool = False  # heavily, at least once
    is_never_quiet: bool = False  # so disturbed samples count, because there are hardly any others

    def count_visit(self, is_quiet: bool, seconds: float) -> None:
        if is_quiet:
            self.quiet_visits += 1
        else:
            self.was_disturbed = True
            self.disturbed_visits += 1
            self.disturbed_seconds += seconds
        is_mostly_disturbed = self.disturbed_visits > constants.NEVER_QUIET_RATIO * self.quiet_visits
        has_waited_enough = (
            self.disturbed_visits >= constants.NEVER_QUIET_VISITS
            or self.disturbed_seconds > constants.NEVER_QUIET_SECONDS
        )
        if is_mostly_disturbed and has_waited_enough:
            self.is_never_quiet = True
