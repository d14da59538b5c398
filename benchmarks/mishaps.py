"""Kills each long command at random moments, fills the disk under it, and runs two at once. Nothing may be left broken.

python benchmarks/mishaps.py [--kills 10] [--small-disk FOLDER]

The small disk is a file system of a few megabytes that may be filled, such as a tmpfs.
"""

import argparse
import contextlib
import os
import random
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from common import ENVIRONMENT, PACKAGE, commit

import abreast
from abreast.commands.golden.storage.folder import GoldenFolder

SUITE = """
import abreast, lib, numpy
@abreast.benchmark(params={{"n": range({})}}, knobs={{"tile": [1, 2, 3]}})
def case(n, tile):
    return abreast.Work(lambda x: abreast.Timed(lib.COST / tile, x * lib.SCALE), args=(numpy.arange(999.0) + n,))
"""
COMMANDS = {
    "run": "run -k n=1] -o run.xlsx -o run.json --store team",
    "ab": "ab --base HEAD~2 -k n=1]",
    "bisect": "bisect HEAD~2 HEAD -k n=1]",
    "tune": "tune -k n=1] --strategy grid",
    "golden record": "golden record --reason Again",
    "history": "history --add .abreast/runs team -o history.html",
}


class Project:
    def __init__(self, folder, cases=60, is_built=True):
        self.folder, self._mark, self._scale = folder, secrets.token_hex(), 1
        (folder / "benchmarks").mkdir(parents=True)
        (folder / "benchmarks/bench_it.py").write_text(SUITE.format(cases))
        (folder / "pyproject.toml").write_text(PACKAGE * is_built)
        (folder / ".gitignore").write_text("run.*\nteam\ngoldens\nhistory.html\n")
        for cost in (1, 1.0, 2):
            (folder / "lib.py").write_text(f"COST, SCALE = {cost}, 1")
            commit(folder)
        (folder.parent / "tmp").mkdir(exist_ok=True)
        self._variables = ENVIRONMENT | {"MISHAP": self._mark, "TMPDIR": str(folder.parent / "tmp")}
        self._variables["ABREAST_CACHE_DIR"] = str(folder.parent / "cache")

    def edit(self):
        """So that there are new builds to make and goldens to replace."""
        self._scale += 1
        (self.folder / "lib.py").write_text(f"COST, SCALE = 2, {self._scale}")

    def start(self, command):
        words = [sys.executable, "-m", "abreast", *command.split()]
        return subprocess.Popen(
            words, cwd=self.folder, env=self._variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

    def finish(self, process, statuses=(0, 1)):
        said = process.communicate(timeout=200)[0]
        assert process.returncode in statuses and "Traceback" not in said, (
            process.args,
            process.returncode,
            said[-1500:],
        )

    def _left(self):
        return [
            own
            for own in psutil.process_iter(["environ", "cmdline"])
            if (own.info["environ"] or {}).get("MISHAP") == self._mark
        ]

    def check(self):
        """No process is left, and every run and golden opens."""
        end = time.monotonic() + 10
        while left := self._left():
            assert time.monotonic() < end, [own.info["cmdline"] for own in left]
            time.sleep(0.05)
        for pattern in (".abreast/runs/*.json", "team/runs/*.json", "run.json"):
            list(map(abreast.open_run, self.folder.glob(pattern)))
        for place in ("goldens", "tests/goldens"):
            goldens = GoldenFolder(self.folder / place, 0, 0)
            assert all(goldens.read_tensor(name) for own in goldens.manifests().values() for name in own.files)

    def kill(self, command, seconds, number):
        process = self.start(command)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(seconds)
        process.send_signal(number)
        process.communicate(timeout=60)
        self.check()

    def twice(self, command):
        for process in [self.start(command), self.start(command)]:
            self.finish(process)
        self.check()


def timed_run(project, command):
    project.edit()
    began = time.monotonic()
    project.finish(project.start(command))
    return time.monotonic() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--small-disk", type=Path)
    parser.add_argument("--also", action="append", default=[], help="another command, such as a load test's")
    given, draw = parser.parse_args(), random.Random()
    with tempfile.TemporaryDirectory(dir=given.small_disk) as place:
        project = Project(Path(place, "project"))
        for name, command in (COMMANDS | {own: own for own in given.also}).items():
            timed_run(project, command)
            seconds = timed_run(project, command)
            for _ in range(given.kills):
                project.edit()
                if given.small_disk:
                    with Path(place, "filler").open("wb") as filler:
                        os.posix_fallocate(
                            filler.fileno(), 0, shutil.disk_usage(place).free - int(4096 * 2 ** draw.uniform(-1, 8))
                        )
                    project.finish(project.start(command), (0, 1, 2, 3))
                    Path(place, "filler").unlink()
                    project.check()
                else:
                    project.kill(
                        command, draw.uniform(0, seconds), draw.choice([signal.SIGKILL] * 2 + [signal.SIGTERM])
                    )
                project.finish(project.start(command))
            project.edit()
            project.twice(command)
            print(f"{name}: whole after {given.kills} mishaps, and after two at once", flush=True)


if __name__ == "__main__":
    main()
