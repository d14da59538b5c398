"""Records the deprecation warnings that abreast's code causes in any Python process that a test starts.

They go to the file that DEPRECATION_LOG names, which conftest.py reads after each test. They are not raised as errors,
because a worker would report the error as a failed case, and many tests expect failed cases.
This file also runs in measured environments, so it must work on Python 3.10.
"""

import os
import sys
import warnings
from importlib.machinery import PathFinder
from importlib.util import module_from_spec

CATEGORIES = (DeprecationWarning, PendingDeprecationWarning, FutureWarning)
PACKAGE_FOLDERS = ("/src/abreast/", "/site-packages/abreast/")


def record_deprecations(log):
    show = warnings._showwarnmsg  # unlike `showwarning`, this is also called while pytest captures warnings

    def record_or_show(warning):
        if issubclass(warning.category, CATEGORIES) and any(part in warning.filename for part in PACKAGE_FOLDERS):
            with open(log, "a") as file:
                print(f"{warning.filename}:{warning.lineno}: {warning.message!r}", file=file)
        else:
            show(warning)

    warnings._showwarnmsg = record_or_show
    for category in CATEGORIES:
        warnings.filterwarnings("default", category=category, module=r"abreast\b")


def run_hidden_sitecustomize():
    """Runs the environment's own sitecustomize, which this file hides."""
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    if spec := PathFinder.find_spec("sitecustomize"):
        spec.loader.exec_module(module_from_spec(spec))


if "DEPRECATION_LOG" in os.environ:
    record_deprecations(os.environ["DEPRECATION_LOG"])
run_hidden_sitecustomize()
