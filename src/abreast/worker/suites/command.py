"""A shell command as a benchmark. It runs in the side's own source folder."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import IO

from abreast.common.names import CaseId
from abreast.worker.api import Work
from abreast.worker.case_runner import Job
from abreast.worker.failures import CaseEnded
from abreast.worker.import_failures import printed_import_failure_code
from abreast.worker.protocol import CaseInfo, Failure, LoadSuite, SuiteFile
from abreast.worker.suites.case import Case, MeasureJob
from abreast.worker.system.memory import MAXRSS_UNIT_BYTES

# A row's reason quotes the end of a failed command's standard output, and of its standard error.
_QUOTED_BYTES = 600
_QUOTED_LINES = 4


def cases(file: SuiteFile, request: LoadSuite) -> Iterator[Case]:
    name = file.path
    info = CaseInfo(str(CaseId("command", name)), name, file.label, {}, name)
    yield Case(info, partial(_run, _with_own_python(file.path), request.tree))


def _with_own_python(command: str) -> str:
    """Return the command with this side's `python` in place of the environment's, if it names that by its path."""
    python = re.escape(os.path.join(sys.prefix, "bin", "python"))
    if not re.fullmatch(r"[\w./-]+", sys.executable):  # It would need quotes, and may be inside quotes already.
        return command
    return re.sub(rf"(?<![\w./-]){python}[\d.]*(?![\w/-])", sys.executable, command)


def _run(command: str, folder: str, measure: MeasureJob) -> None:
    peak_memory = 0
    is_first_call = True

    def call() -> None:
        nonlocal peak_memory, is_first_call
        # Writing to a file takes time, so only the first call's standard output is kept.
        output = stdout if is_first_call else subprocess.DEVNULL
        is_first_call = False
        process = subprocess.Popen(command, shell=True, cwd=folder, stdout=output, stderr=stderr)
        _, status, usage = os.wait4(process.pid, 0)  # Unlike `process.wait`, this gives the peak memory.
        process.returncode = os.waitstatus_to_exitcode(status)
        peak_memory = usage.ru_maxrss * MAXRSS_UNIT_BYTES
        if process.returncode:
            raise CaseEnded(_failure(process.returncode, _last_lines(stdout), _last_lines(stderr)))

    def forget_output() -> None:
        stdout.truncate(0)
        stderr.truncate(0)

    with tempfile.TemporaryFile("a+b", buffering=0) as stdout, tempfile.TemporaryFile("a+b", buffering=0) as stderr:
        measure(Job(Work(call), after_call=forget_output, read_peak_memory=lambda: peak_memory))


def _failure(status: int, output_lines: list[str], error_lines: list[str]) -> Failure:
    reason = f"The command exited with status {status}. {' | '.join(output_lines + error_lines)}".strip()
    return Failure("failed", reason, printed_import_failure_code("".join(error_lines[-1:])))


def _last_lines(file: IO[bytes]) -> list[str]:
    """Return the file's last lines that hold any words, without the rules that tools such as pytest draw."""
    size = file.seek(0, os.SEEK_END)
    start = file.seek(max(0, size - _QUOTED_BYTES))
    lines = file.read().decode(errors="replace").splitlines()
    if start and len(lines) > 1:
        del lines[0]  # It is cut, perhaps in the middle of a password that could then not be masked.
    return [line.strip("=! \t") for line in lines if re.search(r"\w", line)][-_QUOTED_LINES:]
