"""Installs what a side needs and its environment lacks into a folder that is laid over the environment.

What the environment already has is used as it is, so a framework of several gigabytes is not installed again.
"""

import contextlib
import copy
import re
import secrets
import shlex
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import Distribution
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from abreast.engine.sides.cache import Cache, digest
from abreast.engine.sides.installer import uv
from abreast.engine.sides.interpreters import Interpreter, installed
from abreast.engine.supervisor import Supervisor
from abreast.worker.errors import BuildError, UsageError

_FLAGS = {"--pre", "--no-index", "--upgrade", "-U"}  # options of `--env` that take no value
_MAX_DEPTH = 25


class Wanted(NamedTuple):
    requirements: Sequence[Requirement] = ()
    locations: Sequence[str] = ()  # wheels, folders and URLs
    options: Sequence[str] = ()  # for the installer


def parse_env(text: str) -> Wanted:
    """`torch==2.12 'numpy<2'`, as it would follow `pip install`."""
    try:
        words = shlex.split(re.sub(r"\s*(,|[<>=!~]=|[<>]|\s@\s)\s*", lambda match: match[1].strip(), text))
    except ValueError as error:
        raise UsageError(f"--env {text!r}: {error}.") from None
    requirements, locations, options = [], [], []
    while words:
        word = words.pop(0)
        if word in ("-r", "--requirement") and words:
            if not (file := Path(words.pop(0))).is_file():
                raise UsageError(f"--env {text!r}: there is no file {file}.")
            words[:0] = [w for line in requirement_lines(file) for w in (line.split() if line[0] == "-" else [line])]
        elif word.startswith("-"):
            options += [word] if word in _FLAGS or "=" in word or not words else [word, words.pop(0)]
        elif re.match(r"[\w+]+://", word):
            locations.append(word)
        elif re.match(r"[.~]|[^@]*/|[^@]*\.(whl|tar\.gz|zip)$", word):
            if not (path := Path(word).expanduser()).exists():
                raise UsageError(f"--env {text!r}: there is no {word}.")
            locations.append(str(path.resolve()))
        else:
            requirements += parse_requirements([word], f"--env {text!r}")
    return Wanted(requirements, locations, options)


def requirement_lines(file: Path) -> list[str]:
    text = file.read_text(encoding="utf-8-sig", errors="replace").replace("\\\n", " ")
    return [line for raw in text.splitlines() if (line := re.sub(r"(^|\s)#.*|\s--hash[= ]\S+", "", raw).strip())]


def listed_requirements(file: Path) -> list[Requirement]:
    """The named packages of a requirements file. Its options and paths are left to the environment."""
    found = []
    for line in requirement_lines(file):
        with contextlib.suppress(InvalidRequirement):
            found.append(Requirement(line))
    return found


def parse_requirements(texts: Iterable[str], where: str) -> list[Requirement]:
    try:
        return [Requirement(text) for text in texts]
    except InvalidRequirement as error:
        raise UsageError(f"{where} holds a requirement that is not valid: {error}") from None


def applying(requirements: Iterable[Requirement], interpreter: Interpreter, extras: Iterable[str]) -> list[Requirement]:
    """Those whose markers hold, without the markers. abreast itself is always at hand."""
    found = []
    settings = [interpreter.markers | {"extra": extra} for extra in ("", *extras)]
    for requirement in requirements:
        if requirement.name != "abreast" and (
            not requirement.marker or any(map(requirement.marker.evaluate, settings))
        ):
            found.append(plain := Requirement(str(requirement)))
            plain.marker = None
    return found


def distributions(folder: Path) -> list[Distribution]:
    return list(Distribution.discover(path=[str(folder)]))


class Layers:
    """An interpreter, and the folders laid over it, topmost first."""

    def __init__(self, interpreter: Interpreter, cache: Cache, supervisor: Supervisor, cwd: Path) -> None:
        self.interpreter, self._cache, self._supervisor, self._cwd = interpreter, cache, supervisor, cwd
        self.folders: list[Path] = []
        self.chosen: set[str] = set()  # packages whose version the user named

    def find(self, name: str) -> Distribution | None:
        return installed(name, [*self.folders, *self.interpreter.search])

    def copy(self) -> "Layers":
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
        files = [file for name in self.chosen if (found := self.find(name)) for file in found.files or []]
        tops = {file.parts[0].partition(".")[0] for file in files if file.suffix in (".py", ".so")}
        return set(filter(str.isidentifier, tops))

    def add(self, wanted: Wanted, announce: Callable[[str], None]) -> None:
        needs = self._with_extras(applying(wanted.requirements, self.interpreter, ()))
        missing = sorted({str(need) for need in needs if need.url or not self._is_met(need)})
        if not missing and not wanted.locations:
            return

        def fill(entry: Path) -> None:
            self.folders.insert(0, entry / "site-packages")
            try:
                self._install([*missing, *wanted.locations], needs, wanted.options, announce)
            finally:
                del self.folders[0]

        places = [*wanted.locations, *(need.url.removeprefix("file://") for need in needs if need.url)]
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
            arguments: list[str | Path] = [
                "pip",
                "install",
                "--no-deps",
                "--python",
                self.interpreter.path,
                "--target",
                target,
            ]
            uv(self._supervisor, what, [*arguments, *options, *batch], self._cwd)
            present = distributions(target)
            direct |= {canonicalize_name(distribution.name) for distribution in present if not depth}
            implied = [need for distribution in present for need in self._requires(distribution, ())]
            fixed = direct | self.chosen
            every = self._with_extras(needs + [n for n in implied if canonicalize_name(n.name) not in self.chosen])
            unmet = {canonicalize_name(need.name) for need in every if not self._is_met(need)}
            unmet -= {name for name in fixed if self.find(name)}
            if not unmet:
                return
            batch = sorted({str(need) for need in every if canonicalize_name(need.name) in unmet})
        raise BuildError(f"The requirements {', '.join(batch)} conflict. Install them into an environment yourself.")

    def _requires(self, distribution: Distribution, extras: Iterable[str]) -> list[Requirement]:
        return applying(parse_requirements(distribution.requires or [], distribution.name), self.interpreter, extras)

    def _with_extras(self, needs: list[Requirement]) -> list[Requirement]:
        found = list(needs)
        for need in found:  # grows as it goes
            if need.extras and (distribution := self.find(need.name)):
                always = self._requires(distribution, ())
                found += [new for new in self._requires(distribution, need.extras) if new not in always + found]
        return found

    def _is_met(self, need: Requirement) -> bool:
        distribution = self.find(need.name)
        return distribution is not None and need.specifier.contains(distribution.version, prereleases=True)


def _stamp(path: Path) -> object:
    """Changes with a local file. A folder may change anywhere inside, so it is installed each time."""
    if path.is_dir():
        return secrets.token_hex()
    return [path, path.stat().st_size, path.stat().st_mtime_ns] if path.is_file() else path


def redact(text: str) -> str:
    """Without the credentials of any URL, since runs are saved and shared."""
    return re.sub(r"(://)[^/\s]+@", r"\1***@", text)
