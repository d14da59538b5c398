"""Reads the signatures of users' functions."""

import inspect
import sys
from collections.abc import Callable
from typing import Any


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Return the function's signature, even if an annotation uses a name that is not defined at run time.

    From Python 3.14, `inspect.signature` evaluates annotations. By default it raises NameError for a name that is
    imported under `TYPE_CHECKING`.
    """
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)
