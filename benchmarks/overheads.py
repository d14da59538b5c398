"""What abreast itself costs in each command and Python function, on small and large inputs.

python benchmarks/overheads.py [TEXT ...]    # only the lines that contain one
"""

import random
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import ENVIRONMENT, build_reference, commit, reference, timed

import abreast

BENCHMARK = """
import abreast, lib, numpy, time
@abreast.benchmark(params={{"n": range({})}}, knobs={{"tile": range(1000)}})
def case(n, tile): return {}
"""
SHORT = "lambda: sum(range(10_000 * lib.SIZE))"
GOLDEN = "abreast.Work(numpy.tanh, args=(numpy.arange(64.0) + n,))"
AB, RUN = ("ab --base HEAD~1", "ab(base='HEAD~1')"), ("run", "run()")
SMOKE = ("ab --base HEAD~1 --smoke", "ab(base='HEAD~1', smoke=True)")
BISECT = ("bisect HEAD~8 HEAD", "bisect('HEAD~8', 'HEAD')")
SAVED = [
    ("report saved.json", "report('saved.json')"),
    ("compare saved.json saved.json", "compare('saved.json', 'saved.json')"),
]
SAVED += [("history", "history()")]
RECORD = [(f"golden {verb}", f"{verb}_goldens()") for verb in ("record", "check", "prune")]
RECORD += [("golden diff --base HEAD", "diff_goldens(base='HEAD')")]
TRACE = [
    (
        "load {url} --model m --trace trace.{} --duration 1".replace("{}", end),
        f"load('{{url}}', model='m', trace='trace.{end}', duration=1)",
    )
    for end in ("csv", "jsonl")
]


def once(pair):
    """By the command alone, for what takes minutes."""
    return pair[0], None


def suite(cases, work, files=0):
    def make(folder):
        (folder / "benchmarks").mkdir()
        (folder / "benchmarks/bench_it.py").write_text(BENCHMARK.format(cases, work))
        (folder / ".gitignore").write_text("saved.json")
        for number in range(files):
            (path := folder / "data" / str(number // 500) / f"{number}.txt").parent.mkdir(parents=True, exist_ok=True)
            path.write_text(str(number))
        for version in range(9):
            (folder / "lib.py").write_text(f"SIZE = {1 + (version > 2)}  # {version}\n")
            commit(folder)

    return make


def trace(requests):
    def make(folder):
        draw = random.Random(0)
        rows = [(100 * number, draw.randrange(9, 4000), draw.randrange(1, 9)) for number in range(requests)]
        (folder / "trace.csv").write_text(
            "timestamp,input_length,output_length\n" + "".join("{},{},{}\n".format(*row) for row in rows)
        )
        line = '{{"timestamp": {0}, "input_length": {1}, "output_length": {2}, "hash_ids": [1, {0}]}}\n'
        (folder / "trace.jsonl").write_text("".join(line.format(*row) for row in rows))

    return make


def objective(trials):
    return None, f"tune(lambda a, b: abs(a - 7) + b, dict(a=range(300), b=range(300)), trials={trials})"


INPUTS = {
    "1 case of 100 µs": (
        suite(1, SHORT),
        [RUN, *SAVED, SMOKE, AB, BISECT, ("tune --trials 20", "tune(trials=20)"), ("machine", "machine()")],
    ),
    "100 cases": (suite(100, SHORT), [RUN, *SAVED, SMOKE, once(AB), once(BISECT)]),
    "1,000 cases": (suite(1000, SHORT), [once(RUN), *SAVED, SMOKE, once(AB)]),
    "A call of 100 ns": (
        suite(1, "abreast.Work(divmod, args=(10**20, 7))"),
        [RUN, AB, (None, "measure(divmod, (10**20, 7))")],
    ),
    "A call of 10 s": (suite(1, "lambda: time.sleep(10)"), [once(RUN), once(AB), (None, "measure(time.sleep, (10,))")]),
    "An output of 1 GB": (
        suite(1, "lambda x=numpy.ones(2**27): x"),
        [RUN, SMOKE, AB, (None, "measure(lambda x=numpy.ones(2**27): x)")],
    ),
    "A repository of 50,000 files": (suite(1, SHORT, 50_000), [RUN, SMOKE, AB, once(BISECT)]),
    "1,000 goldens": (suite(1000, GOLDEN), RECORD),
    "10,000 goldens": (suite(10_000, GOLDEN), RECORD),
    "A trace of 100,000 requests": (trace(10**5), TRACE),
    "A trace of a million requests": (trace(10**6), TRACE),
    "A plain objective": (lambda _: None, [objective(50), objective(500)]),
}


def cost(command, folder):
    """Seconds; those of them outside the work's own timed calls; and the peak megabytes of its largest process."""
    before = set(folder.glob(".abreast/runs/*"))
    began, variables = time.perf_counter(), ENVIRONMENT | {"ABREAST_CACHE_DIR": str(folder.parent / "cache")}
    # Through a small process, since a child starts out with its parent's peak.
    script = "import os, subprocess, sys; subprocess.run(sys.argv[1:], stdout=2); "
    script += "import resource; print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    done = subprocess.run(
        [sys.executable, "-S", "-c", script, sys.executable, *command],
        cwd=folder,
        env=variables,
        capture_output=True,
        text=True,
    )
    seconds, own = time.perf_counter() - began, 0.0
    if "Traceback" in done.stderr or "\nabreast: " in f"\n{done.stderr}":
        sys.exit(done.stderr[-2000:])
    for file in set(folder.glob(".abreast/runs/*")) - before:
        run = abreast.open_run(file)
        own += sum(a * b for columns in run.samples for a, b in zip(columns["seconds"], columns["calls"], strict=True))
        own += sum(row["metrics"]["duration"]["value"] for row in run.rows if "duration" in row["metrics"])
        if run.kind == "run":
            run.save(folder / "saved.json")
    return seconds, seconds - own if own else None, int(done.stdout) / 1e3


def main():
    for command in (["-c", "import numpy"], ["-c", "import abreast"], ["-m", "abreast", "--help"]):
        print(
            f"python {shlex.join(command)}: {min(timed([sys.executable, *command], '.')[0] for _ in range(20)):.3f} s"
        )
    print("| Input | Command | Seconds | Outside the work | MB | From Python: seconds |")
    for name, (make, pairs) in INPUTS.items():
        if not (pairs := [pair for pair in pairs if any(text in f"{name} {pair}" for text in sys.argv[1:] or [""])]):
            continue
        with (
            tempfile.TemporaryDirectory() as scratch,
            reference(build_reference(scratch), "--ttft-ms", 1, "--itl-ms", 1) as url,
        ):
            (folder := Path(scratch, "project")).mkdir()
            make(folder)
            for command, call in pairs:
                found = [cost(["-m", "abreast", *command.format(url=url).split()], folder)] if command else []
                if call and "record" in call:
                    shutil.rmtree(folder / "goldens")
                found += (
                    [cost(["-c", f"import abreast, numpy, time; abreast.{call.format(url=url)}"], folder)]
                    if call
                    else []
                )
                seconds, outside, megabytes = found[0]
                figures = [
                    f"{seconds:.1f}",
                    f"{outside:.1f}" if outside else "",
                    f"{megabytes:,.0f}",
                    f"{found[-1][0]:.1f}" if call else "",
                ]
                print(f"| {name} | `{command or call}` | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
