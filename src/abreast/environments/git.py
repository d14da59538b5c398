"""Runs git. Nothing is written to a user's repository."""

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from abreast.common.errors import BuildError, UsageError

_LOCATORS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")
_DEFAULT_BRANCHES = ("main", "master", "trunk", "develop")


def without_git_locators(variables: Mapping[str, str]) -> dict[str, str]:
    """A git hook's variables would point every git command, in whichever folder, at the user's index."""
    return {name: value for name, value in variables.items() if name not in _LOCATORS}


class Revision(NamedTuple):
    name: str
    commit: str


class Git(NamedTuple):
    folder: Path
    bare: bool = False  # the folder is a submodule's git folder, whose work tree may be gone

    @classmethod
    def around(cls, path: Path) -> Git | None:
        folder = next(folder for folder in [path, *path.parents] if folder.is_dir())
        if not any((parent / ".git").exists() for parent in [folder, *folder.parents]):
            return None
        try:
            return cls(Path(cls(folder).run("rev-parse", "--show-toplevel").rstrip("\n")).resolve())
        except BuildError as error:
            raise UsageError(str(error)) from None

    def run(self, *arguments: str | Path, **variables: str) -> str:
        return os.fsdecode(self.feed(b"", *arguments, **variables))

    def feed(self, given: bytes, *arguments: str | Path, **variables: str) -> bytes:
        if self.bare:
            variables = {"GIT_DIR": str(self.folder), "GIT_WORK_TREE": str(self.folder)} | variables
        environment = without_git_locators(os.environ) | {"GIT_OPTIONAL_LOCKS": "0"} | variables
        try:
            done = subprocess.run(
                ["git", *arguments], cwd=self.folder, env=environment, input=given, capture_output=True
            )
        except FileNotFoundError:
            raise UsageError("The git command was not found. Install git.") from None
        if done.returncode:
            raise BuildError(f"git failed in {self.folder}: {os.fsdecode(done.stderr).strip()}")
        return done.stdout

    def create(self, commit: str) -> None:
        """A repository of abreast's own, for objects with such names."""
        self.run("init", "--quiet", "--template=", f"--object-format=sha{256 if len(commit) > 40 else 1}")

    def ask(self, *arguments: str | Path) -> str | None:
        """The answer to a question that may have none."""
        try:
            return self.run(*arguments).strip() or None
        except BuildError:
            return None

    def records(self, *arguments: str | Path) -> list[str]:
        return self.run(arguments[0], "-z", *arguments[1:]).split("\0")[:-1]

    def path(self, name: str) -> Path:
        """Of a file in the git folder."""
        return (self.folder / self.run("rev-parse", "--git-path", name).rstrip("\n")).resolve()

    def commit(self, name: str) -> str | None:
        found = self.ask("rev-parse", "--verify", "--quiet", "--end-of-options", name)
        return found and self.ask("rev-parse", "--verify", "--quiet", f"{found}^{{commit}}")

    def revision(self, name: str) -> Revision:
        if commit := self.commit(name):
            return Revision(name, commit)
        if ".." in name:
            raise UsageError(f"{name!r} is a range. Give its ends as --base and --head.")
        if self.commit(f"origin/{name}"):
            raise UsageError(f"There is no local branch {name!r}. Use origin/{name}.")
        remedy = self.shallow_remedy() or "Check its spelling, or fetch it with: git fetch --tags"
        raise UsageError(f"Unknown revision {name!r}. {remedy}")

    def base(self, name: str | None, head: str) -> Revision:
        """The named revision; with `...` after it, or with no name, the point where `head` forked."""
        if name and not name.endswith("..."):
            return self.revision(name)
        branches = [self.revision(name.removesuffix("...")).name] if name else self._default_branches()
        if not branches:
            remedy = self.shallow_remedy() or "Name the base with --base, as in --base HEAD~1."
            raise UsageError(f"There is no default branch to compare with. {remedy}")
        # Given several, git finds the latest fork point, so a stale local or remote branch does no harm.
        if commit := self.ask("merge-base", "--end-of-options", head, *branches):
            holder = next(branch for branch in branches if self.is_ancestor(commit, branch))
            return Revision(holder, commit)
        remedy = self.shallow_remedy() or "Name the base with --base."
        raise UsageError(f"The head has no commit in common with {branches[0]}. {remedy}")

    def is_ancestor(self, commit: str, of: str) -> bool:
        return self.ask("merge-base", "--end-of-options", commit, of) == commit

    def distance(self, old: str, new: str) -> int:
        """The commits that lead from one to the other: none, unless that is a descendant."""
        return int(self.ask("rev-list", "--count", "--ancestry-path", f"{old}..{new}") or 0)

    def line(self, old: str, new: str) -> list[str]:
        """The commits from one to a descendant of it, by first parents wherever those lead back to it."""
        listed = self.run("rev-list", "--ancestry-path", "--parents", f"{old}..{new}")
        parents = {commit: rest for commit, *rest in map(str.split, listed.splitlines())}
        line = [new]
        while line[-1] != old:
            line.append(next(parent for parent in parents[line[-1]] if parent == old or parent in parents))
        return line[::-1]

    def _default_branches(self) -> list[str]:
        listed = self.run("for-each-ref", "--format=%(refname) %(symref)", "refs/heads", "refs/remotes")
        targets = dict(line.split(" ") for line in listed.splitlines())
        remotes = [f"refs/remotes/{remote}/" for remote in ("origin", "upstream")]
        declared = [targets.get(f"{remote}HEAD", "").removeprefix(remote) for remote in remotes]
        current = self.ask("symbolic-ref", "--quiet", "HEAD")
        # A clone of a local checkout, or of one branch, declares whichever branch it was made from.
        declared = [name for name in declared if name in _DEFAULT_BRANCHES or f"refs/heads/{name}" != current]
        for name in filter(None, [os.environ.get("GITHUB_BASE_REF") or None, *declared, *_DEFAULT_BRANCHES]):
            refs = [ref for place in ["refs/heads/", *remotes] if (ref := place + name) in targets]
            if refs:
                others = [ref for ref in refs if ref != current] or refs  # unpushed commits are the change
                return [ref.removeprefix("refs/heads/").removeprefix("refs/remotes/") for ref in others]
        return []

    def shallow_remedy(self) -> str | None:
        if self.ask("rev-parse", "--is-shallow-repository") != "true":
            return None
        return (
            "This is a shallow clone. Fetch the base with: "
            "git fetch --unshallow origin '+refs/heads/*:refs/remotes/origin/*'"
        )
