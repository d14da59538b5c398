"""A run's heading, its progress, and its copy on disk."""

import time
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

import abreast
from abreast.engine import machine, pinning
from abreast.engine.crew import Progress
from abreast.results import store
from abreast.results.run import Ending, Run
from abreast.worker.errors import UsageError
from abreast.workflows.settings import Settings

if TYPE_CHECKING:
    from abreast.results.history.archive import Archive

Observer = Callable[[Progress], None]
DEFAULT_TIMEOUT = 600.0
_STORED = ("run", "ab", "model", "load")


class Journal:
    def __init__(self, kind: str, settings: Settings, home: Path | None, observer: Observer | None) -> None:
        """With a `home`, the run is saved in its store."""
        self.settings, self.home, self.observe = settings, home, observer or (lambda _: None)
        self.began = time.monotonic()
        self.file: Path | None = None
        self._archive = _archive(settings.store) if settings.store and kind in _STORED else None
        self.heading = Run(
            kind=kind,
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            smoke=settings.smoke,
            machine=machine.facts() | pinning.facts(settings.cpus, settings.threads) | {"abreast": abreast.__version__},
            metadata={str(key): str(value) for key, value in settings.metadata.items()},
            fail_on=list(settings.fail_on),
        )

    def announce(self, stage: str) -> None:
        self.observe(Progress(stage, 0, 0, None))

    def save(self, ending: Ending, **fields: Any) -> Run:
        """The run as it stands, which replaces the last copy."""
        known = {"seconds": time.monotonic() - self.began, "ending": ending, "notes": list(self.heading.notes)}
        run = msgspec.structs.replace(self.heading, **known | fields)
        if self.home:
            try:
                self.file = self.file or store.new_path(self.home, run)
                store.write_atomically(self.file, store.encode(run))
            except OSError as error:  # the result is worth more than its copy
                run.notes.append(f"The run could not be saved in {self.home / store.FOLDER}: {error.strerror}.")
        return run

    def publish(self, run: Run) -> Run:
        """Add the finished run to the store that was asked for, if any."""
        try:
            if self._archive and not run.smoke:
                self._archive.add(run)
        except UsageError as error:
            note = f"{error}. Add the run later with: abreast history STORE --add {self.file}"
            return msgspec.structs.replace(run, is_unstored=True, notes=[*run.notes, note])
        return run


def _archive(url: str) -> Archive:
    from abreast.results.history.archive import Archive

    (archive := Archive(url)).check()
    return archive
