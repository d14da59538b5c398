"""`abreast history`: the figures of saved runs in the order of their commits, and where they changed."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from abreast.commands.history import adding, ordering
from abreast.commands.history.details import TimelinePoint
from abreast.commands.history.index import Index, cache_name
from abreast.commands.history.result import HistoryRun
from abreast.commands.history.trends import find_trends
from abreast.commands.shared.keywords import public
from abreast.commands.shared.location import locate
from abreast.commands.shared.recorder import Recorder
from abreast.commands.shared.run import Run
from abreast.commands.shared.settings import resolve, settings_among, texts
from abreast.commands.shared.team_store import TeamStore
from abreast.common.errors import UsageError
from abreast.common.progress import Progress, ProgressCallback
from abreast.environments.cache import Cache
from abreast.results.store import FOLDER, make_folder

File = str | os.PathLike[str]
_MAX_NAMED_ERRORS = 3  # Further files that cannot be read are only counted.


@public
def history(
    store: File | None = None,
    *,
    select: str | Sequence[str] | None = None,
    threshold: float | str | None = None,
    machine: str | None = None,
    branch: str | None = None,
    by_time: bool = False,
    add: File | Sequence[File] | None = None,
    commit: str | None = None,
    metadata: Mapping[str, object] | None = None,
    cache_dir: File | None = None,
    cache_size: int | str | None = None,
    progress: ProgressCallback | None = None,
) -> HistoryRun:
    """Return the trends of the runs in a store. Their steps are in `run.changes`, the latest first.

    `add` first puts result files into the store. `commit` and `metadata` describe those files.

    >>> run = abreast.history("s3://bucket/benchmarks", select="attention")
    >>> [(change["case"], change["ratio"], change["commit"]) for change in run.changes]
    """
    arguments = settings_among(locals())
    location = locate([], prefer_git=False)
    settings = resolve(location.project_dir, arguments)
    recorder = Recorder(HistoryRun, settings._replace(fail_on=(), smoke=False, store=None, metadata={}), None, progress)
    team_store = TeamStore(settings.store or str(location.project_dir / FOLDER))
    if add:
        added_metadata = {str(name): str(value) for name, value in (metadata or {}).items()}
        if commit:
            added_metadata["commit"] = adding.resolve_commit(location.git, commit)
        if not settings.store:
            make_folder(location.project_dir, "runs")  # This also tells git to ignore the store.
        adding.add_files(team_store, texts(add, "add"), added_metadata, recorder.run)
    elif commit or metadata:
        raise UsageError("--commit and --metadata describe the files of --add.")

    def show_progress(done: int, total: int) -> None:
        recorder.report_progress(Progress(team_store.url, done, total, None, "runs read"))

    with contextlib.ExitStack() as stack:
        cache_folder = Cache(Path(settings.cache_dir), settings.cache_size, stack).shared_folder(cache_name(team_store))
        index = Index(cache_folder / "index.npz")
        index.update(team_store, show_progress)
        _note_unreadable_files(index.errors, recorder.run)
        entries = list(index.entries())
        if not entries:
            raise UsageError(
                f"There are no runs in {team_store.url}. Make some with `abreast run`, or give --add FILE."
            )
        if machine:
            entries = ordering.select_machine(entries, machine)
        entries, follows_branch = ordering.order(entries, None if by_time else location.git, branch, recorder.run)
        selected = settings.select if select else ()  # The project's own `select` chooses what to measure, not to show.
        trends = find_trends(index, entries, selected, settings.threshold, cache_folder / "steps.json")
    return recorder.save(
        "complete",
        label=team_store.url if settings.store else "",
        revisions=follows_branch,
        side_by_side=False,
        machine={},
        rows=trends.rows,
        trends=trends.trends,
        changes=trends.changes,
        timeline=[
            TimelinePoint(commit=side.commit, uncommitted=side.uncommitted, started=side.started, file=file)
            for file, side, _ in entries
        ],
    )


def _note_unreadable_files(errors: Sequence[str], run: Run) -> None:
    for error in errors[:_MAX_NAMED_ERRORS]:
        run.add_note("unreadable-file", f"Left out: {error}")
    if len(errors) > _MAX_NAMED_ERRORS:
        run.add_note("unreadable-file", f"{len(errors) - _MAX_NAMED_ERRORS:,} more files cannot be read.")
