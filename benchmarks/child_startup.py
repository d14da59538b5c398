"""Measures what abreast adds to a Python that a benchmark starts.

It takes the variables of a real worker, and starts Pythons with and without them in turn.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import uv

import abreast

PROGRAMS = {
    "nothing": "pass",
    "the standard library": "import argparse, asyncio, dataclasses, decimal, json, logging, typing",
}
COUNT_MODULES = "import sys; print(len(sys.modules))"


def worker_variables(python: Path) -> dict[str, str]:
    command = "python -c 'import json, os; print(json.dumps(dict(os.environ)))' > variables.json"
    abreast.run(command=command, python=python, smoke=True)
    return json.loads(Path("variables.json").read_text())


def seconds(command: list[str], variables: dict[str, str]) -> float:
    began = time.perf_counter()
    subprocess.run(command, env=variables, check=True)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--starts", type=int, default=40)
    starts = parser.parse_args().starts
    subprocess.run([uv.find_uv_bin(), "venv", "-q", "--python", sys.executable, ".venv"], check=True)
    python = Path(".venv/bin/python").absolute()
    plain = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    plain["PATH"] = f"{python.parent}{os.pathsep}{plain['PATH']}"
    sides = {"plain": plain, "under abreast": worker_variables(python)}
    for label, variables in sides.items():
        count = subprocess.check_output(["python", "-c", COUNT_MODULES], env=variables, text=True)
        print(f"modules at the start, {label}: {count.strip()}")
    for name, code in PROGRAMS.items():
        times = [[seconds(["python", "-c", code], variables) for variables in sides.values()] for _ in range(starts)]
        added = statistics.median(ours - theirs for theirs, ours in times)
        print(f"importing {name}: {statistics.median(pair[0] for pair in times) * 1e3:.1f} ms, {added * 1e3:+.2f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
