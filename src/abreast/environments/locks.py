"""Reads the packages that a side's `uv.lock` or `pylock.toml` pins."""

import dataclasses
import json
import logging
import re
import shutil
import tempfile
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, cast

from packaging import pylock, tags
from packaging.markers import Environment, default_environment

from abreast.common.errors import BuildError, UsageError
from abreast.environments.installer import run_uv
from abreast.environments.interpreters import Interpreter
from abreast.environments.supervisor import Supervisor

logger = logging.getLogger(__name__)

_LOCK_NAMES = ("uv.lock", "pylock.toml")
_LOCAL_SOURCE = re.compile(r'(\bsource = \{ (?:registry|path) = )"([^":]+)"')  # in uv.lock; a URL has a colon


class LockedPackage(NamedTuple):
    name: str
    version: str | None  # None if its source, such as a commit, says more than a version would
    url: str | None  # None if the lock has no file for this platform


class LockFile(NamedTuple):
    tree: Path  # the side's source
    path: Path

    @classmethod
    def nearest(cls, folder: Path, tree: Path) -> LockFile | None:
        """Return the lock file of the project in `folder`, or of the workspace around it."""
        folders = [parent for parent in [folder, *folder.parents] if parent.is_relative_to(tree)]
        files = (parent / name for parent in folders for name in _LOCK_NAMES)
        return next((cls(tree, file) for file in files if file.is_file()), None)

    @property
    def lists_only_requirements(self) -> bool:
        """Whether all of its packages are meant to be installed. `uv.lock` also covers every extra and group."""
        return self.path.name == "pylock.toml"

    def read(
        self, interpreter: Interpreter, extras: Sequence[str], checkout: Path, supervisor: Supervisor
    ) -> list[LockedPackage]:
        """Return the packages for this interpreter, without those in local folders. `checkout` is the user's."""
        file = self.path if self.lists_only_requirements else self._export(interpreter, extras, checkout, supervisor)
        environment = cast(Environment, {**default_environment(), **interpreter.markers})
        wheel_tags = _wheel_tags(interpreter)
        try:
            lock = pylock.Pylock.from_dict(tomllib.loads(file.read_text("utf-8-sig")))
        except (ValueError, pylock.PylockValidationError) as error:
            raise UsageError(f"{self.path.name} is not a valid lock file: {error}") from None
        lock_extras = [extra for extra in lock.extras or () if extra in extras]
        packages = []
        for package in lock.packages:
            # They are selected one by one, because one that this side never needs may lack a wheel.
            single = dataclasses.replace(lock, packages=[package], requires_python=None, environments=None)
            version = None if package.vcs or package.archive else str(package.version or "") or None
            try:
                for _, source in single.select(environment=environment, tags=wheel_tags, extras=lock_extras):
                    if not isinstance(source, pylock.PackageDirectory):
                        packages.append(LockedPackage(package.name, version, self._url(source, checkout)))
            except pylock.PylockSelectError:
                packages.append(LockedPackage(package.name, version, None))
        return packages

    def _export(self, interpreter: Interpreter, extras: Sequence[str], checkout: Path, supervisor: Supervisor) -> Path:
        """Have uv write its lock in the standard format, and return that file."""

        def with_absolute_path(source: re.Match[str]) -> str:
            return source[1] + json.dumps(str(self._local_file(source[2], checkout)), ensure_ascii=False)

        # uv reads local wheels, which may be in no commit, so it gets a copy of the lock that says where they are.
        folder = Path(tempfile.mkdtemp(dir=supervisor.scratch))
        text = self.path.read_text("utf-8-sig", errors="replace")
        (folder / self.path.name).write_text(_LOCAL_SOURCE.sub(with_absolute_path, text), "utf-8")
        if (pyproject := self.path.with_name("pyproject.toml")).is_file():
            shutil.copy(pyproject, folder)
        file = folder / "pylock.toml"
        arguments: list[str | Path] = ["export", "--frozen", "--quiet", "--format=pylock.toml", "--output-file", file]
        arguments += ["--no-emit-workspace", "--python", interpreter.path]
        step = f"Reading {self.path.name}"
        try:
            everything = ["--all-packages", "--all-extras", "--all-groups"]
            run_uv(supervisor, step, [*arguments, *everything], folder)
        except BuildError:
            logger.info("Reading only the chosen extras from %s, because uv cannot export all at once.", self.path)
            run_uv(supervisor, step, [*arguments, *(f"--extra={extra}" for extra in extras)], folder)
        return file

    def _url(
        self,
        source: pylock.PackageVcs | pylock.PackageArchive | pylock.PackageWheel | pylock.PackageSdist,
        checkout: Path,
    ) -> str:
        url = source.url or self._local_file(source.path or "", checkout).as_uri()
        details = []
        if isinstance(source, pylock.PackageVcs):
            url = f"{source.type}+{url}@{source.commit_id}"
        elif sha256 := source.hashes.get("sha256"):
            details.append(f"sha256={sha256}")
        if subdirectory := getattr(source, "subdirectory", None):
            details.append(f"subdirectory={subdirectory}")
        return f"{url}#{'&'.join(details)}" if details else url

    def _local_file(self, path: str, checkout: Path) -> Path:
        """Return the file that the lock names, as seen from the user's checkout if the side's source lacks it."""
        file = self.path.parent / path
        return (file if file.exists() else checkout / self.path.parent.relative_to(self.tree) / path).resolve()


def _wheel_tags(interpreter: Interpreter) -> list[tags.Tag]:
    """Return the tags of the wheels that the interpreter can use, the best first."""
    version = tuple(map(int, interpreter.version.split(".")[:2]))
    if match := re.search(r"cpython-(\d+t?)", interpreter.abi):
        return [*tags.cpython_tags(version, [f"cp{match[1]}"]), *tags.compatible_tags(version)]
    return list(tags.compatible_tags(version))
