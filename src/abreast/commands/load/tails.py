"""Compares the 99th percentiles of two servers' latencies.

One window has too few requests for a p99, so the windows are pooled. The requests of a window are not independent,
since one stall hits them all. The interval and the verdict therefore treat a round as one observation.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from abreast.commands.load.client.statistics import Sketch
from abreast.results import statistics
from abreast.results.statistics import Estimate, Verdict, VerdictCriteria

_TAIL_SHARE = 0.01
_RESAMPLES = 500
_MAX_CANDIDATES = 4000
_SMALLEST_SECONDS = 1e-6  # Chunks that came in one read have a gap of zero, which has no logarithm.


def estimate_tail(
    baseline: Sequence[Sketch], other: Sequence[Sketch], criteria: VerdictCriteria, floor: float
) -> Estimate:
    """Estimate the logarithm of the ratio of the pooled p99s. A change of under `floor` seconds is too small to matter.

    The interval comes from resampling the rounds.
    """
    rounds = len(baseline)
    repeats = np.random.default_rng(0).multinomial(rounds, np.full(rounds, 1 / rounds), _RESAMPLES + 1)
    repeats[0] = 1  # The first row is the data as they are.
    old, new = _pooled_tails(baseline, repeats), _pooled_tails(other, repeats)
    log_ratios = np.log(new / old)
    center = float(log_ratios[0])
    low, high = np.quantile(log_ratios, [statistics.INTERVAL_TAIL, 1 - statistics.INTERVAL_TAIL]).tolist()
    low, high = min(low, center), max(high, center)

    lowest_change = min(criteria.low, math.log(max(old[0] - floor, _SMALLEST_SECONDS) / old[0]))
    highest_change = max(criteria.high, math.log1p(floor / old[0]))
    verdict: Verdict = "inconclusive"
    if rounds >= statistics.MIN_PAIRS:
        between = math.sqrt(old[0] * new[0])
        if lowest_change <= low and high <= highest_change:
            verdict = "same"
        elif center > highest_change and low > 0 and _is_more_often_slow(other, baseline, between, criteria.risk):
            verdict = "worse"
        elif center < lowest_change and high < 0 and _is_more_often_slow(baseline, other, between, criteria.risk):
            verdict = "better"
    return Estimate(center, low, high, verdict)


def _pooled_tails(windows: Sequence[Sketch], repeats: NDArray[np.int64]) -> NDArray[np.float64]:
    """Return the pooled p99 for each row of `repeats`, which says how often each window is taken."""
    # A pooled p99 is never below that of the quickest window.
    lowest = min(np.quantile(window.values, 1 - _TAIL_SHARE, method="lower") for window in windows)
    candidates = np.unique(np.concatenate([window.values[window.values >= lowest] for window in windows]))
    candidates = candidates[:: -math.ceil(len(candidates) / _MAX_CANDIDATES)]  # The slowest come first.
    totals = np.array([window.total for window in windows], float)
    shares_above = [1 - np.searchsorted(each.values, candidates, "right") / len(each.values) for each in windows]
    pooled_shares = (repeats * totals) @ np.array(shares_above) / (repeats @ totals)[:, None]
    tails: NDArray[np.float64] = candidates[(pooled_shares.round(12) <= _TAIL_SHARE).sum(axis=1) - 1]
    return tails.clip(_SMALLEST_SECONDS)


def _is_more_often_slow(slower: Sequence[Sketch], faster: Sequence[Sketch], limit: float, risk: float) -> bool:
    """Return whether one server has the larger share of values over `limit` in more rounds than chance explains."""
    differences = [
        float(np.mean(first.values > limit) - np.mean(second.values > limit))
        for first, second in zip(slower, faster, strict=True)
    ]
    agreeing = sum(difference > 0 for difference in differences)
    decided = sum(difference != 0 for difference in differences)
    chance = sum(math.comb(decided, count) for count in range(agreeing, decided + 1)) / (1 << decided)
    return chance < risk / 2
