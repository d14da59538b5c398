# What editors and type checkers see. At run time, `__init__.py` imports each name when it is first used.

from abreast.commands.ab.api import ab
from abreast.commands.bisect.api import bisect
from abreast.commands.golden.api import check_goldens, diff_goldens, golden_coverage, prune_goldens, record_goldens
from abreast.commands.history.api import history
from abreast.commands.load.api import load
from abreast.commands.machine.api import machine
from abreast.commands.model.api import model
from abreast.commands.run.api import measure, run
from abreast.commands.saved.api import compare, open_run, report
from abreast.commands.shared.run import Interrupted, Run
from abreast.commands.tune.api import tune
from abreast.common.errors import AbreastError, BuildError, Skip, Unsupported, UsageError
from abreast.worker.api import Timed, Work, benchmark
from abreast.worker.knobs import Float, Integer, Permutation
from abreast.worker.lookup import tuned
from abreast.worker.models.session import Session

__version__: str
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
    "__version__",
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
