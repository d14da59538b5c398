"""What abreast itself costs, on small and large inputs.

python benchmarks/overheads.py
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from common import ab, commit, timed

BENCHMARK = "import abreast, numpy, lib\n@abreast.benchmark(params={{'n': range({})}})\ndef case(n): return {}\n"
SUITES = {
    "1 case of 100 µs": (1, "lambda: sum(range(10_000))", 0),
    "100 such cases": (100, "lambda: sum(range(10_000))", 0),
    "1,000 such cases": (1000, "lambda: sum(range(10_000))", 0),
    "1 case of 50 ns": (1, "abreast.Work(divmod, args=(1000, 7))", 0),
    "1 case in a repository of 50,000 files": (1, "lambda: sum(range(10_000))", 50_000),
    "An output of 1 GB": (1, "lambda x=numpy.ones(2**27): x", 0),
}


def repository(folder, cases, work, files):
    (folder / "benchmarks").mkdir(parents=True)
    (folder / "benchmarks/bench_it.py").write_text(BENCHMARK.format(cases, work))
    for number in range(files):
        (path := folder / "data" / str(number // 500) / f"{number}.txt").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(number))
    for version in (1, 2):
        (folder / "lib.py").write_text(f"VERSION = {version}\n")
        commit(folder)
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--largest", type=int, default=100, help="the most cases to time; 1000 takes minutes")
    largest = parser.parse_args().largest
    print("| Input | First `--smoke` | Next `--smoke` | `abreast ab` |")
    print("|---|--:|--:|--:|")
    for command in (["-c", "import numpy"], ["-c", "import abreast"], ["-m", "abreast", "--help"]):
        best = min(timed([sys.executable, *command], ".")[0] for _ in range(10))
        print(f"| `python {subprocess.list2cmdline(command)}` | | {best:.3f} | |", flush=True)
    for name, suite in SUITES.items():
        with tempfile.TemporaryDirectory() as scratch:
            folder = repository(Path(scratch, "project"), *suite)
            runs = [ab(folder, "--smoke")[0], ab(folder, "--smoke")[0], ab(folder)[0] if suite[0] <= largest else None]
            print(f"| {name} | {' | '.join(f'{run:.1f}' if run else '' for run in runs)} |", flush=True)


if __name__ == "__main__":
    main()
