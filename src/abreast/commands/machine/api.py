"""`abreast machine`: find what adds noise here, and measure the smallest change that stands out from it."""

import logging
import math
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from abreast.commands.machine import noise
from abreast.commands.machine.result import MachineRun
from abreast.commands.shared.keywords import public
from abreast.commands.shared.recorder import keeping_partial_results
from abreast.commands.shared.session import SuiteSession
from abreast.commands.shared.settings import settings_among
from abreast.common.progress import ProgressCallback
from abreast.engine.comparison import Comparison, Variant
from abreast.engine.engine import Budget, Engine
from abreast.environments.suite import BUILTIN_PREFIX
from abreast.results import statistics, summaries
from abreast.results.row import Row, failed_row, new_metric, new_row
from abreast.results.run import Ending
from abreast.worker.protocol import CaseInfo, Failure

logger = logging.getLogger(__name__)


@public
def machine(
    *,
    cpus: int | str | Sequence[int] | None = None,
    threads: int | None = None,
    max_pairs: int | None = None,
    threshold: float | str | None = None,
    timeout: float | str | None = None,
    max_time: float | str | None = None,
    metadata: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
    progress: ProgressCallback | None = None,
) -> MachineRun:
    """Check this machine for noise, without changing anything.

    `run.noise` lists the checks. Each row has the `resolution` of one kind of work, which is the smallest change that
    `max_pairs` pairs of processes would show nine times in ten.

    >>> run = abreast.machine(cpus="2-5")
    >>> [check["remedy"] for check in run.noise if check["remedy"]]
    """
    settings = settings_among(locals())
    session = SuiteSession(MachineRun, settings | {"path": f"{BUILTIN_PREFIX}noise"}, progress)
    # The project's values for these settings are meant for its own benchmarks.
    session.settings = session.settings._replace(select=(), command=(), set={}, device=None, weights={})
    session.recorder.project_dir = None  # This run is not saved among the project's runs.
    checks = noise.check_all(session.settings.cpus)

    with session.open() as preparer:
        suite = session.suite_in(session.location.root)
        sides = [preparer.bare_side(session.location.interpreter(sys.executable), suite, ())]
        pool = session.pool(sides, suite)
        comparisons = _comparisons(session, session.discover(pool, sides)[0].cases)

        def save(ending: Ending) -> MachineRun:
            rows = [_resolution_row(comparison, session.settings.threshold, ending) for comparison in comparisons]
            return session.recorder.save(ending, smoke=False, sides=[], noise=checks, rows=rows)

        budget = Budget(fixed_pairs=session.settings.max_pairs)
        with keeping_partial_results(save) as attempt:
            Engine(comparisons, pool, budget, session.supervisor.scratch).measure(session.recorder.report_progress)
    return save(attempt.ending)


def _comparisons(session: SuiteSession[MachineRun], cases: Sequence[CaseInfo]) -> list[Comparison]:
    """Return a comparison for each kind of work. Its two variants run the same code."""
    groups: dict[str, list[Variant]] = {}
    for case in cases:
        variants = groups.setdefault(case.problem, [])
        variants.append(Variant(len(variants), case, case.problem, case.variant or ""))
    comparisons = [session.comparison(name, variants) for name, variants in groups.items()]
    for comparison in comparisons:
        comparison.only_needs_timing = True  # Only the times matter, so outputs and memory are left out.
    return comparisons


def _resolution_row(comparison: Comparison, threshold: float, ending: Ending) -> Row:
    times = [comparison.observations(variant, "time") for variant in comparison.variants]
    log_ratios = summaries.paired_differences(*map(summaries.logarithms, times))
    pairs = len(log_ratios)
    if pairs < statistics.MIN_PAIRS:
        logger.info("%s has %d usable pairs, and a resolution needs %d.", comparison.id, pairs, statistics.MIN_PAIRS)
        return failed_row(comparison.id, _why_too_few_pairs(comparison, ending))
    resolution = math.expm1(statistics.resolution(log_ratios))
    metrics = {
        "resolution": new_metric("resolution", value=resolution, processes=pairs),
        "time": new_metric("time", mean=statistics.trimmed_mean(list(times[0].values()))),
    }
    return new_row(comparison.id, metrics, threshold=threshold)


def _why_too_few_pairs(comparison: Comparison, ending: Ending) -> Failure:
    for variant in comparison.variants:
        if variant.failure:
            return variant.failure._replace(status="failed")
    if ending != "complete":
        return Failure("skipped", "The run ended before enough pairs were measured.", "not-measured")
    return Failure("failed", "The machine was never quiet for long enough to measure this work.")
