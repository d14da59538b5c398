"""Runs git. Nothing is written to a user's repository."""

import logging
import os
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from abreast.common.errors import BuildError, UsageError

logger = logging.getLogger(__name__)

_LOCATORS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")
_DEFAULT_BRANCHES = ("main", "master", "trunk", "develop")
_REMOTE_PREFIXES = ("refs/remotes/origin/", "refs/remotes/upstream/")
_SHA1_LENGTH = 40


def without_git_locators(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables without those of a git hook, which would point every git command at the user's index."""
    return {name: value for name, value in variables.items() if name not in _LOCATORS}


class Revision(NamedTuple):
    name: str
    commit: str


class Git(NamedTuple):
    folder: Path
    bare: bool = False  # the folder is a submodule's git folder, whose work tree may be gone

    @classmethod
    def containing(cls, path: Path) -> Git | None:
        """Return the repository that holds a path, if one does."""
        folder = next(folder for folder in [path, *path.parents] if folder.is_dir())
        if not any((parent / ".git").exists() for parent in [folder, *folder.parents]):
            return None
        try:
            return cls(Path(cls(folder).run("rev-parse", "--show-toplevel").rstrip("\n")).resolve())
        except BuildError as error:
            raise UsageError(str(error)) from None

    def run(self, *arguments: str | Path, **variables: str) -> str:
        return os.fsdecode(self.run_with_input(b"", *arguments, **variables))

    def run_with_input(self, stdin: bytes, *arguments: str | Path, **variables: str) -> bytes:
        """Run git with this standard input, and return its output."""
        if self.bare:
            variables = {"GIT_DIR": str(self.folder), "GIT_WORK_TREE": str(self.folder)} | variables
        environment = without_git_locators(os.environ) | {"GIT_OPTIONAL_LOCKS": "0"} | variables
        try:
            result = subprocess.run(
                ["git", *arguments], cwd=self.folder, env=environment, input=stdin, capture_output=True
            )
        except FileNotFoundError:
            raise UsageError("The git command was not found. Install git.") from None
        if result.returncode:
            raise BuildError(f"git failed in {self.folder}: {os.fsdecode(result.stderr).strip()}")
        return result.stdout

    def create(self, commit: str) -> None:
        """Create a repository in the folder, with the hash function that names this commit."""
        hash_function = "sha256" if len(commit) > _SHA1_LENGTH else "sha1"
        self.run("init", "--quiet", "--template=", f"--object-format={hash_function}")

    def try_run(self, *arguments: str | Path) -> str | None:
        """Return git's output, or None if it fails or prints nothing."""
        try:
            return self.run(*arguments).strip() or None
        except BuildError:
            return None

    def records(self, *arguments: str | Path) -> list[str]:
        """Run a command with `-z`, and return the records that it lists."""
        return self.run(arguments[0], "-z", *arguments[1:]).split("\0")[:-1]

    def internal_path(self, name: str) -> Path:
        """Return the path of a file in the `.git` folder."""
        return (self.folder / self.run("rev-parse", "--git-path", name).rstrip("\n")).resolve()

    def commit(self, name: str) -> str | None:
        """Return the hash of the commit that a name stands for, if there is one."""
        target = self.try_run("rev-parse", "--verify", "--quiet", "--end-of-options", name)
        return target and self.try_run("rev-parse", "--verify", "--quiet", f"{target}^{{commit}}")

    def revision(self, name: str) -> Revision:
        """Return the named revision, or raise a UsageError that says how to get it."""
        if commit := self.commit(name):
            return Revision(name, commit)
        if ".." in name:
            raise UsageError(f"{name!r} is a range. Give its ends as --base and --head.")
        if self.commit(f"origin/{name}"):
            raise UsageError(f"There is no local branch {name!r}. Use origin/{name}.")
        remedy = self.shallow_remedy() or "Check its spelling, or fetch it with: git fetch --tags"
        raise UsageError(f"Unknown revision {name!r}. {remedy}")

    def base(self, name: str | None, head: str) -> Revision:
        """Return the named revision. With `...` after the name, or with no name, return where `head` forked."""
        if name and not name.endswith("..."):
            revision = self.revision(name)
            logger.info("The base is %s, because it was named as %s.", revision.commit, name)
            return revision
        branches = [self.revision(name.removesuffix("...")).name] if name else self._default_branches()
        if not branches:
            remedy = self.shallow_remedy() or "Name the base with --base, as in --base HEAD~1."
            raise UsageError(f"There is no default branch to compare with. {remedy}")
        # Given several, git finds the latest fork point, so a stale local or remote branch does no harm.
        if commit := self.try_run("merge-base", "--end-of-options", head, *branches):
            branch = next(branch for branch in branches if self.is_ancestor(commit, branch))
            logger.info("The base is %s, because the head forked from %s there.", commit, branch)
            return Revision(branch, commit)
        remedy = self.shallow_remedy() or "Name the base with --base."
        raise UsageError(f"The head has no commit in common with {branches[0]}. {remedy}")

    def is_ancestor(self, commit: str, descendant: str) -> bool:
        return self.try_run("merge-base", "--end-of-options", commit, descendant) == commit

    def have_diverged(self, first: str, second: str) -> bool:
        """Return whether the commits share a history, and each has commits that the other lacks."""
        return self.try_run("merge-base", first, second) not in (None, first, second)

    def distance(self, old: str, new: str) -> int:
        """Return the number of commits that lead from `old` to `new`, which is zero unless `new` descends from it."""
        return int(self.try_run("rev-list", "--count", "--ancestry-path", f"{old}..{new}") or 0)

    def commits_between(self, old: str, new: str) -> list[str]:
        """Return the commits from `old` to its descendant `new`, by first parents wherever those lead back to `old`."""
        listing = self.run("rev-list", "--ancestry-path", "--parents", f"{old}..{new}")
        parents = {commit: rest for commit, *rest in map(str.split, listing.splitlines())}
        commits = [new]
        while commits[-1] != old:
            commits.append(next(parent for parent in parents[commits[-1]] if parent == old or parent in parents))
        return commits[::-1]

    def _default_branches(self) -> list[str]:
        """Return the local and remote copies of the default branch."""
        listing = self.run("for-each-ref", "--format=%(refname) %(symref)", "refs/heads", "refs/remotes")
        symref_by_ref = dict(line.split(" ") for line in listing.splitlines())
        current = self.try_run("symbolic-ref", "--quiet", "HEAD")
        for name, reason in _default_branch_candidates(symref_by_ref, current):
            refs = [prefix + name for prefix in ("refs/heads/", *_REMOTE_PREFIXES) if prefix + name in symref_by_ref]
            if refs:
                logger.info("The default branch is %s, because %s.", name, reason)
                # On the default branch itself, the change consists of the commits that are not pushed yet.
                refs = [ref for ref in refs if ref != current] or refs
                return [ref.removeprefix("refs/heads/").removeprefix("refs/remotes/") for ref in refs]
        return []

    def shallow_remedy(self) -> str | None:
        """Return advice on fetching the history, if this is a shallow clone."""
        if self.try_run("rev-parse", "--is-shallow-repository") != "true":
            return None
        return (
            "This is a shallow clone. Fetch the base with: "
            "git fetch --unshallow origin '+refs/heads/*:refs/remotes/origin/*'"
        )


def _default_branch_candidates(symref_by_ref: dict[str, str], current: str | None) -> Iterator[tuple[str, str]]:
    """Yield the names that the default branch may have, the likeliest first, each with the reason for it."""
    if name := os.environ.get("GITHUB_BASE_REF"):
        yield name, "GITHUB_BASE_REF names it"
    for remote in _REMOTE_PREFIXES:
        name = symref_by_ref.get(f"{remote}HEAD", "").removeprefix(remote)
        # A clone of a local checkout, or of one branch, declares whichever branch it was made from.
        if name and (name in _DEFAULT_BRANCHES or f"refs/heads/{name}" != current):
            yield name, f"{remote}HEAD points at it"
    for name in _DEFAULT_BRANCHES:
        yield name, "it has a usual name for one"
