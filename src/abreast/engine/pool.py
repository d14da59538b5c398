"""What the engine needs of its workers, whether they are processes, this process, or a test's fakes."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, overload

from abreast.worker.protocol import (
    Block,
    CallFunction,
    CaptureOutput,
    CloseCase,
    ClosedCase,
    Failure,
    OpenCase,
    OpenedCase,
    Profile,
    QuerySpace,
    Replay,
    ReplayResult,
    Snapshot,
    TimeCalls,
)

type WorkerRequest = OpenCase | TimeCalls | CloseCase | CaptureOutput | Profile | Replay | CallFunction | QuerySpace


class WorkerFailed(Exception):
    """A request to the worker in `slot` ended in a failure."""

    def __init__(self, slot: int, failure: Failure) -> None:
        self.slot = slot
        self.failure = failure


class WorkerPool(ABC):
    """Holds one worker in each slot. A slot is a side of an A/B test, or a place for one of a benchmark's variants."""

    @overload
    def ask(self, slot: int, request: OpenCase, timeout: float) -> OpenedCase: ...
    @overload
    def ask(self, slot: int, request: TimeCalls, timeout: float) -> Block: ...
    @overload
    def ask(self, slot: int, request: CloseCase, timeout: float) -> ClosedCase: ...
    @overload
    def ask(self, slot: int, request: CaptureOutput, timeout: float) -> Snapshot: ...
    @overload
    def ask(self, slot: int, request: Profile, timeout: float) -> dict[tuple[str, str], float]: ...
    @overload
    def ask(self, slot: int, request: Replay, timeout: float) -> ReplayResult: ...
    @overload  # These two name their function in a string, so the caller states the type of its result.
    def ask(self, slot: int, request: CallFunction | QuerySpace, timeout: float) -> Any: ...

    def ask(self, slot: int, request: WorkerRequest, timeout: float) -> object:
        """Return a worker's reply, while every other worker is paused. Raise `WorkerFailed` for a failure."""
        return self._exchange(slot, request, timeout)

    @abstractmethod
    def _exchange(self, slot: int, request: WorkerRequest, timeout: float) -> object:
        """Do the work of `ask`, which adds only the type of each reply."""

    @abstractmethod
    def now(self) -> float:
        """Return the time in seconds, on the clock by which the engine plans."""

    @abstractmethod
    def start(self, slots: Sequence[int], files: Iterable[str]) -> None:
        """Have workers ready in these slots, with these files loaded."""

    @abstractmethod
    def restart_if_any_died(self) -> None:
        """If a worker has died, replace them all, so that none has a past that the others lack."""

    @abstractmethod
    def stop(self) -> None:
        """End all workers, so that the next ones are fresh."""

    @abstractmethod
    def wait_until_quiet(self, seconds: float) -> bool:
        """Wait up to so long until no other process wants a core, and return whether that happened."""

    @abstractmethod
    def is_short_of_memory(self, size: int, workers: int) -> bool:
        """Return whether memory is too short for so many more workers, each of which needs `size` bytes."""
