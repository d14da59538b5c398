"""Runs the engine, and keeps a Run of what it has measured so far, in memory and on disk."""

import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

import abreast
from abreast.engine import machine, rows
from abreast.engine.contest import Contest
from abreast.engine.crew import Crew, OutOfTime
from abreast.engine.engine import Budget, Engine, Progress
from abreast.results import score, store
from abreast.results.run import Ending, Interrupted, Run
from abreast.workflows.settings import Settings

Observer = Callable[[Progress], None]
DEFAULT_TIMEOUT = 600.0

_SAVE_SECONDS = 2.0
_UNREACHED: dict[Ending, str] = {
    "complete": "No time was recorded.",
    "unfinished": "Its turn had not come when this was saved.",
    "interrupted": "The run was interrupted before its turn.",
    "out of time": "--max-time ran out before its turn.",
}


class Recorder:
    def __init__(self, kind: str, settings: Settings, home: Path | None, observer: Observer | None) -> None:
        """With a `home`, the run is saved in its store as it goes."""
        self._settings, self._home, self._observer = settings, home, observer or (lambda _: None)
        self._began = time.monotonic()
        self._next_save = self._began + _SAVE_SECONDS
        self._file: Path | None = None
        self._contests: Sequence[Contest] = ()
        self.heading = Run(
            kind=kind,
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            smoke=settings.smoke,
            machine=machine.facts() | {"abreast": abreast.__version__},
            metadata={str(key): str(value) for key, value in settings.metadata.items()},
            fail_on=list(settings.fail_on),
        )

    def announce(self, stage: str) -> None:
        self._observer(Progress(stage, 0, 0, None))

    def measure(self, contests: Sequence[Contest], crew: Crew, scratch: Path) -> Run:
        self._contests = contests
        settings = self._settings
        seconds = settings.max_time and max(settings.max_time - (time.monotonic() - self._began), 1e-3)
        try:
            Engine(contests, crew, Budget(settings.smoke, settings.max_pairs, seconds), scratch).measure(self._observe)
        except OutOfTime:
            return self._save("out of time")
        except KeyboardInterrupt:
            raise Interrupted(self._save("interrupted")) from None
        return self._save("complete")

    def _observe(self, progress: Progress) -> None:
        now = time.monotonic()
        if self._settings.max_time and progress.seconds_left:
            allowed = max(0.0, self._began + self._settings.max_time - now)
            progress = progress._replace(seconds_left=min(progress.seconds_left, allowed))
        self._observer(progress)
        if self._home and now > self._next_save:
            self._save("unfinished")
            self._next_save = now + max(_SAVE_SECONDS, 100 * (time.monotonic() - now))

    def _save(self, ending: Ending) -> Run:
        run = self._snapshot(ending)
        if self._home:
            try:
                self._file = self._file or store.new_path(self._home, run)
                store.write_atomically(self._file, store.encode(run))
            except OSError as error:  # the result is worth more than its copy
                run.notes.append(f"The run could not be saved in {self._home / store.FOLDER}: {error.strerror}.")
        return run

    def _snapshot(self, ending: Ending) -> Run:
        made = [row for c in self._contests for row in rows.rows(c, self._settings.smoke, _UNREACHED[ending])]
        for row in made:
            row["accepted"] = None if row["baseline"] else self.heading.accepted.get(row["id"])
        score.weigh(made, self._settings.weights)
        sides = [dict(side) for side in self.heading.sides]
        lanes = [lane for contest in self._contests for lane in contest.lanes]
        for lane in lanes:
            _merge(sides[lane.slot % len(sides)], lane.facts)
        return msgspec.structs.replace(
            self.heading,
            seconds=time.monotonic() - self._began,
            ending=ending,
            sides=sides,
            notes=list(self.heading.notes),
            rows=made,
            samples=[rows.samples(lane) for lane in lanes if lane.blocks],
        )


def _merge(side: dict[str, Any], facts: dict[str, Any]) -> None:
    for name, fact in facts.items():
        side[name] = side.get(name, {}) | fact if isinstance(fact, dict) else fact
