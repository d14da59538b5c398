"""Searches each case's knobs, and then measures its finalists and its default afresh, side by side."""

import math
import os
import time
from collections.abc import Mapping
from functools import partial
from typing import Any, cast

from abreast.engine.contest import MEMORIES, Contest, Lane
from abreast.engine.crew import Failed, OutOfTime, Progress
from abreast.engine.engine import Budget, Engine
from abreast.engine.processes import ProcessCrew
from abreast.engine.trials import METRICS, Limits, Trials
from abreast.results import store
from abreast.results.extras import Trial
from abreast.results.row import NO_VARIANT, SIGNS, Direction, Row, figure
from abreast.results.run import Interrupted, Run
from abreast.tuning.log import Log
from abreast.tuning.search import Search
from abreast.tuning.strategies import Strategy
from abreast.worker import winners
from abreast.worker.errors import UsageError, suggest
from abreast.worker.protocol import CaseInfo, Consult, Failure
from abreast.worker.space import Config, Space
from abreast.workflows import roofline
from abreast.workflows.journal import DEFAULT_TIMEOUT, Observer
from abreast.workflows.session import Session, whole_file
from abreast.workflows.tune.memory import Memory, Sources
from abreast.workflows.tune.plan import Plan, variant

_FINALISTS = 3
_MOST_JOBS = 4  # by default; a larger batch is chosen with less knowledge
_SEARCH_SHARE = 0.7  # of --max-time, at most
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
        self._session = Session("tune", settings, progress)
        self._heading, self._home = self._session.recorder.heading, self._session.place.home
        self._memory = Memory(self._home, self._metric)
        self._watched: dict[str, tuple[Trials, Sources]] = {}
        self._reserved = 0.0  # seconds, for the finalists so far

    def tune(self, python: str | os.PathLike[str] | None, function: str | None) -> Run:
        session = self._session
        with session.working_tree(python) as (crew, listing):
            cases = [c for c in listing.cases if c.has_knobs and function in (None, c.name.partition("[")[0])]
            if not cases and not listing.failures:
                raise UsageError("No case has knobs to search. Write @abreast.benchmark(knobs={'tile': [8, 16]}).")
            if len(cases) > 1 and isinstance(self._plan.strategy, Strategy):
                raise UsageError("An object with ask and tell serves one case. Select one, or give a function.")
            contests = [
                session.contest(file, [Lane(0, whole_file(file), file, NO_VARIANT, failure)], False)
                for file, failure in listing.failures.items()
            ]
            end = session.recorder.began + (session.settings.max_time or math.inf)
            names = [case.name for case in cases]
            try:
                for done, case in enumerate(cases):
                    seconds = (end - time.monotonic() - self._reserved) / (len(cases) - done)
                    name = case.id if names.count(case.name) > 1 else case.name
                    contests.append(self._search(crew, case, name, seconds))
            except KeyboardInterrupt:
                raise Interrupted(session.recorder.save("interrupted")) from None
            except OutOfTime:
                return session.recorder.save("out of time")
            run = session.measure(contests, crew)
            crew.stop()
            self._crown(run, contests)
            return roofline.add(session, run, contests, crew)

    def _search(self, crew: ProcessCrew, case: CaseInfo, name: str, seconds: float) -> Contest:
        """`seconds` is its share of the time, with that of its finalists."""
        session, plan, (unit, direction) = self._session, self._plan, METRICS[self._metric]
        better, began = cast(Direction, direction), time.monotonic()
        crew.stop()
        session.recorder.announce(f"Setting {name} up")
        contest = session.contest(case.id, [Lane(0, case, name, NO_VARIANT)], False)
        space = cast(Space, _RemoteSpace(crew, case))
        default, limits = space.default(), Limits(plan.setup_timeout, case.timeout or session.settings.timeout)
        trials = Trials(crew, contest, self._metric, limits, self._home, session.supervisor.scratch)
        stamp = trials.prepare(default)
        if default and not trials.has_reference and (fault := self._against_first_variant(crew, case)):
            contest.lanes[0].failure = Failure("failed", fault)
            return contest
        sources = Sources(self._home, stamp["files"])
        self._watched[case.id] = trials, sources
        key = winners.digest(
            [case.id, stamp, sources.digest, plan.strategy_name, plan.seed, self._metric, session.meter]
        )
        log = Log(store.folder(self._home, "trials") / f"{key}.jsonl", case.id, plan.fresh)
        log.earlier = [trial for trial in log.earlier if not _deserves_more_time(trial, limits)]
        search = Search(space, lambda configs: map(sources.vouch, trials(configs)), better, log)
        reserved = max((1 - _SEARCH_SHARE) * seconds, _FINAL_SETUPS * trials.setup_seconds)
        search.most, search.deadline = plan.trials, began + seconds - reserved if seconds < math.inf else math.inf
        total = int(plan.trials) if plan.trials < math.inf else 0
        search.observe = lambda: session.recorder.observe(Progress(name, len(search.trials), total, None, "trials"))
        resumed, holder = search.resume(default), None if plan.fresh else self._memory.holder(case)
        try:
            search.attempt([default] if default else [])
            jobs = plan.jobs or (
                min(_MOST_JOBS, self._heading.machine["cores"]) if isinstance(plan.strategy, str) else 1
            )
            search.batch = 1 if crew.is_crowded(trials.weight, jobs + 1) else jobs
            starts = self._memory.starts(case) if plan.strategy == "surrogate" and not plan.fresh else []
            search.attempt(filter(None, map(space.allowed, filter(None, [holder, *starts]))))
            search.run(plan.strategy, plan.seed)
        finally:
            self._heading.searches.append(plan.account(name, search, self._metric, unit, better, resumed))
        self._reserved += reserved if seconds < math.inf else 0
        ranked = [trial["knobs"] for trial in search.ranking()]
        self._memory.note(case, ranked)
        if ranked and len(search.trials) > resumed and not trials.is_checked:
            self._heading.notes.append(f"The outputs of {name} could not be checked during the search.")
        if any(trial["outcome"] == "disagrees" for trial in search.trials):
            contest.lanes[0].failure = Failure("failed", _DISAGREE)
        else:
            contest.lanes = _finalists(case, name, default, ranked)
        crew.stop()
        return contest

    def _against_first_variant(self, crew: ProcessCrew, case: CaseInfo) -> str | None:
        """Its default is the standard for its trials, so that must be right."""
        session = self._session
        first = next(own for own in session.listed if (own.file, own.problem) == (case.file, case.problem))
        if first.id == case.id:
            return None
        lanes = [Lane(slot, own, own.name, own.variant or "") for slot, own in enumerate((first, case))]
        (scratch := session.supervisor.scratch / f"variants-{id(case)}").mkdir()
        Engine([session.contest(case.id, lanes, False)], crew.another(), Budget(smoke=True), scratch).measure(
            lambda _: None
        )
        return f"Against {first.variant}: {lanes[1].outputs_reason}" if lanes[1].outputs == "differ" else None

    def _crown(self, run: Run, contests: list[Contest]) -> None:
        self._session.supervisor.deadline = math.inf
        for contest, rows in zip(contests, run.comparisons(), strict=True):
            if row := _winner(rows, self._metric, run.ending == "complete"):
                trials, sources = self._watched[contest.id]
                self._heading.best[row["case"]] = row["knobs"]
                if stamp := sources.vouch(trials.stamp(row["knobs"])):
                    self._memory.keep(contest.lanes[0].case, row["knobs"], stamp)


def _deserves_more_time(trial: Trial, limits: Limits) -> bool:
    limit = {"set-up timeout": limits.setup or limits.running, "timeout": limits.running}.get(trial["outcome"])
    return bool(limit) and f"within {limit:g} s" not in (trial["reason"] or "")


def _finalists(case: CaseInfo, name: str, default: Config | None, ranked: list[Config]) -> list[Lane]:
    """The default comes first, as the baseline, if it ran and was right."""
    configs = [own for own in ranked if own == default] + [own for own in ranked if own != default][:_FINALISTS]
    lanes = [
        Lane(slot, case._replace(knobs=config), name, NO_VARIANT if config == default else variant(config))
        for slot, config in enumerate(configs)
    ]
    return lanes or [Lane(0, case, name, NO_VARIANT, Failure("failed", "No trial succeeded."))]


def _winner(rows: list[Row], name: str, is_complete: bool) -> Row | None:
    """The best of those that are right. The default stays unless that is surely better."""
    right = [row for row in rows if name in row["metrics"] and row["outputs"] != "differ"]
    has_default = bool(right) and right[0]["variant"] == NO_VARIANT
    if not right or not (has_default or (is_complete and all(row["outputs"] != "differ" for row in rows))):
        return None
    sign = SIGNS[right[0]["metrics"][name]["better"]]
    best = min(right, key=lambda row: sign * (figure(row["metrics"][name]) or 0))
    metric = best["metrics"][name]
    ends = metric["interval"] or [(name in MEMORIES and metric["ratio"]) or 1]
    if not has_default or all(sign * (end - 1) < 0 for end in ends):
        return best
    return right[0] if is_complete else None
