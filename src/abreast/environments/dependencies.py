"""Installs what a side needs and its environment lacks into a folder that is laid over the environment.

What the environment already has is used as it is, so a framework of several gigabytes is not installed again.
"""

import copy
import logging
import secrets
import tempfile
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import Distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from abreast.common.digests import digest
from abreast.common.errors import BuildError
from abreast.common.redaction import redact
from abreast.environments.cache import Cache
from abreast.environments.checkout import check_out
from abreast.environments.git import Git
from abreast.environments.installer import install
from abreast.environments.interpreters import Interpreter, find_distribution
from abreast.environments.requirements import PackageRequest, applicable, parse_requirements
from abreast.environments.source import working_tree
from abreast.environments.supervisor import Supervisor

logger = logging.getLogger(__name__)

_MAX_DEPTH = 25  # Real dependency trees are shallower, so reaching this means that versions keep replacing each other.
_MAX_ANNOUNCED_CHARACTERS = 200


def distributions(folder: Path) -> list[Distribution]:
    return list(Distribution.discover(path=[str(folder)]))


def top_level_modules(distribution: Distribution) -> set[str]:
    names = {file.parts[0].partition(".")[0] for file in distribution.files or [] if file.suffix in (".py", ".so")}
    return {name for name in names if name.isidentifier() and not name.startswith("__")}


class PackageLayers:
    """An interpreter, and the folders of packages that are laid over it."""

    def __init__(
        self, interpreter: Interpreter, cache: Cache, supervisor: Supervisor, cwd: Path, announce: Callable[[str], None]
    ) -> None:
        self.interpreter = interpreter
        self._cache = cache
        self._supervisor = supervisor
        self._cwd = cwd
        self._announce = announce
        self.folders: list[Path] = []  # topmost first
        self.named_packages: set[str] = set()  # those whose version the user chose with `--env`

    @property
    def search_path(self) -> list[Path]:
        return [*self.folders, *self.interpreter.search_path]

    def find(self, name: str) -> Distribution | None:
        return find_distribution(name, self.search_path)

    def is_met(self, requirement: Requirement) -> bool:
        distribution = self.find(requirement.name)
        return distribution is not None and requirement.specifier.contains(distribution.version, prereleases=True)

    def added_distributions(self) -> list[Distribution]:
        """Return the packages in the layers, topmost first."""
        return [distribution for folder in self.folders for distribution in distributions(folder)]

    def copy(self) -> PackageLayers:
        duplicate = copy.copy(self)
        duplicate.folders = list(self.folders)
        return duplicate

    def add_named(self, request: PackageRequest) -> None:
        """Add packages that the user named. They outrank the project's own requirements, and its source."""
        self.add(request, "--env")
        names = [requirement.name for requirement in request.requirements]
        # The name of a package that was given as a wheel, folder or URL is known only once it is installed.
        names += [package.name for package in self.added_distributions() if package.read_text("direct_url.json")]
        self.named_packages = set(map(canonicalize_name, names))

    def named_modules(self) -> set[str]:
        packages = filter(None, map(self.find, self.named_packages))
        return {module for package in packages for module in top_level_modules(package)}

    def add(self, request: PackageRequest, needed_by: str) -> None:
        """Add a layer with the requested packages that are missing, if any are. `needed_by` is for the log."""
        requirements = self._with_extras(applicable(request.requirements, self.interpreter))
        # With an index or constraints of its own, a name means the package from there.
        missing = sorted({str(item) for item in requirements if item.url or request.options or not self.is_met(item)})
        if not missing and not request.locations:
            if requirements:
                logger.info("Adding nothing for %s: the environment has %s.", needed_by, _listed(requirements))
            return

        def fill(entry: Path) -> None:
            self.folders.insert(0, entry / "site-packages")
            try:
                locations = map(self._copy_if_folder, request.locations)
                self._install([*missing, *locations], requirements, request.options)
            finally:
                del self.folders[0]

        urls = [item.url.removeprefix("file://") for item in requirements if item.url]
        stamps = [_change_stamp(Path(text)) for text in [*request.locations, *request.options, *urls]]
        key = digest(
            [self.interpreter.path, self.interpreter.abi, self.interpreter.packages, self.folders],
            [missing, request.options, stamps],
        )
        name = f"packages-{key}"
        how = "from the cache" if self._cache.has(name) else "by installing"
        logger.info("Adding %s for %s, %s.", _listed([*missing, *request.locations]), needed_by, how)
        self.folders.insert(0, self._cache.entry(name, fill) / "site-packages")

    def _install(self, batch: list[str], requirements: list[Requirement], options: Sequence[str]) -> None:
        """Install the batch into the topmost layer, then its missing dependencies, and so on.

        This goes level by level, because a resolver would not count what the environment has as installed.
        """
        target = self.folders[0]
        fixed = self.named_packages | {canonicalize_name(requirement.name) for requirement in requirements}
        for depth in range(_MAX_DEPTH):
            step = f"Installing {redact(' '.join(batch))[:_MAX_ANNOUNCED_CHARACTERS]}"
            self._announce(step)
            install(self._supervisor, step, self.interpreter.path, target, [*options, *batch], self._cwd)
            installed = distributions(target)
            if depth == 0:
                fixed |= {canonicalize_name(distribution.name) for distribution in installed}
            batch = self._next_batch(requirements, installed, fixed)
            if not batch:
                return
            logger.info("Adding %s, which the added packages require.", _listed(batch))
        raise BuildError(f"The requirements {', '.join(batch)} conflict. Install them into an environment yourself.")

    def _next_batch(self, direct: list[Requirement], installed: list[Distribution], fixed: set[str]) -> list[str]:
        """Return every requirement on the packages that are still unmet. A `fixed` package is never replaced."""
        indirect = [
            requirement
            for distribution in installed
            for requirement in self._requirements_of(distribution)
            if canonicalize_name(requirement.name) not in self.named_packages
        ]
        requirements = self._with_extras(direct + indirect)
        unmet: set[str] = {canonicalize_name(item.name) for item in requirements if not self.is_met(item)}
        unmet -= {name for name in fixed if self.find(name)}
        return sorted({str(item) for item in requirements if canonicalize_name(item.name) in unmet})

    def _copy_if_folder(self, location: str) -> str:
        """Return a copy of a folder, because an installer would write build files into the original."""
        folder = Path(location)
        if not folder.is_dir():
            return location
        git = Git.containing(folder)
        if git and not git.try_run("ls-files", "--", folder):
            git = None  # The folder is inside a repository, but not part of it.
        root = git.folder if git else folder
        target = Path(tempfile.mkdtemp(dir=self._supervisor.scratch)) / root.name
        check_out(working_tree(root, git), target, clean=True)
        return str(target / folder.relative_to(root))

    def _requirements_of(self, distribution: Distribution, extras: Iterable[str] = ()) -> list[Requirement]:
        return applicable(parse_requirements(distribution.requires or [], distribution.name), self.interpreter, extras)

    def _with_extras(self, requirements: list[Requirement]) -> list[Requirement]:
        """Return the requirements, followed by those that their extras bring in."""
        expanded = list(requirements)
        for requirement in expanded:  # The list grows, since an extra may require another package's extra.
            if requirement.extras and (distribution := self.find(requirement.name)):
                known = self._requirements_of(distribution) + expanded
                expanded += [new for new in self._requirements_of(distribution, requirement.extras) if new not in known]
        return expanded


def _listed(packages: Iterable[Requirement | str]) -> str:
    return redact(", ".join(map(str, packages)))


def _change_stamp(path: Path) -> object:
    """Return a value that changes when a local file does. A folder may change anywhere, so it is new each time."""
    if path.is_dir():
        return secrets.token_hex()
    if path.is_file():
        return [path, path.stat().st_size, path.stat().st_mtime_ns]
    return path
