"""How many wrong changes `ab` and `golden check` catch, and how many harmless ones they pass.

python benchmarks/wrong_changes.py [SET ...] [-k TEXT] [--all]

A set is a file in changes/, or a folder with a lib.py and its benchmarks. The name of a wrong change starts with
`bad_`, and that of a harmless one with `ok_`. The set is committed, its goldens are recorded, and then its changes
are switched on.
"""

import argparse
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

from common import commit, timed

SETS = Path(__file__).with_name("changes")
BENCHMARK = """
import abreast, lib

@abreast.benchmark(params={"case": list(lib.CASES)})
def changed(case):
    build, change, dtype = lib.CASES[case]
    return build(change if lib.APPLIED else "", dtype)
"""


def abreast(repository, *arguments):
    """Run a command, and return its seconds and its rows, without the baseline's."""
    seconds, done = timed([sys.executable, "-m", "abreast", *arguments, "--format", "json"], repository)
    if not done.stdout:
        sys.exit(done.stderr)
    return seconds, [row for row in json.loads(done.stdout)["rows"] if row["variant"] != "base"]


def report(title, seconds, rows, shows_all):
    wrong = [row for row in rows if "bad_" in row["id"]]
    harmless = [row for row in rows if "ok_" in row["id"]]
    caught = [row for row in wrong if row["outputs"] == "differ"]
    passed = [row for row in harmless if row["outputs"] == "match"]
    print(
        f"| {title} | {len(caught)} of {len(wrong)} | {len(passed)} of {len(harmless)} | {seconds:.0f} s |", flush=True
    )
    for row in rows:
        if shows_all or row not in caught + passed:
            print(f"    {row['case']}: {row['outputs']}. {(row['outputs_reason'] or row['reason'] or '')[:300]}")


def try_set(name, repository, options):
    library = repository / "lib.py"
    if Path(name).is_dir():
        shutil.copytree(name, repository)
    else:
        (repository / "benchmarks").mkdir(parents=True)
        (repository / "benchmarks" / "bench_changes.py").write_text(BENCHMARK)
        shutil.copy(SETS / f"{name}.py", library)
    commit(repository)
    selection = [argument for text in options.k for argument in ("-k", text)]
    if "golden" in options.commands:
        for row in abreast(repository, "golden", "record", *selection)[1]:
            if row.get("golden") != "recorded":
                print(f"    {row['case']} was not recorded: {row['outputs_reason'] or row['reason']}")
    library.write_text(re.sub(r"^([A-Z]+) = False", r"\1 = True", library.read_text(), count=1, flags=re.M))
    if "ab" in options.commands:
        report(f"{name} | ab", *abreast(repository, "ab", "--smoke", *selection), options.all)
    if "golden" in options.commands:
        report(f"{name} | golden check", *abreast(repository, "golden", "check", *selection), options.all)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=sorted(path.stem for path in SETS.glob("*.py")))
    parser.add_argument("-k", action="append", default=[], help="only the cases whose name has this text")
    parser.add_argument("--commands", nargs="+", choices=["ab", "golden"], default=["ab", "golden"])
    parser.add_argument("--all", action="store_true", help="also list the cases that were judged rightly")
    given = parser.parse_args()
    print("| Set | Command | Wrong changes caught | Harmless changes passed | Time |")
    for set_name in given.sets:
        with tempfile.TemporaryDirectory() as scratch:
            try_set(set_name, Path(scratch, "repository"), given)
