"""What a project's files say about its packaging."""

import re
import tomllib
from importlib.machinery import all_suffixes
from pathlib import Path
from typing import Any, NamedTuple

from abreast.engine.suite import is_benchmark_folder, is_environment
from abreast.worker.errors import UsageError

MARKERS = ("pyproject.toml", "setup.py", "setup.cfg")
_ASIDE = re.compile(
    r"\..*|docs?|examples?|samples?|third.?party|vendor(ed)?|extern(al)?|tools|scripts|build|node_modules"
)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig")) if path.is_file() else {}
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid UTF-8 TOML: {error}") from None


class Project(NamedTuple):
    folder: Path
    name: str | None
    packaged: bool
    build_requires: list[str]
    dependencies: list[str]
    extras: dict[str, list[str]]
    setup_text: str

    @classmethod
    def read(cls, folder: Path) -> "Project":
        document = read_toml(folder / "pyproject.toml")
        table = document.get("project", {})
        setups = [folder / name for name in MARKERS[1:] if (folder / name).is_file()]
        text = "\n".join(path.read_text(errors="replace") for path in setups)
        named = re.search(r"\bname\s*=\s*[\"']?([\w.-]+)", text)
        builds = "build-system" in document or bool(re.search(r"\bsetup\s*\(", text))
        return cls(
            folder,
            table.get("name") or document.get("tool", {}).get("poetry", {}).get("name") or (named and named[1]),
            builds or ("setuptools" in document.get("tool", {})),
            document.get("build-system", {}).get("requires", ["setuptools"]),
            table.get("dependencies", []),
            table.get("optional-dependencies", {}),
            text,
        )

    @property
    def import_roots(self) -> list[Path]:
        """Where its modules are imported from when it is not built."""
        src = self.folder / "src"
        return [src, self.folder] if src.is_dir() else [self.folder]


def find_project(home: Path, aside: set[Path]) -> Project:
    """The package in `home` or, if there is none, the only one in a folder below it."""
    if (project := Project.read(home)).packaged:
        return project

    def children(folder: Path) -> list[Path]:
        return [
            child
            for child in sorted(folder.iterdir())
            if child.is_dir()
            and not (_ASIDE.fullmatch(child.name) or is_benchmark_folder(child) or child in aside)
            and not (is_environment(child) or (child / ".git").exists() or (child / "__init__.py").exists())
        ]

    level = [home] if home.is_dir() else []
    for _ in range(2):
        level = [child for folder in level for child in children(folder)]
        marked = [folder for folder in level if any((folder / name).exists() for name in MARKERS)]
        found = [package for package in map(Project.read, marked) if package.packaged]
        if len(found) > 1:
            names = ", ".join(str(package.folder.relative_to(home)) for package in found[:8])
            raise UsageError(f"There are several packages here: {names}. Name the one to build with --project.")
        if found:
            return found[0]
    return project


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
