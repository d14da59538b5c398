"""The functions that run inside a Dask worker. They start an agent for each task."""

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

from abreast.cluster.agent import RESULT_PREFIX
from abreast.cluster.source_bundle import SourceBundle
from abreast.common.errors import AbreastError
from abreast.common.version import VERSION
from abreast.environments.supervisor import Supervisor

_LOCK_FOLDER = "/tmp/abreast-host"  # the same for every user and job, whatever their TMPDIR
_AGENT_CODE = "from abreast.cluster.agent import main; main()"
_POLL_SECONDS = 0.2
_LOG_TAIL_BYTES = 300  # of a dead agent's output, for the error message
_DASK_HASH_SEED = 6640  # Dask's nanny sets PYTHONHASHSEED to this, outside its configuration.


class AgentQueues(NamedTuple):
    """The Dask queues through which an agent talks to the client."""

    outgoing: Any  # shared by all agents
    incoming: Any
    sender: int  # the index of the agent's task


def look(marker: Path | None) -> tuple[str, bool]:
    """Return this abreast's version, and whether this worker sees the client's checkout.

    Clients of other versions call this too, so its name and its result must stay as they are.
    """
    return VERSION, marker is None or marker.exists()


def run_agent(task: bytes, bundle: SourceBundle | None, queues: AgentQueues | None) -> tuple[str, bytes]:
    """Run a task in an agent, and return this worker's address and the pickled TaskResult.

    If the worker dies, the supervisor ends the agent.
    """
    pipe, agent_pipe = multiprocessing.Pipe()
    with (
        pipe,
        agent_pipe,
        _host_lock(is_shared=queues is not None) as lock,
        Supervisor() as supervisor,
        tempfile.TemporaryFile() as log,
    ):
        command = [sys.executable, "-P", "-c", _AGENT_CODE, str(agent_pipe.fileno())]
        inherited = (agent_pipe.fileno(), lock)
        process = supervisor.spawn(command, env=_agent_environment(), stdout=log, stderr=log, pass_fds=inherited)
        supervisor.cleanup.callback(supervisor.kill, process)
        agent_pipe.close()
        try:
            pipe.send_bytes(task)
            pipe.send(bundle)
            return distributed.get_worker().address, _relay(pipe, queues)
        except EOFError, ConnectionError:
            log.seek(max(0, log.tell() - _LOG_TAIL_BYTES))
            last_output = log.read().decode(errors="replace")
            raise AbreastError(f"abreast's process on a host died. {last_output}".strip()) from None


def _relay(pipe: Any, queues: AgentQueues | None) -> bytes:
    """Pass messages between the agent and the client, and return the agent's result.

    The agent's first message waits for an answer. After later ones, only the answers that have arrived are passed on.
    """
    awaits_answer = True
    while True:
        while not pipe.poll(_POLL_SECONDS):
            _raise_if_cancelled()
        message: bytes = pipe.recv_bytes()
        if message.startswith(RESULT_PREFIX):
            return message.removeprefix(RESULT_PREFIX)
        assert queues
        _raise_if_cancelled()
        queues.outgoing.put([queues.sender, message])
        while awaits_answer or queues.incoming.qsize():
            _raise_if_cancelled()
            with contextlib.suppress(TimeoutError):
                pipe.send(pickle.loads(queues.incoming.get(timeout=_POLL_SECONDS)))
                awaits_answer = False


def _raise_if_cancelled() -> None:
    """Raise an error if this task is no longer wanted. Dask cannot stop a task that is running."""
    worker = distributed.get_worker()
    task = worker.state.tasks.get(worker.get_current_task())
    if task is None or task.state == "cancelled" or worker.status.name.startswith(("closing", "closed")):
        raise AbreastError("The task was cancelled.")


@contextlib.contextmanager
def _host_lock(is_shared: bool) -> Iterator[int]:
    """Hold the lock that lets a host time only one thing at a time, and yield its descriptor.

    All the workers and clients of a host use the same lock. Load generators share it.
    """
    with contextlib.suppress(FileExistsError):
        os.mkdir(_LOCK_FOLDER)
        os.chmod(_LOCK_FOLDER, 0o755)
    descriptor = os.open(_LOCK_FOLDER, os.O_RDONLY)
    try:
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(descriptor, (fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
                break
            _raise_if_cancelled()
            time.sleep(_POLL_SECONDS)
        yield descriptor
    finally:
        os.close(descriptor)


def _agent_environment() -> dict[str, str]:
    """Return this process's variables without those that Dask sets, which would hold every library to one thread."""
    nanny = dask.config.get("distributed.nanny")
    set_by_dask = {"PYTHONHASHSEED": _DASK_HASH_SEED} | nanny["pre-spawn-environ"] | nanny["environ"]
    return {
        name: value for name, value in os.environ.items() if name not in set_by_dask or value != str(set_by_dask[name])
    }
