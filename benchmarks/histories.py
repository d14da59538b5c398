"""The time that `abreast history` takes on many saved runs, and whether it finds a planted 5% step.

python benchmarks/histories.py [--runs 5000] [--cases 200] [--noise 0.02]
python benchmarks/histories.py --short 500  # false and found steps in so many short series of each kind
"""

import argparse
import itertools
import json
import random
import sys
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
from common import timed

from abreast.commands.history import steps
from abreast.commands.run.result import SuiteRun
from abreast.results import formats
from abreast.results.row import new_metric, new_row


def saved_run(commit, hour, times, cpu="Some CPU"):
    rows = [
        new_row(
            name,
            {
                "time": new_metric("time", mean=own),
                "peak_memory": new_metric("peak_memory", value=2.0**25 + hour % 7 * 4096),
            },
        )
        for name, own in times.items()
    ]
    started = (datetime(2026, 1, 1, tzinfo=UTC) + timedelta(hours=hour)).isoformat()
    about = {"machine": {"cpu": cpu, "cores": 8}, "sides": [{"commit": commit}]}
    return formats.encode(SuiteRun(started=started, ending="complete", rows=rows, **about))


def wandering_series(generator, runs, noise, correlation):
    """Return figures whose logarithms have this standard deviation, and this correlation between neighbours."""
    values = [generator.normal(0, noise)]
    for shock in generator.normal(0, noise * (1 - correlation**2) ** 0.5, runs - 1):
        values.append(correlation * values[-1] + shock)
    return np.exp(values)


def show_short_series(count):
    """Print the share of series with a false step, and the share in which a step in the middle is found."""
    generator = np.random.default_rng(0)
    print("| Correlation | Noise | Runs | False | 5% found | 10% found | 20% found |")
    for correlation, noise, runs in itertools.product((0, 0.5, 0.8, 0.9), (0.01, 0.03, 0.08), (12, 30, 60)):
        samples = [wandering_series(generator, runs, noise, correlation) for _ in range(count)]
        shares = [np.mean([bool(steps.find(values, 0.02, 0.01)) for values in samples])]
        for ratio in (1.05, 1.1, 1.2):
            step = np.where(np.arange(runs) < runs // 2, 1, ratio)
            found = [steps.find(values * step, 0.02, 0.01) for values in samples[: count // 5]]
            shares.append(np.mean([any(abs(one.position - runs // 2) <= 3 for one in each) for each in found]))
        print(f"| {correlation} | {noise:.0%} | {runs} |", " | ".join(f"{share:.1%}" for share in shares), "|")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5000)
    parser.add_argument("--cases", type=int, default=200)
    parser.add_argument("--noise", type=float, default=0.02)
    parser.add_argument("--keep", help="a folder to work in")
    parser.add_argument("--short", type=int, metavar="SERIES")
    given, draw = parser.parse_args(), random.Random(0)
    if given.short:
        show_short_series(given.short)
        sys.exit()
    planted = {draw.randrange(given.cases): draw.randrange(given.runs // 10, given.runs * 9 // 10) for _ in range(10)}
    with tempfile.TemporaryDirectory() as place:
        (runs := Path(given.keep or place, ".abreast", "runs")).mkdir(parents=True)

        def save(number):
            times = {}
            for case in range(given.cases):
                stall = draw.expovariate(4) if draw.random() < 0.01 else 0
                level = 1.05 if number >= planted.get(case, number + 1) else 1
                times[f"bench.py::case[n={case}]"] = 1e-3 * level * (draw.lognormvariate(0, given.noise) + stall)
            (runs / f"{number}.json").write_bytes(saved_run(f"{number:07x}".ljust(40, "0"), number, times))

        def show(step, *arguments):
            command = [sys.executable, "-m", "abreast", "history", "--cache-dir", Path(place, "cache"), *arguments]
            seconds, done = timed(command, runs.parents[1])
            print(f"| {step} | {seconds:.2f} |", done.stderr[-500:] * bool(done.returncode))
            return done.stdout

        for number in range(given.runs - 1):
            save(number)
        show("The first time")
        save(given.runs - 1)
        show("With one new run")
        show("Indexed")
        show("As a page", "-o", "history.html")
        changes = json.loads(show("As JSON", "--format", "json"))["changes"]
    found = {int(own["id"][17:-1]): int(own["commit"][:7], 16) for own in changes}
    off = [abs(found[case] - at) for case, at in planted.items() if case in found]
    print(f"{len(off)} of {len(planted)} steps found, off by {off} runs; {len(changes) - len(off)} false")
