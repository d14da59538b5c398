"""Starts a server and stops it after its sweep."""

import contextlib
import logging
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import psutil

from abreast.commands.load.client import discovery
from abreast.commands.load.server import Server
from abreast.common.errors import UsageError
from abreast.common.notes import Note
from abreast.environments.supervisor import Supervisor
from abreast.results import store

logger = logging.getLogger(__name__)

PORT = "{port}"
_STOP_SECONDS = 30.0  # before a server is killed
_POLL_SECONDS = 0.05
_QUOTED_LOG_BYTES = 1 << 16
_KEPT_LOG_BYTES = 8 << 20  # A server that logs every request can write gigabytes.
_QUOTED_LINES = 3
_MAX_LINE_CHARACTERS = 300
_ERROR = re.compile(r"\w(Error|Exception): |\b(error|fatal): |out of memory", re.IGNORECASE)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextlib.contextmanager
def launched(command: str, server: Server, home: Path) -> Iterator[Callable[[], None]]:
    """Start the server, and yield a function that raises `Unreachable` if it has exited. Its log is kept in `home`."""
    target = server.target
    if discovery.is_answering(target):
        raise UsageError(
            f"Something answers at {target.label} already, and would be measured in the launched server's place."
        )
    with Supervisor() as supervisor, tempfile.TemporaryFile("a+b", dir=supervisor.scratch) as log:
        process = supervisor.spawn(["sh", "-c", command.replace(PORT, str(target.port))], stdout=log, stderr=log)
        is_exit_reported = False

        def exit_text() -> str:
            cause = _likely_cause(target.scrub(_tail(log, _QUOTED_LOG_BYTES)))
            return f"exited with status {process.returncode}. {cause}".strip()

        def check_alive() -> None:
            nonlocal is_exit_reported
            if process.poll():  # A command that exits with 0 may have started the server in the background.
                is_exit_reported = True
                raise discovery.Unreachable(f"The server {exit_text()}")

        try:
            yield check_alive
        finally:
            has_died = bool(process.poll())
            _stop(process)
            supervisor.kill(process)
            if has_died and not is_exit_reported:
                server.notes.append(Note("server-died", f"The server {server.name} {exit_text()}"))
            _keep_log(log, server, home)
            if has_died and "log" in server.facts:
                server.notes.append(Note("server-log", f"The log of {server.name} is in {server.facts['log']}."))


def _tail(log: IO[bytes], max_bytes: int) -> str:
    """Return the end of a log. A line that is cut is left out, since half of a credential would not be masked."""
    start = log.seek(max(0, log.seek(0, os.SEEK_END) - max_bytes))
    text = log.read(max_bytes).decode(errors="replace")
    return text.partition("\n")[2] if start else text


def _keep_log(log: IO[bytes], server: Server, home: Path) -> None:
    """Copy the server's output, without credentials, to a file that only this user can read."""
    prefix = f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{re.sub(r'[^A-Za-z0-9.]+', '_', server.name)[:40]}-"
    try:
        folder = store.make_folder(home, "logs")
        with tempfile.NamedTemporaryFile("wb", prefix=prefix, suffix=".log", dir=folder, delete=False) as file:
            file.write(server.target.scrub(_tail(log, _KEPT_LOG_BYTES)).encode(errors="replace"))
    except OSError as error:
        server.notes.append(Note("log-not-saved", f"The log of {server.name} could not be kept: {error.strerror}."))
        return
    server.facts["log"] = file.name
    logger.info("The log of %s is in %s.", server.name, file.name)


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
