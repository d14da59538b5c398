"""Lets a long command go on where it stopped. `tune`, `bisect` and `load` all resume this way."""

import contextlib
import logging
from pathlib import Path

import msgspec

from abreast.common.errors import UsageError
from abreast.results.masking import masked

logger = logging.getLogger(__name__)


class _Header(msgspec.Struct):
    format: str
    version: int
    of: str


class ResumeLog[T]:
    """A file with one finished step on each line, so that a kill loses at most the step being written.

    The first line names the format and the `subject`, which stands for everything that the steps depend on.
    """

    def __init__(
        self, file: Path, step_type: type[T], *, steps: str, subject: str, fresh: bool = False, version: int = 1
    ) -> None:
        """Read the earlier steps, unless `fresh` is set. `steps` says what they are, such as `trials`.

        A new `version` may only add optional fields to `step_type`, because the lines of older ones are still read.
        """
        self._file = file
        self._header = _Header(f"abreast-{steps}", version, masked(subject))
        self.earlier: list[T] = []
        lines = file.read_bytes().splitlines() if file.exists() else []
        if lines:
            self._check_header(lines[0], steps, fresh)
        if not fresh:
            for line in lines[1:]:
                with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):  # A kill can leave half a line.
                    self.earlier.append(msgspec.json.decode(line, type=step_type))
        logger.info("%s holds %d %s of an earlier run.", file, len(self.earlier), steps)
        file.parent.mkdir(parents=True, exist_ok=True)
        if not self.earlier:
            file.write_bytes(msgspec.json.encode(self._header))

    def _check_header(self, line: bytes, steps: str, fresh: bool) -> None:
        try:
            header = msgspec.json.decode(line, type=_Header)
        except msgspec.DecodeError, UnicodeDecodeError:
            header = None
        if header is None or header.format != self._header.format or header.version > self._header.version:
            raise UsageError(f"{self._file} is not a log of {steps} that this release can read. Choose another file.")
        if masked(header.of) != self._header.of and not fresh:
            raise UsageError(f"{self._file} holds the {steps} of another objective or metric. Choose another file.")

    def add(self, step: T) -> None:
        """Append a step. The line break comes first, so that half a line from a kill cannot spoil it."""
        with self._file.open("ab") as file:
            file.write(b"\n" + msgspec.json.encode(masked(step)))

    def remove(self) -> None:
        """Delete the log, once the command has finished and there is nothing left to resume."""
        self._file.unlink(missing_ok=True)
