"""Verdicts and time on a repository whose slowdowns are known, beside asv's.

    python benchmarks/planted.py [--runs 20] [--asv PATH_TO_ASV] [--suite benchmarks|asv_suite|tests]

Every second run has a bursty CPU hog beside it. With --asv, the two tools take turns, both with warm builds.
"""

import argparse
import re
import statistics
import tempfile
from pathlib import Path

import make_planted_repo
from common import ENVIRONMENT, ab, hogs, timed
from make_planted_repo import CASES


def abreast_verdicts(repository, suite):
    seconds, rows = ab(repository, suite)
    return seconds, {next(iter(row["params"].values())): row["verdict"] for row in rows}


def asv_verdicts(repository, asv):
    seconds, done = timed([asv, "continuous", "--factor", "1.02", "HEAD~1", "HEAD"], repository)
    assert "time_work" in done.stdout, done.stdout + done.stderr
    marks = re.findall(r"^\| ([-+]) .*time_work\('(\w+)'\)", done.stdout, re.MULTILINE)
    return seconds, dict.fromkeys(CASES, "same") | {case: "worse" if mark == "+" else "better" for mark, case in marks}


def summary(name, results):
    slowed = [verdicts[case] for _, verdicts in results for case in CASES if "same" not in case]
    unchanged = [[verdicts[case] for case in CASES if "same" in case] for _, verdicts in results]
    alarms = sum(bool({"worse", "better"} & set(run)) for run in unchanged)
    same = sum(run.count("same") for run in unchanged)
    times = [seconds for seconds, _ in results]
    means = " | ".join(f"{statistics.mean(part):.1f}" if part else "" for part in (times[::2], times[1::2]))
    print(
        f"| {name} | {means} | {slowed.count('worse')} of {len(slowed)} | {alarms} of {len(results)} "
        f"| {same} of {sum(map(len, unchanged))} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--asv", help="the asv command, from an environment that also has virtualenv")
    parser.add_argument("--asv-runs", type=int, default=10, help="how many of the runs asv takes its turn in")
    parser.add_argument("--suite", default="benchmarks")
    parser.add_argument("--hogs", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        repository = Path(folder, "planted")
        make_planted_repo.main(repository)
        tools = {"abreast": lambda: abreast_verdicts(repository, options.suite)}
        ab(repository, options.suite, "--smoke")
        if options.asv:
            tools["asv"] = lambda: asv_verdicts(repository, options.asv)
            ENVIRONMENT["HOME"] = folder  # for asv's machine file
            timed([options.asv, "machine", "--yes"], repository)
            timed([options.asv, "continuous", "--quick", "HEAD~1", "HEAD"], repository)
        results = {name: [] for name in tools}
        for run in range(options.runs):
            for name, tool in list(tools.items())[: 2 if run < options.asv_runs else 1]:
                with hogs(options.hogs * (run % 2), run):
                    seconds, verdicts = tool()
                results[name].append((seconds, verdicts))
                wrong = {case: v for case, v in verdicts.items() if v != ("same" if "same" in case else "worse")}
                print(f"run {run}, {name}: {seconds:.1f} s {wrong}", flush=True)
    print("| Tool | Seconds, quiet | Seconds, beside the hog | Slowdowns caught | Runs with a false alarm | `same` |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, outcome in results.items():
        summary(name, outcome)
    turns = [(ours[0], theirs[0]) for ours, theirs in zip(results["abreast"], results.get("asv", []), strict=False)]
    for name, part in {"In all": turns, "Quiet": turns[::2], "Beside the hog": turns[1::2]}.items():
        if part:
            ours, theirs = map(sum, zip(*part, strict=True))
            print(f"{name}, in turn, abreast took {ours / theirs:.2f} of asv's time.")


if __name__ == "__main__":
    main()
