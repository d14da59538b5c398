"""Installs what a side needs and its environment lacks into a folder that is laid over the environment.

What the environment already has is used as it is, so a framework of several gigabytes is not installed again.
"""

import copy
import logging
import secrets
import tempfile
from collections.abc import Callable, Collection, Iterable, Sequence
from importlib.metadata import Distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from abreast.common.digests import digest
from abreast.common.redaction import redact
from abreast.environments.cache import Cache
from abreast.environments.checkout import check_out
from abreast.environments.git import Git
from abreast.environments.interpreters import Interpreter, find_distribution
from abreast.environments.requirements import PackageRequest, applicable
from abreast.environments.resolver import ResolverLimits, resolve_and_install, write_placeholders
from abreast.environments.source import working_tree
from abreast.environments.supervisor import Supervisor

logger = logging.getLogger(__name__)

_UPGRADE_FLAGS = ("--upgrade", "-U")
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

    def add(
        self,
        request: PackageRequest,
        needed_by: str,
        pins: Sequence[Requirement] = (),
        excluded: Collection[str] = (),
        cwd: Path | None = None,
    ) -> None:
        """Add a layer with the requested packages and their dependencies, as far as they are missing.

        `needed_by` is for the log. A dependency gets the version in `pins`, and is left out if it is `excluded`.
        """
        requirements = applicable(request.requirements, self.interpreter)
        # With an index or constraints of its own, a name means the package from there.
        fetched_anew = {canonicalize_name(item.name) for item in requirements if item.url or request.options}
        missing = [
            item
            for item in requirements
            if item.extras or canonicalize_name(item.name) in fetched_anew or not self.is_met(item)
        ]
        if not missing and not request.locations:
            if requirements:
                logger.info("Adding nothing for %s: the environment has %s.", needed_by, _listed(requirements))
            return

        named = filter(None, map(self.find, sorted(self.named_packages)))
        limits = ResolverLimits(
            constraints=sorted(map(str, pins)),
            overrides=[f"{package.name}=={package.version}" for package in named],
            excludes=sorted({"abreast", *excluded} - {""}),
        )
        wanted = sorted(set(map(str, requirements)))
        # These flags would make uv replace the dependencies too.
        options = [option for option in request.options if option not in _UPGRADE_FLAGS]
        shown = _listed(sorted({item.name if item in pins else str(item) for item in missing} | {*request.locations}))

        def fill(entry: Path) -> None:
            step = f"Installing {shown[:_MAX_ANNOUNCED_CHARACTERS]}"
            self._announce(step)
            target = entry / "site-packages"
            write_placeholders(target, Distribution.discover(path=list(map(str, self.search_path))), fetched_anew)
            arguments = [*options, *wanted, *map(self._copy_if_folder, request.locations)]
            python = self.interpreter.path
            resolve_and_install(self._supervisor, step, python, target, arguments, limits, cwd or self._cwd)
            installed = sorted(f"{package.name}=={package.version}" for package in distributions(target))
            logger.info("Installed %s.", _listed(installed) or "nothing")

        urls = [item.url.removeprefix("file://") for item in requirements if item.url]
        stamps = [_change_stamp(Path(text)) for text in [*request.locations, *request.options, *urls]]
        key = digest(
            [self.interpreter.path, self.interpreter.abi, self.interpreter.packages, self.folders],
            [wanted, request.options, stamps, limits],
        )
        name = f"packages-{key}"
        how = "from the cache" if self._cache.has(name) else "by installing"
        logger.info("Adding %s for %s, %s.", shown, needed_by, how)
        folder = self._cache.entry(name, fill) / "site-packages"
        if distributions(folder):
            self.folders.insert(0, folder)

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


def _listed(packages: Iterable[Requirement | str]) -> str:
    return redact(", ".join(map(str, packages)))


def _change_stamp(path: Path) -> object:
    """Return a value that changes when a local file does. A folder may change anywhere, so it is new each time."""
    if path.is_dir():
        return secrets.token_hex()
    if path.is_file():
        return [path, path.stat().st_size, path.stat().st_mtime_ns]
    return path
