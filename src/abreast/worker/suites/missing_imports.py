"""Lets a benchmark file be imported on older code that lacks some of the names that it imports.

Each such name becomes an `Absent`, so only the cases that use it fail.
"""

import builtins
import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any, NoReturn


class Absent:
    """Raises the import's own error at any use."""

    def __init__(self, name: str, error: ImportError) -> None:
        self.__name__, self._error = name, error

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else self._error

    def _fail(self, *_: object, **__: object) -> NoReturn:
        raise self._error

    __call__ = __bool__ = __eq__ = __iter__ = __getitem__ = __contains__ = __index__ = __float__ = __str__ = _fail
    __hash__ = object.__hash__


@contextlib.contextmanager
def forgiving(paths: Iterable[str]) -> Iterator[None]:
    files, real = set(map(os.path.realpath, paths)), builtins.__import__

    def one(name: str, scope: Any, wanted: str, level: int) -> Any:
        try:
            module = real(name, scope, None, [wanted], level)
        except ImportError as error:
            return Absent(wanted, error)
        lack = ImportError(f"cannot import name {wanted!r} from {module.__name__!r}")
        return getattr(module, wanted, Absent(wanted, lack))

    def import_(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if os.path.realpath((globals or {}).get("__file__") or "") not in files or "*" in (fromlist or ()):
            return real(name, globals, locals, fromlist, level)
        if fromlist:
            return SimpleNamespace(**{wanted: one(name, globals, wanted, level) for wanted in fromlist})
        try:
            return real(name, globals, locals, fromlist, level)
        except ImportError as error:
            return sys.modules.get(name.partition(".")[0]) or Absent(name, error)

    builtins.__import__ = import_ if files else real
    try:
        yield
    finally:
        if builtins.__import__ is import_:
            builtins.__import__ = real
