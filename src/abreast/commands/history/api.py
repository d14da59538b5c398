"""`abreast history`: the figures of saved runs in the order of their commits, and where they changed."""

import contextlib
import os
import re
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from abreast.commands.history.details import TimelinePoint
from abreast.commands.history.figures import figures
from abreast.commands.history.index import Index, IndexEntry
from abreast.commands.history.result import HistoryRun
from abreast.commands.history.trends import Trends
from abreast.commands.saved.opening import open_each
from abreast.commands.shared.location import locate
from abreast.commands.shared.recorder import Recorder
from abreast.commands.shared.run import Run
from abreast.commands.shared.settings import resolve, texts
from abreast.commands.shared.team_store import TeamStore
from abreast.common.digests import digest
from abreast.common.errors import UsageError, suggest
from abreast.common.progress import Progress, ProgressCallback
from abreast.common.version import VERSION
from abreast.environments.cache import Cache
from abreast.environments.git import Git
from abreast.results.store import FOLDER, folder

File = str | os.PathLike[str]
_TOLD = 3


def history(
    store: File | None = None,
    *,
    add: File | Sequence[File] | None = None,
    commit: str | None = None,
    branch: str | None = None,
    by_time: bool = False,
    machine: str | None = None,
    progress: ProgressCallback | None = None,
    **given: Any,
) -> HistoryRun:
    """The trends of the runs in a store, and their steps, which are `run.changes`.

    `add` first puts result files into the store, as measured at `commit`. `given` are the command's other options:
    `select`, `threshold`, `metadata` for the added runs, and `cache_dir`.
    """
    _, home, git = locate([], prefer_git=False)
    settings = resolve(home, given | {"store": store})
    recorder = Recorder(HistoryRun, settings._replace(fail_on=(), smoke=False, store=None, metadata={}), None, progress)
    archive = TeamStore(settings.store or str(home / FOLDER))
    if add:
        metadata = {str(name): str(fact) for name, fact in given.get("metadata", {}).items()}
        metadata |= {"commit": _commit(git, commit)} if commit else {}
        if not settings.store:
            folder(home, "runs")
        _add(archive, texts(add, "add"), metadata, recorder.run.notes)
    elif commit or given.get("metadata"):
        raise UsageError("--commit and --metadata describe the files of --add.")
    with contextlib.ExitStack() as held:
        cache = Cache(Path(settings.cache_dir), settings.cache_size, held)
        own = cache.shared(f"history-{digest(archive.url, VERSION)}")
        index = Index(own / "index.npz")
        index.update(
            archive, lambda done, total: recorder.observe(Progress(archive.label, done, total, None, "runs read"))
        )
        notes = recorder.run.notes
        notes += [f"Left out: {fault}" for fault in index.faults[:_TOLD]]
        notes += [f"{len(index.faults) - _TOLD:,} more files cannot be read."] * (len(index.faults) > _TOLD)
        entries = _on_machine(list(index.entries()), machine, archive)
        entries.sort(key=lambda entry: (_instant(entry.measured.started), entry.file))
        along = _along(entries, None if by_time else git, branch, notes)
        entries = along or _dated(entries, notes)
        trends = Trends(
            index, entries, settings.select if given.get("select") else (), settings.threshold, own / "steps.json"
        )
    timeline = [
        TimelinePoint(commit=own.commit, uncommitted=own.uncommitted, started=own.started, file=file)
        for file, own, _ in entries
    ]
    found = {"rows": trends.rows, "trends": trends.trends, "changes": trends.changes, "timeline": timeline}
    return recorder.save(
        "complete",
        label=archive.label if settings.store else "",
        revisions=bool(along),
        side_by_side=False,
        machine={},
        **found,
    )


def _commit(git: Git | None, name: str) -> str:
    """A whole hash may be of another repository."""
    return name if not git or re.fullmatch("[0-9a-f]{40}", name) else git.revision(name).commit


def _add(archive: TeamStore, files: Sequence[str], metadata: dict[str, str], notes: list[str]) -> None:
    """All are read before any is added."""
    parts, runs = open_each([list(map(Path, files))])[0].parts(), []
    for part in parts:
        run = replace(_unlabelled(part), metadata=part.metadata | metadata)
        if sides := [measured for measured, found in figures(run) if found]:
            if run.is_test and "commit" in metadata:
                raise UsageError(f"{part.label or files[0]} compares two commits, so leave out --commit.")
            if not (run.started or sides[0].commit):
                raise UsageError(f"{part.label or files[0]} tells neither its commit nor its date. Give --commit.")
            runs.append(run)
    if not runs:
        raise UsageError(f"{', '.join(files)} holds no figures of a finished suite, model or load test.")
    if left := len(parts) - len(runs):
        notes.append(f"Not added, for having no figures of a finished suite, model or load test: {left:,}.")
    for run in runs:
        archive.add(run)


def _unlabelled(part: Run) -> Run:
    """As it would be alone, so that a run that is added again is the same file."""
    for own in [*part.rows, *part.samples]:
        own.pop("source", None)
    return replace(part, label="")


def _on_machine(entries: list[IndexEntry], text: str | None, archive: TeamStore) -> list[IndexEntry]:
    if not entries:
        raise UsageError(f"There are no runs in {archive.label}. Make some with `abreast run`, or give --add FILE.")
    if not (kept := [entry for entry in entries if (text or "").lower() in entry.measured.machine.lower()]):
        machines = {entry.measured.machine for entry in entries}
        raise UsageError(f"--machine {text!r} selects no run. {suggest(text or '', machines)}")
    return kept


def _along(entries: list[IndexEntry], git: Git | None, branch: str | None, notes: list[str]) -> list[IndexEntry]:
    """Those of a branch in its order, if it has any. A run that names no commit follows the one made before it."""
    if branch and not git:
        raise UsageError("--branch needs a git repository, and does not go with --by-time.")
    tip = git and (git.revision(branch).commit if branch else git.commit("HEAD"))
    if not git or not tip or not (sizes := {len(own.commit) for _, own, _ in entries if own.commit}):
        return []
    if git.shallow_remedy():
        notes.append("This is a shallow clone, so the runs of all branches are shown, by time.")
        return []
    line = git.run("rev-list", "--first-parent", "--reverse", tip, "--").split()
    places = {commit[:size]: place for size in sizes for place, commit in enumerate(line)}
    placed, place = [], -1
    for entry in entries:
        if not (commit := entry.measured.commit) or (commit in places and not entry.measured.uncommitted):
            place = places[commit] if commit else place
            placed.append((place, entry))
    if place < 0:
        notes.append("No run is of a commit on this branch without edits, so all are shown, by time.")
        return []
    if left := len(entries) - len(placed):
        notes.append(f"Left out, as of other branches or with uncommitted edits: {left:,}. --by-time shows them.")
    return [entry for _, entry in sorted(placed, key=lambda pair: pair[0])]


def _dated(entries: list[IndexEntry], notes: list[str]) -> list[IndexEntry]:
    if not (dated := [entry for entry in entries if _instant(entry.measured.started)]):
        raise UsageError(
            "The runs have no dates, so only their commits can order them. Use a full clone that has those."
        )
    if left := len(entries) - len(dated):
        notes.append(f"Left out, for having no date to order them by: {left:,}.")
    return dated


def _instant(started: str) -> float:
    with contextlib.suppress(ValueError, OverflowError):
        return datetime.fromisoformat(started).timestamp()
    return 0.0
