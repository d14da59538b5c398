"""Keeps the worker's own code from seeing what benchmarks and fixtures patch, such as a frozen clock.

The measured code still sees those patches, since they are part of its set-up.
"""

import gc
import os
import pickle
import resource
import sys
import time
from functools import partial
from types import ModuleType, SimpleNamespace

# These are copies from before any benchmark was imported. Tools that search the loaded modules do not find them.
_COPIES = {module: SimpleNamespace(**vars(module)) for module in (gc, os, pickle, resource, time)}
_OPEN = partial(open)


def shield_worker() -> None:
    """Make the worker's modules that are loaded so far use private copies of the standard library's."""
    # Such tools read every name that a module lists, which would import all of abreast's commands into the worker.
    vars(sys.modules["abreast"]).pop("__dir__", None)
    for name, module in list(sys.modules.items()):
        if name.startswith(("abreast.worker.", "abreast.common.")):
            variables = vars(module)
            variables.setdefault("open", _OPEN)
            for key, value in list(variables.items()):
                if type(value) is ModuleType and value in _COPIES:
                    variables[key] = _COPIES[value]
