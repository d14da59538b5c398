"""Searches the knobs of each of a suite's cases, and then measures the finalists."""

import contextlib
import logging
import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, cast

from abreast.commands.shared import hosts
from abreast.commands.shared.recorder import keeping_partial_results
from abreast.commands.shared.resume import ResumeLog
from abreast.commands.shared.session import SuiteSession, placeholder_case
from abreast.commands.shared.settings import DEFAULT_TIMEOUT
from abreast.commands.tune import export
from abreast.commands.tune.details import Trial
from abreast.commands.tune.finals import WinningConfig, failed_search, finalists
from abreast.commands.tune.past_winners import PastWinners
from abreast.commands.tune.plan import SearchPlan
from abreast.commands.tune.result import TuneRun
from abreast.commands.tune.runners import ClusterRunner, LocalRunner, PreparedCase, TrialRunner, TuningProblem
from abreast.commands.tune.search.loop import Search
from abreast.commands.tune.search.strategies import Strategy
from abreast.commands.tune.source_files import SourceFiles
from abreast.commands.tune.trials import TUNABLE_METRICS, TrialTimeouts
from abreast.common.digests import digest
from abreast.common.errors import UsageError, suggest
from abreast.common.names import without_params
from abreast.common.progress import ProgressCallback
from abreast.engine.comparison import Comparison, Variant
from abreast.engine.pool import WorkerFailed
from abreast.engine.process_pool import ProcessPool
from abreast.results import store
from abreast.results.metrics import spec_of
from abreast.results.row import NO_VARIANT
from abreast.worker.protocol import CaseInfo, CaseListing, QuerySpace
from abreast.worker.space import Config, Space
from abreast.worker.winners import ExportedWinner

logger = logging.getLogger(__name__)

# Under --max-time, the finals get the time of this many set-ups, which is about seven pairs of four variants.
_SETUPS_IN_FINALS = 30
# That is held between these shares of a case's time, so that neither the search nor the finals go without.
_MIN_FINALS_SHARE = 0.3
_MAX_FINALS_SHARE = 0.65


class _RemoteSpace:
    """Has the methods of the case's `Space`, whose knobs and constraint can only run in a worker."""

    def __init__(self, pool: ProcessPool, case: CaseInfo) -> None:
        self._pool = pool
        self._case = case

    def __getattr__(self, method: str) -> Any:
        return partial(self._call, method)

    def _call(self, method: str, *arguments: Any) -> Any:
        self._pool.start([0], [self._case.file])
        try:
            return self._pool.ask(0, QuerySpace(self._case.id, method, arguments), DEFAULT_TIMEOUT)
        except WorkerFailed as error:
            raise UsageError(f"The knobs or constraint of {self._case.name}: {error.failure.reason}") from None


class BenchmarkTuner:
    def __init__(self, plan: SearchPlan, settings: Mapping[str, Any], progress: ProgressCallback | None) -> None:
        self._plan = plan
        self._metric = plan.metric or "time"
        if self._metric not in TUNABLE_METRICS:
            raise UsageError(f"There is no metric {self._metric!r}. {suggest(self._metric, TUNABLE_METRICS)}")
        self._given_settings = settings
        self._session = SuiteSession(TuneRun, settings, progress, tunes=True)
        self._home = self._session.location.project_dir
        self._past_winners = PastWinners(self._home, self._metric)
        self._source_files: dict[str, SourceFiles] = {}  # by case id
        self._seconds_for_finals = 0.0  # reserved by the cases so far

    def tune(self, python: str | os.PathLike[str] | None, function_name: str | None, address: str | None) -> TuneRun:
        """Tune every case with knobs, or those of one function. With an `address`, the trials run on that cluster."""
        session = self._session
        with contextlib.ExitStack() as stack:
            cluster = None if address is None else stack.enter_context(hosts.connect_with_project(session, address))
            pool, listing = stack.enter_context(session.working_tree(python))
            runner: TrialRunner = LocalRunner(session, pool)
            if cluster:
                runner = ClusterRunner(session, cluster, {**self._given_settings, "python": python})
            comparisons = [
                session.comparison(file, [Variant(0, placeholder_case(file), file, NO_VARIANT, failure)])
                for file, failure in listing.failures.items()
            ]
            cases = self._cases(listing, function_name)
            with keeping_partial_results(session.recorder.save) as attempt:
                comparisons += self._search_each(pool, runner, cases)
            if attempt.ending != "complete":
                return session.recorder.save(attempt.ending)
            run, winners = runner.run_finals(comparisons, self._metric)
        for winner in winners:
            self._keep(winner)
        run = session.recorder.save_again(run)
        if self._plan.export:
            export.add_winners(self._plan.export, filter(None, map(self._exported, winners)))
        return run

    def _cases(self, listing: CaseListing, function_name: str | None) -> list[CaseInfo]:
        cases = [case for case in listing.cases if case.has_knobs]
        if function_name:
            cases = [case for case in cases if without_params(case.name) == function_name]
        if not cases and not listing.failures:
            raise UsageError("No case has knobs to search. Write @abreast.benchmark(knobs={'tile': [8, 16]}).")
        if len(cases) > 1 and isinstance(self._plan.strategy, Strategy):
            raise UsageError("An object with ask and tell serves one case. Select one, or give a function.")
        return cases

    def _search_each(self, pool: ProcessPool, runner: TrialRunner, cases: list[CaseInfo]) -> list[Comparison]:
        """Search the cases in turn, each with an equal share of the time left. Return the finals to be measured."""
        session = self._session
        deadline = session.recorder.start_time + (session.settings.max_time or math.inf)
        names = [case.name for case in cases]
        finals = []
        for done, case in enumerate(cases):
            seconds = (deadline - time.monotonic() - self._seconds_for_finals) / (len(cases) - done)
            name = case.id if names.count(case.name) > 1 else case.name
            finals.append(session.comparison(case.id, self._search(pool, runner, case, name, seconds)))
            pool.stop()
        return finals

    def _search(
        self, pool: ProcessPool, runner: TrialRunner, case: CaseInfo, name: str, seconds: float
    ) -> list[Variant]:
        """Search one case, and return its finalists. `seconds` is its time for the search and the finals together."""
        session = self._session
        plan = self._plan
        began = time.monotonic()
        pool.stop()
        session.recorder.announce(f"Setting {name} up")
        space = cast(Space, _RemoteSpace(pool, case))
        timeouts = TrialTimeouts(plan.setup_timeout, case.timeout or session.settings.timeout)
        problem = TuningProblem(case, self._metric, timeouts, space.default())
        # A user's own strategy may need each result before its next proposal.
        default_jobs = None if isinstance(plan.strategy, str) else 1
        prepared = runner.prepare(problem, plan.jobs or default_jobs)
        if prepared.default_fault:
            return failed_search(case, name, prepared.default_fault)

        search = self._resume_search(space, runner, problem, prepared, name)
        if seconds < math.inf:
            search.deadline = began + seconds - self._reserve_time_for_finals(seconds, prepared.setup_seconds)
        try:
            if problem.default:
                search.try_configs([problem.default])
            search.batch_size = prepared.jobs
            if not plan.fresh:
                starts = self._past_winners.starting_points(case, with_neighbours=plan.strategy == "surrogate")
                search.try_configs(filter(None, map(space.allowed, starts)))
            search.run(plan.strategy, plan.seed)
        finally:
            summary = plan.summarise(name, search, self._metric, spec_of(self._metric).unit)
            session.recorder.run.searches.append(summary)

        ranked = [trial["knobs"] for trial in search.ranking()]
        self._past_winners.add_search(case, ranked)
        if ranked and len(search.trials) > search.resumed_count and not runner.has_checked_outputs:
            message = f"The outputs of {name} could not be checked during the search."
            session.recorder.run.add_note("search-unchecked", message)
        if any(trial["outcome"] == "disagrees" for trial in search.trials):
            advice = "Give the benchmark a reference, or a default that runs."
            return failed_search(case, name, f"The trials disagree, and none is known to be right. {advice}")
        return finalists(case, name, problem.default, ranked)

    def _reserve_time_for_finals(self, case_seconds: float, setup_seconds: float) -> float:
        seconds = max(_MIN_FINALS_SHARE * case_seconds, _SETUPS_IN_FINALS * setup_seconds)
        seconds = min(seconds, _MAX_FINALS_SHARE * case_seconds)
        logger.info("The finals get %.1f s of this case's %.1f s.", seconds, case_seconds)
        self._seconds_for_finals += seconds
        return seconds

    def _resume_search(
        self, space: Space, runner: TrialRunner, problem: TuningProblem, prepared: PreparedCase, name: str
    ) -> Search:
        """Return a search that holds any earlier trials of the very same code, machine and settings."""
        session = self._session
        plan = self._plan
        case = problem.case
        source_files = SourceFiles(self._home, prepared.stamp["files"])
        self._source_files[case.id] = source_files
        settings = [plan.strategy_name, plan.seed, self._metric, session.gpu_timing, session.settings.threads]
        key = digest(case.id, prepared.stamp, source_files.digest, settings)
        file = store.make_folder(self._home, "trials") / f"{key}.jsonl"
        log = ResumeLog(file, Trial, steps="trials", subject=case.id, fresh=plan.fresh)

        def evaluate(configs: Sequence[Config]) -> Iterator[Trial]:
            for trial in runner.run_trials(configs):
                source_files.require_unchanged()
                yield trial

        better = spec_of(self._metric).better
        search = Search(name, space, evaluate, better, plan.max_trials, log, session.recorder.report_progress)
        finished = [trial for trial in log.earlier if not _deserves_more_time(trial, problem.timeouts)]
        search.resume(finished, problem.default)
        return search

    def _exported(self, winner: WinningConfig) -> ExportedWinner | None:
        """Return the winner as it is shipped, which holds for any number of cores and any driver."""
        if winner.stamp is None:
            return None
        # Work that was not seen on a GPU may still use one, so its GPUs must match too.
        facts = ["gpus"] if winner.is_on_gpu and winner.stamp["device"]["gpus"] else ["cpu", "gpus"]
        return ExportedWinner(
            file=winner.case.file,
            benchmark=without_params(winner.case.name),
            params=winner.case.params,
            metric=self._metric,
            device={name: winner.stamp["device"][name] for name in facts},
            knobs=winner.knobs,
        )

    def _keep(self, winner: WinningConfig) -> None:
        self._session.recorder.run.best[winner.name] = winner.knobs
        self._source_files[winner.case.id].require_unchanged()
        if winner.stamp:
            self._past_winners.save(winner.case, winner.knobs, winner.stamp)


def _deserves_more_time(trial: Trial, timeouts: TrialTimeouts) -> bool:
    """Return whether a saved trial timed out, and the user now gives another limit than the one that it had.

    Older logs do not record the limit, so their timeouts are tried once more under any limit that is given.
    """
    if trial["outcome"] == "set-up timeout":
        limit = timeouts.setup or timeouts.calls
    elif trial["outcome"] == "timeout":
        limit = timeouts.calls
    else:
        return False
    return limit is not None and limit != trial.get("timeout")
