"""A shell command as a benchmark. It runs in the side's own source folder."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial

from abreast.common.redaction import redact
from abreast.worker.api import Work
from abreast.worker.case_runner import Job
from abreast.worker.protocol import CaseInfo, Failure, LoadSuite, SuiteFile
from abreast.worker.suites.case import Case, Ended, Hold, import_failure_code
from abreast.worker.system.memory import USAGE_UNIT


def cases(file: SuiteFile, load: LoadSuite) -> Iterator[Case]:
    name = redact(file.path)
    info = CaseInfo(f"command::{name}", name, file.label, {}, name)
    yield Case(info, partial(_run, file.path, load.tree))


def _run(command: str, folder: str, hold: Hold) -> None:
    peak = 0

    def call() -> None:
        nonlocal peak
        process = subprocess.Popen(command, shell=True, cwd=folder, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        peak = usage.ru_maxrss * USAGE_UNIT
        if process.returncode:
            errors.seek(max(0, errors.seek(0, os.SEEK_END) - 500))
            last = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise Ended(
                Failure(
                    "failed", f"It exited with status {process.returncode}. {last}".strip(), import_failure_code(last)
                )
            )

    with tempfile.TemporaryFile("a+b", buffering=0) as errors:
        hold(Job(Work(call), after=lambda: errors.truncate(0), peak_memory=lambda: peak))
