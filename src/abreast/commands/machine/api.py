"""`abreast machine`: what adds noise here, and the smallest change that can be told from it."""

import math
import sys
from typing import Any

from abreast.commands.machine import noise, quieting
from abreast.commands.machine.details import NoiseCheck
from abreast.commands.machine.result import MachineRun
from abreast.commands.shared.session import SuiteSession
from abreast.common.progress import ProgressCallback
from abreast.engine.comparison import Comparison, Variant
from abreast.engine.engine import Budget, Engine
from abreast.environments.suite import BUILTIN
from abreast.results import statistics, summaries
from abreast.results.row import Row, new_metric, new_row


def machine(*, progress: ProgressCallback | None = None, **settings: Any) -> MachineRun:
    """Check this machine for noise. `run.noise` lists the checks, and each row has a kind of work's `resolution`.

    `settings` are `cpus`, `threads` and `max_pairs`.
    """
    session = SuiteSession(MachineRun, settings | {"path": f"{BUILTIN}noise"}, progress)
    session.settings = session.settings._replace(select=(), command=(), set={}, device=None, weights={})
    session.recorder.home = None
    found = noise.checks(session.settings.cpus)
    if quieting.is_pending():
        found.append(
            NoiseCheck(
                check="changed settings",
                state="not undone",
                remedy="Unless `abreast machine quiet` is still running: sudo abreast machine restore",
            )
        )
    with session.open() as preparer:
        suite, pairs = session.suite_in(session.location.root), session.settings.max_pairs
        sides = [preparer.bare_side(session.location.interpreter(sys.executable), suite, ())]
        pool = session.pool(sides, suite)
        variants: dict[str, list[Variant]] = {}
        for case in session.discover(pool, sides)[0].cases:
            own = variants.setdefault(case.problem, [])
            own.append(Variant(len(own), case, case.problem, case.variant or ""))
        comparisons = [session.comparison(name, own, False) for name, own in variants.items()]
        for comparison in comparisons:
            comparison.is_checked = True
        Engine(comparisons, pool, Budget(pairs=pairs), session.supervisor.scratch).measure(session.recorder.observe)
    return session.recorder.save(
        "complete",
        smoke=False,
        sides=[],
        noise=found,
        rows=[_row(own, session.settings.threshold) for own in comparisons],
    )


def _row(comparison: Comparison, threshold: float) -> Row:
    times = [comparison.observations(variant, "time") for variant in comparison.variants]
    differences = summaries.paired(*map(summaries.logarithms, times))
    if len(differences) < statistics.MIN_PAIRS:
        failure = next(filter(None, (variant.failure for variant in comparison.variants)), None)
        return new_row(comparison.id, {}, status="failed", reason=failure.reason if failure else "It was never quiet.")
    found = {
        "resolution": new_metric(
            "resolution", value=math.expm1(statistics.resolution(differences)), processes=len(differences)
        ),
        "time": new_metric("time", mean=statistics.center(list(times[0].values()))),
    }
    return new_row(comparison.id, found, threshold=threshold)
