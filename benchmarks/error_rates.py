"""The stopping rule's coverage and false alarms, on seeded synthetic timings.

    python benchmarks/error_rates.py [--runs 1000]

Each case is timed as the engine does it: pairs of processes, A B B A within a pair, and the product's own
`judge` and `needs_more` after every pair.
"""

import argparse
import math
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np

from abreast.results import statistics

THRESHOLD = 0.02
PAIRS = 64
BASE_CALLS = np.array([1, 0, 0, 1, 1, 0, 0, 1], bool)


class Machine(NamedTuple):
    """Standard deviations and gaps are of logarithms."""

    jitter: float = 0.01  # from call to call
    drift: float = 0.0  # a random walk's step from call to call
    stalls: float = 0.0  # the share of calls that are held up, by a Pareto-distributed time
    bias: float = 0.0  # from process to process, with Student's t tails
    slow_share: float = 0.0  # of processes that run at a second speed
    slow_gap: float = 0.0


MACHINES = {
    "quiet": Machine(bias=0.005),
    "drift": Machine(drift=0.03),
    "heavy tails": Machine(stalls=0.03),
    "process bias": Machine(bias=0.02),
    "large process bias": Machine(bias=0.1),
    "two speeds": Machine(slow_share=0.5, slow_gap=0.3),
    "two close speeds": Machine(slow_share=0.5, slow_gap=0.04),
    "a rare second speed": Machine(slow_share=0.1, slow_gap=0.3),
    "all of them": Machine(0.01, 0.01, 0.02, 0.01, 0.2, 0.1),
}


def differences(machine, ratio, cases, draw):
    """For each case and pair, the logarithm of the head's mean time over the base's."""
    shape = (cases, PAIRS, len(BASE_CALLS))
    logs = machine.jitter * draw.standard_normal(shape) + np.cumsum(machine.drift * draw.standard_normal(shape), -1)
    times = np.exp(logs) * (1 + (draw.random(shape) < machine.stalls) * draw.pareto(1.5, shape))
    processes = (2, cases, PAIRS)
    own = machine.bias * draw.standard_t(5, processes) + machine.slow_gap * (
        draw.random(processes) < machine.slow_share
    )
    return np.log(ratio * times[..., ~BASE_CALLS].mean(-1) / times[..., BASE_CALLS].mean(-1)) + own[1] - own[0]


def simulate_run(machine, ratio, cases, draw):
    """Each case's last estimate, and the pairs that it took."""
    question = statistics.VerdictCriteria.for_ratios(THRESHOLD, statistics.FALSE_ALARM_RATE / cases)
    for series in differences(machine, ratio, cases, draw).tolist():
        for pairs in range(1, PAIRS):
            estimate = statistics.judge(series[:pairs], question)
            if not statistics.needs_more_pairs(estimate, pairs, question):
                break
        yield estimate, pairs


def simulate(machine, ratio, cases, runs, seed=0):
    """Shares: of runs with an alarm, of intervals that cover the truth, and of each verdict. And the mean pairs."""
    draw = np.random.default_rng(seed)
    totals = Counter()
    for _ in range(runs):
        outcome = list(simulate_run(machine, ratio, cases, draw))
        totals["alarm"] += cases * any(estimate.verdict in ("worse", "better") for estimate, _ in outcome)
        for estimate, pairs in outcome:
            totals["covered"] += estimate.low <= math.log(ratio) <= estimate.high
            totals[estimate.verdict] += 1
            totals["pairs"] += pairs
    return Counter({name: total / runs / cases for name, total in totals.items()})


def line(name, runs, large):
    machine = MACHINES[name]
    small, big = simulate(machine, 1, 5, runs), simulate(machine, 1, large, runs)
    changed = {ratio: simulate(machine, ratio, 5, runs) for ratio in (1.01, 1.02, 1.03, 1.05, 1.1, 0.95)}
    coverage = min(result["covered"] for result in [small, big, *changed.values()])
    shares = [small["alarm"], big["alarm"], coverage, small["same"], changed[1.02]["same"], changed[1.05]["worse"]]
    return f"| {name} | {' | '.join(f'{share:.1%}' for share in shares)} | {small['pairs']:.1f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--large", type=int, default=500, help="cases in the large suite")
    options = parser.parse_args()
    print(
        f"| Noise | False alarm, 5 cases | False alarm, {options.large} cases | Lowest coverage "
        "| Unchanged reads `same` | +2% reads `same` | +5% reads `worse` | Pairs, unchanged |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    with ProcessPoolExecutor() as pool:
        for text in pool.map(line, MACHINES, [options.runs] * len(MACHINES), [options.large] * len(MACHINES)):
            print(text, flush=True)


if __name__ == "__main__":
    main()
