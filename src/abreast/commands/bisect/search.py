"""Finds the steps in a line of commits at which one figure changed, from readings that may be wrong.

Quick readings against the first commit shift a probability for each step. The likeliest step is then compared with
full care, and nothing is named unless that confirms it.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

_SURE_ENOUGH = 0.7
_MOST_ODDS = 50  # that one reading can give
_LEAST_ERROR = 0.12  # as a share of the whole change
_PAST_BROKEN = (0.5, 0.25, 0.75, 0.12, 0.88)  # where to look after so many broken commits in a row


class Reading(NamedTuple):
    """Of a change in the direction that is sought. Sizes add up along the commits."""

    is_confirmed: bool
    size: float
    error: float = 0.0  # half its interval
    ratio: float | None = None
    interval: list[float] | None = None
    scatter: float = 0.0  # of a single pair


class Step(NamedTuple):
    commits: Sequence[str]  # from the last that is good to the first that is bad
    reading: Reading
    is_located: bool = True  # any in between could not be run


Compare = Callable[[str, str, Reading | None], Reading | None]
"""Of an old commit and a new one, with full care or, given the whole change, quickly. None if one cannot run."""


def hunt(line: Sequence[str], compare: Compare, least: float, whole: Reading | None = None) -> list[Step]:
    """`least` is the smallest size that matters. Both ends are known to run."""
    whole = whole or (compare(line[0], line[-1], None) if len(line) > 1 else None)
    if not (whole and whole.is_confirmed):
        return []
    found = _Search(line, compare, whole).run()
    if isinstance(found, Step):
        start, end = line.index(found.commits[0]), line.index(found.commits[-1])
        if not found.is_located or explains(found.reading, whole, least):
            return [found]
        earlier = hunt(line[: start + 1], compare, least)
        if found.reading.size > whole.size and (mended := hunt(line[end:][::-1], compare, least)):
            # Seen backwards, the commits that undid it are steps. What they hid lies before or after them.
            remains = found.reading.size - sum(step.reading.size for step in mended) > least
            first, last = line.index(mended[-1].commits[-1]), line.index(mended[0].commits[0])
            later = hunt(line[end : first + 1], compare, least) + hunt(line[last:], compare, least)
            return [*earlier, *[found] * remains, *later]
        return [*earlier, found, *hunt(line[end:], compare, least)]
    middle = line.index(found)
    steps = hunt(line[: middle + 1], compare, least) + hunt(line[middle:], compare, least)
    return steps or [Step(line, whole, False)]


def explains(part: Reading, whole: Reading, least: float) -> bool:
    """Whether it is neither less than the whole change nor surely more."""
    return whole.size - part.size <= least / 2 and part.size - whole.size <= least / 2 + part.error + whole.error


class _Search:
    def __init__(self, line: Sequence[str], compare: Compare, whole: Reading) -> None:
        self._line, self._compare, self._whole = line, compare, whole
        self._commits = list(line)  # less the broken ones
        self._weights = [1.0] * (len(line) - 1)  # of the step from each commit to the next
        self._runs = {line[0], line[-1]}
        self._broken_in_a_row = 0
        self._left = 3 * math.log2(len(line)) + 10  # readings

    def run(self) -> Step | str:
        """A step, or a commit that has part of the change before it and part after."""
        while self._left > 0:
            step = max(range(len(self._weights)), key=self._weights.__getitem__)
            old, new = self._commits[step : step + 2]
            if self._weights[step] < _SURE_ENOUGH * sum(self._weights):
                place = self._halfway()
            elif not {old, new} <= self._runs:
                place = step + (old in self._runs)
            else:
                reading = self._whole if len(self._weights) == 1 else self._compare(old, new, None)
                if reading and reading.is_confirmed:
                    return Step(self._line[self._line.index(old) : self._line.index(new) + 1], reading)
                self._weights[step] /= _MOST_ODDS**2
                self._left -= 3
                continue
            if self._probe(place) and self._probe(place):
                return self._commits[place]
        return Step(self._line, self._whole, False)

    def _halfway(self) -> int:
        sums = list(itertools.accumulate(self._weights))
        wanted = sums[-1] * _PAST_BROKEN[self._broken_in_a_row % len(_PAST_BROKEN)]
        after = bisect.bisect_left(sums, wanted)
        nearest = after + 1 if not after or sums[after] - wanted <= wanted - sums[after - 1] else after
        return min(nearest, len(self._commits) - 2)

    def _probe(self, place: int) -> bool:
        """Whether the commit seems to lie between the ends' figures."""
        reading = self._compare(self._commits[0], self._commits[place], self._whole)
        if reading is None:
            self._weights[place - 1] += self._weights.pop(place)
            del self._commits[place]
            self._broken_in_a_row += 1
            return False
        self._runs.add(self._commits[place])
        self._broken_in_a_row, self._left = 0, self._left - 1
        share = 1.0 if reading.size == math.inf else min(max(reading.size / self._whole.size, 0), 1)
        error = min(reading.error / self._whole.size, 10)
        if min(share, 1 - share) > max(0.25, error + self._whole.error / self._whole.size):
            return True
        spread = max(error / 2, _LEAST_ERROR)
        odds = ((4 + (share / spread) ** 2) / (4 + ((1 - share) / spread) ** 2)) ** 2.5  # Student's t
        odds = min(max(odds, 1 / _MOST_ODDS), _MOST_ODDS)
        self._weights[:place] = [weight * odds for weight in self._weights[:place]]
        return False
