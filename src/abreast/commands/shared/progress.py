"""Progress on standard error. It is drawn between visits, never by a thread that would compete with a timing."""

import logging
import os
import time
from typing import TextIO

from rich.cells import set_cell_size

from abreast.common.progress import Progress
from abreast.reporting.tables import printable

_REDRAW_SECONDS = 0.25
_LOG_SECONDS = 15.0


class ProgressLine:
    """One line that is redrawn in a terminal; an occasional line in a log."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        is_logging = logging.getLogger("abreast").isEnabledFor(logging.INFO)  # Log lines would break a redrawn one.
        self._live = stream.isatty() and os.environ.get("TERM") != "dumb" and not is_logging
        self._due = 0.0

    def show(self, progress: Progress) -> None:
        now = time.monotonic()
        if progress.total and now < self._due:
            return
        text = printable(progress.case)
        if progress.total:
            self._due = now + (_REDRAW_SECONDS if self._live else _LOG_SECONDS)
            left = "" if progress.seconds_left is None else f", about {_roughly(progress.seconds_left)} left"
            text = f"{progress.decided} of {progress.total} {progress.counted}{left}: {text}"
        if self._live:
            columns = os.get_terminal_size(self._stream.fileno()).columns or 80
            self._stream.write(f"\r{set_cell_size(text, columns - 1)}")
        else:
            self._stream.write(f"{text}\n")
        self._stream.flush()

    def close(self) -> None:
        if self._live:
            self._stream.write("\r\x1b[K")
            self._stream.flush()


def _roughly(seconds: float) -> str:
    return f"{max(1, seconds):.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"
