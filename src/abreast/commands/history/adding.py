"""`abreast history --add`: puts result files into a store."""

import re
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from abreast.commands.history.figures import figures
from abreast.commands.saved.opening import open_groups
from abreast.commands.shared.run import Run
from abreast.commands.shared.team_store import TeamStore
from abreast.common.errors import UsageError
from abreast.environments.git import Git
from abreast.reporting.numbers import count

_WANTED = "figures of a finished suite, model or load test"


def resolve_commit(git: Git | None, revision: str) -> str:
    """Return a revision's commit. A full hash is not looked up, because it may be from another repository."""
    if not git or re.fullmatch("[0-9a-f]{40}", revision):
        return revision
    return git.revision(revision).commit


def add_files(team_store: TeamStore, files: Sequence[str], metadata: dict[str, str], history: Run) -> None:
    """Add the runs in some files and folders, but only once all have been checked. Notes go to `history`."""
    [combined] = open_groups([[Path(file) for file in files]])
    parts = combined.parts()
    runs = []
    for part in parts:
        run = replace(_without_label(part), metadata=part.metadata | metadata)
        sides = [side for side, values in figures(run) if values]
        if not sides:
            continue
        name = part.label or files[0]
        if run.is_test and "commit" in metadata:
            raise UsageError(f"{name} compares two commits, so leave out --commit.")
        if not (run.started or sides[0].commit):
            raise UsageError(f"{name} has neither a commit nor a date. Give --commit.")
        runs.append(run)
    if not runs:
        raise UsageError(f"{', '.join(files)} holds no {_WANTED}.")
    if left_out := len(parts) - len(runs):
        history.add_note("not-added", f"Not added: {count(left_out, 'run')} without {_WANTED}.")
    for run in runs:
        team_store.add(run)


def _without_label(part: Run) -> Run:
    """Return a part as it was before it was combined, so that adding the same run again gives the same file."""
    for row in part.rows:
        row.pop("source", None)
    for samples in part.samples:
        samples.pop("source", None)
    return replace(part, label="")
