"""Installs what a side needs and its environment lacks into a folder that is laid over the environment.

What the environment already has is used as it is, so a framework of several gigabytes is not installed again.
"""

import copy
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
from abreast.environments.interpreters import Interpreter, installed
from abreast.environments.requirements import Wanted, applying, parse_requirements
from abreast.environments.source import working_tree
from abreast.environments.supervisor import Supervisor

_MAX_DEPTH = 25


def distributions(folder: Path) -> list[Distribution]:
    return list(Distribution.discover(path=[str(folder)]))


def top_level_modules(distribution: Distribution) -> set[str]:
    files = [file for file in distribution.files or [] if file.suffix in (".py", ".so")]
    return {name for file in files if (name := file.parts[0].partition(".")[0]).isidentifier() and name[:2] != "__"}


class Layers:
    """An interpreter, and the folders laid over it, topmost first."""

    def __init__(self, interpreter: Interpreter, cache: Cache, supervisor: Supervisor, cwd: Path) -> None:
        self.interpreter, self._cache, self._supervisor, self._cwd = interpreter, cache, supervisor, cwd
        self.folders: list[Path] = []
        self.chosen: set[str] = set()  # packages whose version the user named

    @property
    def search(self) -> list[Path]:
        return [*self.folders, *self.interpreter.search]

    def find(self, name: str) -> Distribution | None:
        return installed(name, self.search)

    def copy(self) -> Layers:
        other = copy.copy(self)
        other.folders = list(self.folders)
        return other

    def choose(self, wanted: Wanted, announce: Callable[[str], None]) -> None:
        """Add packages that the user named. They outrank the project's own requirements, and its source."""
        self.add(wanted, announce)
        located = [
            found.name
            for folder in self.folders
            for found in distributions(folder)
            if found.read_text("direct_url.json")
        ]
        self.chosen = set(map(canonicalize_name, [need.name for need in wanted.requirements] + located))

    def chosen_modules(self) -> set[str]:
        return {module for name in self.chosen if (found := self.find(name)) for module in top_level_modules(found)}

    def add(self, wanted: Wanted, announce: Callable[[str], None]) -> None:
        needs = self._with_extras(applying(wanted.requirements, self.interpreter, ()))
        # With an index or constraints of its own, a name means the package from there.
        missing = sorted({str(need) for need in needs if need.url or wanted.options or not self.is_met(need)})
        if not missing and not wanted.locations:
            return

        def fill(entry: Path) -> None:
            self.folders.insert(0, entry / "site-packages")
            try:
                self._install(
                    [*missing, *map(self._outside_checkout, wanted.locations)], needs, wanted.options, announce
                )
            finally:
                del self.folders[0]

        places = [*wanted.locations, *wanted.options, *(need.url.removeprefix("file://") for need in needs if need.url)]
        key = digest(
            [self.interpreter.path, self.interpreter.abi, self.interpreter.packages, self.folders],
            [missing, wanted.options, [_stamp(Path(place)) for place in places]],
        )
        self.folders.insert(0, self._cache.entry(f"packages-{key}", fill) / "site-packages")

    def _install(
        self, batch: list[str], needs: list[Requirement], options: Sequence[str], announce: Callable[[str], None]
    ) -> None:
        """Level by level, since a resolver would not count what the environment has as installed."""
        target = self.folders[0]
        direct = {canonicalize_name(need.name) for need in needs}
        for depth in range(_MAX_DEPTH):
            announce(what := f"Installing {redact(' '.join(batch))[:200]}")
            install(self._supervisor, what, self.interpreter.path, target, [*options, *batch], self._cwd)
            present = distributions(target)
            direct |= {canonicalize_name(distribution.name) for distribution in present if not depth}
            implied = [need for distribution in present for need in self._requires(distribution, ())]
            fixed = direct | self.chosen
            every = self._with_extras(needs + [n for n in implied if canonicalize_name(n.name) not in self.chosen])
            unmet = {canonicalize_name(need.name) for need in every if not self.is_met(need)}
            unmet -= {name for name in fixed if self.find(name)}
            if not unmet:
                return
            batch = sorted({str(need) for need in every if canonicalize_name(need.name) in unmet})
        raise BuildError(f"The requirements {', '.join(batch)} conflict. Install them into an environment yourself.")

    def _outside_checkout(self, location: str) -> str:
        """A folder is built where it stands, so build a copy."""
        if not (folder := Path(location)).is_dir():
            return location
        git = Git.around(folder)
        git = git if git and git.ask("ls-files", "--", folder) else None
        top, scratch = git.folder if git else folder, Path(tempfile.mkdtemp(dir=self._supervisor.scratch))
        check_out(working_tree(top, git), scratch / top.name, clean=True)
        return str(scratch / top.name / folder.relative_to(top))

    def _requires(self, distribution: Distribution, extras: Iterable[str]) -> list[Requirement]:
        return applying(parse_requirements(distribution.requires or [], distribution.name), self.interpreter, extras)

    def _with_extras(self, needs: list[Requirement]) -> list[Requirement]:
        found = list(needs)
        for need in found:  # grows as it goes
            if need.extras and (distribution := self.find(need.name)):
                always = self._requires(distribution, ())
                found += [new for new in self._requires(distribution, need.extras) if new not in always + found]
        return found

    def is_met(self, need: Requirement) -> bool:
        distribution = self.find(need.name)
        return distribution is not None and need.specifier.contains(distribution.version, prereleases=True)


def _stamp(path: Path) -> object:
    """Changes with a local file. A folder may change anywhere inside, so it is installed each time."""
    if path.is_dir():
        return secrets.token_hex()
    return [path, path.stat().st_size, path.stat().st_mtime_ns] if path.is_file() else path
