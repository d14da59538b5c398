"""Where a command is at work: the checkout, and the project inside it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from abreast.environments.git import Git
from abreast.environments.interpreters import Interpreter, named_interpreter, project_interpreter
from abreast.environments.project import MARKERS, Project
from abreast.environments.suite import is_benchmark_folder


class Location(NamedTuple):
    root: Path  # the git checkout or, outside git, the same as `home`
    home: Path  # holds the settings and `.abreast/`; ids are relative to it
    git: Git | None

    def interpreter(self, python: str | os.PathLike[str] | None = None) -> Interpreter:
        return named_interpreter(str(python)) if python else project_interpreter([self.home, self.root])


def locate(paths: Sequence[str], prefer_git: bool) -> Location:
    """From the first path. Benchmarks that are kept outside any project belong to the current folder's."""
    here = Path.cwd().resolve()
    start = Path(paths[0]).resolve() if paths else here
    folder = start if start.is_dir() else start.parent
    found = _around(folder)
    if (not found or (prefer_git and not found.git)) and (current := _around(here)):
        found = current if not found or (current.git and not folder.is_relative_to(here)) else found
    if found:
        return found
    home = folder.parent if paths and is_benchmark_folder(folder) else folder
    return Location(home, home, None)


def _around(folder: Path) -> Location | None:
    git = Git.around(folder)
    for home in [folder, *folder.parents]:
        at_top = git is not None and home == git.folder
        # A benchmark folder's own pyproject.toml sets up its tools. It is not the project being measured.
        marked = any((home / name).is_file() for name in MARKERS)
        if at_top or (marked and (not is_benchmark_folder(home) or Project.read(home).packaged)):
            return Location(git.folder if git else home, home, git)
    return None
