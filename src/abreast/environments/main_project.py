"""Chooses the package to measure in a repository that may hold several."""

import logging
from collections.abc import Sequence
from pathlib import Path

from abreast.common.errors import UsageError
from abreast.environments.project import Project

logger = logging.getLogger(__name__)

_MAX_NAMES_SHOWN = 8


def choose_main_project(
    home: Path, named: Path | None, subprojects: Sequence[Project], benchmarks: Sequence[Path], build: str | bool
) -> Project:
    """Return the project in the `named` folder, or else the one in `home`, or else the only package below `home`.

    `subprojects` are the packages in the repository's subfolders, nearest first. An old revision may lack `named`.
    """
    if named and named.is_dir():
        return _chosen(Project.read(named), "--project or the asv configuration names it")

    top = Project.read(home)
    if top.is_packaged:
        return _chosen(top, "it can be built")
    if top.name and top.modules_except(benchmarks):
        return _chosen(top, "it has a name and modules of its own")

    candidates = [project for project in subprojects if home in project.folder.parents]
    if not candidates:
        return _chosen(top, "there is no package below it")
    if not isinstance(build, str):  # A build command may build the deeper packages too.
        candidates = _nearest(candidates)
    if len(candidates) == 1:
        return _chosen(candidates[0], "it is the nearest package")
    if build is True:
        names = ", ".join(str(project.folder.relative_to(home)) for project in candidates[:_MAX_NAMES_SHOWN])
        raise UsageError(f"There are several packages here: {names}. Name the one to measure with --project.")
    return _chosen(top, "it holds several packages, and --build or --no-build covers them all")


def _nearest(projects: list[Project]) -> list[Project]:
    depth = min(len(project.folder.parts) for project in projects)
    return [project for project in projects if len(project.folder.parts) == depth]


def _chosen(project: Project, reason: str) -> Project:
    logger.info("The project is %s, because %s.", project.folder, reason)
    return project
