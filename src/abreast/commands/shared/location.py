"""Finds the checkout in which a command works, and the project inside it."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from abreast.environments.git import Git
from abreast.environments.interpreters import Interpreter, named_interpreter, project_interpreter
from abreast.environments.project import PROJECT_FILES, Project
from abreast.environments.suite import is_benchmark_folder

logger = logging.getLogger(__name__)


class Location(NamedTuple):
    root: Path  # the git checkout or, outside git, the same as `home`
    project_dir: Path  # holds the settings and `.abreast/`; ids are relative to it
    git: Git | None

    def interpreter(self, python: str | os.PathLike[str] | None = None) -> Interpreter:
        """Return the interpreter that `python` names, or else the project's."""
        return named_interpreter(str(python)) if python else project_interpreter([self.project_dir, self.root])


def locate(paths: Sequence[str], prefer_git: bool) -> Location:
    """Return the project that holds the first path. Benchmarks outside any project belong to the current folder's.

    With `prefer_git`, so do benchmarks that are outside both git and the current folder, if that is in a checkout.
    """
    cwd = Path.cwd().resolve()
    start = Path(paths[0]).resolve() if paths else cwd
    folder = start if start.is_dir() else start.parent
    location = _enclosing_project(folder)
    if location is None:
        location = _enclosing_project(cwd)
    elif prefer_git and not location.git and not folder.is_relative_to(cwd):
        current = _enclosing_project(cwd)
        if current and current.git:
            location = current
    if location:
        logger.info("The project for %s is %s.", start, location.project_dir)
        return location
    home = folder.parent if paths and is_benchmark_folder(folder) else folder
    logger.info("No project or git checkout holds %s, so %s is used as the project.", start, home)
    return Location(home, home, None)


def _enclosing_project(folder: Path) -> Location | None:
    git = Git.containing(folder)
    for home in [folder, *folder.parents]:
        is_git_root = git is not None and home == git.folder
        # A benchmark folder's own pyproject.toml sets up its tools. It is not the project being measured.
        has_project_file = any((home / name).is_file() for name in PROJECT_FILES)
        if is_git_root or (has_project_file and (not is_benchmark_folder(home) or Project.read(home).is_packaged)):
            return Location(git.folder if git else home, home, git)
    return None
