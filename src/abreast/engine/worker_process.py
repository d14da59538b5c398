"""One worker process, seen from abreast."""

import contextlib
import os
import pickle
import re
import select
import signal
import subprocess
import tempfile
import time
from typing import Any

from abreast.common.errors import OutOfTime
from abreast.environments.side import Side
from abreast.environments.supervisor import Supervisor
from abreast.worker.protocol import Failure, receive, send
from abreast.worker.system import channels, layout

_ENTRY = "from abreast.worker.serve import main; main()"
_POLL_SECONDS = 0.2
_GRACE_SECONDS = 10.0  # for clean-ups, such as a pytest session's fixtures
_LOG_LIMIT = 1 << 20
_CRASH_DUMP, _HANG_DUMP = "Fatal Python error", "Stack (most recent call first)"  # how faulthandler starts them
# The heading and first frame of a Python stack from faulthandler. Since Python 3.14 a C stack follows, without lines.
_PYTHON_STACK = re.compile(
    r"(?P<current>Current thread )?(?:0x\w+|Stack).* \(most recent call first\):\n"
    r'(?:  Garbage-collecting\n)?  File "(?P<file>.+)", line (?P<line>\d+)'
)


class WorkerProcess:
    def __init__(self, side: Side, seed: int, alike: bool, supervisor: Supervisor) -> None:
        """Workers with one `seed` hash alike. With `alike`, for one interpreter, they lay memory out alike too."""
        self._supervisor = supervisor
        self.busy = self._paused = False
        their_requests, requests = os.pipe()
        replies, their_replies = os.pipe()
        channels.widen(replies)
        self._requests, self._replies = os.fdopen(requests, "wb"), os.fdopen(replies, "rb")
        self._ready = select.poll()
        self._ready.register(replies, select.POLLIN)
        self._log = tempfile.TemporaryFile("a+b", buffering=0, dir=supervisor.scratch)  # noqa: SIM115
        variables = {"PYTHONHASHSEED": str(seed), **side.variables}
        variables["ABREAST_PADDING"] = layout.stack_padding(seed, variables)
        numbers = [f"{number:010}" for number in (seed, their_requests, their_replies)]
        try:
            with layout.fixed_addresses() if alike else contextlib.nullcontext():
                self._process = supervisor.spawn(
                    [side.python, "-c", _ENTRY, *numbers],
                    cwd=side.cwd,
                    env=variables,
                    stdout=subprocess.DEVNULL,
                    stderr=self._log,
                    pass_fds=(their_requests, their_replies),
                )
        finally:
            os.close(their_requests)
            os.close(their_replies)
        self.pid = self._process.pid

    @property
    def alive(self) -> bool:
        return self._process.returncode is None

    def send(self, request: object) -> None:
        self.busy = True
        if self._paused:
            self._paused = False
            self._signal(signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):  # `receive` will say why
            send(self._requests, request)

    def receive(self, timeout: float, waited: float = 0.0) -> Any:
        """The reply, or a Failure if the worker dies or takes too long. Time spent suspended is not counted."""
        while time.monotonic() < self._supervisor.deadline:
            if self._ready.poll(1000 * min(_POLL_SECONDS, timeout - waited)):
                return self._read()
            if self._process.poll() is not None:  # a child of its own holds the pipe open
                return self._died()
            if (waited := waited + _POLL_SECONDS) >= timeout:
                return self._timed_out(timeout)
            self._cap_log()
        raise OutOfTime

    def pause(self) -> None:
        """Idle thread pools spin for up to 100 ms, and would take a core from the side being timed."""
        if self.alive and not self._paused:
            self._paused = True
            self._signal(signal.SIGSTOP)
            _, status = os.waitpid(self.pid, os.WUNTRACED)
            if not os.WIFSTOPPED(status):
                self._process.returncode = os.waitstatus_to_exitcode(status)

    def dismiss(self) -> None:
        """Tell the worker to clean up and leave."""
        with contextlib.suppress(BrokenPipeError):
            self._requests.close()
        self._signal(signal.SIGKILL if self.busy else signal.SIGCONT)

    def end(self) -> None:
        waited = 0.0
        while waited < _GRACE_SECONDS and self._process.poll() is None and not self._ready.poll(20):
            waited += 0.02
        self._supervisor.end(self._process)
        self._replies.close()
        self._log.close()

    def _read(self) -> Any:
        try:
            reply = receive(self._replies)
        except EOFError, pickle.UnpicklingError:
            return self._died()
        self.busy = False
        self._cap_log()
        return reply

    def _signal(self, number: int) -> None:
        if self.alive:
            with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS, for a group that has ended
                os.killpg(self.pid, number)

    def _cap_log(self) -> None:
        if os.fstat(self._log.fileno()).st_size > _LOG_LIMIT:
            self._log.truncate(0)

    def _last_words(self) -> str:
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LOG_LIMIT))
        return self._log.read(_LOG_LIMIT).decode(errors="replace")

    def _place(self, marker: str) -> str:
        """The innermost Python frame in the last dump that starts with `marker`: of the current thread, or the main."""
        dump = "".join(self._last_words().rpartition(marker)[1:])
        stacks = list(_PYTHON_STACK.finditer(dump))
        if not stacks:
            return ""
        frame = next((stack for stack in stacks if stack["current"]), stacks[-1])
        return f" ({os.path.basename(frame['file'])}:{frame['line']})"

    def _timed_out(self, timeout: float) -> Failure:
        os.kill(self.pid, signal.SIGUSR2)
        time.sleep(0.1)
        self._supervisor.end(self._process)
        return Failure("timeout", f"It did not finish within {timeout:g} s{self._place(_HANG_DUMP)}.", "timeout")

    def _died(self) -> Failure:
        with contextlib.suppress(Exception):
            self._process.wait(1)
        self._supervisor.end(self._process)
        status = self._process.returncode
        if status == -signal.SIGKILL:
            return Failure("failed", "The process was killed, most likely for lack of memory.", "memory")
        if status < 0:
            return Failure(
                "failed", f"The process crashed: {signal.strsignal(-status)}{self._place(_CRASH_DUMP)}.", "crash"
            )
        last = self._last_words().strip().rpartition("\n")[2][-300:]
        return Failure("failed", f"The process exited with status {status}. {last}".strip(), "crash")
