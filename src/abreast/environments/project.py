"""What a project's files say about its packaging."""

import ast
import contextlib
import os
import re
import tomllib
from collections.abc import Iterable
from importlib.machinery import all_suffixes
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from packaging.utils import canonicalize_name

from abreast.common.errors import UsageError
from abreast.environments.suite import is_benchmark_folder, is_environment

MARKERS = ("pyproject.toml", "setup.py", "setup.cfg")
_ASIDE = re.compile(r"\..*|docs?|examples?|samples?|third.?party|vendor(ed)?|extern(al)?|scripts|build|node_modules")
_DEPTH = 3  # of the folders that are searched for packages


class _Metadata(msgspec.Struct, rename="kebab"):
    name: str | None = None
    dependencies: list[str] = []
    optional_dependencies: dict[str, list[str]] = {}


class _BuildSystem(msgspec.Struct):
    requires: list[str] = msgspec.field(default_factory=lambda: ["setuptools"])


class Pyproject(msgspec.Struct, rename="kebab"):
    project: _Metadata | None = None
    build_system: _BuildSystem | None = None
    tool: dict[str, dict[str, Any]] = {}


def read_pyproject(folder: Path) -> Pyproject:
    path = folder / "pyproject.toml"
    try:
        return msgspec.convert(tomllib.loads(path.read_text("utf-8-sig")) if path.is_file() else {}, Pyproject)
    except msgspec.ValidationError as error:
        raise UsageError(f"{path} is not valid: {error}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid UTF-8 TOML: {error}") from None


class Project(NamedTuple):
    folder: Path
    name: str | None  # canonical; None if only a build could tell
    packaged: bool
    build_requires: list[str]
    dependencies: list[str]
    extras: dict[str, list[str]]
    setup_text: str
    private: set[str]  # dependencies that it takes from somewhere other than the index

    @classmethod
    def read(cls, folder: Path) -> Project:
        document = read_pyproject(folder)
        metadata, poetry, uv = document.project or _Metadata(), *(document.tool.get(t, {}) for t in ("poetry", "uv"))
        script, config = (
            p.read_text(errors="replace") if (p := folder / name).is_file() else "" for name in MARKERS[1:]
        )
        configured = re.search(r"^name\s*[=:]\s*([\w.-]+)", config, re.MULTILINE)
        name = metadata.name or poetry.get("name") or (configured and configured[1]) or _name_in_setup(script)
        builds = document.build_system or "setuptools" in document.tool or re.search(r"\bsetup\s*\(", script)
        return cls(
            folder,
            canonicalize_name(str(name)) if name else None,
            bool(builds) and poetry.get("package-mode") is not False and uv.get("package") is not False,
            (document.build_system or _BuildSystem()).requires,
            metadata.dependencies,
            metadata.optional_dependencies,
            script + config,
            set(map(canonicalize_name, uv.get("sources", {}))),
        )

    @property
    def import_roots(self) -> list[Path]:
        """Where its modules are imported from when it is not built."""
        src = self.folder / "src"
        return [src, self.folder] if src.is_dir() else [self.folder]

    @property
    def modules(self) -> set[str]:
        return {name for folder in self.import_roots for name in module_names(folder, False)} - {"setup"}


def _name_in_setup(script: str) -> str | None:
    with contextlib.suppress(SyntaxError, ValueError):
        for call in ast.walk(ast.parse(script)):
            if isinstance(call, ast.Call) and ast.unparse(call.func).rpartition(".")[2] == "setup":
                given = [word.value for word in call.keywords if word.arg == "name"]
                return next((str(value.value) for value in given if isinstance(value, ast.Constant)), None)
    return None


def packages_below(top: Path, aside: Iterable[Path]) -> list[Project]:
    """The packages in a repository's subfolders, nearest first."""
    skipped, level, found = set(aside), [top] if top.is_dir() else [], []
    for _ in range(_DEPTH):
        level = [child for folder in level for child in _subfolders(folder) if _may_hold_package(child)]
        level = [folder for folder in level if folder not in skipped]
        for folder in level:
            if any((folder / name).exists() for name in MARKERS):
                with contextlib.suppress(UsageError):  # a template, say
                    found.append(Project.read(folder))
    return [project for project in found if project.packaged]


def _subfolders(folder: Path) -> list[Path]:
    return sorted(Path(entry) for entry in os.scandir(folder) if entry.is_dir(follow_symlinks=False))


def _may_hold_package(folder: Path) -> bool:
    if _ASIDE.fullmatch(folder.name) or is_benchmark_folder(folder):
        return False
    return not (is_environment(folder) or (folder / ".git").exists() or (folder / "__init__.py").exists())


def module_names(folder: Path, built: bool) -> set[str]:
    """The top-level modules in a folder. In source, a folder without `__init__.py` may be anything."""
    names = set()
    for path in folder.iterdir() if folder.is_dir() else ():
        if path.is_dir():
            if (path / "__init__.py").exists() or (built and path.name not in ("bin", "__pycache__")):
                names.add(path.name)
        elif path.name.endswith(tuple(all_suffixes())):
            names.add(path.name.partition(".")[0])
    return {name for name in names if name.isidentifier() and not name.startswith("__") and name != "conftest"}
