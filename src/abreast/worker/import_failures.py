"""Tells what a failed import was missing: a package of the environment, a module of the project, or a name.

The engine needs to know. A base that lacks a module or a name is just older than its benchmark, but a base that lacks
a package is a fault.
"""

import re
from collections.abc import Iterator

from abreast.common.libraries import side_finder
from abreast.worker.protocol import FailureCode

# Python's own messages.
_NO_TOP_LEVEL_MODULE = re.compile(r"No module named '(\w+)'")
_NO_MODULE = "No module named"
_NO_NAME = "cannot import name"


def import_failure_code(error: BaseException) -> FailureCode:
    """Return the code of the failed import that caused this exception, or "error" if none did."""
    for cause in _with_causes(error):
        if isinstance(cause, ModuleNotFoundError) and cause.name:
            # `boot/sitecustomize.py` marks the errors that it raises.
            is_in_project = getattr(cause, "is_project_module", False)
            return "missing-module" if is_in_project or "." in cause.name else "missing-package"
        if isinstance(cause, ImportError) and _NO_NAME in str(cause):  # No attribute says this before Python 3.12.
            return "missing-name"
    return printed_import_failure_code(str(error))  # It may quote the error of a subprocess.


def printed_import_failure_code(output: str) -> FailureCode:
    """Return the code of a failed import of which only the text is left, as after a shell command."""
    if match := _NO_TOP_LEVEL_MODULE.search(output):
        return "missing-module" if _is_missing_from_side(match[1]) else "missing-package"
    if _NO_MODULE in output:
        return "missing-module"
    if _NO_NAME in output:
        return "missing-name"
    return "error"


def _with_causes(error: BaseException) -> Iterator[BaseException]:
    """Yield the exception, and then those that it was raised `from`."""
    visited_ids = set()
    cause: BaseException | None = error
    while cause is not None and id(cause) not in visited_ids:
        visited_ids.add(id(cause))
        yield cause
        cause = cause.__cause__


def _is_missing_from_side(module_name: str) -> bool:
    """Return whether the project has this module in another version, but not on this side."""
    if finder := side_finder():
        try:
            finder.find_spec(module_name, None)
        except ModuleNotFoundError:
            return True
    return False
