"""Finds the steps in a sequence of commits at which one figure changed, from readings that may be wrong.

Quick readings against the first commit shift a probability for each step. The likeliest step then gets a full
comparison, and is reported only if that confirms it.
"""

import bisect
import itertools
import logging
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from abreast.results.facts import short_revision

logger = logging.getLogger(__name__)

_PROBABILITY_TO_CONFIRM = 0.7  # A step this likely is worth the cost of a full comparison.
_MAX_ODDS = 50  # One quick reading shifts the odds by no more, so that later readings can outweigh a wrong one.
_FULL_COMPARISON_COST = 3  # in quick readings
# A search may take three times the readings of a plain bisection, and a few more, before it gives up.
_READINGS_PER_HALVING = 3
_SPARE_READINGS = 10
_QUANTILES = (0.5, 0.25, 0.75, 0.12, 0.88)  # where to look after 0, 1, 2... broken commits in a row

# These are shares of the total change.
_MIN_STANDARD_ERROR = 0.12  # No quick reading is trusted to be more exact.
_MAX_ERROR = 10  # A reading with this error says nothing, and the limit keeps the arithmetic finite.
_MIN_PARTIAL_CHANGE = 0.25  # A commit this far from both ends suggests more than one culprit.

_DEGREES_OF_FREEDOM = 4  # Errors are taken to follow Student's t, whose heavy tails allow for outliers.


class Reading(NamedTuple):
    """A measured change between two commits. Sizes are positive in the direction searched, and add up along commits."""

    is_confirmed: bool
    size: float
    error: float = 0.0  # half the width of its interval
    ratio: float | None = None
    interval: list[float] | None = None
    pair_stdev: float = 0.0  # of the size, as a single pair of processes measures it


class Step(NamedTuple):
    commits: Sequence[str]  # from the last that is good to the first that is bad
    reading: Reading
    is_located: bool = True  # If true, the commits in between cannot run. If false, the search could not narrow them.


Compare = Callable[[str, str, Reading | None], Reading | None]
"""Compares an old commit with a new one, and returns None if either cannot run.

With None as its third argument, it makes a full comparison. Given the total change, it takes a quick reading.
"""


def find_steps(commits: Sequence[str], compare: Compare, min_size: float, total: Reading | None = None) -> list[Step]:
    """Return the steps that make up the change between the first commit and the last, both of which must run.

    `min_size` is the smallest change that matters. `total` is the change between the ends, if it is already known.
    """
    if total is None and len(commits) > 1:
        total = compare(commits[0], commits[-1], None)
    if total is None or not total.is_confirmed:
        return []

    def search(part: Sequence[str]) -> list[Step]:
        return find_steps(part, compare, min_size)

    step = _StepSearch(commits, compare, total).run()
    if isinstance(step, _Midpoint):
        middle = commits.index(step.commit)
        return search(commits[: middle + 1]) + search(commits[middle:]) or [Step(commits, total, is_located=False)]
    if not step.is_located or explains(step.reading, total, min_size):
        return [step]

    logger.info(
        "%s does not explain the total change, so the other commits are searched.", short_revision(step.commits[-1])
    )
    start, end = commits.index(step.commits[0]), commits.index(step.commits[-1])
    earlier = search(commits[: start + 1])
    # A step that exceeds the total was undone later. In reverse order, the commits that undid it are steps.
    fixes = search(commits[end:][::-1]) if step.reading.size > total.size else []
    if not fixes:
        return [*earlier, step, *search(commits[end:])]
    first_fix, last_fix = commits.index(fixes[-1].commits[-1]), commits.index(fixes[0].commits[0])
    later = search(commits[end : first_fix + 1]) + search(commits[last_fix:])
    if step.reading.size - sum(fix.reading.size for fix in fixes) > min_size:
        return [*earlier, step, *later]
    logger.info("%s is not reported, because later commits undid its change.", short_revision(step.commits[-1]))
    return earlier + later


def explains(part: Reading, total: Reading, min_size: float) -> bool:
    """Return whether a change is about as large as the total: not smaller, and not clearly larger."""
    margin = min_size / 2
    return total.size - part.size <= margin and part.size - total.size <= margin + part.error + total.error


class _Midpoint(NamedTuple):
    """A commit that has part of the change before it and part after it."""

    commit: str


class _StepSearch:
    """A probabilistic bisection for a single step."""

    def __init__(self, commits: Sequence[str], compare: Compare, total: Reading) -> None:
        self._all_commits = commits
        self._compare = compare
        self._total = total
        self._commits = list(commits)  # without those that turn out to be broken
        self._weights = [1.0] * (len(commits) - 1)  # how likely the step from each commit to the next is
        self._known_to_run = {commits[0], commits[-1]}
        self._broken_in_a_row = 0
        self._readings_left = _READINGS_PER_HALVING * math.log2(len(commits)) + _SPARE_READINGS

    def run(self) -> Step | _Midpoint:
        while self._readings_left > 0:
            likeliest = self._weights.index(max(self._weights))
            index = self._next_to_read(likeliest)
            if index is None:
                if step := self._confirm(likeliest):
                    return step
            # One reading between the ends' figures may be noise, so it is taken twice.
            elif self._read(index) and self._read(index):
                logger.info(
                    "%s has part of the change, so both halves are searched.", short_revision(self._commits[index])
                )
                return _Midpoint(self._commits[index])
        logger.info("Giving up on a single commit, because the readings did not confirm any.")
        return Step(self._all_commits, self._total, is_located=False)

    def _next_to_read(self, likeliest: int) -> int | None:
        """Return the index of the commit to read next, or None if the likeliest step is ready to be confirmed."""
        if self._weights[likeliest] < _PROBABILITY_TO_CONFIRM * sum(self._weights):
            return self._index_at(_QUANTILES[self._broken_in_a_row % len(_QUANTILES)])
        for index in (likeliest, likeliest + 1):
            if self._commits[index] not in self._known_to_run:
                return index
        return None

    def _index_at(self, quantile: float) -> int:
        """Return the index of the inner commit before which the step lies with about this probability."""
        sums = list(itertools.accumulate(self._weights))  # sums[i] is the weight before commit i + 1.
        wanted = sums[-1] * quantile
        index = bisect.bisect_left(sums, wanted)
        if index == 0 or sums[index] - wanted <= wanted - sums[index - 1]:
            index += 1
        return min(index, len(self._commits) - 2)

    def _confirm(self, index: int) -> Step | None:
        """Give a step a full comparison. Return it if it is confirmed, and otherwise make it unlikely."""
        old, new = self._commits[index : index + 2]
        is_only_step = len(self._weights) == 1
        reading = self._total if is_only_step else self._compare(old, new, None)
        if reading and reading.is_confirmed:
            logger.info(
                "A full comparison confirms the change from %s to %s.", short_revision(old), short_revision(new)
            )
            return Step(self._all_commits[self._all_commits.index(old) : self._all_commits.index(new) + 1], reading)
        logger.info(
            "A full comparison does not confirm a change from %s to %s.", short_revision(old), short_revision(new)
        )
        self._weights[index] /= _MAX_ODDS**2  # as much as two clear readings against it
        self._readings_left -= _FULL_COMPARISON_COST
        return None

    def _read(self, index: int) -> bool:
        """Take a quick reading of a commit, and return whether it clearly lies between the ends' figures.

        Any other reading updates the weights.
        """
        commit = self._commits[index]
        reading = self._compare(self._commits[0], commit, self._total)
        if reading is None:
            logger.info("Skipping %s, because it cannot be built or run.", short_revision(commit))
            self._weights[index - 1] += self._weights.pop(index)
            del self._commits[index]
            self._broken_in_a_row += 1
            return False
        self._known_to_run.add(commit)
        self._broken_in_a_row = 0
        self._readings_left -= 1

        share = 1.0 if reading.size == math.inf else min(max(reading.size / self._total.size, 0), 1)
        error = min(reading.error / self._total.size, _MAX_ERROR)
        logger.info("%s has %.0f%% of the change.", short_revision(commit), 100 * share)
        if min(share, 1 - share) > max(_MIN_PARTIAL_CHANGE, error + self._total.error / self._total.size):
            return True
        odds = _odds_of_bad(share, error)
        self._weights[:index] = [weight * odds for weight in self._weights[:index]]
        return False


def _odds_of_bad(share: float, error: float) -> float:
    """Return how much likelier a reading is if its commit has all of the change than if it has none."""
    standard_error = max(error / 2, _MIN_STANDARD_ERROR)  # Half an interval is about two standard errors.
    if_good = _DEGREES_OF_FREEDOM + (share / standard_error) ** 2
    if_bad = _DEGREES_OF_FREEDOM + ((1 - share) / standard_error) ** 2
    odds = math.pow(if_good / if_bad, (_DEGREES_OF_FREEDOM + 1) / 2)
    return min(max(odds, 1 / _MAX_ODDS), _MAX_ODDS)
