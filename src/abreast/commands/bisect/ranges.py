"""What can be bisected: a repository's commits, or a package's published versions."""

import shlex
from collections.abc import Iterator, Sequence
from typing import Protocol

from packaging.version import InvalidVersion, Version

from abreast.commands.shared.session import SuiteSession
from abreast.common.errors import UsageError, suggest
from abreast.environments import source
from abreast.environments.builder import SideRequest, SourceTree
from abreast.environments.interpreters import Interpreter
from abreast.environments.prepare import SidePreparer
from abreast.environments.requirements import parse_env
from abreast.results.facts import short

_MOST_PATHS = 200  # on a command line
_PATCH = ("-U0", "--no-color", "--no-ext-diff", "--output-indicator-new=>", "--output-indicator-old=<")


class RevisionRange(Protocol):
    points: list[str]  # from the good end to the bad

    def request(self, preparer: SidePreparer, point: str) -> SideRequest: ...

    def subject(self, point: str) -> str: ...

    def branches(self, old: str, new: str) -> Iterator[list[str]]:
        """The lines that the step from `old` to `new` merges in."""

    def undoing(self, step: Sequence[str], later: Sequence[str]) -> str | None:
        """The first of the later points that seems to revert the step."""


class Commits:
    def __init__(self, session: SuiteSession, interpreter: Interpreter, good: str, bad: str) -> None:
        if (git := session.location.git) is None:
            raise UsageError(
                f"{session.location.root} is not in a git repository. For published versions, give --package."
            )
        self._git, self._interpreter = git, interpreter
        old, new = git.revision(good).commit, git.revision(bad).commit
        if old == new or not git.is_ancestor(old, new):
            remedy = git.shallow_remedy() or "Give the older first, or their merge base."
            raise UsageError(f"{good} is not an ancestor of {bad}. {remedy}")
        self.points = git.line(old, new)

    def request(self, preparer: SidePreparer, point: str) -> SideRequest:
        return SideRequest(short(point), preparer.copy(source.at_commit(self._git, point)), self._interpreter)

    def subject(self, point: str) -> str:
        return self._git.run("log", "-1", "--no-show-signature", "--format=%s", point, "--").strip()

    def branches(self, old: str, new: str) -> Iterator[list[str]]:
        for parent in self._git.run("rev-parse", f"{new}^@").split():
            if parent != old and (fork := self._git.ask("merge-base", old, parent)):
                yield self._git.line(fork, parent)

    def undoing(self, step: Sequence[str], later: Sequence[str]) -> str | None:
        """It says so, as `git revert` does, or takes the last of the step's lines out again."""
        if not later:
            return None
        git, span = self._git, f"{step[-1]}..{later[-1]}"
        changed = git.records("diff", "--name-only", "--no-renames", step[0], step[-1], "--")
        paths = ["--", *(f":(literal){path}" for path in changed[:_MOST_PATHS])]
        own = git.run("diff", *_PATCH, step[0], step[-1], *paths)
        sign = ">" if _lines(own, ">") else "<"  # it may only have deleted
        left = _lines(own, sign)
        log = git.run("log", "--first-parent", "--no-show-signature", "--format=%x00%H", *_PATCH, span, *paths)
        patches = dict(text.partition("\n")[::2] for text in log.split("\0"))
        says = git.run("rev-list", f"--grep=reverts commit {short(step[-1])}", span, "--").split()
        for point in later:
            taken = left & _lines(patches.get(point, ""), "<" if sign == ">" else ">")
            if point in says or (taken and not (left := left - taken)):
                return point
        return None


def _lines(patch: str, sign: str) -> set[str]:
    return {line[1:].strip() for line in patch.splitlines() if line.startswith(sign)} - {""}


class Versions:
    def __init__(self, session: SuiteSession, interpreter: Interpreter, good: str, bad: str, package: str) -> None:
        """`package` is a name, with any options of the installer after it."""
        wanted = parse_env(package)
        if len(wanted.requirements) != 1 or wanted.locations or not package.startswith(wanted.requirements[0].name):
            raise UsageError("--package takes one name, and then any options such as --index-url URL.")
        self._need, self._options = wanted.requirements[0], wanted.options
        self._code, self._interpreter = SourceTree(session.location.root), interpreter
        try:
            old, new = Version(good), Version(bad)
        except InvalidVersion as error:
            raise UsageError(f"With --package, give two of its versions. {error}") from None
        if old >= new:
            raise UsageError(f"{good} is not older than {bad}. Give the older first.")
        is_early = old.is_prerelease or new.is_prerelease
        with session.open() as preparer:
            listed = preparer.published(interpreter, self._need.name, [*self._options, *["--pre"] * is_early])
        ends = []
        for end in (old, new):  # 2.1 stands for 2.1.0+cpu too
            if not (found := [own for own in listed if end in (own, Version(own.public))]):
                hint = suggest(str(end), map(str, listed))
                raise UsageError(f"The index has no {self._need.name} {end} for this Python. {hint}")
            ends.append(found[-1])
        between = [own for own in listed if ends[0] < own < ends[1] and self._need.specifier.contains(own, True)]
        # An index may hold each version for several kinds of hardware.
        self.points = [str(own) for own in (ends[0], *between, ends[1]) if own.local == ends[1].local or own in ends]

    def request(self, preparer: SidePreparer, point: str) -> SideRequest:
        extras = f"[{','.join(self._need.extras)}]" if self._need.extras else ""
        env = shlex.join([f"{self._need.name}{extras}=={point}", *self._options])
        return SideRequest(f"{self._need.name} {point}", self._code, self._interpreter, env)

    def subject(self, point: str) -> str:
        return f"{self._need.name} {point}"

    def branches(self, old: str, new: str) -> Iterator[list[str]]:
        return iter(())

    def undoing(self, step: Sequence[str], later: Sequence[str]) -> str | None:
        return None
