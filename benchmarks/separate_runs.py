"""False alarms and sensitivity of `abreast compare`, on real runs of identical code that were made apart.

    python benchmarks/separate_runs.py [--runs 8] [--keep FOLDER]

Every second run has the hog beside it. Each pair of runs is compared as it is, and again with the newer one's
times stretched. With --keep, runs that are in the folder already are not made again.
"""

import argparse
import itertools
import json
import statistics
import sys
import tempfile
from pathlib import Path

import make_planted_repo
from common import ENVIRONMENT, hogs, timed

import abreast

COMMANDS = {
    "abreast run": ["-m", "abreast", "run", "--no-build", "-o"],
    "pytest-benchmark": ["-m", "pytest", "tests", "--benchmark-max-time=0.3", "--benchmark-json"],
}
TIMES = ("mean", "median", "min", "max", "p25", "p75", "stdev")
STRETCHES = (1.1, 1.25, 1.5, 2)


def stretched(path, factor, target):
    run = abreast.open_run(path)
    for row in run.rows:
        time = row["metrics"]["time"]
        time |= {name: time[name] * factor for name in TIMES}
        time["mean_interval"] = [end * factor for end in time.get("mean_interval", [])] or None
    run.save(target)
    return target


def times(old, new):
    return [row["metrics"]["time"] for row in abreast.compare(old, new).rows if row["variant"] == "head"]


def summary(name, files, scratch):
    pairs = list(itertools.combinations(files, 2))
    plain = [times(*pair) for pair in pairs]
    every = list(itertools.chain(*plain))
    cells = [
        f"{sum(any(time['verdict'] in ('worse', 'better') for time in run) for run in plain)} of {len(pairs)}",
        f"{sum(any(abs(time['ratio'] - 1) > 0.07 for time in run) for run in plain)} of {len(pairs)}",
        f"{statistics.mean(time['interval'][0] <= 1 <= time['interval'][1] for time in every):.1%}",
    ]
    for factor in STRETCHES:
        slowed = [time for old, new in pairs for time in times(old, stretched(new, factor, scratch / "slow.json"))]
        cells.append(f"{statistics.mean(time['verdict'] == 'worse' for time in slowed):.0%}")
    print(f"| {name} | {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=8)
    parser.add_argument("--keep", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        make_planted_repo.main(repository := scratch / "planted")
        ENVIRONMENT["PYTHONPATH"] = str(repository / "src")
        (kept := (options.keep or scratch).resolve()).mkdir(exist_ok=True)
        files = {tool: [kept / f"{tool} {turn}.json" for turn in range(options.runs)] for tool in COMMANDS}
        for turn, (tool, command) in itertools.product(range(options.runs), COMMANDS.items()):
            if not files[tool][turn].exists():
                with hogs(turn % 2, turn):
                    _, done = timed([sys.executable, *command, files[tool][turn]], repository)
                assert json.loads(files[tool][turn].read_text()), done.stdout + done.stderr
        caught = " | ".join(f"Caught at {factor}×" for factor in STRETCHES)
        print(f"| Runs made by | Pairs with a false alarm | The same, by a fixed 7% | Coverage | {caught} |")
        for tool, own in files.items():
            summary(tool, own, scratch)


if __name__ == "__main__":
    main()
