"""Replays tables of real kernels' times: the mean fraction of the optimum that each strategy finds.

python benchmarks/tuners.py TABLE.csv ... [--strategies surrogate,opentuner] [--seeds 20]

A table has a column for each knob, and `time_ms`. An empty time is a failure, and an absent row is forbidden.
Strategies named `kernel_tuner:NAME` need kernel_tuner.
"""

import argparse
import contextlib
import csv
import io
import itertools
import math
import random
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import abreast

MARKS = (50, 100, 200)
OPTUNA_PROPOSALS = 500  # it repeats itself more and more, and each proposal takes longer


def read(path):
    with path.open(newline="") as file:
        (*names, _), *rows = csv.reader(file)
    times = {tuple(map(int, row[:-1])): float(row[-1] or math.inf) for row in rows}
    return {name: sorted(set(column)) for name, column in zip(names, zip(*times, strict=True), strict=True)}, times


class CappedOptuna:
    def __init__(self, knobs, seed):
        from abreast.commands.tune.search.with_optuna import Optuna
        from abreast.worker.space import Space

        own, count = Optuna(Space(knobs, None, {}), seed, None), itertools.count()
        self.ask, self.tell = lambda: own.ask() if next(count) < OPTUNA_PROPOSALS else None, own.tell


def kernel_tuner(name, knobs, times, seed):
    """Its own strategy and search space, with `measure` in place of its runner."""
    from constraint import FunctionConstraint
    from kernel_tuner.interface import Options, strategy_map
    from kernel_tuner.searchspace import Searchspace
    from kernel_tuner.util import TuningBudget

    def drive(_, measure):
        def run(configs, options):
            configs = list(map(tuple, configs))
            costs = [measure(dict(zip(knobs, config, strict=True))) for config in configs]
            options.budget.add_evaluations(len(set(configs) - seen))
            seen.update(configs)
            return [dict(zip(knobs, c, strict=True), time=min(t, 1e20)) for c, t in zip(configs, costs, strict=True)]

        seen = set()
        random.seed(seed)
        np.random.seed(seed)
        space = Searchspace(knobs, [FunctionConstraint(lambda *config: config in times)], 1 << 30)
        runner = SimpleNamespace(run=run, add_strategy_time=id, dev=SimpleNamespace(max_threads=1 << 30))
        options = {
            "tune_params": knobs,
            "restrictions": None,
            "objective": ["time"],
            "objective_higher_is_better": [False],
        }
        options |= {"strategy_options": {"max_fevals": MARKS[-1]}, "unique_results": {}, "verbose": False, "cache": {}}
        with contextlib.redirect_stdout(io.StringIO()):
            strategy_map[name].tune(space, runner, Options(options | {"budget": TuningBudget(max_fevals=MARKS[-1])}))

    return drive


def replay(strategy, knobs, times, seed, trials):
    """The fractions at each mark, and the seconds between one evaluation and the next."""
    seen, moments = [], []

    def objective(**config):
        moments.append(time.perf_counter())
        seen.append(times[tuple(config.values())])
        return seen[-1]

    if strategy == "optuna":
        strategy = CappedOptuna(knobs, seed)
    elif strategy.startswith("kernel_tuner:"):
        strategy = kernel_tuner(strategy.partition(":")[2], knobs, times, seed)
    allowed = lambda **config: tuple(config[name] for name in knobs) in times  # noqa: E731
    abreast.tune(objective, knobs, constraint=allowed, trials=trials, seed=seed, strategy=strategy)
    return [min(times.values()) / min(seen[:mark]) for mark in MARKS if mark <= trials], np.diff(moments)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="+", type=Path)
    parser.add_argument("--strategies", default="surrogate,opentuner,optuna,random")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--trials", type=int, default=MARKS[-1])
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    tables = list(map(read, given.tables))
    print(f"| Strategy | {' | '.join(map(str, MARKS))} | ms to choose: mean, p99 | each table, at {MARKS[0]} |")
    for name in given.strategies.split(","):
        runs = [replay(name, *table, seed, given.trials) for table in tables for seed in range(given.seeds)]
        fractions, gaps = np.array([own for own, _ in runs]), 1e3 * np.concatenate([own for _, own in runs])
        each = " ".join(f"{own:.2f}" for own in fractions[:, 0].reshape(len(tables), -1).mean(1))
        means = " | ".join(f"{own:.3f}" for own in fractions.mean(0))
        print(f"| {name} | {means} | {gaps.mean():.1f}, {np.quantile(gaps, 0.99):.1f} | {each} |", flush=True)
