"""Keeps a run while it is being measured, and saves it however it ends."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from abreast.commands.shared.run import Interrupted, Run
from abreast.commands.shared.settings import Settings
from abreast.common.errors import OutOfTime, UsageError
from abreast.common.progress import Progress, ProgressCallback
from abreast.common.redaction import protect
from abreast.common.version import VERSION
from abreast.engine import machine, pinning
from abreast.results import store
from abreast.results.masking import masked_run
from abreast.results.run import Ending

if TYPE_CHECKING:
    from abreast.commands.shared.team_store import TeamStore

logger = logging.getLogger(__name__)


class Recorder[R: Run = Run]:
    """Holds the run that a command is building, reports its progress, and saves it."""

    def __init__(
        self, run_type: type[R], settings: Settings, home: Path | None, progress: ProgressCallback | None
    ) -> None:
        """Start a run of this type. With a `home`, it is saved under `.abreast/runs/` there."""
        protect(*settings.command, str(settings.build), settings.store or "")
        self.settings = settings
        self.project_dir = home
        self.report_progress: ProgressCallback = progress or (lambda _: None)
        self.start_time = time.monotonic()
        self.file: Path | None = None
        self._team_store = _open_team_store(settings.store) if settings.store and run_type.is_history else None
        self._run = run_type(  # type: ignore[call-arg]  # Each subclass has a default for `kind`.
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            smoke=settings.smoke,
            machine=machine.facts() | pinning.facts(settings.cpus, settings.threads) | {"abreast": VERSION},
            metadata={str(key): str(value) for key, value in settings.metadata.items()},
            fail_on=list(settings.fail_on),
        )

    @property
    def run(self) -> R:
        """The run so far, without its rows. What is added to its lists, such as a note, is in every later save."""
        return self._run

    def update(self, **fields: Any) -> None:
        """Set fields of the run for every later save."""
        self._run = replace(self._run, **fields)

    def announce(self, stage: str) -> None:
        """Report a stage that has no count, such as a build."""
        self.report_progress(Progress(stage, 0, 0, None))

    def save(self, ending: Ending, **fields: Any) -> R:
        """Return the run with these fields, and write it over its last copy on disk."""
        notes = {"notes": list(self._run.notes), "note_codes": list(self._run.note_codes)}
        run = replace(self._run, **{"seconds": time.monotonic() - self.start_time, "ending": ending} | notes | fields)
        run = masked_run(run)
        if self.project_dir:
            try:
                self.file = self.file or store.new_path(self.project_dir, run)
                store.save(run, self.file)
                logger.debug("Saved the run as %s in %s.", ending, self.file)
            except OSError as error:  # The result is still worth showing.
                folder = self.project_dir / store.FOLDER
                run.add_note("not-saved", f"The run could not be saved in {folder}: {error.strerror}.")
                return masked_run(run)
        return run

    def save_again(self, run: Run) -> R:
        """Save a finished run once more, after something was added to its rows or to `self.run`."""
        return self.save(run.ending, machine=run.machine, sides=run.sides, rows=run.rows, samples=run.samples)

    def publish[F: Run](self, run: F) -> F:
        """Add the finished run to the team's store, if one was asked for."""
        try:
            if self._team_store and not run.smoke:
                self._team_store.add(run)
        except UsageError as error:
            run = replace(run, is_unstored=True)
            file = store.saved_file(run)
            advice = f" Add the run later with: abreast history STORE --add {file}" if file else ""
            run.add_note("not-stored", f"{error}.{advice}")
            return masked_run(run)
        return run


def _open_team_store(url: str) -> TeamStore:
    from abreast.commands.shared.team_store import TeamStore  # Importing fsspec is slow.

    team_store = TeamStore(url)
    team_store.check()
    return team_store


@dataclass
class Attempt:
    """Tells how the block of `keeping_partial_results` ended."""

    ending: Ending = "complete"


@contextlib.contextmanager
def keeping_partial_results(save: Callable[[Ending], Run]) -> Iterator[Attempt]:
    """Keep what has been measured if the block ends early. Every command handles Ctrl-C and `--max-time` this way.

    On Ctrl-C, it calls `save` and raises `Interrupted` with that run. When time runs out, it leaves the block and sets
    the attempt's `ending`:

        with keeping_partial_results(save) as attempt:
            measure()
        return save(attempt.ending)
    """
    attempt = Attempt()
    try:
        yield attempt
    except OutOfTime:
        logger.info("Stopping, because --max-time ran out.")
        attempt.ending = "out of time"
    except KeyboardInterrupt:
        logger.info("Saving what has been measured, because the run was interrupted.")
        raise Interrupted(save("interrupted")) from None
