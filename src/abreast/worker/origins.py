"""Reads back what this process has really imported."""

import os
import sys
from typing import Any

from abreast.common.errors import AbreastError
from abreast.common.libraries import side_finder

_FRAMEWORKS = ("numpy", "torch", "jax")
_inspected: set[str] = set()
_modules: dict[str, str] = {}


class WrongOrigin(AbreastError):
    """A module came from another side's code."""


def without_own_folders(name: str) -> str:
    """A case that is named after one of the project's files must have the same name on every side."""
    for folder in (
        sorted(finder.rules["paths"], key=len, reverse=True) if os.sep in name and (finder := side_finder()) else ()
    ):
        name = name.replace(folder + os.sep, "")
    return name


def facts() -> dict[str, Any]:
    """Where the side's own modules came from, and the frameworks' versions. Refuses a module from elsewhere."""
    finder = side_finder()
    for name in (sys.modules.keys() - _inspected) if finder else ():
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        if isinstance(file, str) and os.path.isabs(file):
            _inspect(finder, name, file)
        _inspected.add(name)
    loaded = {name: sys.modules[name] for name in (*_FRAMEWORKS, *_modules) if name in sys.modules}
    versions = {name: vars(module).get("__version__") for name, module in loaded.items()}
    found: dict[str, Any] = {
        "modules": dict(_modules),
        "versions": {name: "".join(text) for name, text in versions.items() if isinstance(text, str)},
    }
    if torch := sys.modules.get("torch"):
        found["torch_threads"] = torch.get_num_threads()
    return found


def _inspect(finder: Any, name: str, file: str) -> None:
    rules = finder.rules
    pinned = rules["pins"].get(name)
    elsewhere = pinned and not file.startswith(tuple(folder + os.sep for folder in [*pinned, rules["tree"]]))
    if elsewhere or (finder.own(file) != file and os.path.basename(file) != "conftest.py"):
        raise WrongOrigin(
            f"{name} was imported from {file}, which is not this side's code, so the comparison would be "
            "wrong. Remove the import hook or .pth file that loads it, or name its package with --project."
        )
    ours = file.startswith(tuple(folder + os.sep for folder in rules["paths"])) or name in rules["installed"]
    top = name.partition(".")[0]
    is_outermost = name == top or (top not in _modules and not getattr(sys.modules.get(top), "__file__", None))
    if ours and is_outermost and top != "abreast" and not file.startswith(tuple(rules["benchmarks"])):
        _modules[top] = os.path.dirname(file) if file.endswith("__init__.py") else file
