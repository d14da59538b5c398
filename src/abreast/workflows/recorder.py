"""Runs the engine, and keeps a Run of what it has measured so far, in memory and on disk."""

import time
from collections.abc import Sequence
from pathlib import Path

from abreast.engine import rows
from abreast.engine.contest import Contest
from abreast.engine.crew import Crew, OutOfTime, Progress
from abreast.engine.engine import Budget, Engine
from abreast.results import score, statistics
from abreast.results.run import Ending, Interrupted, Run
from abreast.workflows.journal import Journal

_SAVE_SECONDS = 2.0
_UNREACHED: dict[Ending, str] = {
    "complete": "No time was recorded.",
    "unfinished": "Its turn had not come when this was saved.",
    "interrupted": "The run was interrupted before its turn.",
    "out of time": "--max-time ran out before its turn.",
}


class Recorder(Journal):
    def measure(self, contests: Sequence[Contest], crew: Crew, scratch: Path) -> Run:
        self._contests, self._next_save = contests, self.began + _SAVE_SECONDS
        settings = self.settings
        seconds = settings.max_time and max(settings.max_time - (time.monotonic() - self.began), 1e-3)
        shards = self.heading.shards[0]["of"] if self.heading.shards else 1
        budget = Budget(settings.smoke, settings.max_pairs, seconds, statistics.FALSE_ALARM_RATE / shards)
        try:
            Engine(contests, crew, budget, scratch).measure(self._observe)
        except OutOfTime:
            return self._snapshot("out of time")
        except KeyboardInterrupt:
            raise Interrupted(self._snapshot("interrupted")) from None
        return self._snapshot("complete")

    def amend(self, run: Run) -> Run:
        """Save it again, after its rows or the heading have gained something."""
        return self.save(run.ending, machine=run.machine, sides=run.sides, rows=run.rows, samples=run.samples)

    def _observe(self, progress: Progress) -> None:
        now = time.monotonic()
        if self.settings.max_time and progress.seconds_left:
            allowed = max(0.0, self.began + self.settings.max_time - now)
            progress = progress._replace(seconds_left=min(progress.seconds_left, allowed))
        self.observe(progress)
        if self.home and now > self._next_save:
            self._snapshot("unfinished")
            self._next_save = now + max(_SAVE_SECONDS, 100 * (time.monotonic() - now))

    def _snapshot(self, ending: Ending) -> Run:
        made = [row for c in self._contests for row in rows.rows(c, self.settings.smoke, _UNREACHED[ending])]
        for row in made:
            row["accepted"] = None if row["baseline"] else self.heading.accepted.get(row["id"])
        score.weigh(made, self.settings.weights)
        samples = [rows.samples(lane) for contest in self._contests for lane in contest.lanes if lane.blocks]
        return self.save(ending, sides=rows.sides(self.heading.sides, self._contests), rows=made, samples=samples)
