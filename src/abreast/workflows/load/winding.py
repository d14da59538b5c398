"""Ends a point early without losing it. Dropping its open requests would leave only the quick ones in its figures."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator

from abreast.engine.crew import OutOfTime
from abreast.serving.driver import TICK, Tick


class WindDown:
    """Stops the sending at Ctrl-C, or in time for the open requests to finish before the deadline."""

    def __init__(self, deadline: float) -> None:
        self._deadline, self._seconds = deadline, 0.0  # that the open requests are allowed
        self.cause: BaseException | None = None  # to be raised once the point is saved

    def is_due(self, tick: Tick) -> bool:
        now = time.monotonic()
        if isinstance(self.cause, KeyboardInterrupt) and now > self._deadline:
            raise self.cause
        self._seconds = 2 * tick.e2e / tick.completed + 3 * TICK if tick.completed else 0.0
        if self._seconds and now + self._seconds > self._deadline:
            self.cause = self.cause or OutOfTime()
        return self.cause is not None

    def _interrupt(self, *_: object) -> None:
        if isinstance(self.cause, KeyboardInterrupt) or not self._seconds:
            raise KeyboardInterrupt
        self.cause, self._deadline = KeyboardInterrupt(), min(self._deadline, time.monotonic() + self._seconds)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """To the signals that would raise KeyboardInterrupt."""
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        with contextlib.ExitStack() as undo:
            for number in numbers:
                if signal.getsignal(number) is signal.default_int_handler:
                    undo.callback(signal.signal, number, signal.signal(number, self._interrupt))
            yield
