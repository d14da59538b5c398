"""Ends a point early without losing it. Dropping its open requests would leave only the quick ones in its figures."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator

from abreast.commands.load.client.driver import TICK_SECONDS, Tick
from abreast.common.errors import OutOfTime

# After Ctrl-C, the open requests get this many seconds, or this many mean latencies if that is longer.
_INTERRUPT_GRACE_SECONDS = 10.0
_INTERRUPT_GRACE_LATENCIES = 4
# After the deadline, they get this share of --max-time.
_DEADLINE_GRACE_SHARE = 0.1
_MIN_DEADLINE_GRACE_SECONDS = 1.0


class EarlyStop:
    """Stops the sending at Ctrl-C, or once a new request would not finish before the deadline."""

    def __init__(self, deadline: float, max_time: float | None) -> None:
        self._deadline = deadline
        self._abandon_at = deadline + max(_MIN_DEADLINE_GRACE_SECONDS, _DEADLINE_GRACE_SHARE * (max_time or 0))
        self._mean_latency = 0.0
        self.seconds_sent = 0.0
        self.cause: BaseException | None = None  # to be raised once the point is saved

    def should_stop(self, tick: Tick) -> bool:
        """Return whether to stop sending. Raise the cause if the open requests have had their time."""
        now = time.monotonic()
        self._mean_latency = tick.e2e_sum / (tick.completed or 1)
        if self.cause is None:
            self.seconds_sent = tick.counting_seconds
            if self._mean_latency and now + self._mean_latency + TICK_SECONDS > self._deadline:
                self.cause = OutOfTime()
        elif now > self._abandon_at:
            raise self.cause
        return self.cause is not None

    def _on_signal(self, *_: object) -> None:
        if isinstance(self.cause, KeyboardInterrupt) or not self._mean_latency:  # Again, or with nothing to keep.
            raise KeyboardInterrupt
        self.cause = KeyboardInterrupt()
        grace = max(_INTERRUPT_GRACE_SECONDS, _INTERRUPT_GRACE_LATENCIES * self._mean_latency)
        self._abandon_at = min(self._abandon_at, time.monotonic() + grace)

    @contextlib.contextmanager
    def handling_signals(self) -> Iterator[None]:
        """Take over the signals that would raise KeyboardInterrupt. Only the main thread can do so."""
        with contextlib.ExitStack() as cleanup:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    if signal.getsignal(number) is signal.default_int_handler:
                        previous = signal.signal(number, self._on_signal)
                        cleanup.callback(signal.signal, number, previous)
            yield
