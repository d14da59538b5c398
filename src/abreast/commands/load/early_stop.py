"""Ends a point early without losing it. Dropping its open requests would leave only the quick ones in its figures."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator

from abreast.commands.load.client.driver import TICK, Tick
from abreast.common.errors import OutOfTime

_PATIENCE, _LATENCIES = 10.0, 4  # after Ctrl-C: so many seconds, or mean latencies if that is more


class WindDown:
    """Stops the sending at Ctrl-C, or once a new request would not finish before the deadline."""

    def __init__(self, deadline: float, grace: float) -> None:
        """The open requests may take `grace` seconds past the deadline."""
        self._deadline, self._limit = deadline, deadline + grace
        self._latency = 0.0
        self.sent_for = 0.0  # seconds
        self.cause: BaseException | None = None  # to be raised once the point is saved

    def is_due(self, tick: Tick) -> bool:
        now, self._latency = time.monotonic(), tick.e2e / (tick.completed or 1)
        if self.cause and now > self._limit:
            raise self.cause
        if not self.cause:
            self.sent_for = tick.seconds
            self.cause = OutOfTime() if self._latency and now + self._latency + TICK > self._deadline else None
        return self.cause is not None

    def _interrupt(self, *_: object) -> None:
        if isinstance(self.cause, KeyboardInterrupt) or not self._latency:
            raise KeyboardInterrupt
        self.cause = KeyboardInterrupt()
        self._limit = min(self._limit, time.monotonic() + max(_PATIENCE, _LATENCIES * self._latency))

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """To the signals that would raise KeyboardInterrupt."""
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        with contextlib.ExitStack() as undo:
            for number in numbers:
                if signal.getsignal(number) is signal.default_int_handler:
                    undo.callback(signal.signal, number, signal.signal(number, self._interrupt))
            yield
