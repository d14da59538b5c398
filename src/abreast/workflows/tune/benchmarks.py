"""Searches the knobs of each of a suite's cases."""

import contextlib
import math
import os
import time
from collections.abc import Mapping
from functools import partial
from typing import Any, cast

from abreast.engine.contest import Lane
from abreast.engine.crew import Failed, OutOfTime, Progress
from abreast.engine.processes import ProcessCrew
from abreast.engine.trials import METRICS, Limits
from abreast.results import store
from abreast.results.extras import Trial
from abreast.results.row import NO_VARIANT
from abreast.results.run import Interrupted, Run
from abreast.tuning.log import Log
from abreast.tuning.search import Search
from abreast.tuning.strategies import Strategy
from abreast.worker.digests import digest
from abreast.worker.errors import UsageError, suggest
from abreast.worker.protocol import CaseInfo, Consult, Failure, Listing
from abreast.worker.space import Space
from abreast.workflows import hosts
from abreast.workflows.journal import DEFAULT_TIMEOUT, Observer
from abreast.workflows.session import Session, whole_file
from abreast.workflows.tune.finals import finalists
from abreast.workflows.tune.memory import Memory, Sources
from abreast.workflows.tune.plan import Plan
from abreast.workflows.tune.rigs import Elsewhere, Here, Prepared, Problem, Rig

_FINAL_SHARES = (0.3, 0.65)  # of --max-time, at least and at most
_FINAL_SETUPS = 30
_DISAGREE = "Its trials disagree, and none is known to be right. Give it a reference, or a default that runs."


class _RemoteSpace:
    """Has the methods of the case's `Space`, whose knobs and constraint can only run in a worker."""

    def __init__(self, crew: ProcessCrew, case: CaseInfo) -> None:
        self._crew, self._case = crew, case

    def __getattr__(self, method: str) -> Any:
        return partial(self._consult, method)

    def _consult(self, method: str, *arguments: Any) -> Any:
        self._crew.start([0], [self._case.file])
        try:
            return self._crew.ask(0, Consult(self._case.id, method, arguments), DEFAULT_TIMEOUT)
        except Failed as failed:
            raise UsageError(f"The knobs or constraint of {self._case.name}: {failed.failure.reason}") from None


class Tuner:
    def __init__(self, plan: Plan, settings: Mapping[str, Any], progress: Observer | None) -> None:
        self._plan, self._metric = plan, plan.metric or "time"
        if self._metric not in METRICS:
            raise UsageError(f"There is no metric {self._metric!r}. {suggest(self._metric, METRICS)}")
        self._session, self._given = Session("tune", settings, progress), settings
        self._heading, self._home = self._session.recorder.heading, self._session.place.home
        self._memory = Memory(self._home, self._metric)
        self._sources: dict[str, Sources] = {}
        self._reserved = 0.0  # seconds, for the finalists so far

    def tune(self, python: str | os.PathLike[str] | None, function: str | None, address: str | None) -> Run:
        session = self._session
        with contextlib.ExitStack() as held:
            cluster = None if address is None else held.enter_context(hosts.cluster(session, address))
            crew, listing = held.enter_context(session.working_tree(python))
            rig = Elsewhere(session, cluster, {**self._given, "python": python}) if cluster else Here(session, crew)
            contests = [
                session.contest(file, [Lane(0, whole_file(file), file, NO_VARIANT, failure)], False)
                for file, failure in listing.failures.items()
            ]
            cases = self._cases(listing, function)
            end = session.recorder.began + (session.settings.max_time or math.inf)
            names = [case.name for case in cases]
            try:
                for done, case in enumerate(cases):
                    seconds = (end - time.monotonic() - self._reserved) / (len(cases) - done)
                    name = case.id if names.count(case.name) > 1 else case.name
                    contests.append(session.contest(case.id, self._search(crew, rig, case, name, seconds), False))
                    crew.stop()
            except KeyboardInterrupt:
                raise Interrupted(session.recorder.save("interrupted")) from None
            except OutOfTime:
                return session.recorder.save("out of time")
            run, found = rig.decide(contests, self._metric)
        for case, name, knobs, stamp in found:
            self._heading.best[name] = knobs
            if self._sources[case.id].vouch(stamp) and stamp:
                self._memory.keep(case, knobs, stamp)
        return session.recorder.amend(run)

    def _cases(self, listing: Listing, function: str | None) -> list[CaseInfo]:
        cases = [own for own in listing.cases if own.has_knobs and function in (None, own.name.partition("[")[0])]
        if not cases and not listing.failures:
            raise UsageError("No case has knobs to search. Write @abreast.benchmark(knobs={'tile': [8, 16]}).")
        if len(cases) > 1 and isinstance(self._plan.strategy, Strategy):
            raise UsageError("An object with ask and tell serves one case. Select one, or give a function.")
        return cases

    def _search(self, crew: ProcessCrew, rig: Rig, case: CaseInfo, name: str, seconds: float) -> list[Lane]:
        """Its finalists. `seconds` is its share of the time, with theirs."""
        session, plan, began = self._session, self._plan, time.monotonic()
        crew.stop()
        session.recorder.announce(f"Setting {name} up")
        space = cast(Space, _RemoteSpace(crew, case))
        problem = Problem(
            case, self._metric, Limits(plan.setup_timeout, case.timeout or session.settings.timeout), space.default()
        )
        prepared = rig.prepare(problem, plan.jobs or (None if isinstance(plan.strategy, str) else 1))
        if prepared.fault:
            return [Lane(0, case, name, NO_VARIANT, Failure("failed", prepared.fault))]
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
            return [Lane(0, case, name, NO_VARIANT, Failure("failed", _DISAGREE))]
        return finalists(case, name, problem.default, ranked)

    def _new_search(self, space: Space, rig: Rig, problem: Problem, prepared: Prepared, name: str) -> Search:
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
