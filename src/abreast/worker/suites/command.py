"""A shell command as a benchmark. It runs in the side's own source folder."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import IO

from abreast.common.names import CaseId
from abreast.common.redaction import redact
from abreast.worker.api import Work
from abreast.worker.case_runner import Job
from abreast.worker.failures import CaseEnded
from abreast.worker.import_failures import printed_import_failure_code
from abreast.worker.protocol import CaseInfo, Failure, LoadSuite, SuiteFile
from abreast.worker.suites.case import Case, MeasureJob
from abreast.worker.system.memory import MAXRSS_UNIT_BYTES

_MAX_ERROR_BYTES = 500  # A row's reason quotes at most this much of the standard error.


def cases(file: SuiteFile, request: LoadSuite) -> Iterator[Case]:
    name = redact(file.path)
    info = CaseInfo(str(CaseId("command", name)), name, file.label, {}, name)
    yield Case(info, partial(_run, file.path, request.tree))


def _run(command: str, folder: str, measure: MeasureJob) -> None:
    peak_memory = 0

    def call() -> None:
        nonlocal peak_memory
        process = subprocess.Popen(command, shell=True, cwd=folder, stderr=stderr)
        _, status, usage = os.wait4(process.pid, 0)  # Unlike `process.wait`, this gives the peak memory.
        process.returncode = os.waitstatus_to_exitcode(status)
        peak_memory = usage.ru_maxrss * MAXRSS_UNIT_BYTES
        if process.returncode:
            last_line = _last_line(stderr)
            reason = f"The command exited with status {process.returncode}. {last_line}".strip()
            raise CaseEnded(Failure("failed", reason, printed_import_failure_code(last_line)))

    with tempfile.TemporaryFile("a+b", buffering=0) as stderr:
        measure(Job(Work(call), after_call=lambda: stderr.truncate(0), read_peak_memory=lambda: peak_memory))


def _last_line(file: IO[bytes]) -> str:
    size = file.seek(0, os.SEEK_END)
    file.seek(max(0, size - _MAX_ERROR_BYTES))
    return file.read().decode(errors="replace").strip().rpartition("\n")[2]
