"""Where a search's trials and finals run: on this machine, or on the hosts of a cluster."""

import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from abreast.commands.shared import hosts
from abreast.commands.shared.run import Run
from abreast.commands.shared.session import SuiteSession
from abreast.commands.tune import finals
from abreast.commands.tune.details import Trial
from abreast.commands.tune.finals import WinningConfig
from abreast.commands.tune.result import TuneRun
from abreast.commands.tune.trials import TrialMeasurer, TrialTimeouts
from abreast.common.errors import UsageError
from abreast.engine.comparison import Comparison, Variant
from abreast.engine.engine import Budget, Engine
from abreast.engine.process_pool import ProcessPool
from abreast.results.metrics import MEMORY_METRICS
from abreast.results.row import NO_VARIANT
from abreast.worker.protocol import CaseInfo
from abreast.worker.space import Config
from abreast.worker.winners import Stamp

if TYPE_CHECKING:
    from abreast.cluster.client import Cluster

logger = logging.getLogger(__name__)

_MAX_DEFAULT_JOBS = 4  # The strategy must choose a whole batch before it learns any of its results.


class TuningProblem(NamedTuple):
    case: CaseInfo
    metric: str
    timeouts: TrialTimeouts
    default: Config | None  # None if the constraint forbids it


class PreparedCase(NamedTuple):
    stamp: Stamp
    default_fault: str | None  # why the default, which the trials are checked against, is itself wrong
    setup_seconds: float
    jobs: int  # how many configurations to set up at once


class TrialRunner(Protocol):
    @property
    def has_checked_outputs(self) -> bool:
        """Whether the trials' outputs could be judged."""

    def prepare(self, problem: TuningProblem, jobs: int | None) -> PreparedCase:
        """Measure the default of the next case. The trials that follow are of that case."""

    def run_trials(self, configs: Sequence[Config]) -> Iterator[Trial]:
        """Yield a trial of each configuration, not always in their order."""

    def run_finals(self, comparisons: list[Comparison], metric: str) -> tuple[Run, list[WinningConfig]]:
        """Measure the finalists of all the cases, and return the run and the winners."""


class LocalRunner:
    def __init__(self, session: SuiteSession, pool: ProcessPool) -> None:
        self._session = session
        self._pool = pool

    @property
    def has_checked_outputs(self) -> bool:
        return self._measurer.has_checked_outputs

    def prepare(self, problem: TuningProblem, jobs: int | None) -> PreparedCase:
        session = self._session
        case = problem.case
        comparison = session.comparison(case.id, [Variant(0, case, case.name, NO_VARIANT)])
        self._measurer = TrialMeasurer(
            self._pool,
            comparison,
            problem.metric,
            problem.timeouts,
            session.location.project_dir,
            session.supervisor.scratch,
        )
        stamp = self._measurer.prepare(problem.default)
        default_fault = None
        if problem.default and not self._measurer.has_reference:
            default_fault = self._difference_from_first_variant(case)
        jobs = jobs or min(_MAX_DEFAULT_JOBS, session.recorder.run.machine["cores"])
        if self._pool.is_short_of_memory(self._measurer.peak_memory, jobs + 1):  # The anchor is one more.
            logger.info("%s sets its trials up one at a time, because more would not fit in memory.", case.id)
            jobs = 1
        return PreparedCase(stamp, default_fault, self._measurer.setup_seconds, jobs)

    def run_trials(self, configs: Sequence[Config]) -> Iterator[Trial]:
        return self._measurer.measure(configs)

    def run_finals(self, comparisons: list[Comparison], metric: str) -> tuple[Run, list[WinningConfig]]:
        return finals.run_finals(self._session, self._pool, comparisons, metric)

    def _difference_from_first_variant(self, case: CaseInfo) -> str | None:
        """Return how the case's output differs from that of its benchmark's first variant, if it does."""
        session = self._session
        first = next(other for other in session.all_cases if other.file == case.file and other.problem == case.problem)
        if first.id == case.id:
            return None
        baseline = Variant(0, first, first.name, first.variant or "")
        variant = Variant(1, case, case.name, case.variant or "")
        scratch = session.supervisor.scratch / f"variants-{id(case)}"
        scratch.mkdir()
        comparison = session.comparison(case.id, [baseline, variant])
        Engine([comparison], self._pool.empty_copy(), Budget(smoke=True), scratch).measure(lambda _: None)
        return f"Against {first.variant}: {variant.outputs_reason}" if variant.outputs == "differ" else None


class _BatchResult(NamedTuple):
    prepared: PreparedCase
    has_checked_outputs: bool
    anchor: Trial | None  # as this host measured it
    trials: list[Trial]


class ClusterRunner:
    """Times every batch beside the same anchor configuration, so that hosts of different speeds rank trials alike."""

    def __init__(self, session: SuiteSession, cluster: Cluster, options: Mapping[str, Any]) -> None:
        self.has_checked_outputs = False
        self._session = session
        self._cluster = cluster
        self._options = options

    def prepare(self, problem: TuningProblem, jobs: int | None) -> PreparedCase:
        [result] = self._run_on_hosts([partial(_measure_batch, problem, jobs, problem.default, [])])
        self.has_checked_outputs = result.has_checked_outputs
        self._problem = problem
        self._prepared = result.prepared
        self._default_trial = result.anchor
        self._anchor = result.anchor if result.anchor and result.anchor["value"] else None
        if jobs == 1:
            return result.prepared
        return result.prepared._replace(jobs=result.prepared.jobs * len(self._cluster.hosts()))

    def run_trials(self, configs: Sequence[Config]) -> Iterator[Trial]:
        if self._default_trial and list(configs) == [self._default_trial["knobs"]]:
            yield self._default_trial
            return
        anchor = self._anchor
        jobs = self._prepared.jobs
        # Without an anchor, only a single host's times can be compared.
        batches = itertools.batched(configs, jobs if anchor else len(configs), strict=False)
        anchor_config = anchor["knobs"] if anchor else None
        steps = [partial(_measure_batch, self._problem, jobs, anchor_config, batch) for batch in batches]
        for result in self._run_on_hosts(steps):
            if result.prepared.stamp["device"] != self._prepared.stamp["device"]:
                raise UsageError(
                    "The cluster's hosts differ in hardware, and the best knobs differ with it. Use identical hosts."
                )
            self.has_checked_outputs |= result.has_checked_outputs
            scale = self._host_scale(anchor, result.anchor)
            for trial in result.trials:
                if trial["value"]:
                    trial["value"] *= scale
                if self._anchor is None and trial["outcome"] == "ok":
                    self._anchor = trial
                yield trial

    def run_finals(self, comparisons: list[Comparison], metric: str) -> tuple[Run, list[WinningConfig]]:
        [(run, winners)] = self._run_on_hosts([partial(LocalRunner.run_finals, comparisons=comparisons, metric=metric)])
        for note in run.coded_notes():
            self._session.recorder.run.add_note(*note)
        return run, winners

    def _host_scale(self, anchor: Trial | None, anchor_on_host: Trial | None) -> float:
        """Return the factor that makes a host's values comparable with those of the first host."""
        if self._problem.metric in MEMORY_METRICS or anchor is None or anchor_on_host is None:
            return 1.0
        if anchor["value"] and anchor_on_host["value"]:
            return anchor["value"] / anchor_on_host["value"]
        return 1.0

    def _run_on_hosts[T](self, steps: Sequence[Callable[[LocalRunner], T]]) -> Iterator[T]:
        options = hosts.options_for_host(self._session, self._options)
        tasks = [partial(_run_step, options, step) for step in steps]
        return (result for _, _, result in self._cluster.run_tasks(tasks, lambda: None))


def _run_step[T](options: dict[str, Any], step: Callable[[LocalRunner], T]) -> T:
    """Run one step on a host, in a session of its own that saves nothing."""
    python = options.pop("python")
    session = SuiteSession(TuneRun, options, None, tunes=True)
    session.recorder.project_dir = None
    with session.working_tree(python) as (pool, _):
        pool.stop()
        return step(LocalRunner(session, pool))


def _measure_batch(
    problem: TuningProblem, jobs: int | None, anchor: Config | None, configs: Sequence[Config], runner: LocalRunner
) -> _BatchResult:
    prepared = runner.prepare(problem, jobs)
    anchor_trial = next(runner.run_trials([anchor])) if anchor else None
    trials: list[Trial] = []
    for batch in itertools.batched(configs, prepared.jobs, strict=False):
        trials += runner.run_trials(batch)
    return _BatchResult(prepared, runner.has_checked_outputs, anchor_trial, trials)
