"""`abreast machine`: what adds noise here, and the smallest change that can be told from it."""

import math
import sys
from typing import Any

from abreast.engine import noise, quieting
from abreast.engine.contest import Contest, Lane
from abreast.engine.engine import Budget, Engine
from abreast.engine.suite import BUILTIN
from abreast.results import metrics, statistics
from abreast.results.extras import Noise
from abreast.results.row import Row, new_metric, new_row
from abreast.results.run import Run
from abreast.workflows.journal import Observer
from abreast.workflows.session import Session


def machine(*, progress: Observer | None = None, **settings: Any) -> Run:
    """Check this machine for noise. `run.noise` lists the checks, and each row has a kind of work's `resolution`.

    `settings` are `cpus`, `threads` and `max_pairs`.
    """
    session = Session("machine", settings | {"path": f"{BUILTIN}noise"}, progress)
    session.settings = session.settings._replace(select=(), command=(), set={}, device=None, weights={})
    session.recorder.home = None
    found = noise.checks(session.settings.cpus)
    if quieting.is_pending():
        found.append(
            Noise(
                check="changed settings",
                state="not undone",
                remedy="Unless `abreast machine quiet` is still running: sudo abreast machine restore",
            )
        )
    with session.open() as preparer:
        suite, pairs = session.suite_in(session.place.root), session.settings.max_pairs
        sides = [preparer.bare_side(session.place.interpreter(sys.executable), suite, ())]
        crew = session.crew(sides, suite)
        lanes: dict[str, list[Lane]] = {}
        for case in session.discover(crew, sides)[0].cases:
            own = lanes.setdefault(case.problem, [])
            own.append(Lane(len(own), case, case.problem, case.variant or ""))
        contests = [session.contest(name, own, False) for name, own in lanes.items()]
        for contest in contests:
            contest.is_checked = True
        Engine(contests, crew, Budget(pairs=pairs), session.supervisor.scratch).measure(session.recorder.observe)
    return session.recorder.save(
        "complete", smoke=False, sides=[], noise=found, rows=[_row(own, session.settings.threshold) for own in contests]
    )


def _row(contest: Contest, threshold: float) -> Row:
    times = [contest.observations(lane, "time") for lane in contest.lanes]
    differences = metrics.paired(*map(metrics.logarithms, times))
    if len(differences) < statistics.MIN_PAIRS:
        failure = next(filter(None, (lane.failure for lane in contest.lanes)), None)
        return new_row(contest.id, {}, status="failed", reason=failure.reason if failure else "It was never quiet.")
    found = {
        "resolution": new_metric("", value=math.expm1(statistics.resolution(differences)), processes=len(differences)),
        "time": new_metric("s", mean=statistics.center(list(times[0].values()))),
    }
    return new_row(contest.id, found, threshold=threshold)
