"""What can be bisected: a repository's commits, or a package's published versions."""

import shlex
from collections.abc import Iterator, Sequence
from typing import Protocol

from packaging.version import InvalidVersion, Version

from abreast.commands.shared.session import SuiteSession
from abreast.common.errors import UsageError, suggest
from abreast.environments.builder import SideRequest, SourceTree
from abreast.environments.interpreters import Interpreter
from abreast.environments.prepare import SidePreparer
from abreast.environments.requirements import parse_env
from abreast.environments.source import at_commit
from abreast.results.facts import short_revision

_MAX_PATHS = 200  # More could exceed the system's limit on the length of a command line.
# With these marks in place of + and -, a patch's lines cannot be confused with its +++ and --- headers.
_ADDED = ">"
_REMOVED = "<"
_PATCH_OPTIONS = (
    "-U0",
    "--no-color",
    "--no-ext-diff",
    f"--output-indicator-new={_ADDED}",
    f"--output-indicator-old={_REMOVED}",
)


class RevisionRange(Protocol):
    revisions: list[str]  # from the good end to the bad end

    def side_request(self, preparer: SidePreparer, revision: str) -> SideRequest: ...

    def subject(self, revision: str) -> str:
        """Return the line that describes a revision in the report."""

    def merged_branches(self, old: str, new: str) -> Iterator[list[str]]:
        """Yield the commits of each branch that the step from `old` to `new` merges, starting at its fork point."""

    def find_revert(self, step: Sequence[str], later: Sequence[str]) -> str | None:
        """Return the first of the later revisions that seems to revert the step."""


class CommitRange:
    def __init__(self, session: SuiteSession, interpreter: Interpreter, good: str, bad: str) -> None:
        root, _, git = session.location
        if git is None:
            raise UsageError(f"{root} is not in a git repository. For published versions, give --package.")
        self._git = git
        self._interpreter = interpreter
        old, new = git.revision(good).commit, git.revision(bad).commit
        if old == new or not git.is_ancestor(old, new):
            remedy = git.shallow_remedy() or "Give the older first, or their merge base."
            raise UsageError(f"{good} is not an ancestor of {bad}. {remedy}")
        self.revisions = git.commits_between(old, new)

    def side_request(self, preparer: SidePreparer, revision: str) -> SideRequest:
        return SideRequest(
            short_revision(revision), preparer.check_out(at_commit(self._git, revision)), self._interpreter
        )

    def subject(self, revision: str) -> str:
        return self._git.run("log", "-1", "--no-show-signature", "--format=%s", revision, "--").strip()

    def merged_branches(self, old: str, new: str) -> Iterator[list[str]]:
        for parent in self._git.run("rev-parse", f"{new}^@").split():
            if parent != old and (fork := self._git.try_run("merge-base", old, parent)):
                yield self._git.commits_between(fork, parent)

    def find_revert(self, step: Sequence[str], later: Sequence[str]) -> str | None:
        """Return the first commit whose message says that it reverts the step, or that undoes the last of its lines."""
        if not later:
            return None
        git = self._git
        old, new = step[0], step[-1]
        span = f"{new}..{later[-1]}"
        changed = git.records("diff", "--name-only", "--no-renames", old, new, "--")
        paths = ["--", *(f":(literal){path}" for path in changed[:_MAX_PATHS])]
        patch = git.run("diff", *_PATCH_OPTIONS, old, new, *paths)
        if remaining_lines := _marked_lines(patch, _ADDED):
            undo_mark = _REMOVED
        else:  # The step only deleted lines.
            remaining_lines = _marked_lines(patch, _REMOVED)
            undo_mark = _ADDED

        log = git.run("log", "--first-parent", "--no-show-signature", "--format=%x00%H", *_PATCH_OPTIONS, span, *paths)
        patches = {commit: text for commit, _, text in (entry.partition("\n") for entry in log.split("\0"))}
        declared_reverts = git.run("rev-list", f"--grep=reverts commit {short_revision(new)}", span, "--").split()
        for commit in later:
            undone_lines = remaining_lines & _marked_lines(patches.get(commit, ""), undo_mark)
            remaining_lines -= undone_lines
            if commit in declared_reverts or (undone_lines and not remaining_lines):
                return commit
        return None


def _marked_lines(patch: str, mark: str) -> set[str]:
    return {line[1:].strip() for line in patch.splitlines() if line.startswith(mark)} - {""}


class VersionRange:
    def __init__(self, session: SuiteSession, interpreter: Interpreter, good: str, bad: str, package: str) -> None:
        """List the versions between the ends. `package` is a name, with any options of the installer after it."""
        request = parse_env(package)
        if len(request.requirements) != 1 or request.locations or not package.startswith(request.requirements[0].name):
            raise UsageError("--package takes one name, and then any options such as --index-url URL.")
        self._package = request.requirements[0]
        self._options = request.options
        self._code = SourceTree(session.location.root)
        self._interpreter = interpreter
        try:
            old, new = Version(good), Version(bad)
        except InvalidVersion as error:
            raise UsageError(f"With --package, give two of its versions. {error}") from None
        if old >= new:
            raise UsageError(f"{good} is not older than {bad}. Give the older first.")

        options = list(self._options)
        if old.is_prerelease or new.is_prerelease:
            options.append("--pre")
        with session.open() as preparer:
            published = preparer.published_versions(interpreter, self._package.name, options)
        first, last = self._find_version(old, published), self._find_version(new, published)
        between = [
            version
            for version in published
            if first < version < last
            and version.local == last.local  # An index may hold each version for several kinds of hardware.
            and self._package.specifier.contains(version, prereleases=True)
        ]
        self.revisions = [str(version) for version in (first, *between, last)]

    def _find_version(self, wanted: Version, published: list[Version]) -> Version:
        """Return the published version that the user means. 2.1 also stands for 2.1.0+cpu."""
        for version in reversed(published):
            if wanted in (version, Version(version.public)):
                return version
        hint = suggest(str(wanted), map(str, published))
        raise UsageError(f"The index has no {self._package.name} {wanted} for this Python. {hint}")

    def side_request(self, preparer: SidePreparer, revision: str) -> SideRequest:
        extras = f"[{','.join(self._package.extras)}]" if self._package.extras else ""
        env = shlex.join([f"{self._package.name}{extras}=={revision}", *self._options])
        return SideRequest(self.subject(revision), self._code, self._interpreter, env)

    def subject(self, revision: str) -> str:
        return f"{self._package.name} {revision}"

    def merged_branches(self, old: str, new: str) -> Iterator[list[str]]:
        return iter(())

    def find_revert(self, step: Sequence[str], later: Sequence[str]) -> str | None:
        return None
