"""What runs in a Dask worker."""

import contextlib
import fcntl
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import dask.config
import distributed

from abreast.cluster.agent import DONE
from abreast.cluster.source_bundle import SourceBundle
from abreast.common.errors import AbreastError
from abreast.common.version import VERSION
from abreast.environments.supervisor import Supervisor

_TURNS = "/tmp/abreast-host"  # the same for every user and job, whatever their TMPDIR
_ENTRY = "from abreast.cluster.agent import main; main()"
_POLL_SECONDS = 0.2


class Mail(NamedTuple):
    """Dask's queues, for an agent that talks. It waits for an answer to its first message."""

    outgoing: Any
    incoming: Any
    sender: int


def look(token: Path | None) -> tuple[str, bool]:
    """This abreast's version, and whether it sees the client's checkout."""
    return VERSION, token is None or token.exists()


def attend(task: bytes, parcel: SourceBundle | None, mail: Mail | None) -> tuple[str, bytes]:
    """The worker's address, and the agent's last message. If the worker dies, its supervisor ends the agent."""
    ours, theirs = multiprocessing.Pipe()
    with ours, theirs, _turn(is_shared=bool(mail)) as turn, Supervisor() as supervisor, tempfile.TemporaryFile() as log:
        command = [sys.executable, "-P", "-c", _ENTRY, str(theirs.fileno())]
        process = supervisor.spawn(command, env=_variables(), stdout=log, stderr=log, pass_fds=(theirs.fileno(), turn))
        supervisor.cleanup.callback(supervisor.end, process)
        theirs.close()
        try:
            ours.send_bytes(task)
            ours.send(parcel)
            return distributed.get_worker().address, _relay(ours, mail)
        except EOFError, ConnectionError:
            log.seek(max(0, log.tell() - 300))
            raise AbreastError(
                f"abreast's process on a host died. {log.read().decode(errors='replace')}".strip()
            ) from None


def _relay(pipe: Any, mail: Mail | None) -> bytes:
    is_first = True
    while True:
        while not pipe.poll(_POLL_SECONDS):
            _go_on()
        if (message := pipe.recv_bytes()).startswith(DONE):
            return bytes(message[len(DONE) :])
        assert mail
        _go_on()
        mail.outgoing.put([mail.sender, message])
        while is_first or mail.incoming.qsize():
            _go_on()
            with contextlib.suppress(TimeoutError):
                pipe.send(pickle.loads(mail.incoming.get(timeout=_POLL_SECONDS)))
                is_first = False


def _go_on() -> None:
    """Dask cannot stop a task that runs, so it looks for itself whether it is still wanted."""
    worker = distributed.get_worker()
    state = worker.state.tasks.get(worker.get_current_task())
    if state is None or state.state == "cancelled" or worker.status.name.startswith("clos"):
        raise AbreastError("The task was cancelled.")


@contextlib.contextmanager
def _turn(is_shared: bool) -> Iterator[int]:
    """A host times one thing at a time, however many workers and clients it has. Load generators share a turn."""
    with contextlib.suppress(FileExistsError):
        os.mkdir(_TURNS)
        os.chmod(_TURNS, 0o755)
    descriptor = os.open(_TURNS, os.O_RDONLY)
    try:
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(descriptor, (fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
                break
            _go_on()
            time.sleep(_POLL_SECONDS)
        yield descriptor
    finally:
        os.close(descriptor)


def _variables() -> dict[str, str]:
    """Without those that Dask sets for its workers, which hold every library to one thread."""
    nanny = dask.config.get("distributed.nanny")
    theirs = {"PYTHONHASHSEED": 6640} | nanny["pre-spawn-environ"] | nanny["environ"]
    return {name: value for name, value in os.environ.items() if name not in theirs or value != str(theirs[name])}
