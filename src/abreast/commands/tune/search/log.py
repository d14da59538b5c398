"""A search's trials on disk, one to a line, so that a kill loses at most the one being written."""

import contextlib
from pathlib import Path

import msgspec

from abreast.commands.tune.details import Trial
from abreast.common.errors import UsageError

_HEAD = b'{"format":"abreast-trials","version":1,"of":'


class Log:
    def __init__(self, file: Path, subject: str, fresh: bool) -> None:
        own = _HEAD + msgspec.json.encode(subject) + b"}"
        self._file = file
        file.parent.mkdir(parents=True, exist_ok=True)
        head, *lines = (file.read_bytes().splitlines() if file.exists() else None) or [own]
        if not head.startswith(_HEAD):
            raise UsageError(f"{file} is not a log of trials that this release can read. Choose another file.")
        if head != own and not fresh:
            raise UsageError(f"{file} holds the trials of another objective or metric. Choose another file.")
        self.earlier: list[Trial] = []
        for line in () if fresh else lines:
            with contextlib.suppress(msgspec.DecodeError):
                self.earlier.append(msgspec.json.decode(line, type=Trial))
        if not self.earlier:
            file.write_bytes(own)

    def add(self, trial: Trial) -> None:
        with self._file.open("ab") as file:
            file.write(b"\n" + msgspec.json.encode(trial))
