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
from abreast.cluster.agent import Checkout, Done, Task
from abreast.cluster.source_bundle import pack
from abreast.common.errors import AbreastError, UsageError, describe
from abreast.common.version import VERSION
from abreast.environments.git import Git
from abreast.environments.source import Source
from abreast.results import store

_GONE = (OSError, AttributeError, RuntimeError)  # what Dask raises once the scheduler is lost
_CONNECT_SECONDS, _WORKER_SECONDS, _POLL_SECONDS = 10, 60, 0.2


class Lost(Exception):
    """A worker has gone, in a task that cannot move to another."""


class Cluster:
    def __init__(self, address: str) -> None:
        """`address` is a scheduler's, or its scheduler file."""
        address = str(getattr(address, "scheduler_address", address))  # one of Dask's own clusters
        where = {"scheduler_file": address} if os.path.isfile(address) else {"address": address}
        try:
            if not address.strip():  # Dask would start a cluster of its own
                raise ValueError("it is empty")
            self._client = distributed.Client(**where, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError, TypeError) as error:
            raise UsageError(f"There is no Dask scheduler at {address!r}: {error}") from None
        logging.getLogger("distributed.client").setLevel(logging.CRITICAL)  # a lost scheduler is told once, by abreast
        self.address: str = self._client.scheduler.address
        self._checkout: Checkout | None = None
        self._parcel: Any = None

    def close(self) -> None:
        self._client.close()

    def workers(self) -> list[str]:
        """It waits a while for the first, as after a restart."""
        try:
            self._client.wait_for_workers(1, timeout=_WORKER_SECONDS)
            return sorted(self._client.nthreads()) or self.workers()
        except TimeoutError:
            raise AbreastError(f"The cluster at {self.address} has had no worker for {_WORKER_SECONDS} s.") from None
        except _GONE:
            raise AbreastError(f"The scheduler at {self.address} was lost.") from None

    def hosts(self) -> list[str]:
        return list(dict.fromkeys(map(get_address_host, self.workers())))

    def check(self, token: Path | None = None) -> bool:
        """Whether every worker sees the file."""
        self.workers()
        found = self._client.run(host.look, token, on_error="return")
        for worker, answer in found.items():
            if isinstance(answer, OSError):  # it has gone
                continue
            if isinstance(answer, Exception) or answer[0] != VERSION:
                has = describe(answer) if isinstance(answer, Exception) else f"It has {answer[0]}"
                raise UsageError(f"The worker {worker} needs abreast {VERSION} installed. {has}.")
        return all(not isinstance(answer, Exception) and answer[1] for answer in found.values())

    @contextlib.contextmanager
    def working_in(
        self, root: Path, home: Path, git: Git | None, folder: Path, sources: Sequence[Source]
    ) -> Iterator[None]:
        """Hosts that see the checkout use it in place. It is sent to the others."""
        token = store.folder(home, "clusters") / secrets.token_hex()
        activated = {name: value for name in ("VIRTUAL_ENV", "CONDA_PREFIX") if (value := os.environ.get(name))}
        self._checkout = Checkout(root, folder, token, activated)
        try:
            token.touch()
            if not self.check(token):  # as a task's result, it is made again if the worker that holds it dies
                with warnings.catch_warnings(action="ignore"):
                    self._parcel = self._client.submit(pickle.loads, pickle.dumps(pack(root, git, sources)), pure=False)
            yield
        finally:
            token.unlink(missing_ok=True)

    def _submit(self, function: Callable[..., Any], where: str, mail: host.Mail | None = None) -> Any:
        task = cloudpickle.dumps(Task(function, self._checkout, bool(mail)))
        with warnings.catch_warnings(action="ignore"):  # of a large task
            return self._client.submit(
                host.attend, task, self._parcel, mail, pure=False, workers=[where], allow_other_workers=not mail
            )

    def each[T](self, tasks: Sequence[Callable[[], T]], meanwhile: Callable[[], None]) -> Iterator[tuple[int, str, T]]:
        """Each task's place, its host and its result, once. Dask runs a lost worker's task again on another."""
        waiting, running = deque(enumerate(tasks)), dict[str, tuple[int, Any]]()
        while waiting or running:
            for name in self.hosts():
                if waiting and name not in running:
                    place, task = waiting.popleft()
                    running[name] = place, self._submit(task, name)
            meanwhile()
            for name, (place, future) in list(running.items()):
                with contextlib.suppress(TimeoutError):
                    worker, result = _result(future, _POLL_SECONDS / len(running))
                    del running[name]
                    yield place, get_address_host(worker), result

    @contextlib.contextmanager
    def talk(self, tasks: Mapping[str, Callable[[Any], Any]]) -> Iterator[Talk]:
        """Each of these workers calls its task with a pipe."""
        queues = [distributed.Queue(client=self._client) for _ in range(len(tasks) + 1)]
        futures = [
            self._submit(task, worker, host.Mail(queues[-1], queues[place], place))
            for place, (worker, task) in enumerate(tasks.items())
        ]
        try:
            yield Talk(self, set(tasks), dict(enumerate(futures)), queues)
        except OSError:
            raise AbreastError(f"The scheduler at {self.address} was lost.") from None
        finally:
            with contextlib.suppress(*_GONE):
                self._client.cancel(futures)
                for queue in queues:
                    queue.close()


class Talk:
    def __init__(self, cluster: Cluster, workers: set[str], futures: dict[int, Any], queues: list[Any]) -> None:
        self._cluster, self._workers, self._futures = cluster, workers, futures
        *self._queues, self._heard = queues
        self._next_look = 0.0

    def tell(self, message: object) -> None:
        for queue in self._queues:
            queue.put(pickle.dumps(message))

    def hear(self) -> tuple[int, Any]:
        """The next message or result, with the place of its task."""
        while True:
            if time.monotonic() > self._next_look:
                self._next_look = time.monotonic() + 1
                if not self._workers <= set(self._cluster.workers()):
                    raise Lost
            with contextlib.suppress(TimeoutError):
                for place, future in self._futures.items():
                    if future.done():
                        result = _result(future, _POLL_SECONDS)[1]
                        del self._futures[place]
                        return place, result
                place, message = self._heard.get(timeout=_POLL_SECONDS / 4)
                if place in self._futures:
                    return place, pickle.loads(message)


def _result(future: Any, seconds: float) -> tuple[str, Any]:
    try:
        worker, message = future.result(timeout=seconds)
    except distributed.KilledWorker:
        raise AbreastError("One task has cost several workers their lives, perhaps for lack of memory.") from None
    except distributed.CancelledError:
        raise AbreastError("The scheduler has cancelled a task, or was lost.") from None
    done: Done = pickle.loads(message)
    if done.error:
        raise type(done.error)(f"On {get_address_host(worker)}: {done.error}")
    return worker, done.result
