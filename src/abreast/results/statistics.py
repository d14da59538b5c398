"""From paired differences to an interval, a verdict and the decision to stop.

One difference comes from each pair of processes, because samples within a process share its bias. The rule
looks at the data after every pair, and its constants allow for that: `benchmarks/error_rates.py` measures the
coverage and the false alarms that they give. Run it after changing any of them.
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
"""The chance that identical code gets any `worse` or `better` in a whole run, however many comparisons it makes."""

INTERVAL_TAIL = 0.008
"""Each tail of the interval at one look. It is below 0.025, so that the look that stops still has 95% coverage."""

# A look is one test of the data, after a pair. A comparison's risk of a false alarm is shared among its looks.
_EARLY_LOOKS = 12  # Up to this pair, each look gets an equal share.
_LATE_LOOK_DECAY = 3  # A later look's share falls with this power of its number, so the sum of all shares is finite.

# Some processes run at one of two speeds, chosen at their start, which can look like a change.
_FLIP_CHANCE = 0.25  # A pair has a slow head and a fast base at most this often.
_FLIP_RISK_SHARE = 0.25  # The chance that such pairs explain a change must be below this part of the risk.
_AGREEING_SHARE = 1 / 3  # A pair agrees with the mean if it shows more than this part of the mean's change.

# When to stop. The margin is half of the interval's width.
_LIKELY_CHANGE_MARGINS = 0.75  # A likely change is more than so many margins from zero,
_NEAR_BAND_EDGE_MARGINS = 0.25  # and beyond the band's edge, or within so many margins of it.
_LARGE_CHANGE_THRESHOLDS = 2  # If its interval reaches beyond so many thresholds,
_EXTRA_PAIRS_FACTOR = 2.5  # it may take so many times the usual number of pairs.
_RULED_OUT_THRESHOLDS = 2.5  # A case may stop early once a change of so many thresholds is ruled out,
_SHRINK_ALLOWANCE = 1.5  # if a margin so many times smaller than the expected final one would not give `same`.

_MISS_RATE = 0.1  # `resolution` is the change that is missed this often.

# Two speeds are reported only if the gap between them is clear. Gaps are differences of logarithms.
_MIN_PROCESSES_FOR_MODES = 4
_MIN_MODE_GAP = 0.1
_MIN_GAP_TO_WIDTH = 1.5


class Estimate(NamedTuple):
    """The mean difference from the baseline, the ends of its 95% interval, and the verdict."""

    center: float
    low: float
    high: float
    verdict: Verdict


class VerdictCriteria(NamedTuple):
    """The criteria of a verdict. Differences from `low` to `high`, the band, are too small to matter."""

    low: float
    high: float
    risk: float  # this comparison's share of the false alarm rate
    trim_outliers: bool = True  # false where outliers come from the work itself, and not from noise

    @classmethod
    def for_ratios(cls, threshold: float, risk: float) -> VerdictCriteria:
        """Return the criteria for differences of logarithms, from a relative threshold such as 0.02."""
        high = math.log1p(threshold)
        low = math.log1p(-threshold) if threshold < 1 else -high
        return cls(low, high, risk)


def _trim_count(count: int, trims: bool) -> int:
    """Return how many values to drop at each end: none of fewer than ten, and about a sixth of many."""
    return max(0, (count - 4) // 6) if trims else 0


def trimmed_mean(values: Sequence[float], trims: bool = True) -> float:
    """Return the trimmed mean, which outliers do not move."""
    cut = _trim_count(len(values), trims)
    return math.fsum(sorted(values)[cut : len(values) - cut]) / (len(values) - 2 * cut)


def _standard_error(values: Sequence[float], trims: bool = True) -> tuple[float, int]:
    """Return the standard error of the trimmed mean, by Yuen's formula, and its degrees of freedom."""
    cut = _trim_count(len(values), trims)
    middle = sorted(values)[cut : len(values) - cut]
    winsorized = [middle[0]] * cut + middle + [middle[-1]] * cut
    mean = math.fsum(winsorized) / len(winsorized)
    spread = math.hypot(*[value - mean for value in winsorized])
    return spread / math.sqrt(len(middle) * (len(middle) - 1)), len(middle) - 1


@cache
def t_critical_value(freedom: int, tail: float) -> float:
    """Return the value that Student's t distribution exceeds with the probability `tail`."""
    from scipy.special import stdtrit

    return -float(stdtrit(freedom, tail))


@cache
def _chance_from_two_speeds(pairs: int, agreeing: int) -> float:
    """Return the chance that so many pairs lean one way only because processes flip between two speeds.

    A pair does so when one process is slow and the other fast, which is a quarter of the time at most. A t-test
    alone would see a few such pairs, all alike, as overwhelming.
    """
    return math.fsum(
        math.comb(pairs, flips) * _FLIP_CHANCE**flips * (1 - _FLIP_CHANCE) ** (pairs - flips)
        for flips in range(agreeing, pairs + 1)
    )


def interval(values: Sequence[float], trims: bool = True) -> tuple[float, float, float]:
    """Return the trimmed mean and the ends of its 95% interval, which is unbounded for a single value."""
    middle = trimmed_mean(values, trims)
    if len(values) < 2:
        return middle, -math.inf, math.inf
    error, freedom = _standard_error(values, trims)
    margin = t_critical_value(freedom, INTERVAL_TAIL) * error
    return middle, middle - margin, middle + margin


def judge(differences: Sequence[float], criteria: VerdictCriteria) -> Estimate:
    """Compare a side with its baseline, where a positive difference is for the worse."""
    middle, low, high = interval(differences, criteria.trim_outliers)
    verdict: Verdict = "inconclusive"
    if len(differences) >= MIN_PAIRS:
        if criteria.low <= low and high <= criteria.high:
            verdict = "same"
        elif not criteria.low <= middle <= criteria.high and _surely_changed(differences, middle, criteria):
            verdict = "worse" if middle > 0 else "better"
    return Estimate(middle, low, high, verdict)


def _surely_changed(differences: Sequence[float], middle: float, criteria: VerdictCriteria) -> bool:
    pairs = len(differences)
    error, freedom = _standard_error(differences, criteria.trim_outliers)
    is_significant = abs(middle) > t_critical_value(freedom, risk_per_tail(pairs, criteria.risk)) * error
    agreeing = sum(difference / middle > _AGREEING_SHARE for difference in differences)
    return is_significant and _chance_from_two_speeds(pairs, agreeing) < criteria.risk * _FLIP_RISK_SHARE


def risk_per_tail(pairs: int, risk: float) -> float:
    """Return the part of a comparison's risk that the look after so many pairs may use on each tail.

    Over both tails of all the looks that can give a verdict, however many there are, these add up to `risk`.
    """
    return risk / 2 * _look_weight(pairs) / _total_look_weight(fewest_pairs(risk))


def _look_weight(pairs: int) -> float:
    return math.pow(min(1, _EARLY_LOOKS / pairs), _LATE_LOOK_DECAY)


@cache
def _total_look_weight(first_look: int) -> float:
    """Return the sum of the weights of every look from `first_look` on."""
    from scipy.special import zeta

    first_late_look = max(first_look, _EARLY_LOOKS)
    late_weight = math.pow(_EARLY_LOOKS, _LATE_LOOK_DECAY) * float(zeta(_LATE_LOOK_DECAY, first_late_look))
    return first_late_look - first_look + late_weight


def fewest_pairs(risk: float) -> int:
    """Return the fewest pairs that can show a change, which they do only if all of them agree."""
    return max(MIN_PAIRS, math.ceil(math.log(1 / _FLIP_RISK_SHARE / risk, 1 / _FLIP_CHANCE)))


def resolution(differences: Sequence[float], risk: float = FALSE_ALARM_RATE) -> float:
    """Return the smallest change that so many pairs, as scattered as these, would show nine times in ten."""
    error, freedom = _standard_error(differences)
    return (
        t_critical_value(freedom, risk_per_tail(len(differences), risk)) + t_critical_value(freedom, _MISS_RATE)
    ) * error


def needs_more_pairs(estimate: Estimate, pairs: int, criteria: VerdictCriteria, max_pairs: int = MAX_PAIRS) -> bool:
    """Return whether another pair is worth its time."""
    if estimate.verdict != "inconclusive":
        return False
    margin = estimate.high - estimate.center
    to_band_edge = min(criteria.high - estimate.center, estimate.center - criteria.low)  # negative outside the band

    if abs(estimate.center) > _LIKELY_CHANGE_MARGINS * margin and to_band_edge < _NEAR_BAND_EDGE_MARGINS * margin:
        may_be_large = (
            estimate.high > _LARGE_CHANGE_THRESHOLDS * criteria.high
            or estimate.low < _LARGE_CHANGE_THRESHOLDS * criteria.low
        )
        limit = max_pairs * _EXTRA_PAIRS_FACTOR if may_be_large else max_pairs
        return pairs < max(limit, _EARLY_LOOKS)

    if pairs < max(MIN_PAIRS, max_pairs / 2):
        return True
    # Give up early where there is surely no large regression, and the remaining pairs would not give `same`.
    final_margin = margin * math.sqrt(pairs / max_pairs)
    same_is_out_of_reach = 0 < to_band_edge < final_margin / _SHRINK_ALLOWANCE
    rules_out_large_regression = estimate.high < _RULED_OUT_THRESHOLDS * criteria.high
    return pairs < max_pairs and not (same_is_out_of_reach and rules_out_large_regression)


def modes(times: Sequence[float]) -> tuple[list[float], list[float]] | None:
    """Return the times of the fast and of the slow processes, or None unless a clear gap separates them."""
    ordered = sorted(times)
    if len(ordered) < _MIN_PROCESSES_FOR_MODES or ordered[0] <= 0:
        return None
    gap, split = max((math.log(high / low), index) for index, (low, high) in enumerate(pairwise(ordered), 1))
    fast, slow = ordered[:split], ordered[split:]
    width = max(math.log(fast[-1] / fast[0]), math.log(slow[-1] / slow[0]))
    return (fast, slow) if gap > max(_MIN_MODE_GAP, _MIN_GAP_TO_WIDTH * width) else None
