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

from abreast.common.errors import OutOfTime
from abreast.environments.side import Side
from abreast.environments.supervisor import Supervisor
from abreast.worker.protocol import Failure, receive, send
from abreast.worker.system import channels, layout

_ENTRY = "from abreast.worker.serve import main; main()"
_POLL_SECONDS = 0.2
_GRACE_SECONDS = 10.0  # for clean-ups, such as a pytest session's fixtures
_EXIT_POLL_SECONDS = 0.02
_DUMP_SECONDS = 0.1  # for a hung worker to write its stack
_DYING_SECONDS = 1.0  # for a worker that has closed its pipe to exit, so that its own status is reported
_MAX_LOG_BYTES = 1 << 20
_MAX_QUOTED_CHARACTERS = 300
# How faulthandler starts its dumps.
_CRASH_DUMP = "Fatal Python error"
_HANG_DUMP = "Stack (most recent call first)"
# The heading and first frame of a Python stack from faulthandler. Since Python 3.14 a C stack follows, without lines.
_PYTHON_STACK = re.compile(
    r"(?P<current>Current thread )?(?:0x\w+|Stack).* \(most recent call first\):\n"
    r'(?:  Garbage-collecting\n)?  File "(?P<file>.+)", line (?P<line>\d+)'
)


class WorkerProcess:
    def __init__(self, side: Side, seed: int, fix_addresses: bool, supervisor: Supervisor) -> None:
        """Start a worker. Workers with the same `seed` have the same hashes.

        With `fix_addresses`, workers of one interpreter also get the same memory layout.
        """
        self._supervisor = supervisor
        self._is_busy = False
        self._is_paused = False
        worker_requests, requests = os.pipe()
        replies, worker_replies = os.pipe()
        channels.enlarge_pipe(replies)
        self._requests = os.fdopen(requests, "wb")
        self._replies = os.fdopen(replies, "rb")
        self._reply_poller = select.poll()
        self._reply_poller.register(replies, select.POLLIN)
        self._log = tempfile.TemporaryFile("a+b", buffering=0, dir=supervisor.scratch)  # noqa: SIM115
        variables = {"PYTHONHASHSEED": str(seed), **side.variables}
        variables["ABREAST_PADDING"] = layout.stack_padding(seed, variables)
        # The arguments have a fixed width, because their length would shift the stack.
        arguments = [f"{number:010}" for number in (seed, worker_requests, worker_replies)]
        try:
            with layout.fixed_addresses() if fix_addresses else contextlib.nullcontext():
                self._process = supervisor.spawn(
                    [side.python, "-c", _ENTRY, *arguments],
                    cwd=side.cwd,
                    env=variables,
                    stdout=subprocess.DEVNULL,
                    stderr=self._log,
                    pass_fds=(worker_requests, worker_replies),
                )
        finally:
            os.close(worker_requests)
            os.close(worker_replies)
        self.pid = self._process.pid

    @property
    def is_alive(self) -> bool:
        return self._process.returncode is None

    def send(self, request: object) -> None:
        self._is_busy = True
        if self._is_paused:
            self._is_paused = False
            self._signal(signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):  # `receive` will say why.
            send(self._requests, request)

    def receive[R](self, reply_type: type[R], timeout: float, waited: float = 0.0) -> R | Failure:
        """Return the reply, or a Failure if the worker dies or takes too long.

        `waited` is how much of the timeout has passed already. Time that abreast spends suspended is not counted.
        """
        while time.monotonic() < self._supervisor.deadline:
            if self._reply_poller.poll(1000 * min(_POLL_SECONDS, timeout - waited)):
                reply = self._read()
                assert isinstance(reply, (reply_type, Failure)), reply
                return reply
            if self._process.poll() is not None:  # The worker has died, but a child of its own holds the pipe open.
                return self._exit_failure()
            waited += _POLL_SECONDS
            if waited >= timeout:
                return self._timeout_failure(timeout)
            self._cap_log()
        raise OutOfTime

    def pause(self) -> None:
        """Suspend the worker. Its idle thread pools spin for up to 100 ms, and would take a core from another."""
        if self.is_alive and not self._is_paused:
            self._is_paused = True
            self._signal(signal.SIGSTOP)
            _, status = os.waitpid(self.pid, os.WUNTRACED)
            if not os.WIFSTOPPED(status):
                self._process.returncode = os.waitstatus_to_exitcode(status)

    def request_exit(self) -> None:
        """Tell the worker to clean up and exit, or kill it if it is in the middle of a request."""
        with contextlib.suppress(BrokenPipeError):
            self._requests.close()
        self._signal(signal.SIGKILL if self._is_busy else signal.SIGCONT)

    def wait_for_exit(self) -> None:
        """Give the worker time to clean up, and then end it and its children."""
        waited = 0.0
        while waited < _GRACE_SECONDS and self._process.poll() is None:
            if self._reply_poller.poll(1000 * _EXIT_POLL_SECONDS):  # The worker has closed its pipe.
                break
            waited += _EXIT_POLL_SECONDS
        self._supervisor.kill(self._process)
        self._replies.close()
        self._log.close()

    def _read(self) -> object:
        try:
            reply = receive(self._replies)
        except EOFError, pickle.UnpicklingError:
            return self._exit_failure()
        self._is_busy = False
        self._cap_log()
        return reply

    def _signal(self, number: int) -> None:
        if self.is_alive:
            with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS, for a group that has ended
                os.killpg(self.pid, number)

    def _cap_log(self) -> None:
        if os.fstat(self._log.fileno()).st_size > _MAX_LOG_BYTES:
            self._log.truncate(0)

    def _read_log(self) -> str:
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _MAX_LOG_BYTES))
        return self._log.read(_MAX_LOG_BYTES).decode(errors="replace")

    def _location(self, marker: str) -> str:
        """Return the innermost Python frame of the last dump that starts with `marker`, such as ` (lib.py:6)`.

        The frame is the current thread's, or else the main thread's.
        """
        dump = "".join(self._read_log().rpartition(marker)[1:])
        stacks = list(_PYTHON_STACK.finditer(dump))
        if not stacks:
            return ""
        frame = next((stack for stack in stacks if stack["current"]), stacks[-1])
        return f" ({os.path.basename(frame['file'])}:{frame['line']})"

    def _timeout_failure(self, timeout: float) -> Failure:
        os.kill(self.pid, signal.SIGUSR2)
        time.sleep(_DUMP_SECONDS)
        self._supervisor.kill(self._process)
        reason = f"The case did not finish within {timeout:g} s{self._location(_HANG_DUMP)}."
        return Failure("timeout", reason, "timeout")

    def _exit_failure(self) -> Failure:
        with contextlib.suppress(Exception):
            self._process.wait(_DYING_SECONDS)
        self._supervisor.kill(self._process)
        status = self._process.returncode
        if status == -signal.SIGKILL:
            return Failure("failed", "The process was killed, most likely for lack of memory.", "memory")
        if status < 0:
            return Failure(
                "failed", f"The process crashed: {signal.strsignal(-status)}{self._location(_CRASH_DUMP)}.", "crash"
            )
        last_line = self._read_log().strip().rpartition("\n")[2][-_MAX_QUOTED_CHARACTERS:]
        return Failure("failed", f"The process exited with status {status}. {last_line}".strip(), "crash")
