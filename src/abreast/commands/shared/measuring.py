"""Runs the engine for a command, and saves the rows as they come."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from abreast.commands.shared.recorder import Recorder, keeping_partial_results
from abreast.commands.shared.run import Run
from abreast.common.progress import Progress
from abreast.engine import rows
from abreast.engine.comparison import Comparison
from abreast.engine.engine import Budget, Engine
from abreast.engine.pool import WorkerPool
from abreast.results import score, statistics
from abreast.results.run import Ending

_SAVE_EVERY_SECONDS = 2.0
_MEASURING_PER_SAVE = 100  # A large run is saved less often, so that saving takes at most 1% of the time.
_MIN_SECONDS_LEFT = 1e-3  # A budget of zero would mean that there is no limit.
_WHY_UNMEASURED: dict[Ending, str] = {
    "complete": "No time was recorded.",
    "unfinished": "This case had not been measured yet when the run was saved.",
    "interrupted": "The run was interrupted before this case was measured.",
    "out of time": "--max-time ran out before this case was measured.",
}


def measure_comparisons[R: Run](
    recorder: Recorder[R],
    comparisons: Sequence[Comparison],
    pool: WorkerPool,
    scratch: Path,
    accepted: Mapping[str, str] | None = None,
) -> R:
    """Measure until every comparison is decided, and return the saved run. `accepted` holds reasons by case id."""
    settings = recorder.settings
    deadline = recorder.start_time + settings.max_time if settings.max_time else None
    next_save = recorder.start_time + _SAVE_EVERY_SECONDS

    def save(ending: Ending) -> R:
        why_unmeasured = _WHY_UNMEASURED[ending]
        every_row = [row for comparison in comparisons for row in rows.rows(comparison, settings.smoke, why_unmeasured)]
        for row in every_row:
            if accepted and not row["baseline"]:
                row["accepted"] = accepted.get(row["id"])
        score.apply_weights(every_row, settings.weights)
        samples = [
            rows.samples(variant) for comparison in comparisons for variant in comparison.variants if variant.blocks
        ]
        return recorder.save(
            ending, sides=rows.merge_side_facts(recorder.run.sides, comparisons), rows=every_row, samples=samples
        )

    def between_visits(progress: Progress) -> None:
        nonlocal next_save
        now = time.monotonic()
        if deadline and progress.seconds_left:
            progress = progress._replace(seconds_left=min(progress.seconds_left, max(0.0, deadline - now)))
        recorder.report_progress(progress)
        if recorder.project_dir and now > next_save:
            save("unfinished")
            next_save = now + max(_SAVE_EVERY_SECONDS, _MEASURING_PER_SAVE * (time.monotonic() - now))

    seconds_left = max(deadline - time.monotonic(), _MIN_SECONDS_LEFT) if deadline else None
    shard_count = recorder.run.shards[0]["of"] if recorder.run.shards else 1
    budget = Budget(settings.smoke, settings.max_pairs, seconds_left, statistics.FALSE_ALARM_RATE / shard_count)
    with keeping_partial_results(save) as attempt:
        Engine(comparisons, pool, budget, scratch).measure(between_visits)
    run = save(attempt.ending)
    if cut_short := run.cut_short():
        recorder.run.add_note(
            "cut-short",
            f"--max-time ran out before {len(cut_short):,} of the cases had an answer, so the exit status is 3. "
            "Allow more time, or select fewer cases with -k.",
        )
        run = recorder.save_again(run)
    return run
