"""Turns an exception into the status, reason and code of a failure."""

import re

from abreast.common.errors import Skip, Unsupported, UsageError, describe_error
from abreast.worker.import_failures import import_failure_code
from abreast.worker.origins import WrongOrigin
from abreast.worker.protocol import Failure

_OUT_OF_MEMORY = re.compile("out of memory|allocate memory", re.IGNORECASE)  # Libraries raise RuntimeError for this.


class CaseEnded(Exception):
    """Ends a case with a failure that its suite has already worded."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def failure_of(error: BaseException) -> Failure:
    """Return the status, reason and code of a case that raised this exception."""
    if isinstance(error, CaseEnded):
        return error.failure
    if isinstance(error, Unsupported):
        return Failure("unsupported", str(error) or "The benchmark cannot run here.", "skipped")
    if isinstance(error, Skip) or type(error).__name__ in ("Skipped", "SkipTest"):  # pytest's and unittest's
        return Failure("skipped", str(error) or "The benchmark skips itself.", "skipped")
    if isinstance(error, WrongOrigin):
        return Failure("failed", str(error), "origin")
    reason = describe_error(error)
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(reason):
        return Failure("failed", reason, "memory")
    if isinstance(error, UsageError):
        return Failure("failed", reason, "usage")
    return Failure("failed", reason, import_failure_code(error))
