"""Lets a benchmark file be imported on older code that lacks some of the names that it imports.

Each such name becomes a `MissingImport`, so only the cases that use it fail.
"""

import builtins
import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any, NoReturn


class MissingImport:
    """Stands for a name that could not be imported, and raises the import's error when it is used."""

    def __init__(self, name: str, error: ImportError) -> None:
        self.__name__ = name
        self._error = error

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # Tools such as pytest probe every global for special attributes.
            raise AttributeError(name)
        raise self._error

    def _fail(self, *_: object, **__: object) -> NoReturn:
        raise self._error

    __call__ = __bool__ = __eq__ = __iter__ = __getitem__ = __contains__ = __index__ = __float__ = __str__ = _fail
    __hash__ = object.__hash__


@contextlib.contextmanager
def allowing_missing_imports(paths: Iterable[str]) -> Iterator[None]:
    """Within this context, a failed import statement in one of these files gives a `MissingImport`."""
    files = set(map(os.path.realpath, paths))
    real_import = builtins.__import__

    def import_from(module_name: str, name: str, importer_globals: Any, level: int) -> Any:
        try:
            module = real_import(module_name, importer_globals, None, [name], level)
        except ImportError as error:
            return MissingImport(name, error)
        missing_name = ImportError(f"cannot import name {name!r} from {module.__name__!r}")
        return getattr(module, name, MissingImport(name, missing_name))

    def lenient_import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        importer = os.path.realpath((globals or {}).get("__file__") or "")
        if importer not in files or "*" in (fromlist or ()):
            return real_import(name, globals, locals, fromlist, level)
        if fromlist:
            return SimpleNamespace(**{member: import_from(name, member, globals, level) for member in fromlist})
        try:
            return real_import(name, globals, locals, fromlist, level)
        except ImportError as error:
            # `import a.b` binds the name `a`, which may exist although `a.b` does not.
            return sys.modules.get(name.partition(".")[0]) or MissingImport(name, error)

    if files:
        builtins.__import__ = lenient_import
    try:
        yield
    finally:
        if builtins.__import__ is lenient_import:  # A library may have installed a hook of its own since.
            builtins.__import__ = real_import
