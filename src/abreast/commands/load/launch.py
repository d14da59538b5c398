"""Starts a server and stops it after its sweep."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterator

import psutil

from abreast.commands.load.client import discovery
from abreast.commands.load.client.target import ServerTarget
from abreast.common.errors import UsageError
from abreast.environments.supervisor import Supervisor

PORT = "{port}"
_STOP_SECONDS = 30.0  # before a server is killed
_POLL_SECONDS = 0.05
_LOG_TAIL_BYTES = 1 << 16
_QUOTED_LINES = 3
_MAX_LINE_CHARACTERS = 300
_ERROR = re.compile(r"\w(Error|Exception): |\b(error|fatal): |out of memory", re.IGNORECASE)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextlib.contextmanager
def launched(command: str, target: ServerTarget) -> Iterator[Callable[[], None]]:
    """Start the server, and yield a function that raises `Unreachable` if it has exited."""
    if discovery.is_answering(target):
        raise UsageError(
            f"Something answers at {target.label} already, and would be measured in the launched server's place."
        )
    with Supervisor() as supervisor, tempfile.TemporaryFile("a+b", dir=supervisor.scratch) as log:
        process = supervisor.spawn(["sh", "-c", command.replace(PORT, str(target.port))], stdout=log, stderr=log)

        def check_alive() -> None:
            if process.poll():  # A command that exits with 0 may have started the server in the background.
                log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
                cause = _likely_cause(target.scrub(log.read().decode(errors="replace")))
                raise discovery.Unreachable(f"The server exited with status {process.returncode}. {cause}".strip())

        try:
            yield check_alive
        finally:
            _stop(process)
            supervisor.kill(process)


def _likely_cause(log: str) -> str:
    """Return the last errors in a server's log and its last line, or else its last few lines.

    The cause is seldom on the last line: a worker's error comes before its parent's, and warnings follow both.
    """
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    errors = [line for line in lines if _ERROR.search(line)]
    quoted = [*errors[-_QUOTED_LINES:], lines[-1]] if errors else lines[-_QUOTED_LINES:]
    return " | ".join(line[:_MAX_LINE_CHARACTERS] for line in dict.fromkeys(quoted))


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Stop the server and its children, which must all release the port and the GPU before the next server starts."""
    with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError, PermissionError):
        children = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
        for _ in range(int(_STOP_SECONDS / _POLL_SECONDS)):
            if not (children := [child for child in children if _is_alive(child)]):
                break
            psutil.wait_procs(children, _POLL_SECONDS)
        for child in children:
            child.kill()


def _is_alive(child: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return bool(child.status() != psutil.STATUS_ZOMBIE)
    return False
