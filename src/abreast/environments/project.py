"""What a project's files say about its packaging."""

import ast
import contextlib
import os
import re
import tomllib
from collections.abc import Collection, Iterable
from importlib.machinery import all_suffixes
from importlib.metadata import Distribution
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from packaging.dependency_groups import resolve_dependency_groups
from packaging.utils import canonicalize_name

from abreast.common.errors import UsageError
from abreast.environments.suite import is_benchmark_folder, is_environment

PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
_NOT_SEARCHED = re.compile(
    r"\..*|docs?|examples?|samples?|third.?party|vendor(ed)?|extern(al)?|scripts|build|node_modules"
)
_BENCHMARK_GROUP = re.compile(r"(.*[_-])?(bench\w*|perf|performance|codspeed|asv|tests?|testing)")
# The keys under which build tools are told the folder of the Python source.
_SOURCE_FOLDER_KEYS = [
    ("maturin", "python-source"),
    ("setuptools", "package-dir", ""),
    ("setuptools", "packages", "find", "where"),
    ("hatch", "build", "targets", "wheel", "sources"),
    ("pdm", "build", "package-dir"),
    ("uv", "build-backend", "module-root"),
]
_SEARCH_DEPTH = 3  # It reaches a layout such as `libs/partners/openai/`.


class _Metadata(msgspec.Struct, rename="kebab"):
    name: str | None = None
    version: str | None = None
    dependencies: list[str] = []
    optional_dependencies: dict[str, list[str]] = {}


class _BuildSystem(msgspec.Struct):
    requires: list[str] = msgspec.field(default_factory=lambda: ["setuptools"])


class Pyproject(msgspec.Struct, rename="kebab"):
    project: _Metadata | None = None
    build_system: _BuildSystem | None = None
    dependency_groups: dict[str, list[Any]] = {}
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
    is_packaged: bool  # whether a wheel can be built from it
    build_requires: list[str]
    dependencies: list[str]
    extras: dict[str, list[str]]
    setup_text: str  # of setup.py and setup.cfg
    private_packages: set[str]  # the dependencies that it takes from somewhere other than the index
    version: str | None  # None if only a build could tell
    source_folders: list[str]  # as its build tool is told them

    @classmethod
    def read(cls, folder: Path) -> Project:
        pyproject = read_pyproject(folder)
        metadata = pyproject.project or _Metadata()
        poetry = pyproject.tool.get("poetry", {})
        uv = pyproject.tool.get("uv", {})
        setup_py = _read_if_present(folder / "setup.py")
        setup_cfg = _read_if_present(folder / "setup.cfg")

        name = metadata.name or poetry.get("name") or _name_in_setup_cfg(setup_cfg) or _name_in_setup_py(setup_py)
        has_build = pyproject.build_system or "setuptools" in pyproject.tool or re.search(r"\bsetup\s*\(", setup_py)
        opts_out = poetry.get("package-mode") is False or uv.get("package") is False
        return cls(
            folder=folder,
            name=canonicalize_name(str(name)) if name else None,
            is_packaged=bool(has_build) and not opts_out,
            build_requires=(pyproject.build_system or _BuildSystem()).requires,
            dependencies=metadata.dependencies,
            extras=metadata.optional_dependencies,
            setup_text=setup_py + setup_cfg,
            private_packages=set(map(canonicalize_name, uv.get("sources", {}))),
            version=metadata.version,
            source_folders=_declared_source_folders(pyproject.tool),
        )

    @property
    def import_roots(self) -> list[Path]:
        """The folders that its modules are imported from when it is not built."""
        folders = [self.folder / name for name in [*self.source_folders, "src"]]
        # Any other build tool is covered if the package has the project's name, as in `python/lib/`.
        module = (self.name or "").replace("-", "_")
        if module and self.folder.is_dir() and not any(self.folder.glob(module)):
            holders = [folder for folder in _subfolders(self.folder) if (folder / module / "__init__.py").exists()]
            folders += filter(_may_hold_project, holders)
        inside = [folder for folder in folders if folder.is_dir() and ".." not in folder.parts]
        return list(dict.fromkeys([*(folder for folder in inside if folder.is_relative_to(self.folder)), self.folder]))

    def is_installed_as(self, distribution: Distribution) -> bool:
        """Return whether the distribution has this version and these Python files. Versions are often not raised."""
        if self.version not in (None, distribution.version):
            return False
        roots = self.import_roots
        pairs = [
            (Path(file.locate()), root / file)
            for file in distribution.files or []
            for root in roots
            if file.suffix == ".py" and (root / file).is_file()
        ]
        if not pairs:
            return self.version is not None
        return all(installed.read_bytes() == source.read_bytes() for installed, source in pairs)

    def modules_except(self, benchmarks: Iterable[Path]) -> set[str]:
        """Return the top-level modules of its source, without setup.py and the benchmark code."""
        names = {name for folder in self.import_roots for name in module_names(folder, is_built=False)}
        return names - {"setup", *(path.stem for path in benchmarks)}


def benchmark_groups(folder: Path) -> list[str]:
    """Return the requirements of the dependency groups that uv installs by default, or that benchmarks may need."""
    pyproject = read_pyproject(folder)
    groups = pyproject.dependency_groups
    defaults = pyproject.tool.get("uv", {}).get("default-groups", ["dev"])
    names = [name for name in groups if defaults == "all" or name in defaults or _BENCHMARK_GROUP.fullmatch(name)]
    try:
        return list(resolve_dependency_groups(groups, *names))
    except ExceptionGroup as errors:
        message = errors.exceptions[0]
        raise UsageError(f"{folder / 'pyproject.toml'} has a dependency group that is not valid: {message}") from None


def _declared_source_folders(tools: dict[str, dict[str, Any]]) -> list[str]:
    folders = []
    for keys in _SOURCE_FOLDER_KEYS:
        value: object = tools
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        folders += [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)]
    return folders


def _read_if_present(file: Path) -> str:
    return file.read_text(errors="replace") if file.is_file() else ""


def _name_in_setup_cfg(text: str) -> str | None:
    match = re.search(r"^name\s*[=:]\s*([\w.-]+)", text, re.MULTILINE)
    return match[1] if match else None


def _name_in_setup_py(text: str) -> str | None:
    """Return the name in `setup(name="...")`, if it is a literal."""
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] == "setup":
                name = next((keyword.value for keyword in node.keywords if keyword.arg == "name"), None)
                return str(name.value) if isinstance(name, ast.Constant) else None
    return None


def find_subprojects(root: Path, excluded: Collection[Path]) -> list[Project]:
    """Return the packages in a repository's subfolders, nearest first."""
    projects = []
    level = [root] if root.is_dir() else []
    for _ in range(_SEARCH_DEPTH):
        children = [child for folder in level for child in _subfolders(folder)]
        level = [child for child in children if child not in excluded and _may_hold_project(child)]
        for folder in level:
            if any((folder / name).exists() for name in PROJECT_FILES):
                with contextlib.suppress(UsageError):  # An invalid pyproject.toml may be a template.
                    projects.append(Project.read(folder))
    return [project for project in projects if project.is_packaged]


def _subfolders(folder: Path) -> list[Path]:
    return sorted(Path(entry) for entry in os.scandir(folder) if entry.is_dir(follow_symlinks=False))


def _may_hold_project(folder: Path) -> bool:
    if _NOT_SEARCHED.fullmatch(folder.name) or is_benchmark_folder(folder):
        return False
    return not (is_environment(folder) or (folder / ".git").exists() or (folder / "__init__.py").exists())


def module_names(folder: Path, *, is_built: bool) -> set[str]:
    """Return the top-level modules in a folder.

    A subfolder without `__init__.py` counts only in a build, because in source it may hold anything.
    """
    if not folder.is_dir():
        return set()
    names = set()
    for path in folder.iterdir():
        if path.is_dir():
            if (path / "__init__.py").exists() or (is_built and path.name not in ("bin", "__pycache__")):
                names.add(path.name)
        elif path.name.endswith(tuple(all_suffixes())):
            names.add(path.name.partition(".")[0])
    return {name for name in names if name.isidentifier() and not name.startswith("__") and name != "conftest"}
