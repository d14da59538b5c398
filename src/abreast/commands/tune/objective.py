"""Searches a plain objective, which is called in this process once for each configuration."""

import inspect
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from abreast.commands.shared.recorder import Recorder, keeping_partial_results
from abreast.commands.shared.resume import ResumeLog
from abreast.commands.shared.settings import resolve
from abreast.commands.tune import export
from abreast.commands.tune.details import Outcome, Trial
from abreast.commands.tune.plan import SearchPlan, config_label
from abreast.commands.tune.result import TuneRun
from abreast.commands.tune.search.loop import Search
from abreast.common.digests import digest
from abreast.common.errors import Skip, UsageError, describe_error, suggest
from abreast.common.progress import ProgressCallback
from abreast.results.metrics import Direction
from abreast.results.row import failed_row, new_metric, new_row
from abreast.results.run import Ending
from abreast.worker.labels import label
from abreast.worker.protocol import Failure
from abreast.worker.signatures import signature_of
from abreast.worker.space import Config, Space
from abreast.worker.trees import SCALARS
from abreast.worker.winners import ExportedWinner


def tune_objective(
    objective: Callable[..., Any],
    knobs: Mapping[str, Any] | None,
    constraint: Callable[..., object] | None,
    plan: SearchPlan,
    maximize: bool,
    log_file: Path | None,
    progress: ProgressCallback | None,
    given_settings: Mapping[str, Any],
) -> TuneRun:
    name = label(objective).strip("<>")
    knobs = _checked_knobs(objective, name, knobs)
    settings = resolve(None, given_settings)
    if plan.setup_timeout or settings.timeout or (plan.jobs or 1) > 1:
        raise UsageError("An objective runs in this process, so timeouts and jobs cannot apply. Make it a benchmark.")
    recorder = Recorder(TuneRun, settings, None, progress)
    space = Space(knobs, constraint, {})
    better: Direction = "higher" if maximize else "lower"
    log = None
    if log_file:
        subject = digest([name, _source(objective), plan.metric])
        log = ResumeLog(log_file, Trial, steps="trials", subject=subject, fresh=plan.fresh)

    def evaluate(configs: Sequence[Config]) -> Iterator[Trial]:
        return (_trial(objective, config, space.values(config), plan.metric) for config in configs)

    search = Search(name, space, evaluate, better, plan.max_trials, log, recorder.report_progress)
    search.deadline = time.monotonic() + (settings.max_time or math.inf)
    if log:
        search.resume(log.earlier)

    def save(ending: Ending) -> TuneRun:
        searches = [plan.summarise(name, search, plan.metric or "value", unit="")]
        if not (ranking := search.ranking()):
            row = failed_row(name, Failure("failed", "No trial succeeded."))
            return recorder.save(ending, rows=[row], searches=searches)
        best = ranking[0]
        metrics = {"value": new_metric("value", unit="", better=better, value=best["value"])}
        row = new_row(name, metrics, variant=config_label(best["knobs"]), knobs=best["knobs"])
        return recorder.save(ending, rows=[row], best={name: best["knobs"]}, searches=searches)

    with keeping_partial_results(save) as attempt:
        search.run(plan.strategy, plan.seed)
    run = save(attempt.ending)
    if plan.export and run.best:  # Nothing is known about where an objective runs, so its winner holds anywhere.
        winner = ExportedWinner(file="", benchmark=name, params={}, metric="time", device={}, knobs=run.best[name])
        export.add_winners(plan.export, [winner])
    return run


def _checked_knobs(objective: Callable[..., Any], name: str, knobs: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if not knobs or not isinstance(knobs, Mapping):
        raise UsageError(f"{name} needs a space, such as space={{'tile': [8, 16, 32]}}.")
    try:
        signature_of(objective).bind(**knobs)
    except TypeError as error:
        raise UsageError(f"{name} cannot be called with the knobs {', '.join(knobs)}: {error}.") from None
    return knobs


def _source(objective: Callable[..., Any]) -> str:
    """Return the objective's source with the plain values that it closes over, or nothing if it has no source."""
    try:
        closure = inspect.getclosurevars(objective).nonlocals if inspect.isfunction(objective) else {}
        return inspect.getsource(objective) + repr([value for value in closure.values() if type(value) in SCALARS])
    except OSError, TypeError, ValueError:
        return ""


def _trial(objective: Callable[..., Any], config: Config, arguments: dict[str, Any], metric: str | None) -> Trial:
    try:
        result = objective(**arguments)
    except Exception as error:
        outcome: Outcome = "skipped" if isinstance(error, Skip) else "error"
        return Trial(knobs=config, outcome=outcome, value=None, reason=describe_error(error))
    if isinstance(result, Mapping):
        if metric not in result:
            hint = suggest(metric or "", result)
            raise UsageError(f"The objective returns a dict, so `metric` must name a key. {hint}")
        result = result[metric]
    try:
        value = float(result)
    except TypeError, ValueError:
        value = math.nan
    if math.isfinite(value):
        return Trial(knobs=config, outcome="ok", value=value, reason=None)
    reason = f"The objective returned {label(result)}, not a finite number."
    return Trial(knobs=config, outcome="error", value=None, reason=reason)
