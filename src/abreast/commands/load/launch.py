"""Starts a server for the length of its sweep."""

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
from abreast.commands.load.client.endpoint import Endpoint
from abreast.common.errors import UsageError
from abreast.environments.supervisor import Supervisor

PORT = "{port}"
_GRACE = 30.0
_TAIL = 1 << 16  # bytes
_ERROR = re.compile(r"\w(Error|Exception): |\b(error|fatal): |out of memory", re.IGNORECASE)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as held:
        return int(held.getsockname()[1])


@contextlib.contextmanager
def launched(command: str, target: Endpoint) -> Iterator[Callable[[], None]]:
    """Gives a function that raises `Unreachable` if the server has exited."""
    if discovery.answers(target):
        raise UsageError(
            f"Something answers at {target.label} already, and would be measured in the launched server's place."
        )
    with Supervisor() as supervisor, tempfile.TemporaryFile("a+b", dir=supervisor.scratch) as log:
        process = supervisor.spawn(["sh", "-c", command.replace(PORT, str(target.port))], stdout=log, stderr=log)

        def check() -> None:
            if process.poll():  # one that leaves with 0 may have started the server in the background
                log.seek(max(0, log.seek(0, os.SEEK_END) - _TAIL))
                said = _last_words(target.scrub(log.read().decode(errors="replace")))
                raise discovery.Unreachable(f"The server exited with status {process.returncode}. {said}".strip())

        try:
            yield check
        finally:
            _stop(process)
            supervisor.end(process)


def _last_words(log: str) -> str:
    """The cause is seldom on the last line: a worker's error comes before its parent's, and warnings follow both."""
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    errors = [line for line in lines if _ERROR.search(line)]
    return " | ".join(line[:300] for line in dict.fromkeys([*errors[-3:], *lines[-1 if errors else -3 :]]))


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Its children too must have let go of the port and the GPU before the next server starts."""
    with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError, PermissionError):
        family = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE)
        for _ in range(int(_GRACE / 0.05)):
            if not (family := [child for child in family if _is_alive(child)]):
                break
            psutil.wait_procs(family, 0.05)
        for child in family:
            child.kill()


def _is_alive(child: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return bool(child.status() != psutil.STATUS_ZOMBIE)
    return False
