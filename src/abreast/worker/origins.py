"""Reads back where this process's modules really came from, and refuses any that belong to another side."""

import os
import sys
from collections.abc import Iterable
from typing import Any

from abreast.common.errors import AbreastError
from abreast.common.libraries import side_finder
from abreast.worker.protocol import ImportFacts

_FRAMEWORKS = ("numpy", "torch", "jax")
_checked_modules: set[str] = set()
_project_modules: dict[str, str] = {}  # the file or folder of each top-level module


class WrongOrigin(AbreastError):
    """A module came from another side's code."""


def without_side_folders(name: str) -> str:
    """Return the text without this side's folders, so that a case named after a file has one name on every side."""
    if os.sep in name and (finder := side_finder()):
        for folder in sorted(finder.rules["paths"], key=len, reverse=True):
            name = name.replace(folder + os.sep, "")
    return name


def import_facts() -> ImportFacts:
    """Return the origins of the project's modules, and the versions in use. Raise `WrongOrigin` if one is wrong."""
    if finder := side_finder():
        _check_new_modules(finder)
    facts = ImportFacts(modules=dict(_project_modules), versions=_versions([*_FRAMEWORKS, *_project_modules]))
    if torch := sys.modules.get("torch"):
        facts["torch_threads"] = torch.get_num_threads()
    return facts


def _versions(module_names: Iterable[str]) -> dict[str, str]:
    versions = {}
    for name in module_names:
        version = _attribute_of(name, "__version__")
        if isinstance(version, str):
            versions[name] = "".join(version)  # torch's is a subclass of str, which the engine could not unpickle.
    return versions


def _attribute_of(module_name: str, attribute: str) -> object:
    """Read a module's attribute without running its `__getattr__`, which may import more."""
    return getattr(sys.modules.get(module_name), "__dict__", {}).get(attribute)


def _check_new_modules(finder: Any) -> None:
    for name in sys.modules.keys() - _checked_modules:
        file = _attribute_of(name, "__file__")
        if isinstance(file, str) and os.path.isabs(file):
            _check_origin(finder, name, file)
            _record_if_in_project(finder.rules, name, file)
        _checked_modules.add(name)


def _check_origin(finder: Any, name: str, file: str) -> None:
    pinned_folders = finder.rules["pins"].get(name)
    breaks_pin = pinned_folders and not _is_inside(file, [*pinned_folders, finder.rules["tree"]])
    is_in_other_checkout = finder.path_on_side(file) != file and os.path.basename(file) != "conftest.py"
    if breaks_pin or is_in_other_checkout:
        raise WrongOrigin(
            f"{name} was imported from {file}, which is not this side's code, so the comparison would be "
            "wrong. Remove the import hook or .pth file that loads it, or name its package with --project."
        )


def _record_if_in_project(rules: dict[str, Any], name: str, file: str) -> None:
    package = name.partition(".")[0]
    if package == "abreast" or file in rules["benchmarks"] or _is_inside(file, rules["benchmarks"]):
        return
    if not _is_inside(file, rules["paths"]) and name not in rules["installed"]:
        return
    # A namespace package has no file, so the first of its modules stands for it.
    if name == package or (package not in _project_modules and not getattr(sys.modules.get(package), "__file__", None)):
        _project_modules[package] = os.path.dirname(file) if file.endswith("__init__.py") else file


def _is_inside(file: str, folders: Iterable[str]) -> bool:
    return file.startswith(tuple(folder + os.sep for folder in folders))
