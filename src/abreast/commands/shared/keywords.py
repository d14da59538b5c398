"""Checks the keywords with which one of abreast's public functions is called."""

import functools
import inspect
from collections.abc import Callable

from abreast.common.errors import UsageError, suggest


def public[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Make an unknown keyword raise a UsageError that suggests the right one, as an unknown option does."""

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        known = inspect.signature(function).parameters
        for name in keywords:
            if name not in known:
                raise UsageError(f"There is no setting {name!r}. {suggest(name, known)}")
        return function(*arguments, **keywords)

    return call
