"""Time and peak memory of `abreast report`, for each format, on a large run and on one ten times as large.

python benchmarks/reports.py [--cases 1000] [--samples 1000000]
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import ENVIRONMENT

from abreast.commands.ab.result import AbRun

FORMATS = ("table", "json", "xlsx", "html", "md", "csv")


def make_run(path, cases, samples):
    """A base and a head for each case, of which a tenth are slower."""
    import numpy as np

    from abreast.results import statistics, summaries
    from abreast.results.row import new_metric, new_row

    draw, each = np.random.default_rng(0), samples // cases // 2
    process, question = np.arange(each) * 10 // each, statistics.VerdictCriteria.for_ratios(0.02, 0.01 / cases)
    run = AbRun(started="", ending="complete", sides=[{"label": "base"}, {"label": "head"}])
    for case in range(cases):
        name, size, base = f"operator_{case // 5}[size={4 ** (case % 5)}]", 4 ** (case % 5), None
        key = f"bench_{case // 100}.py::{name}"
        for variant in ("base", "head"):
            slow = 1.1 if variant == "head" and case % 10 == 0 else 1
            seconds = 1e-5 * size * slow * draw.lognormal(0, 0.02, each)
            own = dict(enumerate((np.bincount(process, seconds) / np.bincount(process)).tolist()))
            estimate = base and statistics.judge(
                summaries.paired_differences(*map(summaries.logarithms, (base, own))), question
            )
            found = {"time": summaries.time_metric(own, seconds, [each], base, estimate)}
            found["peak_memory"] = new_metric("peak_memory", value=size * 3e6)
            about = {"case": name, "params": {"size": size}, "verdict": found["time"]["verdict"], "outputs": "match"}
            run.rows.append(new_row(key, found, variant=variant, baseline=base is None, **about))
            columns = {"seconds": seconds.tolist(), "calls": [1] * each, "process": process.tolist()}
            run.samples.append({"id": key, "variant": variant, **columns, "round": [0] * each, "use": ["kept"] * each})
            base = own
    run.save(path)


def render(path, ending):
    """Seconds, and megabytes at the peak, from the start of the process to its end."""
    target = [] if ending == "table" else ["-o", path.with_name(f"out.{ending}")]
    began = time.perf_counter()
    command = [sys.executable, "-m", "abreast", "report", path, *target]
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=ENVIRONMENT)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0
    return time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--samples", type=int, default=1_000_000)
    options = parser.parse_args()
    results = {ending: [] for ending in FORMATS}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run.json")
        for times in (1, 10):
            # In another process, since a child starts out with its parent's peak.
            maker = multiprocessing.Process(
                target=make_run, args=(path, options.cases * times, options.samples * times)
            )
            maker.start()
            maker.join()
            for ending in FORMATS:
                results[ending].append(render(path, ending))
    print("| Format | Seconds | MB | Ten times the run: seconds | MB |")
    for ending, sizes in results.items():
        print(f"| {ending} | {' | '.join(f'{seconds:.1f} | {memory:,.0f}' for seconds, memory in sizes)} |")


if __name__ == "__main__":
    main()
