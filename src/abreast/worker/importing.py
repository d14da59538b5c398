"""Imports a user's Python file by its path."""

import os
import sys
from typing import Any


def module_name(path: str) -> tuple[str, str]:
    """Return the dotted name of a file or folder, and the folder from which that name is imported."""
    folder, name = os.path.split(path.removesuffix(".py"))
    while os.path.exists(os.path.join(folder, "__init__.py")):
        folder, package = os.path.split(folder)
        name = f"{package}.{name}"
    return name, folder


def import_file(name: str, path: str) -> Any:
    """Import a file as the module `name`, and return that module."""
    from importlib.util import module_from_spec, spec_from_file_location

    spec = spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
