"""What the benchmarks share."""

import contextlib
import json
import multiprocessing
import os
import random
import subprocess
import sys
import time
from pathlib import Path

# Every tool gets to keep its bytecode.
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}

PACKAGE = """
build-system.requires = ["setuptools"]
project = { name = "lib", version = "1" }
tool.setuptools.py-modules = ["lib"]
"""


def timed(command, cwd):
    began = time.perf_counter()
    done = subprocess.run(command, cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    return time.perf_counter() - began, done


def commit(repository):
    git = ["git", "-C", repository, "-c", "user.name=planted", "-c", "user.email=planted@example.org"]
    for arguments in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "Change"]):
        subprocess.run([*git, *arguments], check=True)


def ab(repository, *arguments):
    """The seconds that `abreast ab` took on the last commit, and the head's rows."""
    command = [sys.executable, "-m", "abreast", "ab", "--base", "HEAD~1", "--format", "json", *arguments]
    seconds, done = timed([*command, "--cache-dir", repository.parent / "cache"], repository)
    if done.returncode > 1:
        sys.exit(done.stderr + done.stdout[:2000])
    return seconds, [row for row in json.loads(done.stdout)["rows"] if row["variant"] == "head"]


def _burst(seed):
    draw = random.Random(seed)
    while multiprocessing.parent_process().is_alive():
        end = time.monotonic() + draw.uniform(0.05, 1.0)
        while time.monotonic() < end:
            pass
        time.sleep(draw.uniform(0.05, 1.0))


@contextlib.contextmanager
def hogs(count, seed):
    """Processes that each take a whole core and leave it again, for up to a second at a time."""
    processes = [multiprocessing.Process(target=_burst, args=(seed * 100 + n,), daemon=True) for n in range(count)]
    for process in processes:
        process.start()
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.join()


def build_reference(folder):
    subprocess.run(
        ["cc", "-O2", "-o", program := Path(folder, "refserver"), Path(__file__).with_name("refserver.c")], check=True
    )
    return program


@contextlib.contextmanager
def reference(program, *flags, under=()):
    with subprocess.Popen(
        list(map(str, [*under, program, "--port", 0, *flags])), stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()
