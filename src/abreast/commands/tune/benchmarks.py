"""Searches the knobs of each of a suite's cases."""

import contextlib
import math
import os
import time
from collections.abc import Mapping
from functools import partial
from typing import Any, cast

from abreast.commands.shared import hosts
from abreast.commands.shared.run import Interrupted
from abreast.commands.shared.session import SuiteSession, whole_file
from abreast.commands.shared.settings import DEFAULT_TIMEOUT
from abreast.commands.tune.details import Trial
from abreast.commands.tune.finals import finalists
from abreast.commands.tune.past_winners import PastWinners, Sources
from abreast.commands.tune.plan import SearchPlan
from abreast.commands.tune.result import TuneRun
from abreast.commands.tune.runners import ClusterRunner, LocalRunner, Prepared, Problem, TrialRunner
from abreast.commands.tune.search.log import Log
from abreast.commands.tune.search.loop import Search
from abreast.commands.tune.search.strategies import Strategy
from abreast.commands.tune.trials import METRICS, Limits
from abreast.common.digests import digest
from abreast.common.errors import OutOfTime, UsageError, suggest
from abreast.common.progress import Progress, ProgressCallback
from abreast.engine.comparison import Variant
from abreast.engine.pool import WorkerFailed
from abreast.engine.process_pool import ProcessPool
from abreast.results import store
from abreast.results.row import NO_VARIANT
from abreast.worker.protocol import CaseInfo, CaseListing, Failure, QuerySpace
from abreast.worker.space import Space

_FINAL_SHARES = (0.3, 0.65)  # of --max-time, at least and at most
_FINAL_SETUPS = 30
_DISAGREE = "Its trials disagree, and none is known to be right. Give it a reference, or a default that runs."


class _RemoteSpace:
    """Has the methods of the case's `Space`, whose knobs and constraint can only run in a worker."""

    def __init__(self, pool: ProcessPool, case: CaseInfo) -> None:
        self._pool, self._case = pool, case

    def __getattr__(self, method: str) -> Any:
        return partial(self._consult, method)

    def _consult(self, method: str, *arguments: Any) -> Any:
        self._pool.start([0], [self._case.file])
        try:
            return self._pool.ask(0, QuerySpace(self._case.id, method, arguments), DEFAULT_TIMEOUT)
        except WorkerFailed as failed:
            raise UsageError(f"The knobs or constraint of {self._case.name}: {failed.failure.reason}") from None


class Tuner:
    def __init__(self, plan: SearchPlan, settings: Mapping[str, Any], progress: ProgressCallback | None) -> None:
        self._plan, self._metric = plan, plan.metric or "time"
        if self._metric not in METRICS:
            raise UsageError(f"There is no metric {self._metric!r}. {suggest(self._metric, METRICS)}")
        self._session, self._given = SuiteSession(TuneRun, settings, progress, tunes=True), settings
        self._heading, self._home = self._session.recorder.run, self._session.location.home
        self._memory = PastWinners(self._home, self._metric)
        self._sources: dict[str, Sources] = {}
        self._reserved = 0.0  # seconds, for the finalists so far

    def tune(self, python: str | os.PathLike[str] | None, function: str | None, address: str | None) -> TuneRun:
        session = self._session
        with contextlib.ExitStack() as held:
            cluster = None if address is None else held.enter_context(hosts.cluster(session, address))
            pool, listing = held.enter_context(session.working_tree(python))
            rig = (
                ClusterRunner(session, cluster, {**self._given, "python": python})
                if cluster
                else LocalRunner(session, pool)
            )
            comparisons = [
                session.comparison(file, [Variant(0, whole_file(file), file, NO_VARIANT, failure)], False)
                for file, failure in listing.failures.items()
            ]
            cases = self._cases(listing, function)
            end = session.recorder.began + (session.settings.max_time or math.inf)
            names = [case.name for case in cases]
            try:
                for done, case in enumerate(cases):
                    seconds = (end - time.monotonic() - self._reserved) / (len(cases) - done)
                    name = case.id if names.count(case.name) > 1 else case.name
                    comparisons.append(session.comparison(case.id, self._search(pool, rig, case, name, seconds), False))
                    pool.stop()
            except KeyboardInterrupt:
                raise Interrupted(session.recorder.save("interrupted")) from None
            except OutOfTime:
                return session.recorder.save("out of time")
            run, found = rig.decide(comparisons, self._metric)
        for case, name, knobs, stamp in found:
            self._heading.best[name] = knobs
            if self._sources[case.id].vouch(stamp) and stamp:
                self._memory.keep(case, knobs, stamp)
        return session.recorder.save_again(run)

    def _cases(self, listing: CaseListing, function: str | None) -> list[CaseInfo]:
        cases = [own for own in listing.cases if own.has_knobs and function in (None, own.name.partition("[")[0])]
        if not cases and not listing.failures:
            raise UsageError("No case has knobs to search. Write @abreast.benchmark(knobs={'tile': [8, 16]}).")
        if len(cases) > 1 and isinstance(self._plan.strategy, Strategy):
            raise UsageError("An object with ask and tell serves one case. Select one, or give a function.")
        return cases

    def _search(self, pool: ProcessPool, rig: TrialRunner, case: CaseInfo, name: str, seconds: float) -> list[Variant]:
        """Its finalists. `seconds` is its share of the time, with theirs."""
        session, plan, began = self._session, self._plan, time.monotonic()
        pool.stop()
        session.recorder.announce(f"Setting {name} up")
        space = cast(Space, _RemoteSpace(pool, case))
        problem = Problem(
            case, self._metric, Limits(plan.setup_timeout, case.timeout or session.settings.timeout), space.default()
        )
        prepared = rig.prepare(problem, plan.jobs or (None if isinstance(plan.strategy, str) else 1))
        if prepared.fault:
            return [Variant(0, case, name, NO_VARIANT, Failure("failed", prepared.fault))]
        search = self._new_search(space, rig, problem, prepared, name)
        if seconds < math.inf:
            least, most = (share * seconds for share in _FINAL_SHARES)
            reserved = min(max(least, _FINAL_SETUPS * prepared.setup_seconds), most)
            search.deadline, self._reserved = began + seconds - reserved, self._reserved + reserved
        resumed = search.resume(problem.default)
        try:
            search.attempt([problem.default] if problem.default else [])
            search.batch = prepared.jobs
            known = [] if plan.fresh else self._memory.starts(case, with_neighbours=plan.strategy == "surrogate")
            search.attempt(filter(None, map(space.allowed, known)))
            search.run(plan.strategy, plan.seed)
        finally:
            self._heading.searches.append(plan.account(name, search, self._metric, *METRICS[self._metric], resumed))
        ranked = [trial["knobs"] for trial in search.ranking()]
        self._memory.note(case, ranked)
        if ranked and len(search.trials) > resumed and not rig.is_checked:
            self._heading.notes.append(f"The outputs of {name} could not be checked during the search.")
        if any(trial["outcome"] == "disagrees" for trial in search.trials):
            return [Variant(0, case, name, NO_VARIANT, Failure("failed", _DISAGREE))]
        return finalists(case, name, problem.default, ranked)

    def _new_search(self, space: Space, rig: TrialRunner, problem: Problem, prepared: Prepared, name: str) -> Search:
        """With the log of the very same code, machine and question."""
        session, plan, case = self._session, self._plan, problem.case
        sources = self._sources[case.id] = Sources(self._home, prepared.stamp["files"])
        question = [plan.strategy_name, plan.seed, self._metric, session.meter, session.settings.threads]
        key = digest(case.id, prepared.stamp, sources.digest, question)
        log = Log(store.folder(self._home, "trials") / f"{key}.jsonl", case.id, plan.fresh)
        log.earlier = [trial for trial in log.earlier if not _deserves_more_time(trial, problem.limits)]
        search = Search(space, lambda configs: map(sources.vouch, rig.attempt(configs)), METRICS[self._metric][1], log)
        search.most, total = plan.trials, int(plan.trials) if plan.trials < math.inf else 0
        search.observe = lambda: session.recorder.observe(Progress(name, len(search.trials), total, None, "trials"))
        return search


def _deserves_more_time(trial: Trial, limits: Limits) -> bool:
    limit = {"set-up timeout": limits.setup or limits.running, "timeout": limits.running}.get(trial["outcome"])
    return bool(limit) and f"within {limit:g} s" not in (trial["reason"] or "")
