"""Where a search's trials and finals run: on this machine, or on the hosts of a cluster."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from abreast.commands.shared import hosts
from abreast.commands.shared.run import Run
from abreast.commands.shared.session import SuiteSession
from abreast.commands.tune import finals
from abreast.commands.tune.details import Trial
from abreast.commands.tune.result import TuneRun
from abreast.commands.tune.trials import Limits, Trials
from abreast.common.errors import UsageError
from abreast.engine.comparison import Comparison, Variant
from abreast.engine.engine import Budget, Engine
from abreast.engine.process_pool import ProcessPool
from abreast.results.metrics import MEMORY_METRICS
from abreast.results.row import NO_VARIANT
from abreast.worker.protocol import CaseInfo
from abreast.worker.space import Config

if TYPE_CHECKING:
    from abreast.cluster.client import Cluster

_MOST_JOBS = 4  # by default; a larger batch is chosen with less knowledge


class Problem(NamedTuple):
    case: CaseInfo
    metric: str
    limits: Limits
    default: Config | None


class Prepared(NamedTuple):
    stamp: dict[str, Any]
    fault: str | None  # of the default, which is the standard for the trials
    setup_seconds: float
    jobs: int  # configurations to set up at once


class TrialRunner(Protocol):
    @property
    def is_checked(self) -> bool:
        """Whether the trials' outputs could be judged."""

    def prepare(self, problem: Problem, jobs: int | None) -> Prepared: ...

    def attempt(self, configs: Sequence[Config]) -> Iterator[Trial]: ...

    def decide(self, comparisons: list[Comparison], metric: str) -> tuple[Run, list[finals.WinningConfig]]: ...


class LocalRunner:
    def __init__(self, session: SuiteSession, pool: ProcessPool) -> None:
        self._session, self._pool = session, pool

    @property
    def is_checked(self) -> bool:
        return self._trials.is_checked

    def prepare(self, problem: Problem, jobs: int | None) -> Prepared:
        session, (case, metric, limits, default) = self._session, problem
        comparison = session.comparison(case.id, [Variant(0, case, case.name, NO_VARIANT)], False)
        trials = self._trials = Trials(
            self._pool, comparison, metric, limits, session.location.home, session.supervisor.scratch
        )
        stamp = trials.prepare(default)
        fault = self._against_first_variant(case) if default and not trials.has_reference else None
        jobs = jobs or min(_MOST_JOBS, session.recorder.run.machine["cores"])
        return Prepared(
            stamp, fault, trials.setup_seconds, 1 if self._pool.is_crowded(trials.weight, jobs + 1) else jobs
        )

    def attempt(self, configs: Sequence[Config]) -> Iterator[Trial]:
        return self._trials(configs)

    def decide(self, comparisons: list[Comparison], metric: str) -> tuple[Run, list[finals.WinningConfig]]:
        return finals.decide(self._session, self._pool, comparisons, metric)

    def _against_first_variant(self, case: CaseInfo) -> str | None:
        session = self._session
        first = next(own for own in session.listed if (own.file, own.problem) == (case.file, case.problem))
        if first.id == case.id:
            return None
        variants = [Variant(slot, own, own.name, own.variant or "") for slot, own in enumerate((first, case))]
        (scratch := session.supervisor.scratch / f"variants-{id(case)}").mkdir()
        comparisons = [session.comparison(case.id, variants, False)]
        Engine(comparisons, self._pool.another(), Budget(smoke=True), scratch).measure(lambda _: None)
        return f"Against {first.variant}: {variants[1].outputs_reason}" if variants[1].outputs == "differ" else None


class _Batch(NamedTuple):
    prepared: Prepared
    is_checked: bool
    anchor: Trial | None
    trials: list[Trial]


class ClusterRunner:
    """Every batch is timed beside the same anchor, so that hosts that differ in speed rank the trials alike."""

    def __init__(self, session: SuiteSession, cluster: Cluster, options: Mapping[str, Any]) -> None:
        self._session, self._cluster, self._options = session, cluster, options
        self.is_checked = False

    def _each[T](self, steps: Sequence[Callable[[LocalRunner], T]]) -> Iterator[T]:
        options = hosts.options(self._session, self._options)
        tasks = [partial(_on_a_host, options, step) for step in steps]
        return (result for _, _, result in self._cluster.each(tasks, lambda: None))

    def prepare(self, problem: Problem, jobs: int | None) -> Prepared:
        [first] = self._each([partial(_batch, problem, jobs, problem.default, [])])
        self._problem, self._prepared, self._default, self.is_checked = (
            problem,
            first.prepared,
            first.anchor,
            first.is_checked,
        )
        self._anchor = first.anchor if first.anchor and first.anchor["value"] else None
        return first.prepared._replace(jobs=first.prepared.jobs * (1 if jobs == 1 else len(self._cluster.hosts())))

    def attempt(self, configs: Sequence[Config]) -> Iterator[Trial]:
        if self._default and list(configs) == [self._default["knobs"]]:
            yield self._default
            return
        jobs, anchor = self._prepared.jobs, self._anchor
        size = jobs if anchor else len(configs)  # without one, only a single host's figures can be compared
        batches = [configs[start : start + size] for start in range(0, len(configs), size)]
        for found in self._each(
            [partial(_batch, self._problem, jobs, anchor and anchor["knobs"], own) for own in batches]
        ):
            if found.prepared.stamp["device"] != self._prepared.stamp["device"]:
                raise UsageError(
                    "The cluster's hosts differ in hardware, and the best knobs differ with it. Use alike ones."
                )
            self.is_checked |= found.is_checked
            usual, own = (trial and trial["value"] for trial in (anchor, found.anchor))
            scale = usual / own if usual and own and self._problem.metric not in MEMORY_METRICS else 1.0
            for trial in found.trials:
                trial["value"] = trial["value"] and trial["value"] * scale
                self._anchor = self._anchor or (trial if trial["outcome"] == "ok" else None)
                yield trial

    def decide(self, comparisons: list[Comparison], metric: str) -> tuple[Run, list[finals.WinningConfig]]:
        [(run, winners)] = self._each([partial(LocalRunner.decide, comparisons=comparisons, metric=metric)])
        self._session.recorder.run.notes.extend(run.notes)
        return run, winners


def _on_a_host[T](options: dict[str, Any], step: Callable[[LocalRunner], T]) -> T:
    python = options.pop("python")
    session = SuiteSession(TuneRun, options, None, tunes=True)
    session.recorder.home = None
    with session.working_tree(python) as (pool, _):
        pool.stop()
        return step(LocalRunner(session, pool))


def _batch(
    problem: Problem, jobs: int | None, anchor: Config | None, configs: Sequence[Config], rig: LocalRunner
) -> _Batch:
    prepared = rig.prepare(problem, jobs)
    first = next(rig.attempt([anchor])) if anchor else None
    trials = [
        trial for n in range(0, len(configs), prepared.jobs) for trial in rig.attempt(configs[n : n + prepared.jobs])
    ]
    return _Batch(prepared, rig.is_checked, first, trials)
