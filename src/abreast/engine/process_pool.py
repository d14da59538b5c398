"""A pool of worker processes."""

import logging
import random
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from abreast.engine import constants, machine
from abreast.engine.pool import WorkerFailed, WorkerPool, WorkerRequest
from abreast.engine.worker_process import WorkerProcess
from abreast.environments.side import Side
from abreast.environments.supervisor import Supervisor
from abreast.worker.protocol import CallFunction, CaseListing, Failure, LoadSuite, OpenCase, OpenedCase
from abreast.worker.system import kernel

logger = logging.getLogger(__name__)

_MIN_LOAD_TIMEOUT = 60.0  # Importing a framework can take far longer than a case's own timeout.
_LAST_CHANCE_SECONDS = 0.01  # to read a reply that arrived while another worker was being waited for
_QUIET_POLL_SECONDS = 0.005
_IMPORT_FAILURES = ("missing-package", "missing-module", "missing-name")


class ProcessPool(WorkerPool):
    def __init__(
        self,
        sides: Sequence[Side],
        load: LoadSuite,
        supervisor: Supervisor,
        timeout: float,
        one_at_a_time: bool = False,
    ) -> None:
        """`load` gives the files and options for every worker. With one side, every slot runs on that side."""
        self.one_at_a_time = one_at_a_time
        self._sides = sides
        self._load = load
        self._supervisor = supervisor
        self._load_timeout = max(timeout, _MIN_LOAD_TIMEOUT)
        self._workers: dict[int, WorkerProcess] = {}
        self._listings: dict[int, CaseListing | Failure] = {}
        self._loaded_files: set[str] = set()
        # These two hold a side's index and a file's label.
        self._unloadable: set[tuple[int, str]] = set()  # Importing the file kills the worker.
        self._with_missing_imports: set[tuple[int, str]] = set()  # The file is loaded despite them.
        self._has_one_interpreter = len({side.python for side in sides}) == 1
        self._rng = random.Random()
        self._seed = self._new_seed()
        supervisor.cleanup.callback(self.stop)

    def empty_copy(self) -> ProcessPool:
        """Return a pool for the same sides and files, with no workers yet."""
        return ProcessPool(self._sides, self._load, self._supervisor, self._load_timeout, self.one_at_a_time)

    def now(self) -> float:
        return time.monotonic()

    def discover(self, older: Iterable[int] = ()) -> list[CaseListing]:
        """Return the cases that each side finds in the files. The workers stay, to serve as the first pair.

        The `older` sides may lack some of what a file imports, and still run its other cases.
        """
        listings = self._list_cases()
        self._with_missing_imports = {
            (side_index, label)
            for side_index in older
            for label, failure in listings[side_index].failures.items()
            if failure.code in _IMPORT_FAILURES
        }
        if not self._with_missing_imports:
            return listings
        for side_index, label in sorted(self._with_missing_imports):
            logger.info("Loading %s again on side %d, without the imports that it lacks.", label, side_index + 1)
        self.stop()
        return self._list_cases()

    def _list_cases(self) -> list[CaseListing]:
        slots = range(len(self._sides))
        labels = [file.label for file in self._load.files]
        listings: list[CaseListing | Failure] = []
        if not self.one_at_a_time:
            self.start(slots, labels)
            listings = [self._listings[slot] for slot in slots]
            if len(slots) > 1 and any(map(_ran_out_of_memory, listings)):
                logger.info("The sides run one at a time, because importing the benchmarks ran out of memory.")
                self.one_at_a_time = True
        if self.one_at_a_time:
            listings = [self._list_alone(slot, labels) for slot in slots]
        return [
            listing if isinstance(listing, CaseListing) else self._list_file_by_file(slot, labels, listing)
            for slot, listing in enumerate(listings)
        ]

    def _list_alone(self, slot: int, labels: Sequence[str]) -> CaseListing | Failure:
        self.stop()
        self.start([slot], labels)
        listing = self._listings[slot]
        self.stop()
        return listing

    def _list_file_by_file(self, slot: int, labels: Sequence[str], failure: Failure) -> CaseListing:
        """Find the files whose import crashes or hangs, and list the cases of the others."""
        combined = CaseListing([], {})
        for label in labels:
            listing = self._list_alone(slot, [label]) if len(labels) > 1 else failure
            if isinstance(listing, Failure):
                self._unloadable.add((slot % len(self._sides), label))
                listing = CaseListing([], {label: listing})
            combined.cases.extend(listing.cases)
            combined.failures.update(listing.failures)
        return combined

    def start(self, slots: Sequence[int], files: Iterable[str]) -> None:
        files = set(files)
        if not files <= self._loaded_files or self._has_dead_worker():
            self.stop()
        if not self._workers:
            self._loaded_files = files
        new_slots = [slot for slot in slots if slot not in self._workers]
        for slot in new_slots:
            self._spawn(slot)
        for slot in new_slots:
            self._listings[slot] = self._workers[slot].receive(CaseListing, self._load_timeout)
            self._workers[slot].pause()

    def _spawn(self, slot: int) -> None:
        """Start a worker and tell it to load the files, without waiting for it."""
        side_index = slot % len(self._sides)
        side = self._sides[side_index]
        scratch = self._supervisor.scratch / f"side-{id(side)}"
        scratch.mkdir(exist_ok=True)
        files = tuple(
            file._replace(allows_missing_imports=(side_index, file.label) in self._with_missing_imports)
            for file in self._load.files
            if file.label in self._loaded_files and (side_index, file.label) not in self._unloadable
        )
        self._workers[slot] = WorkerProcess(side, self._seed, self._has_one_interpreter, self._supervisor)
        self._workers[slot].send(self._load._replace(files=files, scratch=str(scratch), tree=str(side.folder)))

    def _has_dead_worker(self) -> bool:
        return not all(worker.is_alive for worker in self._workers.values())

    def restart_if_any_died(self) -> None:
        if self._has_dead_worker():
            self.start(list(self._workers), self._loaded_files)

    def stop(self) -> None:
        workers = list(self._workers.values())
        self._workers = {}
        for worker in workers:
            worker.request_exit()
        for worker in workers:
            worker.wait_for_exit()
        self._seed = self._new_seed()

    def _new_seed(self) -> int:
        """Return the hash seed and memory layout for the next workers. Zero would turn hash randomisation off."""
        return self._rng.randrange(1, 1 << 32)

    def stop_worker(self, slot: int) -> None:
        if worker := self._workers.pop(slot, None):
            worker.request_exit()
            worker.wait_for_exit()
            del self._listings[slot]

    def open_in_parallel(
        self, requests: Mapping[int, OpenCase], file: str, timeout: float
    ) -> dict[int, OpenedCase | Failure]:
        """Start a worker in each slot, let them all open their cases at once, and pause them."""
        self.start(list(requests), [file])
        for slot, request in requests.items():
            if isinstance(self._listings[slot], CaseListing):
                self._workers[slot].send(request)
        began = self.now()
        replies: dict[int, OpenedCase | Failure] = {}
        for slot in requests:
            if isinstance(listing := self._listings[slot], Failure):
                replies[slot] = listing
            else:
                waited = min(self.now() - began, timeout - _LAST_CHANCE_SECONDS)
                replies[slot] = self._workers[slot].receive(OpenedCase, timeout, waited)
                self._workers[slot].pause()
        return replies

    def call(self, function: str, argument: object) -> Any:
        """Return the result of one of abreast's own functions, from a fresh worker that stays until the next call."""
        self.stop()
        self.start([0], ())
        return self.ask(0, CallFunction(function, argument), self._load_timeout)

    def _exchange(self, slot: int, request: WorkerRequest, timeout: float) -> object:
        if isinstance(listing := self._listings[slot], Failure):
            raise WorkerFailed(slot, listing)
        for other_slot in self._workers.keys() - {slot}:
            self._workers[other_slot].pause()
        self._workers[slot].send(request)
        reply = self._workers[slot].receive(object, timeout)
        if isinstance(reply, Failure):
            raise WorkerFailed(slot, reply)
        return reply

    def wait_until_quiet(self, seconds: float) -> bool:
        for worker in self._workers.values():
            worker.pause()
        deadline = self.now() + seconds
        while kernel.is_busy():
            if self.now() >= deadline:
                return False
            time.sleep(_QUIET_POLL_SECONDS)
        return True

    def is_short_of_memory(self, size: int, workers: int) -> bool:
        if size <= constants.LARGE_CASE_BYTES:
            return False
        return constants.MEMORY_HEADROOM * size * workers > machine.available_memory()


def _ran_out_of_memory(listing: CaseListing | Failure) -> bool:
    failures = [listing] if isinstance(listing, Failure) else listing.failures.values()
    return any(failure.code == "memory" for failure in failures)
