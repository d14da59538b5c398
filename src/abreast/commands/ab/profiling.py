"""`abreast ab --explain`: profiles both sides of each regression, once the timing is over."""

import math
import random
import statistics
from collections.abc import Sequence

from abreast.commands.ab.result import AbRun
from abreast.commands.shared.run import Interrupted, Run
from abreast.commands.shared.session import SuiteSession
from abreast.common.errors import OutOfTime
from abreast.engine.calibration import CallStatistics
from abreast.engine.comparison import Comparison, Variant
from abreast.engine.pool import WorkerFailed
from abreast.engine.process_pool import ProcessPool
from abreast.engine.visit import NotEnoughMemory, Visit
from abreast.results.row import Growth, Row
from abreast.worker.protocol import Profile

_ROUNDS, _LEAST_ROUNDS, _SECONDS = 9, 3, 0.02  # of work in each round
_MOST_CALLS, _MOST_TOLD = 500, 4
_LEAST_SHARE = 0.1  # of the regression

Taken = dict[tuple[str, str], float]


def explain(session: SuiteSession[AbRun], run: Run, comparisons: Sequence[Comparison], pool: ProcessPool) -> AbRun:
    try:
        for comparison, rows in zip(comparisons, run.comparisons(), strict=True):
            for variant, row in zip(comparison.variants, rows, strict=True):
                is_slower = "time" in row["metrics"] and row["metrics"]["time"]["verdict"] == "worse"
                if comparison.baseline and is_slower and not row["id"].startswith("command::"):
                    session.recorder.announce(f"Profiling {row['case']}")
                    _explain(comparison, [comparison.baseline, variant], row, pool)
    except OutOfTime:
        session.recorder.run.notes.append("--max-time ran out before every regression was profiled.")
    except KeyboardInterrupt:
        raise Interrupted(session.recorder.save_again(run)) from None
    return session.recorder.save_again(run)


def _explain(comparison: Comparison, variants: list[Variant], row: Row, pool: ProcessPool) -> None:
    time = row["metrics"]["time"]
    period = comparison.pace.tallies.get(variants[1].slot, CallStatistics()).period(
        comparison.threshold, _MOST_CALLS
    )  # of slow calls
    calls = min(_MOST_CALLS, math.ceil(max(_SECONDS / time["mean"], 2 * period)))
    taken: dict[Variant, list[Taken]] = {variant: [] for variant in variants}
    try:
        pool.start([] if comparison.one_at_a_time else [variant.slot for variant in variants], [variants[1].case.file])
        visit = Visit(comparison, pool, 0, random.Random())
        for _ in range(_ROUNDS if time["mean"] < 0.5 and not comparison.one_at_a_time else _LEAST_ROUNDS):
            for variant in variants:
                if not visit.is_open(variant) and not visit.open(variant).repeatable:
                    return
                taken[variant].append(pool.ask(variant.slot, Profile(calls), comparison.timeout))
    except (WorkerFailed, NotEnoughMemory) as error:
        row["notes"].append(
            f"It could not be profiled. {error.failure.reason if isinstance(error, WorkerFailed) else ''}"
        )
        return
    finally:
        pool.stop()
    least = _LEAST_SHARE * time["mean"] * (1 - 1 / (time["ratio"] or 1))
    before, after = (
        {key: [one.get(key, 0) / calls for one in taken[variant]] for key in set().union(*taken[variant])}
        for variant in variants
    )
    _follow_renames(before, after)
    grown = []
    for (kind, name), head in after.items():
        base = before.get((kind, name), [0.0] * len(head))
        more = [new - old for old, new in zip(base, head, strict=True)]
        if statistics.median(more) > least and sum(own <= 0 for own in more) <= len(more) // 5:
            grown.append(Growth(kind=kind, name=name, base=statistics.median(base), more=statistics.median(more)))
    grown.sort(key=lambda own: -own["more"])
    row["explanation"] = [
        own for kind in ("function", "operator") for own in [own for own in grown if own["kind"] == kind][:_MOST_TOLD]
    ]


def _follow_renames(before: dict[tuple[str, str], list[float]], after: dict[tuple[str, str], list[float]]) -> None:
    """A new function that takes about as long as one that has gone is taken to be that one."""
    gone = {key: statistics.median(before[key]) for key in before.keys() - after.keys() if key[0] == "function"}
    for new in [key for key in after.keys() - before.keys() if key[0] == "function"]:
        seconds = statistics.median(after[new])
        if old := next((key for key, was in gone.items() if math.isclose(was, seconds, rel_tol=0.2)), None):
            before[new] = before.pop(old)
            del gone[old]
