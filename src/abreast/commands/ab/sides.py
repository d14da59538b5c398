"""Turns `--base`, `--head`, `--python` and `--env` into requests for sides."""

from pathlib import Path
from typing import NamedTuple

from abreast.commands.shared.session import SuiteSession
from abreast.common.errors import UsageError
from abreast.common.redaction import redact
from abreast.environments.builder import SideRequest, SourceTree
from abreast.environments.git import Revision
from abreast.environments.interpreters import Interpreter
from abreast.environments.prepare import SidePreparer
from abreast.environments.source import Source, at_commit, working_tree
from abreast.results.facts import short_revision


class LabelledSource(NamedTuple):
    label: str
    source: Source


def choose_revisions(session: SuiteSession, base: str | None, head: str | None) -> list[LabelledSource]:
    """Return the base and the head, and add a note to the run if they are probably not what the user meant."""
    root, _, git = session.location
    if git is None:
        raise UsageError(f"{root} is not in a git repository. Compare environments with --python or --env, twice.")
    if not head and not git.commit("HEAD"):
        raise UsageError("This repository has no commits yet. Commit the code to compare with.")
    head_revision = git.revision(head or "HEAD")
    base_revision = git.base(base, head_revision.commit)
    old = LabelledSource(_label(base_revision), at_commit(git, base_revision.commit))
    if head:
        new = LabelledSource(_label(head_revision), at_commit(git, head_revision.commit))
    else:
        new = LabelledSource("working tree", working_tree(root, git))

    run = session.recorder.run
    if old.source.files == new.source.files:
        run.add_note("same-files", "Both sides hold the same files. To test the last commit, give --base HEAD~1.")
    elif base and git.have_diverged(base_revision.commit, head_revision.commit):
        advice = f"To compare with the fork point, give --base {base}..."
        run.add_note("diverged-base", f"{base} has commits that the head lacks. {advice}")
    return [old, new]


def choose_head(session: SuiteSession, head: str | None) -> list[LabelledSource]:
    """Return the commit on which environments are compared. The list is empty if they share the user's checkout."""
    if not head:
        return []
    root, _, git = session.location
    if not git:
        raise UsageError(f"--head needs a git repository, and {root} is not in one.")
    return [LabelledSource(head, at_commit(git, git.revision(head).commit))]


def revision_requests(
    preparer: SidePreparer, versions: list[LabelledSource], interpreter: Interpreter, env: str | None
) -> list[SideRequest]:
    return [SideRequest(label, preparer.check_out(source), interpreter, env) for label, source in versions]


def environment_requests(
    preparer: SidePreparer,
    root: Path,
    versions: list[LabelledSource],
    pythons: list[str],
    interpreters: list[Interpreter],
    envs: list[str],
) -> list[SideRequest]:
    """Return a request for each combination of an interpreter and an `--env`, labelled by what differs."""
    code = preparer.check_out(versions[0].source) if versions else SourceTree(root)
    compares_pythons = len(pythons) > 1
    as_installed = compares_pythons and not versions
    requests = []
    for index, interpreter in enumerate(interpreters):
        for env in envs or [""]:
            label = []
            if compares_pythons:
                label.append(pythons[index])
            if len(envs) > 1:
                label.append(redact(env) or "as installed")
            requests.append(SideRequest(" ".join(label), code, interpreter, env, as_installed))
    return requests


def _label(revision: Revision) -> str:
    is_named_by_hash = revision.commit.startswith(revision.name)
    return (
        short_revision(revision.commit) if is_named_by_hash else f"{revision.name} ({short_revision(revision.commit)})"
    )
