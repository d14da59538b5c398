"""Prepares the standard streams. Whatever is written to standard error is redacted, tracebacks and logs included."""

import io
import shlex
import sys

from abreast.common.redaction import protect, sanitize


class RedactingStream(io.TextIOWrapper):
    def write(self, text: str, /) -> int:
        super().write(sanitize(text))
        return len(text)


def prepare() -> None:
    """Set up the streams. Standard output needs no redaction, because it gets only reports, which have had theirs."""
    protect(shlex.join(sys.argv), *sys.argv)
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    sys.stderr = RedactingStream(sys.stderr.buffer, sys.stderr.encoding, errors="replace", line_buffering=True)
