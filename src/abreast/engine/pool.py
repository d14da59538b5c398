"""What the engine needs of its workers, whether they are processes, this process, or a test's fakes."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from abreast.worker.protocol import CloseCase, Failure, OpenCase, TimeCalls


class WorkerFailed(Exception):
    """A request to the worker in `slot` ended in a failure."""

    def __init__(self, slot: int, failure: Failure) -> None:
        self.slot, self.failure = slot, failure


class WorkerPool(Protocol):
    """One worker for each slot. A slot is a side of an A/B test, or a place for one of a benchmark's variants."""

    def now(self) -> float: ...

    def start(self, slots: Sequence[int], files: Iterable[str]) -> None:
        """Have workers ready in these slots, with these files loaded."""

    def revive(self) -> None:
        """If a worker has died, replace them all, so that none has a past that the others lack."""

    def stop(self) -> None:
        """End all workers, so that the next ones are fresh."""

    def ask(self, slot: int, request: OpenCase | TimeCalls | CloseCase, timeout: float) -> Any:
        """The reply, while every other worker is paused. Raises `Failed` in place of returning a failure."""

    def await_quiet(self, seconds: float) -> bool:
        """Whether no other process wants a core, now or within so long."""

    def is_crowded(self, peak: int, others: int) -> bool:
        """Whether memory is too short for `others` more workers, each needing `peak` for its case."""
