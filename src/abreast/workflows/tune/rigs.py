"""Where a search's trials and finals run: on this machine, or on the hosts of a cluster."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from abreast.engine.contest import MEMORIES, Contest, Lane
from abreast.engine.engine import Budget, Engine
from abreast.engine.processes import ProcessCrew
from abreast.engine.trials import Limits, Trials
from abreast.results.extras import Trial
from abreast.results.row import NO_VARIANT
from abreast.results.run import Run
from abreast.worker.errors import UsageError
from abreast.worker.protocol import CaseInfo
from abreast.worker.space import Config
from abreast.workflows import hosts
from abreast.workflows.session import Session
from abreast.workflows.tune import finals

if TYPE_CHECKING:
    from abreast.engine.cluster.client import Cluster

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


class Rig(Protocol):
    @property
    def is_checked(self) -> bool:
        """Whether the trials' outputs could be judged."""

    def prepare(self, problem: Problem, jobs: int | None) -> Prepared: ...

    def attempt(self, configs: Sequence[Config]) -> Iterator[Trial]: ...

    def decide(self, contests: list[Contest], metric: str) -> tuple[Run, list[finals.Winner]]: ...


class Here:
    def __init__(self, session: Session, crew: ProcessCrew) -> None:
        self._session, self._crew = session, crew

    @property
    def is_checked(self) -> bool:
        return self._trials.is_checked

    def prepare(self, problem: Problem, jobs: int | None) -> Prepared:
        session, (case, metric, limits, default) = self._session, problem
        contest = session.contest(case.id, [Lane(0, case, case.name, NO_VARIANT)], False)
        trials = self._trials = Trials(
            self._crew, contest, metric, limits, session.place.home, session.supervisor.scratch
        )
        stamp = trials.prepare(default)
        fault = self._against_first_variant(case) if default and not trials.has_reference else None
        jobs = jobs or min(_MOST_JOBS, session.recorder.heading.machine["cores"])
        return Prepared(
            stamp, fault, trials.setup_seconds, 1 if self._crew.is_crowded(trials.weight, jobs + 1) else jobs
        )

    def attempt(self, configs: Sequence[Config]) -> Iterator[Trial]:
        return self._trials(configs)

    def decide(self, contests: list[Contest], metric: str) -> tuple[Run, list[finals.Winner]]:
        return finals.decide(self._session, self._crew, contests, metric)

    def _against_first_variant(self, case: CaseInfo) -> str | None:
        session = self._session
        first = next(own for own in session.listed if (own.file, own.problem) == (case.file, case.problem))
        if first.id == case.id:
            return None
        lanes = [Lane(slot, own, own.name, own.variant or "") for slot, own in enumerate((first, case))]
        (scratch := session.supervisor.scratch / f"variants-{id(case)}").mkdir()
        contests = [session.contest(case.id, lanes, False)]
        Engine(contests, self._crew.another(), Budget(smoke=True), scratch).measure(lambda _: None)
        return f"Against {first.variant}: {lanes[1].outputs_reason}" if lanes[1].outputs == "differ" else None


class _Batch(NamedTuple):
    prepared: Prepared
    is_checked: bool
    anchor: Trial | None
    trials: list[Trial]


class Elsewhere:
    """Every batch is timed beside the same anchor, so that hosts that differ in speed rank the trials alike."""

    def __init__(self, session: Session, cluster: Cluster, options: Mapping[str, Any]) -> None:
        self._session, self._cluster, self._options = session, cluster, options
        self.is_checked = False

    def _each[T](self, steps: Sequence[Callable[[Here], T]]) -> Iterator[T]:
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
            scale = usual / own if usual and own and self._problem.metric not in MEMORIES else 1.0
            for trial in found.trials:
                trial["value"] = trial["value"] and trial["value"] * scale
                self._anchor = self._anchor or (trial if trial["outcome"] == "ok" else None)
                yield trial

    def decide(self, contests: list[Contest], metric: str) -> tuple[Run, list[finals.Winner]]:
        [(run, winners)] = self._each([partial(Here.decide, contests=contests, metric=metric)])
        self._session.recorder.heading.notes.extend(run.notes)
        return run, winners


def _on_a_host[T](options: dict[str, Any], step: Callable[[Here], T]) -> T:
    python = options.pop("python")
    session = Session("tune", options, None)
    session.recorder.home = None
    with session.working_tree(python) as (crew, _):
        crew.stop()
        return step(Here(session, crew))


def _batch(problem: Problem, jobs: int | None, anchor: Config | None, configs: Sequence[Config], rig: Here) -> _Batch:
    prepared = rig.prepare(problem, jobs)
    first = next(rig.attempt([anchor])) if anchor else None
    trials = [
        trial for n in range(0, len(configs), prepared.jobs) for trial in rig.attempt(configs[n : n + prepared.jobs])
    ]
    return _Batch(prepared, rig.is_checked, first, trials)
