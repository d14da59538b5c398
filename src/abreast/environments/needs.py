"""Decides which packages to lay over the environment for each side.

Where the sides ask for the same, whichever version the environment has is the user's choice.
"""

import logging
from collections.abc import Sequence
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from abreast.common.errors import BuildError, UsageError
from abreast.environments.builder import EnvironmentBuilder
from abreast.environments.locks import LockedPackage
from abreast.environments.requirements import PackageRequest
from abreast.environments.supervisor import Supervisor

logger = logging.getLogger(__name__)


class SideNeeds:
    def __init__(
        self, builder: EnvironmentBuilder, builders: Sequence[EnvironmentBuilder], root: Path, supervisor: Supervisor
    ) -> None:
        """`builders` are those of all the sides, and `root` is the user's checkout."""
        self._builder = builder
        self._layers = builder.layers
        self._sides = [side for side in builders if side.origin != "installed"]
        self._root = root
        self._supervisor = supervisor
        self._do_locks_differ = len({side.lock and side.lock.path.read_bytes() for side in self._sides}) > 1

    def install(self, suite_requirements: list[Requirement], with_packages: list[Requirement]) -> None:
        """Add what the side lacks to its layers."""
        builder = self._builder
        by_side = [side.declared_requirements + side.listed_requirements for side in self._sides]
        own = builder.declared_requirements + builder.listed_requirements
        requirements = [
            *self._logged(_differing(own, by_side), "the sides' requirements differ"),
            *self._logged(self._absent(builder.declared_requirements), "the project requires it"),
            *self._logged(self._absent(suite_requirements), "the suite requires it"),
            *self._logged(with_packages, "--with names it"),
        ]
        # A group's package that the environment has must fit only if the sides disagree about its version.
        groups_by_side = [side.group_requirements for side in self._sides]
        present = [item for item in builder.group_requirements if self._layers.find(item.name)]
        requirements += self._logged(_differing(present, groups_by_side), "the sides' dependency groups differ")
        optional = self._logged(self._absent(builder.group_requirements), "a dependency group lists it")

        lock = builder.lock
        is_lock_needed = self._do_locks_differ or requirements or optional or (lock and lock.lists_only_requirements)
        locked = self._read_lock() if is_lock_needed else []
        if self._do_locks_differ:
            installed = [Requirement(package.name) for package in locked if self._layers.find(package.name)]
            requirements += installed
        elif locked:
            locked = [package for package in locked if not self._layers.find(package.name)]
        if lock and lock.lists_only_requirements:
            absent = self._absent([Requirement(package.name) for package in locked])
            (requirements if self._do_locks_differ else optional).extend(absent)

        if optional:
            try:
                self._add([*requirements, *optional], locked, with_packages)
                return
            except (BuildError, UsageError) as error:  # A benchmark that needs one of them will fail by itself.
                logger.info("%s goes without its dependency groups. %s", builder.request.label, error)
        self._add(requirements, locked, with_packages)

    def _read_lock(self) -> list[LockedPackage]:
        builder = self._builder
        if not builder.lock:
            return []
        try:
            packages = builder.lock.read(builder.request.interpreter, builder.extras, self._root, self._supervisor)
        except (BuildError, UsageError) as error:
            if self._do_locks_differ:
                raise type(error)(f"The lock file of {builder.request.label} cannot be applied. {error}") from None
            logger.info("The lock file is not used, and is the same on all sides. %s", error)
            return []
        if self._do_locks_differ:
            logger.info(
                "%s gets the versions in %s, because the locks differ.", builder.request.label, builder.lock.path
            )
        provided = {"abreast", *builder.project_packages, *self._layers.named_packages}
        return [package for package in packages if package.name not in provided]

    def _add(self, requirements: list[Requirement], locked: list[LockedPackage], chosen: list[Requirement]) -> None:
        """Add one layer. The requirements in `chosen` are the user's own."""
        builder, layers = self._builder, self._layers
        requirements = [item for item in requirements if canonicalize_name(item.name) not in layers.named_packages]
        # As with `uv run`, a requirement outranks a lock that is out of date.
        outranking = [*requirements, *builder.declared_requirements]
        pins = {package.name: self._pin(package) for package in locked if _is_allowed(package, outranking)}
        private = builder.private_packages - layers.named_packages - pins.keys()
        private -= {canonicalize_name(item.name) for item in chosen}
        for requirement in requirements:
            if canonicalize_name(requirement.name) in private and not layers.is_met(requirement):
                raise UsageError(
                    f"{builder.request.label} needs {requirement} from [tool.uv.sources], and the index may hold a "
                    "stranger's package of that name. Install it into the environment first."
                )
        requirements = [_pinned(item, pins.get(canonicalize_name(item.name))) for item in requirements]
        excluded = builder.project_packages | {name for name in private if not layers.find(name)}
        excluded -= {canonicalize_name(item.name) for item in requirements}
        # uv reads the project's own constraints and overrides, which belong to this side's lock.
        cwd = builder.lock.path.parent if builder.lock and self._do_locks_differ else None
        layers.add(PackageRequest(requirements), builder.request.label, list(pins.values()), excluded, cwd)

    def _pin(self, package: LockedPackage) -> Requirement:
        """Return a requirement for the locked file, or for its version if that is installed or there is no file."""
        by_version = Requirement(f"{package.name}=={package.version}" if package.version else package.name)
        if not package.url or (package.version and self._layers.is_met(by_version)):
            return by_version
        return Requirement(f"{package.name} @ {package.url}")

    def _absent(self, requirements: list[Requirement]) -> list[Requirement]:
        # A package may be installed without the extra that is asked for.
        return [item for item in requirements if item.extras or not self._layers.find(item.name)]

    def _logged(self, requirements: list[Requirement], reason: str) -> list[Requirement]:
        for requirement in requirements:
            logger.info("%s needs %s, because %s.", self._builder.request.label, requirement, reason)
        return requirements


def _pinned(requirement: Requirement, pin: Requirement | None) -> Requirement:
    """Return the pin, if there is one, with the requirement's extras."""
    if pin is None:
        return requirement
    pinned = Requirement(str(pin))
    pinned.extras = requirement.extras
    return pinned


def _differing(requirements: list[Requirement], by_side: list[list[Requirement]]) -> list[Requirement]:
    return [item for item in requirements if not all(item in others for others in by_side)]


def _is_locked_commit(package: LockedPackage, url: str) -> bool:
    """Return whether the URL names a branch or a tag of a repository, for which the lock has a commit."""
    return url.startswith("git+") and not package.version


def _is_allowed(package: LockedPackage, requirements: list[Requirement]) -> bool:
    """Return whether no requirement asks for another version or another file than the locked one."""
    for requirement in requirements:
        if canonicalize_name(requirement.name) != package.name:
            continue
        if requirement.url and not _is_locked_commit(package, requirement.url):
            return False
        if package.version and not requirement.specifier.contains(package.version, prereleases=True):
            return False
    return True
