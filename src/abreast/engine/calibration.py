"""What earlier visits to a comparison have shown about how to time it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

from abreast.worker.protocol import Block


@dataclass
class CallStatistics:
    """A variant's calls so far, and those among them that were far slower than their neighbours."""

    calls: int = 0
    seconds: float = 0.0
    slow_calls: int = 0
    slow_seconds: float = 0.0

    def plus(self, blocks: Sequence[Block]) -> CallStatistics:
        samples = [(seconds, block.batch) for block in blocks for seconds in block.seconds]
        if len(samples) < 3:
            return self
        usual = median(seconds for seconds, _ in samples)
        bar = usual + max(0.25 * usual, 8 * median(abs(seconds - usual) for seconds, _ in samples))
        slow = [(seconds - usual) * batch for seconds, batch in samples if seconds > bar]
        return CallStatistics(
            self.calls + sum(batch for _, batch in samples),
            self.seconds + sum(seconds * batch for seconds, batch in samples),
            self.slow_calls + len(slow),
            self.slow_seconds + sum(slow),
        )

    def period(self, share: float, horizon: float) -> float:
        """Calls from one slow call to the next. Zero if they add less than `share` to the mean, or do not recur.

        After a stall of the machine, this grows with every further call. `horizon` is where the waiting ends.
        """
        period = self.calls / self.slow_calls if self.slow_seconds > share * self.seconds else 0.0
        return period if period < horizon else 0.0

    @property
    def is_weighty(self) -> bool:
        """Slow calls recur, and so heavily that one more or less in a visit would show."""
        return self.slow_calls > 1 and self.slow_seconds > 0.04 * self.seconds


@dataclass
class Calibration:
    """Variants are known by their slot."""

    costs: dict[int, float] = field(default_factory=dict)
    tallies: dict[int, CallStatistics] = field(default_factory=dict)
    warm_ups: list[dict[int, int]] = field(default_factory=list)  # calls, in each pair's first visit
    looked: set[int] = field(default_factory=set)
    warm_from_the_start: set[int] = field(default_factory=set)  # slow calls, of which the first will do
    unsettled: bool = False
    quiet_visits: int = 0
    spoilt_visits: int = 0
    spoilt_seconds: float = 0.0
    was_disturbed: bool = False  # heavily, at least once
    never_quiet: bool = False

    def count_visit(self, quiet: bool, seconds: float) -> None:
        self.was_disturbed |= not quiet
        self.quiet_visits += quiet
        self.spoilt_visits += not quiet
        self.spoilt_seconds += 0 if quiet else seconds
        if self.spoilt_visits > 3 * self.quiet_visits and (self.spoilt_visits >= 12 or self.spoilt_seconds > 10):
            self.never_quiet = True
