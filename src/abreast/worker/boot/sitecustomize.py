"""Steers the imports of a worker, and of any Python that it starts, to its own side's code.

This folder is all that abreast puts on PYTHONPATH. Python runs this file after the environment's `.pth` files,
so the finder below stands ahead of those that editable installs add. ABREAST_IMPORTS holds its rules:

    paths      folders to search ahead of site-packages: the side's build, its dependencies, its source
    pins       module name -> the only folders that it may come from
    tree       the side's source, which stands in for any folder inside one of `checkouts`
    checkouts  other copies of the project's source
    exempt     folders and files inside those that every side shares: the benchmarks and the environment
    installed  module name -> folders of the environment that it comes from, whatever the checkouts hold
    benchmarks the part of `exempt` that is benchmark code
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from types import ModuleType
from typing import Any


def _within(path: str, folders: Iterable[str]) -> str | None:
    return next((folder for folder in folders if (path + os.sep).startswith(folder + os.sep)), None)


class SideFinder:
    def __init__(self, rules: dict[str, Any]) -> None:
        self.rules = rules
        self._pins: dict[str, list[str]] = rules["pins"]
        self._known: dict[str, str] = {}

    def own(self, path: str) -> str:
        """The side's counterpart of a path in another checkout. Any other path is its own."""
        if path not in self._known or not os.path.isabs(path):
            real = os.path.realpath(path)
            shared = _within(real, self.rules["exempt"]) or "site-packages" in real.split(os.sep)
            checkout = None if shared else _within(real, self.rules["checkouts"])
            self._known[path] = self.rules["tree"] + real[len(checkout) :] if checkout else path
        return self._known[path]

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in sys.builtin_module_names or name == "conftest":
            return None
        given = [os.fspath(entry) for entry in (sys.path if path is None else path)]
        if name in self.rules["installed"]:
            folders = [p for p in self.rules["installed"][name] if p not in self.rules["paths"] or "-packages" in p]
            return spec if (spec := PathFinder.find_spec(name, folders)) and spec.loader else None
        if name in self._pins:
            spec = PathFinder.find_spec(name, self._pins[name])
            if spec is None:
                raise ModuleNotFoundError(f"No module named {name!r} in this side's source", name=name)
            if spec.loader is not None:  # a namespace package has parts elsewhere too
                return self._unlinked(spec)
        search = self._pins.get(name, []) + [self.own(entry) for entry in given]
        if search == given and not (path and name.partition(".")[0] in self._pins):
            found = PathFinder.find_spec(name, [p for p in given if _within(p, self.rules["benchmarks"])])
            return spec if found and (spec := self._unlinked(found)) is not found else None
        spec = PathFinder.find_spec(name, search)
        if spec is None and (other := PathFinder.find_spec(name, given)) and other.loader:
            raise ModuleNotFoundError(
                f"No module named {name!r} in this side's source. If a build makes it, give --build", name=name
            )
        return spec and self._unlinked(spec)

    def _unlinked(self, spec: ModuleSpec) -> ModuleSpec:
        """The side's own file, where this one is a symbolic link into another checkout."""
        if spec.origin and spec.has_location and (own := self.own(spec.origin)) != spec.origin:
            return spec_from_file_location(spec.name, own) or spec
        return spec


def _also_read_installed_bytecode() -> None:
    """Bytecode is written to abreast's cache, and Python would then compile all of torch again to put it there."""
    read, prefix = SourceFileLoader.get_data, sys.pycache_prefix or "none"

    def get_data(self: SourceFileLoader, path: str) -> bytes:
        try:
            return read(self, path)
        except FileNotFoundError:
            folder, name = os.path.split(path)
            if not folder.startswith(prefix):
                raise
            return read(self, os.path.join(folder[len(prefix) :], "__pycache__", name))

    SourceFileLoader.get_data = get_data  # type: ignore[assignment, method-assign]


def _install() -> None:
    _also_read_installed_bytecode()
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    # The environment's own sitecustomize, which this one hides.
    hidden = PathFinder.find_spec("sitecustomize")
    if hidden and hidden.loader:
        hidden.loader.exec_module(module_from_spec(hidden))
    rules = json.loads(os.environ["ABREAST_IMPORTS"])
    libraries = [place for place, entry in enumerate(sys.path) if entry.endswith("-packages")]
    first = libraries[0] if libraries else len(sys.path)
    sys.path[first:first] = rules["paths"]
    sys.meta_path.insert(0, SideFinder(rules))


if __name__ == "sitecustomize" and "ABREAST_IMPORTS" in os.environ:
    _install()
