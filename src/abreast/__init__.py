"""Did this change make it slower or wrong, and which way of running it is the fastest that is still right?

Benchmark files import this module inside the measured environment, so it needs the standard library alone.
Each name is imported when first used.
"""

from importlib import import_module

TYPE_CHECKING = False  # importing typing would take longer than all the rest
if TYPE_CHECKING:
    from abreast.results.readers import open_run
    from abreast.results.run import Interrupted, Run
    from abreast.worker.api import Timed, Work, benchmark
    from abreast.worker.backends import Session
    from abreast.worker.errors import AbreastError, BuildError, Skip, Unsupported, UsageError
    from abreast.worker.knobs import Float, Integer, Permutation
    from abreast.worker.winners import tuned
    from abreast.workflows.ab import ab
    from abreast.workflows.bisect.bisect import bisect
    from abreast.workflows.goldens.review import diff_goldens
    from abreast.workflows.goldens.suite import check_goldens, record_goldens
    from abreast.workflows.goldens.upkeep import golden_coverage, prune_goldens
    from abreast.workflows.history.history import history
    from abreast.workflows.load.load import load
    from abreast.workflows.machine import machine
    from abreast.workflows.measure import measure
    from abreast.workflows.models.model import model
    from abreast.workflows.run import run
    from abreast.workflows.saved import compare, report
    from abreast.workflows.tune.tune import tune

__version__ = "0.1.0"
__all__ = [
    "AbreastError",
    "BuildError",
    "Float",
    "Integer",
    "Interrupted",
    "Permutation",
    "Run",
    "Session",
    "Skip",
    "Timed",
    "Unsupported",
    "UsageError",
    "Work",
    "ab",
    "benchmark",
    "bisect",
    "check_goldens",
    "compare",
    "diff_goldens",
    "golden_coverage",
    "history",
    "load",
    "machine",
    "measure",
    "model",
    "open_run",
    "prune_goldens",
    "record_goldens",
    "report",
    "run",
    "tune",
    "tuned",
]

_LATE = {
    **dict.fromkeys(("Timed", "Work", "benchmark"), "worker.api"),
    **dict.fromkeys(("AbreastError", "BuildError", "Skip", "Unsupported", "UsageError"), "worker.errors"),
    **dict.fromkeys(("Float", "Integer", "Permutation"), "worker.knobs"),
    "Interrupted": "results.run",
    "Run": "results.run",
    "open_run": "results.readers",
    "Session": "worker.backends",
    "ab": "workflows.ab",
    "bisect": "workflows.bisect.bisect",
    "record_goldens": "workflows.goldens.suite",
    "check_goldens": "workflows.goldens.suite",
    "diff_goldens": "workflows.goldens.review",
    "golden_coverage": "workflows.goldens.upkeep",
    "prune_goldens": "workflows.goldens.upkeep",
    "history": "workflows.history.history",
    "machine": "workflows.machine",
    "load": "workflows.load.load",
    "measure": "workflows.measure",
    "model": "workflows.models.model",
    "run": "workflows.run",
    "compare": "workflows.saved",
    "report": "workflows.saved",
    "tune": "workflows.tune.tune",
    "tuned": "worker.winners",
}


def __getattr__(name: str) -> object:
    if name not in _LATE:
        raise AttributeError(f"module 'abreast' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"abreast.{_LATE[name]}"), name)  # `Timed` is looked up in timed calls
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
