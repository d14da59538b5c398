"""`abreast history`: the figures of saved runs in the order of their commits, and where they changed."""

import contextlib
import os
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from msgspec.structs import replace

import abreast
from abreast.engine.crew import Progress
from abreast.engine.sides.cache import Cache
from abreast.engine.sides.git import Git
from abreast.results.extras import Moment
from abreast.results.history.archive import Archive
from abreast.results.history.figures import figures
from abreast.results.history.index import Entry, Index
from abreast.results.readers import open_each
from abreast.results.run import Run
from abreast.results.store import FOLDER, folder
from abreast.worker.digests import digest
from abreast.worker.errors import UsageError, suggest
from abreast.workflows.history.trends import Trends
from abreast.workflows.journal import Journal, Observer
from abreast.workflows.place import locate
from abreast.workflows.settings import resolve, texts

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
    progress: Observer | None = None,
    **given: Any,
) -> Run:
    """The trends of the runs in a store, and their steps, which are `run.changes`.

    `add` first puts result files into the store, as measured at `commit`. `given` are the command's other options:
    `select`, `threshold`, `metadata` for the added runs, and `cache_dir`.
    """
    _, home, git = locate([], prefer_git=False)
    settings = resolve(home, given | {"store": store})
    journal = Journal("history", settings._replace(fail_on=(), smoke=False, store=None, metadata={}), None, progress)
    archive = Archive(settings.store or str(home / FOLDER))
    if add:
        at = {"commit": (git and git.commit(commit)) or commit} if commit else {}
        if not settings.store:
            folder(home, "runs")
        _add(
            archive, texts(add, "add"), {str(name): str(fact) for name, fact in given.get("metadata", {}).items()} | at
        )
    elif commit or given.get("metadata"):
        raise UsageError("--commit and --metadata describe the files of --add.")
    with contextlib.ExitStack() as held:
        cache = Cache(Path(settings.cache_dir), settings.cache_size, held)
        own = cache.shared(f"history-{digest(archive.url, abreast.__version__)}")
        index = Index(own / "index.npz")
        index.update(
            archive, lambda done, total: journal.observe(Progress(archive.label, done, total, None, "runs read"))
        )
        notes = journal.heading.notes
        notes += [f"Left out: {fault}" for fault in index.faults[:_TOLD]]
        notes += [f"{len(index.faults) - _TOLD:,} more files cannot be read."] * (len(index.faults) > _TOLD)
        entries = _in_order(
            _on_machine(list(index.entries()), machine, archive), None if by_time else git, branch, notes
        )
        trends = Trends(
            index, entries, settings.select if given.get("select") else (), settings.threshold, own / "steps.json"
        )
    timeline = [
        Moment(commit=own.commit, uncommitted=own.uncommitted, started=own.started, file=file)
        for file, own, _ in entries
    ]
    found = {"rows": trends.rows, "trends": trends.trends, "changes": trends.changes, "timeline": timeline}
    return journal.save(
        "complete", label=archive.label if settings.store else "", side_by_side=False, machine={}, **found
    )


def _add(archive: Archive, files: Sequence[str], metadata: dict[str, str]) -> None:
    """All are read before any is added."""
    parts = open_each([list(map(Path, files))])[0].parts()
    runs = [replace(_unlabelled(part), metadata=part.metadata | metadata) for part in parts]
    for run, part in zip(runs, parts, strict=True):
        if not (sides := [measured for measured, found in figures(run) if found]):
            raise UsageError(f"{part.label or files[0]} holds no figures of a suite, a model or a load test to add.")
        if len(sides) > 1 and "commit" in metadata:
            raise UsageError(f"{part.label or files[0]} compares two commits, so leave out --commit.")
        if not (run.started or sides[0].commit):
            raise UsageError(f"{part.label or files[0]} tells neither its commit nor its date. Give --commit.")
    for run in runs:
        archive.add(run)


def _unlabelled(part: Run) -> Run:
    """As it would be alone, so that a run that is added again is the same file."""
    for own in [*part.rows, *part.samples]:
        own.pop("source", None)
    return replace(part, label="")


def _on_machine(entries: list[Entry], text: str | None, archive: Archive) -> list[Entry]:
    if not entries:
        raise UsageError(f"There are no runs in {archive.label}. Make some with `abreast run`, or give --add FILE.")
    if not (kept := [entry for entry in entries if (text or "").lower() in entry.measured.machine.lower()]):
        machines = {entry.measured.machine for entry in entries}
        raise UsageError(f"--machine {text!r} selects no run. {suggest(text or '', machines)}")
    return kept


def _in_order(entries: list[Entry], git: Git | None, branch: str | None, notes: list[str]) -> list[Entry]:
    """Along the branch, as far as it has their commits, and else by time. Runs that name no commit come first."""
    entries.sort(key=lambda entry: (_instant(entry.measured.started), entry.file))
    if branch and not git:
        raise UsageError("--branch needs a git repository, and does not go with --by-time.")
    if not git or not (tip := git.revision(branch).commit if branch else git.commit("HEAD")):
        return entries
    if git.shallow_remedy():
        notes.append("This is a shallow clone, so the runs of all branches are shown, by time.")
        return entries
    line = git.run("rev-list", "--first-parent", "--reverse", tip, "--").split()
    places = {
        commit[:size]: place
        for size in {len(own.commit or "") for _, own, _ in entries}
        for place, commit in enumerate(line)
    }
    places[""] = -1
    kept = [entry for entry in entries if (entry.measured.commit or "") in places and not entry.measured.uncommitted]
    if not any(entry.measured.commit for entry in kept) and any(entry.measured.commit for entry in entries):
        notes.append("No run is of a commit on this branch without edits, so all are shown, by time.")
        return entries
    if left := len(entries) - len(kept):
        notes.append(f"Left out, as of other branches or with uncommitted edits: {left:,}. --by-time shows them.")
    return sorted(kept, key=lambda entry: places[entry.measured.commit or ""])


def _instant(started: str) -> float:
    with contextlib.suppress(ValueError, OverflowError):
        return datetime.fromisoformat(started).timestamp()
    return 0.0
