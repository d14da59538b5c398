"""From paired differences to an interval, a verdict and the decision to stop.

One difference comes from each pair of processes, because samples within a process share its bias. The rule
looks at the data after every pair, and its constants pay for that: `benchmarks/error_rates.py` measures the
coverage and the false alarms that they give. RunRecord it after changing any of them.
"""

import math
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import Literal, NamedTuple

Verdict = Literal["worse", "better", "same", "inconclusive"]

MIN_PAIRS = 5
MAX_PAIRS = 24
FALSE_ALARM_RATE = 0.01
"""For a whole run, however many comparisons it makes."""

INTERVAL_TAIL = 0.008  # each tail at one look, which leaves 95% coverage at the look that stops
_FIRST_LOOKS = 12  # those from the fifth on spend an eleventh of a comparison's risk each; later ones, ever less
_OVERTIME = 2.5  # times the usual number of pairs, for what looks like a change


class Estimate(NamedTuple):
    center: float
    low: float
    high: float
    verdict: Verdict


class Question(NamedTuple):
    """What a comparison asks: has the difference left the band of changes that are too small to matter?"""

    low: float
    high: float
    risk: float  # this comparison's share of the false alarm rate
    trims: bool = True  # false where an outlying difference is the work's own doing

    @classmethod
    def about_ratios(cls, threshold: float, risk: float) -> Question:
        """For differences of logarithms."""
        return cls(math.log1p(-threshold) if threshold < 1 else -math.log1p(threshold), math.log1p(threshold), risk)


def _trimmed(count: int, trims: bool) -> int:
    """How many values to set aside at each end: none before the tenth, and a sixth in the end."""
    return max(0, (count - 4) // 6) if trims else 0


def center(values: Sequence[float], trims: bool = True) -> float:
    cut = _trimmed(len(values), trims)
    return math.fsum(sorted(values)[cut : len(values) - cut]) / (len(values) - 2 * cut)


def _standard_error(values: Sequence[float], trims: bool = True) -> tuple[float, int]:
    """Of the trimmed mean, by Yuen's formula, with its degrees of freedom."""
    cut, ordered = _trimmed(len(values), trims), sorted(values)
    middle = ordered[cut : len(values) - cut]
    clipped = [middle[0]] * cut + middle + [middle[-1]] * cut
    mean = math.fsum(clipped) / len(clipped)
    spread = math.hypot(*[value - mean for value in clipped])
    return spread / math.sqrt(len(middle) * (len(middle) - 1)), len(middle) - 1


@cache
def student(freedom: int, tail: float) -> float:
    from scipy.special import stdtrit

    return -float(stdtrit(freedom, tail))


@cache
def _by_two_speeds(pairs: int, agreeing: int) -> float:
    """The chance that so many pairs lean one way only because processes flip between two speeds.

    A pair does so when one process is slow and the other fast, which is a quarter of the time at most. A t-test
    alone would see a few such pairs, all alike, as overwhelming.
    """
    return math.fsum(math.comb(pairs, k) * 0.25**k * 0.75 ** (pairs - k) for k in range(agreeing, pairs + 1))


def interval(values: Sequence[float], trims: bool = True) -> tuple[float, float, float]:
    """The trimmed mean and its 95% interval, which is unbounded for a single value."""
    middle = center(values, trims)
    if len(values) < 2:
        return middle, -math.inf, math.inf
    error, freedom = _standard_error(values, trims)
    margin = student(freedom, INTERVAL_TAIL) * error
    return middle, middle - margin, middle + margin


def judge(differences: Sequence[float], question: Question) -> Estimate:
    """Compare a side with its baseline, where a positive difference is for the worse."""
    middle, low, high = interval(differences, question.trims)
    verdict: Verdict = "inconclusive"
    if len(differences) >= MIN_PAIRS:
        if question.low <= low and high <= question.high:
            verdict = "same"
        elif not question.low <= middle <= question.high and _surely_changed(differences, middle, question):
            verdict = "worse" if middle > 0 else "better"
    return Estimate(middle, low, high, verdict)


def _surely_changed(differences: Sequence[float], middle: float, question: Question) -> bool:
    (error, freedom), risk = _standard_error(differences, question.trims), question.risk
    agreeing = sum(difference / middle > 1 / 3 for difference in differences)
    is_far = abs(middle) > student(freedom, _spent(len(differences), risk)) * error
    return is_far and _by_two_speeds(len(differences), agreeing) < risk / 4


def _spent(pairs: int, risk: float) -> float:
    """On each tail, at one look."""
    return risk / 2 / 11 / max(1, pairs / _FIRST_LOOKS) ** 2


def fewest_pairs(risk: float) -> int:
    """That can show a change."""
    return max(MIN_PAIRS, math.ceil(math.log(4 / risk, 4)))


def resolution(differences: Sequence[float], risk: float = FALSE_ALARM_RATE) -> float:
    """The smallest change that so many pairs, as scattered as these, would show nine times in ten."""
    error, freedom = _standard_error(differences)
    return (student(freedom, _spent(len(differences), risk)) + student(freedom, 0.1)) * error


def needs_more(estimate: Estimate, pairs: int, question: Question, max_pairs: int = MAX_PAIRS) -> bool:
    """Whether another pair is worth its time."""
    if estimate.verdict != "inconclusive":
        return False
    margin = estimate.high - estimate.center
    room = min(question.high - estimate.center, estimate.center - question.low)
    if abs(estimate.center) > 0.75 * margin and room < margin / 4:  # it looks like a change that matters
        may_be_large = estimate.high > 2 * question.high or estimate.low < 2 * question.low
        return pairs < max(max_pairs * (_OVERTIME if may_be_large else 1), _FIRST_LOOKS)
    if pairs < max(MIN_PAIRS, max_pairs / 2):
        return True
    # Give up early where it is surely no large change, and `same` is out of reach.
    out_of_reach = 0 < room < margin * math.sqrt(pairs / max_pairs) / 1.5
    return pairs < max_pairs and not (out_of_reach and estimate.high < 2.5 * question.high)


def modes(times: Sequence[float]) -> tuple[list[float], list[float]] | None:
    """The fast and the slow processes' times, if a clear gap parts them."""
    ordered = sorted(times)
    if len(ordered) < 4 or ordered[0] <= 0:
        return None
    gap, place = max((math.log(high / low), place) for place, (low, high) in enumerate(pairwise(ordered), 1))
    fast, slow = ordered[:place], ordered[place:]
    width = max(math.log(fast[-1] / fast[0]), math.log(slow[-1] / slow[0]))
    return (fast, slow) if gap > max(0.1, 1.5 * width) else None
