"""Bisection of 128 commits beside a bursty CPU hog: with one +5% commit, and with none.

python benchmarks/bisections.py [--runs 20] [--asv PATH_TO_ASV] [--asv-runs 5] [--wheels]

With --wheels, the project is a package, which each tool builds in its default way.
"""

import argparse
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from common import ENVIRONMENT, PACKAGE, commit, hogs, timed

COMMITS = 128
ASV = {"version": 1, "project": "lib", "repo": ".", "branches": ["HEAD"], "environment_type": "virtualenv"}
ASV |= {"benchmark_dir": "asv_suite", "env_dir": "../asv/env", "results_dir": "../asv/results"}
COPY = "import shutil, site; to = site.getsitepackages()[0]; shutil.copy('{build_dir}/lib.py', to); "
COPY += "shutil.rmtree(to + '/__pycache__', True)"  # or a copy within the same second would go unnoticed
UNBUILT = {"build_command": [], "uninstall_command": [], "install_command": [f'python -c "{COPY}"']}
FILES = {
    ".gitignore": "__pycache__\n",
    "asv.conf.json": json.dumps(ASV),
    "asv_suite/__init__.py": "",
    "asv_suite/it.py": "import lib\ndef time_work(): lib.work()",
    "benchmarks/bench_it.py": "import abreast, lib\n@abreast.benchmark\ndef work(): return lib.work",
}
LIBRARY = """# {}
def work():
    for _ in range({}):
        sorted({{str(n): n * n for n in range(50)}})
"""


def history(folder, culprit):
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    for number in range(COMMITS + 1):
        (folder / "lib.py").write_text(LIBRARY.format(number, 105 if culprit and number >= culprit else 100))
        commit(folder)
    return subprocess.check_output(["git", "rev-list", "--reverse", "HEAD"], cwd=folder, text=True).split()


def ours(folder, commits):
    command = [sys.executable, "-m", "abreast", "bisect", commits[0], "HEAD", "--format", "json"]
    seconds, done = timed([*command, "--cache-dir", folder.parent / "cache"], folder)
    return seconds, [own["commit"] for own in json.loads(done.stdout)["culprits"]]


def theirs(asv, folder, commits):
    seconds, done = timed([asv, "find", f"{commits[0]}..HEAD", "time_work"], folder)
    if not (named := re.findall(r"regression found: (\w+)", done.stdout)):
        sys.exit(done.stdout[-2000:] + done.stderr)
    return seconds, [own for own in commits if own.startswith(named[0])]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--asv")
    parser.add_argument("--asv-runs", type=int, default=5, help="of those with a culprit")
    parser.add_argument("--wheels", action="store_true")
    given = parser.parse_args()
    if given.wheels:
        FILES["pyproject.toml"] = PACKAGE
    else:
        FILES["asv.conf.json"] = json.dumps(ASV | UNBUILT)
    found = {}
    with tempfile.TemporaryDirectory() as place:
        ENVIRONMENT["HOME"] = place  # for asv's machine file
        if given.asv:
            Path(place, "asv.conf.json").write_text(FILES["asv.conf.json"])
            timed([given.asv, "machine", "--yes"], place)
        for run in range(given.runs):
            for kind, culprit in (("+5%", random.Random(run).randint(2, COMMITS)), ("flat", None))[: 2 - given.wheels]:
                commits = history(folder := Path(place, f"{kind}{run}"), culprit)
                tools = {"abreast": ours}
                if given.asv and culprit and run < given.asv_runs:
                    timed([given.asv, "setup"], folder)
                    tools["asv find"] = lambda *where: theirs(given.asv, *where)
                for tool, find in tools.items():
                    with hogs(1, run):
                        seconds, named = find(folder, commits)
                    is_right = named == ([commits[culprit]] if culprit else [])
                    found.setdefault((tool, kind), []).append((seconds, is_right))
                    places = [own and commits.index(own) for own in named]
                    print(tool, kind, f"{seconds:.0f} s", culprit, places, file=sys.stderr, flush=True)
    for (tool, kind), runs in found.items():
        seconds, right = zip(*runs, strict=True)
        print(f"| {tool} | {kind} | {sum(right)} of {len(runs)} | {statistics.median(seconds):.1f} |")
