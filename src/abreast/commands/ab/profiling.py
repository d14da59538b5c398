"""`abreast ab --explain`: profiles both sides of each regression, once the timing is over."""

import logging
import math
import random
import statistics
from collections.abc import Sequence

from abreast.commands.ab.result import AbRun
from abreast.commands.shared.recorder import Recorder, keeping_partial_results
from abreast.common.names import CaseId
from abreast.engine.calibration import CallStatistics
from abreast.engine.comparison import Comparison, Variant
from abreast.engine.pool import WorkerFailed
from abreast.engine.process_pool import ProcessPool
from abreast.engine.visit import NotEnoughMemory, Visit
from abreast.results.row import Growth, Row, add_note
from abreast.worker.protocol import Profile

logger = logging.getLogger(__name__)

_ROUNDS = 9  # enough for a median that a few disturbed rounds do not move
_COSTLY_ROUNDS = 3  # for slow calls, and for sides that must be set up again in every round
_SLOW_CALL_SECONDS = 0.5
_ROUND_SECONDS = 0.02  # the least work in a round, so that the profiler's own start is a small part of it
_MAX_CALLS = 500  # in a round, because a profiler makes short calls far slower
_MAX_LISTED = 4  # of functions, and of operators
_MIN_SHARE = 0.1  # of the regression; smaller growth is left out as noise
_ROUNDS_PER_EXCEPTION = 5  # An entry must have grown in all but one of every so many rounds.
_RENAME_TOLERANCE = 0.2  # how far the times of a removed and a new function may differ if they are the same one

_Timings = dict[tuple[str, str], list[float]]
"""Seconds for one call in each round, by kind (function or operator) and name."""


def explain_regressions(
    recorder: Recorder[AbRun], run: AbRun, comparisons: Sequence[Comparison], pool: ProcessPool
) -> AbRun:
    """Add an explanation to the row of each slower case, and return the run as it is then saved."""
    # The timing is over, so the run keeps its ending even if profiling is cut short.
    with keeping_partial_results(lambda _: recorder.save_again(run)) as attempt:
        for comparison, rows in zip(comparisons, run.comparisons(), strict=True):
            for variant, row in zip(comparison.variants, rows, strict=True):
                if comparison.baseline and _is_slower_python_case(row):
                    recorder.announce(f"Profiling {row['case']}")
                    _explain(comparison, comparison.baseline, variant, row, pool)
    if attempt.ending == "out of time":
        recorder.run.add_note("not-profiled", "--max-time ran out before every regression was profiled.")
    return recorder.save_again(run)


def _is_slower_python_case(row: Row) -> bool:
    is_slower = "time" in row["metrics"] and row["metrics"]["time"]["verdict"] == "worse"
    return is_slower and CaseId.parse(row["id"]).file != "command"


def _explain(comparison: Comparison, base: Variant, head: Variant, row: Row, pool: ProcessPool) -> None:
    time = row["metrics"]["time"]
    # A round must be long enough to include the slow calls that only recur now and then.
    call_statistics = comparison.calibration.call_statistics.get(head.slot, CallStatistics())
    slow_call_period = call_statistics.period(comparison.threshold, _MAX_CALLS)
    calls = min(_MAX_CALLS, math.ceil(max(_ROUND_SECONDS / time["mean"], 2 * slow_call_period)))
    rounds = _COSTLY_ROUNDS if time["mean"] >= _SLOW_CALL_SECONDS or comparison.one_at_a_time else _ROUNDS
    logger.info("Profiling %s in %d rounds of %d calls, because it is slower.", row["id"], rounds, calls)
    try:
        timings = _profile(comparison, [base, head], pool, rounds, calls)
    except WorkerFailed as error:
        add_note(row, "not-profiled", f"This case could not be profiled. {error.failure.reason}")
    except NotEnoughMemory:
        add_note(
            row, "not-profiled", "This case could not be profiled, because its sides do not fit in memory together."
        )
    else:
        if timings:
            regression_seconds = time["mean"] * (1 - 1 / (time["ratio"] or 1))
            row["explanation"] = _largest_growth(timings[base], timings[head], _MIN_SHARE * regression_seconds)


def _profile(
    comparison: Comparison, variants: list[Variant], pool: ProcessPool, rounds: int, calls: int
) -> dict[Variant, _Timings] | None:
    """Profile the variants in alternation. Return None if their work cannot be called repeatedly."""
    profiles: dict[Variant, list[dict[tuple[str, str], float]]] = {variant: [] for variant in variants}
    slots = [] if comparison.one_at_a_time else [variant.slot for variant in variants]
    try:
        pool.start(slots, [variants[-1].case.file])
        visit = Visit(comparison, pool, 0, random.Random())
        for _ in range(rounds):
            for variant in variants:
                if not visit.is_open(variant) and not visit.open(variant).repeatable:
                    return None
                profiles[variant].append(pool.ask(variant.slot, Profile(calls), comparison.timeout))
    finally:
        pool.stop()
    return {variant: _per_call(profiles[variant], calls) for variant in variants}


def _per_call(profiles: list[dict[tuple[str, str], float]], calls: int) -> _Timings:
    keys = {key for profile in profiles for key in profile}
    return {key: [profile.get(key, 0) / calls for profile in profiles] for key in keys}


def _largest_growth(base: _Timings, head: _Timings, min_seconds: float) -> list[Growth]:
    """Return the functions and then the operators whose time grew most."""
    _follow_renames(base, head)
    grown = []
    for (kind, name), head_times in head.items():
        base_times = base.get((kind, name), [0.0] * len(head_times))
        increases = [new - old for old, new in zip(base_times, head_times, strict=True)]
        increase = statistics.median(increases)
        rounds_without_growth = sum(seconds <= 0 for seconds in increases)
        if increase > min_seconds and rounds_without_growth <= len(increases) // _ROUNDS_PER_EXCEPTION:
            grown.append(Growth(kind=kind, name=name, base=statistics.median(base_times), more=increase))
    grown.sort(key=lambda growth: -growth["more"])
    functions = [growth for growth in grown if growth["kind"] == "function"]
    operators = [growth for growth in grown if growth["kind"] == "operator"]
    return functions[:_MAX_LISTED] + operators[:_MAX_LISTED]


def _follow_renames(base: _Timings, head: _Timings) -> None:
    """Give a function that has gone from the base the name of a new one that takes about as long."""
    removed = {key: statistics.median(base[key]) for key in base.keys() - head.keys() if key[0] == "function"}
    added = {key: statistics.median(head[key]) for key in head.keys() - base.keys() if key[0] == "function"}
    for new_key, seconds in added.items():
        for old_key, old_seconds in removed.items():
            if math.isclose(old_seconds, seconds, rel_tol=_RENAME_TOLERANCE):
                base[new_key] = base.pop(old_key)
                del removed[old_key]
                break
