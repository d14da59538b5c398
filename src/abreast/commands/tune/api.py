"""`abreast tune`: search a benchmark's knobs, or a plain objective's."""

import inspect
import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from abreast.commands.shared import values
from abreast.commands.shared.keywords import public
from abreast.commands.shared.settings import Paths, settings_among
from abreast.commands.tune.benchmarks import BenchmarkTuner
from abreast.commands.tune.export import check_target
from abreast.commands.tune.objective import tune_objective
from abreast.commands.tune.plan import SearchPlan
from abreast.commands.tune.result import TuneRun
from abreast.commands.tune.search import strategies
from abreast.commands.tune.search.strategies import Driver, Strategy
from abreast.common import units
from abreast.common.errors import UsageError, describe_error, suggest
from abreast.common.progress import ProgressCallback
from abreast.worker.importing import import_file

_DEFAULT_TRIALS = 50
_MAX_SEED = (1 << 32) - 1  # the largest that numpy and Optuna accept
_MAX_JOBS = 256  # Each is a process, so a larger number is more likely a mistake.


@public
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
    export: str | os.PathLike[str] | None = None,
    python: str | os.PathLike[str] | None = None,
    cluster: str | None = None,
    progress: ProgressCallback | None = None,
    select: str | Sequence[str] | None = None,
    smoke: bool | None = None,
    threshold: float | str | None = None,
    timeout: float | str | None = None,
    max_time: float | str | None = None,
    max_pairs: int | None = None,
    one_at_a_time: bool | None = None,
    cpus: int | str | Sequence[int] | None = None,
    threads: int | None = None,
    timer: Literal["wall", "events", "graph"] | None = None,
    l2: Literal["warm", "cold"] | None = None,
    set: Mapping[str, Any] | None = None,
    device: str | None = None,
    metadata: Mapping[str, Any] | None = None,
    fail_on: str | Sequence[str] | None = None,
    weights: Mapping[str, float] | None = None,
    pytest_args: str | Sequence[str] | None = None,
    build: str | bool | None = None,
    project: str | os.PathLike[str] | None = None,
    pythonpath: Paths = None,
    extras: str | Sequence[str] | None = None,
    requirements: str | Sequence[str] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
) -> TuneRun:
    """Search the knobs of the benchmarks under a path, or call a plain objective over `space` in this process.

    >>> abreast.tune("benchmarks/", trials=60).best
    {'matmul[n=256]': {'tile': 32}}
    >>> abreast.tune(lambda tile: abs(tile - 16), space={"tile": [8, 16, 32]}).best
    {'lambda': {'tile': 16}}

    An objective returns a cost to minimise, or a dict in which `metric` names it, and may raise. `trials` counts the
    distinct allowed configurations of each case. `export` is a file for the winners, which `abreast.tuned` reads.
    The keywords from `select` on are settings, as in `[tool.abreast]`.
    """
    settings = settings_among(locals())
    plan = SearchPlan(
        strategy=_checked_strategy(strategy),
        max_trials=_max_trials(trials, has_time_limit=bool(max_time)),
        seed=values.count(seed, "seed", 0, _MAX_SEED),
        metric=metric,
        jobs=None if jobs is None else values.count(jobs, "jobs", most=_MAX_JOBS),
        setup_timeout=None if setup_timeout is None else units.parse_duration(setup_timeout, "setup-timeout"),
        fresh=fresh,
        export=Path(export) if export else None,
    )
    if plan.export:
        check_target(plan.export)
    if reference := _reference_in(target):
        variables, target = _import_reference(reference)
        if _is_objective(target):
            space = space or variables.get("space")
            constraint = constraint or variables.get("constraint")

    if callable(target) and _is_objective(target):
        if cluster is not None:
            raise UsageError("An objective runs in this process, not on a cluster. Make it a benchmark.")
        return tune_objective(target, space, constraint, plan, maximize, Path(log) if log else None, progress, settings)

    if space or constraint or maximize or log:
        raise UsageError("space, constraint, maximize and log are for a plain objective. A benchmark has its own.")
    function_name = None
    if callable(target):
        function_name = target.__name__
        target = _file_of(target)
    return BenchmarkTuner(plan, settings | {"path": target}, progress).tune(python, function_name, cluster)


def _checked_strategy(strategy: str | Strategy | Driver) -> str | Strategy | Driver:
    """Return the strategy, imported if it is given as `FILE.py:NAME`, once it is known to be usable."""
    if isinstance(strategy, str) and ".py:" in strategy:
        _, strategy = _import_reference(strategy)
    if isinstance(strategy, str):
        strategies.built_in(strategy)
    elif (isinstance(strategy, Strategy) or callable(strategy)) and not isinstance(strategy, type):
        strategies.require_packages()
    else:
        raise UsageError("A strategy is a name, an object with ask and tell, or a function of (space, measure).")
    return strategy


def _max_trials(trials: int | None, has_time_limit: bool) -> float:
    if trials is not None:
        return values.count(trials, "trials")
    return math.inf if has_time_limit else _DEFAULT_TRIALS


def _is_objective(target: object) -> bool:
    return callable(target) and not hasattr(target, "__abreast__")


def _file_of(benchmark: Callable[..., Any]) -> str:
    file = inspect.getsourcefile(inspect.unwrap(benchmark)) or ""
    if not os.path.isfile(file):
        raise UsageError(f"Workers cannot import {benchmark.__name__}, since it is not in a file. Move it into one.")
    return file


def _reference_in(target: object) -> str | None:
    """Return the target if it has the form `FILE.py:NAME`. The command line passes its paths as a list."""
    if isinstance(target, list) and len(target) == 1:
        target = target[0]
    return str(target) if isinstance(target, str | Path) and ".py:" in str(target) else None


def _import_reference(reference: str) -> tuple[dict[str, Any], Any]:
    """Import `FILE.py:NAME`, and return the file's variables and the one that is named."""
    file, _, name = reference.rpartition(":")
    path = Path(file.removesuffix(":")).resolve()
    if not path.is_file():
        raise UsageError(f"{path} does not exist, or cannot be read.")
    sys.path.append(str(path.parent))
    try:
        variables = vars(import_file(f"abreast_tuned_{path.stem}", str(path)))
    except Exception as error:
        raise UsageError(f"{path} cannot be imported: {describe_error(error)}") from None
    if name not in variables:
        public_names = [variable for variable in variables if not variable.startswith("_")]
        raise UsageError(f"{path} has no {name!r}. {suggest(name, public_names)}")
    return variables, variables[name]
