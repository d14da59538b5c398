"""Searches a plain objective, which is called in this process once for each configuration."""

import inspect
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from abreast.commands.shared.recorder import Recorder
from abreast.commands.shared.run import Interrupted
from abreast.commands.shared.settings import resolve
from abreast.commands.tune.details import Trial
from abreast.commands.tune.plan import SearchPlan, config_label
from abreast.commands.tune.result import TuneRun
from abreast.commands.tune.search.log import Log
from abreast.commands.tune.search.loop import Search
from abreast.common.digests import digest
from abreast.common.errors import Skip, UsageError, describe, suggest
from abreast.common.progress import Progress, ProgressCallback
from abreast.common.redaction import redact
from abreast.results.metrics import Direction
from abreast.results.row import new_metric, new_row
from abreast.results.run import Ending
from abreast.worker.signatures import signature_of
from abreast.worker.space import Config, Space
from abreast.worker.suites.case import label
from abreast.worker.trees import SCALARS


def tune_objective(
    objective: Callable[..., Any],
    knobs: Mapping[str, Any] | None,
    constraint: Callable[..., object] | None,
    plan: SearchPlan,
    maximize: bool,
    log: Path | None,
    progress: ProgressCallback | None,
    given: Mapping[str, Any],
) -> TuneRun:
    name = label(objective).strip("<>")
    if not knobs or not isinstance(knobs, Mapping):
        raise UsageError(f"{name} needs a space, such as space={{'tile': [8, 16, 32]}}.")
    try:
        signature_of(objective).bind(**knobs)
    except TypeError as error:
        raise UsageError(f"{name} cannot be called with the knobs {', '.join(knobs)}: {error}.") from None
    settings = resolve(None, given)
    if plan.setup_timeout or settings.timeout or (plan.jobs or 1) > 1:
        raise UsageError("An objective runs in this process, so timeouts and jobs cannot apply. Make it a benchmark.")
    recorder, space = Recorder(TuneRun, settings, None, progress), Space(knobs, constraint, {})
    better: Direction = "higher" if maximize else "lower"

    def evaluate(configs: Sequence[Config]) -> Iterator[Trial]:
        return (_trial(objective, config, space.values(config), plan.metric) for config in configs)

    search = Search(
        space, evaluate, better, Log(log, digest([name, _source(objective), plan.metric]), plan.fresh) if log else None
    )
    search.most, search.deadline = plan.trials, time.monotonic() + (settings.max_time or math.inf)
    total = int(plan.trials) if plan.trials < math.inf else 0
    search.observe = lambda: recorder.observe(Progress(name, len(search.trials), total, None, "trials"))
    resumed = search.resume(None)

    def conclude(ending: Ending) -> TuneRun:
        account = plan.account(name, search, plan.metric or "value", "", better, resumed)
        row, best = new_row(name, {}, status="failed", reason="No trial succeeded."), {}
        for trial in search.ranking()[:1]:
            best[name] = trial["knobs"]
            metrics = {"value": new_metric("value", unit="", better=better, value=trial["value"])}
            row = new_row(name, metrics, variant=config_label(trial["knobs"]), knobs=trial["knobs"])
        return recorder.save(ending, rows=[row], best=best, searches=[account])

    try:
        search.run(plan.strategy, plan.seed)
    except KeyboardInterrupt:
        raise Interrupted(conclude("interrupted")) from None
    return conclude("complete")


def _source(objective: Callable[..., Any]) -> str:
    """With the plain values that it closes over."""
    try:
        closed = inspect.getclosurevars(objective).nonlocals if inspect.isfunction(objective) else {}
        return inspect.getsource(objective) + repr([own for own in closed.values() if type(own) in SCALARS])
    except OSError, TypeError, ValueError:
        return ""


def _trial(objective: Callable[..., Any], config: Config, values: dict[str, Any], metric: str | None) -> Trial:
    try:
        result = objective(**values)
    except Exception as error:
        reason = redact(describe(error))
        return Trial(knobs=config, outcome="skipped" if isinstance(error, Skip) else "error", value=None, reason=reason)
    if isinstance(result, Mapping):
        if metric not in result:
            raise UsageError(
                f"The objective returns a dict, so `metric` must name a key. {suggest(metric or '', result)}"
            )
        result = result[metric]
    try:
        if math.isfinite(value := float(result)):
            return Trial(knobs=config, outcome="ok", value=value, reason=None)
    except TypeError, ValueError:
        pass
    return Trial(knobs=config, outcome="error", value=None, reason=f"It returned {label(result)}, not a finite number.")
