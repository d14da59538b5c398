"""`abreast tune`: search a benchmark's knobs, or a plain objective's."""

import inspect
import math
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from abreast.commands.shared import values
from abreast.commands.shared.settings import Paths
from abreast.commands.tune.benchmarks import Tuner
from abreast.commands.tune.objective import tune_objective
from abreast.commands.tune.plan import SearchPlan
from abreast.commands.tune.result import TuneRun
from abreast.commands.tune.search import strategies
from abreast.commands.tune.search.strategies import Driver, Strategy
from abreast.common import units
from abreast.common.errors import UsageError, describe, suggest
from abreast.common.progress import ProgressCallback
from abreast.worker.suites.case import import_file

_TRIALS = 50


def tune(
    target: Paths | Callable[..., Any] = None,
    space: Mapping[str, Any] | None = None,
    *,
    trials: int | None = None,
    constraint: Callable[..., object] | None = None,
    seed: int = 0,
    strategy: str | Strategy | Driver = "surrogate",
    metric: str | None = None,
    maximize: bool = False,
    jobs: int | None = None,
    setup_timeout: float | str | None = None,
    fresh: bool = False,
    log: str | os.PathLike[str] | None = None,
    python: str | os.PathLike[str] | None = None,
    cluster: str | None = None,
    progress: ProgressCallback | None = None,
    **settings: Any,
) -> TuneRun:
    """Search the knobs of the benchmarks under a path, in workers, or call `target(**knobs)` over `space` here.

    An objective returns a cost to minimise, or a dict in which `metric` names it, and may raise. `trials` counts
    distinct allowed configurations of each case. `run.best` maps each case to its winning knobs.
    """
    if isinstance(strategy, str) and ".py:" in strategy:
        strategy = _named(strategy)[1]
    if not (isinstance(strategy, (str, Strategy)) or callable(strategy)) or isinstance(strategy, type):
        raise UsageError("A strategy is a name, an object with ask and tell, or a function of (space, measure).")
    strategies.built_in(strategy) if isinstance(strategy, str) else strategies.need()
    most = values.count(trials, "trials") if trials is not None else math.inf if settings.get("max_time") else _TRIALS
    plan = SearchPlan(
        trials=most,
        seed=values.count(seed, "seed", 0, (1 << 32) - 1),
        strategy=strategy,
        metric=metric,
        jobs=None if jobs is None else values.count(jobs, "jobs", most=256),
        setup_timeout=None if setup_timeout is None else units.duration(setup_timeout, "setup-timeout"),
        fresh=fresh,
    )
    named = target[0] if isinstance(target, list) and len(target) == 1 else target
    if isinstance(named, (str, Path)) and ".py:" in str(named):
        module, target = _named(str(named))
        if not hasattr(target, "__abreast__"):
            space, constraint = space or module.get("space"), constraint or module.get("constraint")
    if callable(target) and not hasattr(target, "__abreast__"):
        if cluster is not None:
            raise UsageError("An objective runs in this process, not on a cluster. Make it a benchmark.")
        return tune_objective(target, space, constraint, plan, maximize, Path(log) if log else None, progress, settings)
    if space or constraint or maximize or log:
        raise UsageError("space, constraint, maximize and log are for a plain objective. A benchmark has its own.")
    function = None
    if callable(target):
        function, target = target.__name__, inspect.getsourcefile(inspect.unwrap(target)) or ""
        if not os.path.isfile(target):
            raise UsageError(f"Workers cannot import {function}, since it is not in a file. Move it into one.")
    return Tuner(plan, settings | {"path": target}, progress).tune(python, function, cluster)


def _named(text: str) -> tuple[dict[str, Any], Any]:
    """A file's variables, and the one named, from `FILE.py:NAME`."""
    file, _, name = text.rpartition(":")
    path = Path(file.removesuffix(":")).resolve()
    if not path.is_file():
        raise UsageError(f"{path} does not exist.")
    sys.path.append(str(path.parent))
    try:
        module = vars(import_file(f"abreast_tuned_{path.stem}", str(path)))
    except Exception as error:
        raise UsageError(f"{path} cannot be imported: {describe(error)}") from None
    if name not in module:
        raise UsageError(f"{path} has no {name!r}. {suggest(name, [own for own in module if own[0] != '_'])}")
    return module, module[name]
