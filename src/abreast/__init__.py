"""Did this change make it slower or wrong, and which way of running it is the fastest that is still right?

Benchmark files import this module inside the measured environment, so it needs only the standard library of
Python 3.10. Each name is imported when it is first used. `__init__.pyi` lists them for editors.
"""

from importlib import import_module

from abreast.commands import COMMANDS
from abreast.common.version import VERSION as __version__

_NAMES_BY_MODULE = {
    "worker.api": ["Timed", "Work", "benchmark"],
    "worker.models.session": ["Session"],
    "worker.knobs": ["Float", "Integer", "Permutation"],
    "worker.lookup": ["tuned"],
    "common.errors": ["AbreastError", "BuildError", "Skip", "Unsupported", "UsageError"],
    "commands.shared.run": ["Interrupted", "Run"],
    **{f"commands.{package}.api": functions for package, functions in COMMANDS.items()},
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
__all__ = ["__version__", *sorted(_MODULE_OF)]


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'abreast' has no attribute {name!r}")
    # The value is kept, because timed calls look up `abreast.Timed`.
    globals()[name] = getattr(import_module(f"abreast.{_MODULE_OF[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
