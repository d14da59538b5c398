"""A pool of worker processes."""

import random
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from abreast.engine import machine
from abreast.engine.pool import WorkerFailed
from abreast.engine.worker_process import WorkerProcess
from abreast.environments.side import Side
from abreast.environments.supervisor import Supervisor
from abreast.worker.protocol import (
    CallFunction,
    CaptureOutput,
    CaseListing,
    CloseCase,
    Failure,
    LoadSuite,
    OpenCase,
    Profile,
    QuerySpace,
    Replay,
    SuiteFile,
    TimeCalls,
)
from abreast.worker.system import kernel

_LEAST_LOAD_TIMEOUT = 60.0
_IMPORT_FAILURES = ("missing-package", "missing-module", "missing-name")
_LARGE = 64 << 20


class ProcessPool:
    def __init__(
        self,
        sides: Sequence[Side],
        load: LoadSuite,
        supervisor: Supervisor,
        timeout: float,
        one_at_a_time: bool = False,
    ) -> None:
        """`load` gives the files and options for every worker. With one side, every slot runs on that side."""
        self._sides, self._load, self._supervisor = sides, load, supervisor
        self._load_timeout = max(timeout, _LEAST_LOAD_TIMEOUT)
        self.one_at_a_time = one_at_a_time
        self._workers: dict[int, WorkerProcess] = {}
        self._listings: dict[int, CaseListing | Failure] = {}
        self._unloadable: set[tuple[int, str]] = set()  # files whose import kills a side's worker
        self._forgiven: set[tuple[int, str]] = set()
        self._files: set[str] = set()
        self._alike = len({side.python for side in sides}) == 1
        self._draw = random.Random()
        self._seed = self._draw.randrange(1, 1 << 32)
        supervisor.cleanup.callback(self.stop)

    def another(self) -> ProcessPool:
        return ProcessPool(self._sides, self._load, self._supervisor, self._load_timeout, self.one_at_a_time)

    def now(self) -> float:
        return time.monotonic()

    def discover(self, older: Iterable[int] = ()) -> list[CaseListing]:
        """What each side finds in the files. The workers stay, to serve as the first pair.

        The `older` sides may lack some of what a file imports, and still run its other cases.
        """
        listings = self._discover()
        failures = [(place, *failed) for place in older for failed in listings[place].failures.items()]
        self._forgiven = {(place, label) for place, label, failure in failures if failure.code in _IMPORT_FAILURES}
        if not self._forgiven:
            return listings
        self.stop()
        return self._discover()

    def _discover(self) -> list[CaseListing]:
        slots, labels = range(len(self._sides)), [file.label for file in self._load.files]
        found: list[CaseListing | Failure] = []
        if not self.one_at_a_time:
            self.start(slots, labels)
            found = [self._listings[slot] for slot in slots]
            failures = [f for one in found for f in ([one] if isinstance(one, Failure) else one.failures.values())]
            self.one_at_a_time = len(slots) > 1 and any(failure.code == "memory" for failure in failures)
        if self.one_at_a_time:
            found = [self._list_alone(slot, labels) for slot in slots]
        return [
            listing if isinstance(listing, CaseListing) else self._list_each(slot, labels, listing)
            for slot, listing in enumerate(found)
        ]

    def _list_alone(self, slot: int, labels: Sequence[str]) -> CaseListing | Failure:
        self.stop()
        self.start([slot], labels)
        listing = self._listings[slot]
        self.stop()
        return listing

    def _list_each(self, slot: int, labels: Sequence[str], failure: Failure) -> CaseListing:
        """Find the files whose import crashes or hangs, and list the others."""
        whole = CaseListing([], {})
        for label in labels:
            listing = self._list_alone(slot, [label]) if len(labels) > 1 else failure
            if isinstance(listing, Failure):
                self._unloadable.add((slot % len(self._sides), label))
                listing = CaseListing([], {label: listing})
            whole.cases.extend(listing.cases)
            whole.failures.update(listing.failures)
        return whole

    def start(self, slots: Sequence[int], files: Iterable[str]) -> None:
        files = set(files)
        if not files <= self._files or not all(worker.alive for worker in self._workers.values()):
            self.stop()
        if not self._workers:
            self._files = files
        new = [slot for slot in slots if slot not in self._workers]
        for slot in new:
            place = slot % len(self._sides)
            side = self._sides[place]
            scratch = self._supervisor.scratch / f"side-{id(side)}"
            scratch.mkdir(exist_ok=True)
            chosen = tuple(
                file._replace(is_forgiven=(place, file.label) in self._forgiven)
                for file in self._load.files
                if self._is_wanted(place, file)
            )
            self._workers[slot] = WorkerProcess(side, self._seed, self._alike, self._supervisor)
            self._workers[slot].send(self._load._replace(files=chosen, scratch=str(scratch), tree=str(side.folder)))
        for slot in new:
            self._listings[slot] = self._workers[slot].receive(self._load_timeout)
            self._workers[slot].pause()

    def _is_wanted(self, place: int, file: SuiteFile) -> bool:
        return file.label in self._files and (place, file.label) not in self._unloadable

    def revive(self) -> None:
        if self._workers and not all(worker.alive for worker in self._workers.values()):
            self.start(list(self._workers), self._files)

    def stop(self) -> None:
        workers, self._workers = self._workers, {}
        for worker in workers.values():
            worker.dismiss()
        for worker in workers.values():
            worker.end()
        self._seed = self._draw.randrange(1, 1 << 32)

    def retire(self, slot: int) -> None:
        if worker := self._workers.pop(slot, None):
            worker.dismiss()
            worker.end()
            del self._listings[slot]

    def ask_at_once(self, requests: Mapping[int, OpenCase], file: str, timeout: float) -> dict[int, Any]:
        """The reply or failure of a new worker for each, which all run in parallel and are then paused."""
        self.start(list(requests), [file])
        replies: dict[int, Any] = {slot: self._listings[slot] for slot in requests}
        asked = [slot for slot in requests if not isinstance(replies[slot], Failure)]
        for slot in asked:
            self._workers[slot].send(requests[slot])
        began = self.now()
        for slot in asked:
            replies[slot] = self._workers[slot].receive(timeout, min(self.now() - began, timeout - 0.01))
            self._workers[slot].pause()
        return replies

    def call(self, function: str, argument: object) -> Any:
        """The result of one of abreast's own functions, in a fresh worker that stays until the next."""
        self.stop()
        self.start([0], ())
        return self.ask(0, CallFunction(function, argument), self._load_timeout)

    def ask(
        self,
        slot: int,
        request: OpenCase | TimeCalls | CloseCase | CallFunction | QuerySpace | CaptureOutput | Profile | Replay,
        timeout: float,
    ) -> Any:
        reply = self._listings[slot]
        if not isinstance(reply, Failure):
            for other in self._workers.keys() - {slot}:
                self._workers[other].pause()
            self._workers[slot].send(request)
            reply = self._workers[slot].receive(timeout)
        if isinstance(reply, Failure):
            raise WorkerFailed(slot, reply)
        return reply

    def await_quiet(self, seconds: float) -> bool:
        for worker in self._workers.values():
            worker.pause()
        end = self.now() + seconds
        while (busy := kernel.is_busy()) and self.now() < end:
            time.sleep(0.005)
        return not busy

    def is_crowded(self, peak: int, others: int) -> bool:
        return peak > _LARGE and 1.2 * peak * others > machine.available_memory()
