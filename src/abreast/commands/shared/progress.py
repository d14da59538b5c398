"""Progress on standard error. It is drawn between visits, never by a thread that would compete with a timing."""

import logging
import os
import time
from typing import TextIO

from rich.cells import set_cell_size

from abreast.common.progress import Progress
from abreast.common.redaction import sanitize
from abreast.reporting.tables import printable

_REDRAW_SECONDS = 0.25
_LOG_SECONDS = 15.0
_DEFAULT_COLUMNS = 80


class ProgressLine:
    """Redraws one line in a terminal. In a file or a pipe, it writes a new line now and then."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        is_logging = logging.getLogger("abreast").isEnabledFor(logging.INFO)  # Log lines would break a redrawn one.
        self._redraws = stream.isatty() and os.environ.get("TERM") != "dumb" and not is_logging
        self._next_update = 0.0
        self._last_text = ""

    def show(self, progress: Progress) -> None:
        now = time.monotonic()
        if progress.total and now < self._next_update:
            return
        text = printable(sanitize(progress.case))  # before it is cut to the line's width
        if progress.total:
            self._next_update = now + (_REDRAW_SECONDS if self._redraws else _LOG_SECONDS)
            left = "" if progress.seconds_left is None else f", about {_rough_duration(progress.seconds_left)} left"
            text = f"{progress.done} of {progress.total} {progress.count_label}{left}: {text}"
        if text == self._last_text and not progress.total:  # A stage may be announced again and again.
            return
        self._last_text = text
        if self._redraws:
            columns = os.get_terminal_size(self._stream.fileno()).columns or _DEFAULT_COLUMNS
            self._stream.write(f"\r{set_cell_size(text, columns - 1)}")
        else:
            self._stream.write(f"{text}\n")
        self._stream.flush()

    def close(self) -> None:
        if self._redraws:
            self._stream.write("\r\x1b[K")
            self._stream.flush()


def _rough_duration(seconds: float) -> str:
    return f"{max(1, seconds):.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"
