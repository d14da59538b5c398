"""Chooses the runs that a history shows, and puts them in order."""

import contextlib
import logging
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from abreast.commands.history.index import IndexEntry
from abreast.commands.shared.run import Run
from abreast.common.errors import UsageError, suggest
from abreast.environments.git import Git
from abreast.reporting.numbers import count

logger = logging.getLogger(__name__)


class OrderedEntries(NamedTuple):
    entries: list[IndexEntry]
    follows_branch: bool  # otherwise they are in the order of their dates


def select_machine(entries: Sequence[IndexEntry], text: str) -> list[IndexEntry]:
    """Return the entries whose machine's name contains a text."""
    selected = [entry for entry in entries if text.lower() in entry.side.machine.lower()]
    if not selected:
        machines = {entry.side.machine for entry in entries}
        raise UsageError(f"--machine {text!r} selects no run. {suggest(text, machines)}")
    return selected


def order(entries: Sequence[IndexEntry], git: Git | None, branch: str | None, history: Run) -> OrderedEntries:
    """Order the entries by a branch's commits if that is possible, and otherwise by date. Notes go to `history`."""
    if branch and not git:
        raise UsageError("--branch needs a git repository, and does not go with --by-time.")
    by_date = sorted(entries, key=lambda entry: (_timestamp(entry), entry.file))
    if git and (on_branch := _along_branch(by_date, git, branch, history)):
        logger.info("Ordering %d of %d runs by the commits of %s.", len(on_branch), len(entries), branch or "HEAD")
        return OrderedEntries(on_branch, follows_branch=True)
    logger.info("Ordering the runs by date, because --by-time was given or no branch's commits can order them.")
    return OrderedEntries(_only_dated(by_date, history), follows_branch=False)


def _along_branch(by_date: list[IndexEntry], git: Git, branch: str | None, history: Run) -> list[IndexEntry]:
    """Return a branch's entries in the order of its commits, or none if it has none.

    A run that names no commit follows the run that was made before it.
    """
    tip = git.revision(branch).commit if branch else git.commit("HEAD")
    hash_lengths = {len(entry.side.commit) for entry in by_date if entry.side.commit}  # Some tools abbreviate.
    if not tip or not hash_lengths:
        return []
    if git.shallow_remedy():
        history.add_note("shallow-clone", "This is a shallow clone, so the runs of all branches are shown, by time.")
        return []
    commits = git.run("rev-list", "--first-parent", "--reverse", tip, "--").split()
    positions = {commit[:length]: position for length in hash_lengths for position, commit in enumerate(commits)}
    positioned = []
    position = -1
    for entry in by_date:
        if entry.side.commit:
            if entry.side.commit not in positions or entry.side.uncommitted:
                continue
            position = positions[entry.side.commit]
        positioned.append((position, entry))
    if position < 0:
        history.add_note("none-on-branch", "No run measured a clean commit of this branch, so all are shown, by time.")
        return []
    if left_out := len(by_date) - len(positioned):
        history.add_note(
            "other-branches",
            f"Left out: {count(left_out, 'run')} from other branches or with uncommitted edits. --by-time shows all.",
        )
    return [entry for _, entry in sorted(positioned, key=lambda pair: pair[0])]


def _only_dated(entries: list[IndexEntry], history: Run) -> list[IndexEntry]:
    dated = [entry for entry in entries if _timestamp(entry)]
    if not dated:
        raise UsageError(
            "The runs have no dates, so only their commits can order them. Use a full clone that has those commits."
        )
    if left_out := len(entries) - len(dated):
        history.add_note("undated-runs", f"Left out: {count(left_out, 'run')} without a date.")
    return dated


def _timestamp(entry: IndexEntry) -> float:
    """Return when a run started, or zero if that is unknown."""
    with contextlib.suppress(ValueError, OverflowError):
        return datetime.fromisoformat(entry.side.started).timestamp()
    return 0.0
