"""Owns a run's child processes, its scratch folder and its deadline."""

import contextlib
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from abreast.common.errors import BuildError, OutOfTime

# An error quotes only the end of a failed command's output, where the cause usually is.
_QUOTED_LINES = 20
_QUOTED_BYTES = 8000
_MAX_OUTPUT_BYTES = 1 << 20


class Supervisor:
    def __init__(self, max_time: float | None = None) -> None:
        self.deadline = time.monotonic() + (max_time or math.inf)
        self.cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self.scratch = Path(tempfile.mkdtemp(prefix="abreast-")).resolve()
        script = Path(__file__).with_name("reaper.py")
        self._reaper = subprocess.Popen(
            [sys.executable, "-I", "-S", script, self.scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.cleanup.close()
        finally:
            self._reaper.communicate(b"!\n")

    def spawn(self, command: Sequence[str | Path], **options: Any) -> subprocess.Popen[bytes]:
        """Start a process in a group of its own, which can be paused as one and never sees the user's Ctrl-C."""
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True, **options)
        self._tell_reaper(f"+{process.pid}")
        return process

    def kill(self, process: subprocess.Popen[bytes]) -> None:
        """Kill whatever is left of a spawned process and its children."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        self._tell_reaper(f"-{process.pid}")

    def run_step(self, step: str, command: Sequence[str | Path], cwd: Path, env: Mapping[str, str]) -> str:
        """Run a command to its end, and return the end of its output. If it fails, the error names the `step`."""
        with tempfile.TemporaryFile(dir=self.scratch) as log:
            process = self.spawn(command, cwd=cwd, env=env, stdout=log, stderr=log)
            try:
                status = process.wait(None if self.deadline == math.inf else self.deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                raise OutOfTime from None
            finally:
                self.kill(process)
            log.seek(max(0, log.tell() - (_QUOTED_BYTES if status else _MAX_OUTPUT_BYTES)))
            output = log.read().decode(errors="replace")
        if status:
            lines = [line for line in output.splitlines() if line.strip()]
            quoted = "".join(f"\n  {line}" for line in lines[-_QUOTED_LINES:])
            raise BuildError(f"{step} failed with status {status}{':' if lines else '.'}{quoted}")
        return output

    def _tell_reaper(self, line: str) -> None:
        assert self._reaper.stdin
        self._reaper.stdin.write(f"{line}\n".encode())
