"""A connection to a Dask scheduler, and the tasks that are sent through it."""

import contextlib
import logging
import os
import pickle
import secrets
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import distributed
from distributed.comm import get_address_host

from abreast.cluster import host
from abreast.cluster.agent import AgentTask, Checkout, TaskResult
from abreast.cluster.source_bundle import pack
from abreast.common.errors import AbreastError, UsageError, describe_error
from abreast.common.version import VERSION
from abreast.environments.git import Git
from abreast.environments.source import Source
from abreast.results import store

logger = logging.getLogger(__name__)

_SCHEDULER_ERRORS = (OSError, AttributeError, RuntimeError)  # what Dask raises once the scheduler is lost
_CONNECT_SECONDS = 10
_WORKER_SECONDS = 60  # long enough for a worker that has died to be restarted
_WORKER_CHECK_SECONDS = 1
_POLL_SECONDS = 0.2
_MESSAGE_POLL_SECONDS = 0.05


class WorkerLost(Exception):
    """A worker was lost during a task that cannot move to another worker."""


class Cluster:
    def __init__(self, address: str) -> None:
        """Connect to a scheduler. `address` is its address, its scheduler file, or one of Dask's cluster objects."""
        address = str(getattr(address, "scheduler_address", address))
        target = {"scheduler_file": address} if os.path.isfile(address) else {"address": address}
        try:
            if not address.strip():  # Dask would start a cluster of its own.
                raise ValueError("the address is empty")
            self._client = distributed.Client(**target, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError, TypeError) as error:
            raise UsageError(f"There is no Dask scheduler at {address!r}: {error}") from None
        logging.getLogger("distributed.client").setLevel(logging.CRITICAL)  # abreast reports a lost scheduler itself.
        self.address: str = self._client.scheduler.address
        self._checkout: Checkout | None = None
        self._bundle: Any = None

    def close(self) -> None:
        self._client.close()

    def workers(self) -> list[str]:
        """Return the workers' addresses. If there is no worker, wait a while for one."""
        try:
            self._client.wait_for_workers(1, timeout=_WORKER_SECONDS)
            return sorted(self._client.nthreads()) or self.workers()
        except TimeoutError:
            raise AbreastError(f"The cluster at {self.address} has had no worker for {_WORKER_SECONDS} s.") from None
        except _SCHEDULER_ERRORS:
            raise AbreastError(f"The scheduler at {self.address} was lost.") from None

    def hosts(self) -> list[str]:
        return list(dict.fromkeys(map(get_address_host, self.workers())))

    def check_workers(self, marker: Path | None = None) -> bool:
        """Require this version of abreast on every worker, and return whether all of them see the file `marker`."""
        self.workers()
        all_see_file = True
        for worker, answer in self._client.run(host.look, marker, on_error="return").items():
            requirement = f"The worker {worker} needs abreast {VERSION} installed"
            if isinstance(answer, OSError):  # The worker has gone.
                all_see_file = False
                continue
            if isinstance(answer, Exception):
                raise UsageError(f"{requirement}. {describe_error(answer)}.")
            version, sees_file = answer
            if version != VERSION:
                raise UsageError(f"{requirement}, but has {version}.")
            all_see_file = all_see_file and sees_file
        return all_see_file

    @contextlib.contextmanager
    def working_in(
        self, root: Path, home: Path, git: Git | None, folder: Path, sources: Sequence[Source]
    ) -> Iterator[None]:
        """Run the tasks of this block in a checkout. Hosts that see it use it in place, and the others get a copy."""
        marker = store.make_folder(home, "clusters") / secrets.token_hex()
        activated = {name: value for name in ("VIRTUAL_ENV", "CONDA_PREFIX") if (value := os.environ.get(name))}
        self._checkout = Checkout(root, folder, marker, activated)
        try:
            marker.touch()
            if self.check_workers(marker):
                logger.info("Using the checkout in place, because every worker sees %s.", root)
            else:
                logger.info("Sending the checkout to the hosts, because some worker cannot see %s.", root)
                # The bundle is a task's result, so Dask makes it again if the worker that holds it dies.
                with warnings.catch_warnings(action="ignore"):  # Dask warns of a large task.
                    self._bundle = self._client.submit(pickle.loads, pickle.dumps(pack(root, git, sources)), pure=False)
            yield
        finally:
            marker.unlink(missing_ok=True)

    def _submit(self, function: Callable[..., Any], worker: str, queues: host.AgentQueues | None = None) -> Any:
        """Start a task on a worker or a host, and return its future. A task with `queues` may not move elsewhere."""
        has_queues = queues is not None
        task = cloudpickle.dumps(AgentTask(function, self._checkout, takes_pipe=has_queues))
        with warnings.catch_warnings(action="ignore"):  # Dask warns of a large task.
            return self._client.submit(
                host.run_agent,
                task,
                self._bundle,
                queues,
                pure=False,
                workers=[worker],
                allow_other_workers=not has_queues,
            )

    def run_tasks[T](
        self, tasks: Sequence[Callable[[], T]], on_poll: Callable[[], None]
    ) -> Iterator[tuple[int, str, T]]:
        """Run the tasks, one at a time on each host, and yield each one's index, host and result as it finishes.

        Dask runs a lost worker's task again on another worker. `on_poll` is called several times a second.
        """
        waiting = deque(enumerate(tasks))
        running: dict[str, tuple[int, Any]] = {}  # the index and the future of each host's task
        while waiting or running:
            for name in self.hosts():
                if waiting and name not in running:
                    index, task = waiting.popleft()
                    logger.debug("Sending task %d of %d to %s.", index + 1, len(tasks), name)
                    running[name] = index, self._submit(task, name)
            on_poll()
            for name, (index, future) in list(running.items()):
                with contextlib.suppress(TimeoutError):
                    worker, result = _task_result(future, _POLL_SECONDS / len(running))
                    del running[name]
                    yield index, get_address_host(worker), result

    @contextlib.contextmanager
    def open_channel(self, tasks: Mapping[str, Callable[[Any], Any]]) -> Iterator[TaskChannel]:
        """Start a task on each of these workers. Each is called with a pipe, whose other end is the yielded object."""
        to_agents = [distributed.Queue(client=self._client) for _ in tasks]
        from_agents = distributed.Queue(client=self._client)
        futures = [
            self._submit(task, worker, host.AgentQueues(from_agents, to_agents[index], index))
            for index, (worker, task) in enumerate(tasks.items())
        ]
        try:
            yield TaskChannel(self, set(tasks), futures, to_agents, from_agents)
        except OSError:
            raise AbreastError(f"The scheduler at {self.address} was lost.") from None
        finally:
            with contextlib.suppress(*_SCHEDULER_ERRORS):
                self._client.cancel(futures)
                for queue in [*to_agents, from_agents]:
                    queue.close()


class TaskChannel:
    """Exchanges messages with tasks that are running on some workers."""

    def __init__(
        self, cluster: Cluster, workers: set[str], futures: list[Any], to_agents: list[Any], from_agents: Any
    ) -> None:
        self._cluster = cluster
        self._workers = workers
        self._futures = dict(enumerate(futures))  # of the tasks whose results have not been returned yet
        self._to_agents = to_agents
        self._from_agents = from_agents
        self._next_worker_check = 0.0

    def send(self, message: object) -> None:
        """Send a message to every task."""
        for queue in self._to_agents:
            queue.put(pickle.dumps(message))

    def receive(self) -> tuple[int, Any]:
        """Wait for the next message or result of any task, and return it after the index of that task."""
        while True:
            if time.monotonic() > self._next_worker_check:
                self._next_worker_check = time.monotonic() + _WORKER_CHECK_SECONDS
                if not self._workers <= set(self._cluster.workers()):
                    raise WorkerLost
            with contextlib.suppress(TimeoutError):
                for index, future in self._futures.items():
                    if future.done():
                        _, result = _task_result(future, _POLL_SECONDS)
                        del self._futures[index]
                        return index, result
                index, message = self._from_agents.get(timeout=_MESSAGE_POLL_SECONDS)
                if index in self._futures:
                    return index, pickle.loads(message)


def _task_result(future: Any, seconds: float) -> tuple[str, Any]:
    """Return the worker that ran a task and its result. Raise TimeoutError if it does not finish in `seconds`."""
    try:
        worker, message = future.result(timeout=seconds)
    except distributed.KilledWorker:
        raise AbreastError(
            "Several Dask workers died while running the same task. Look at their logs for an out-of-memory error."
        ) from None
    except distributed.CancelledError:
        raise AbreastError("The scheduler has cancelled a task, or was lost.") from None
    result: TaskResult = pickle.loads(message)
    if result.error:
        raise type(result.error)(f"On {get_address_host(worker)}: {result.error}")
    return worker, result.value
