"""`abreast report` and `abreast compare`, which work on saved runs: abreast's own, or other tools'."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from abreast.commands.saved import comparison
from abreast.commands.saved.opening import open_groups, open_run, short_labels
from abreast.commands.saved.result import CompareRun
from abreast.commands.saved.sides import read_sides, select_cases
from abreast.commands.shared.keywords import public
from abreast.commands.shared.location import locate
from abreast.commands.shared.run import Run
from abreast.commands.shared.settings import resolve, settings_among, texts
from abreast.common import units
from abreast.common.errors import UsageError
from abreast.results import score

__all__ = ["compare", "open_run", "report"]

File = str | os.PathLike[str]


@public
def report(
    files: File | Sequence[File],
    *,
    weights: Mapping[str, float] | None = None,
    fail_on: str | Sequence[str] | None = None,
    metadata: Mapping[str, object] | None = None,
) -> Run:
    """Combine the runs in some files and folders into one run.

    >>> run = abreast.report(["monday.json", "results/"], metadata={"team": "vision"})
    >>> run.save("report.xlsx")
    """
    settings = resolve(None, settings_among(locals()))
    paths = [Path(file) for file in texts(files, "files")]
    if not paths:
        raise UsageError("Give at least one result file, or a folder of them.")
    [run] = open_groups([paths])
    if run.shards:
        run = replace(run, is_merged=True)
    if fail_on is not None:
        run = replace(run, fail_on=list(settings.fail_on))
    for part in [run, *run.sources]:
        part.metadata.update({str(name): str(value) for name, value in settings.metadata.items()})
    _apply_weights(run, settings.weights)
    return run


@public
def compare(
    old: File,
    new: File,
    *,
    select: str | Sequence[str] | None = None,
    threshold: float | str | None = None,
    drift: float | str | None = None,
    weights: Mapping[str, float] | None = None,
    fail_on: str | Sequence[str] | None = None,
) -> CompareRun:
    """Compare two runs that were measured separately. A folder's runs of the same case count as repeats.

    `drift` is the most by which runs of identical code differ on the machine, if you know it.

    >>> run = abreast.compare("old.json", "new.json", drift="7%")
    >>> run.findings()["regression"]
    """
    arguments = settings_among(locals())
    # The files may be of any suite, so the project's own `select` and `weights` do not apply to them.
    caller_settings = resolve(None, arguments)
    project_settings = resolve(locate([], prefer_git=False).project_dir, arguments)
    known_drift = None if drift is None else units.parse_fraction(drift, "drift")
    paths = [Path(old), Path(new)]
    old_run, new_run = open_groups([[path] for path in paths])
    for part in new_run.parts():
        if threshold is not None or part.tool != "abreast":  # abreast's own rows keep the threshold that they had.
            for row in part.rows:
                row["threshold"] = project_settings.threshold
    base, head = read_sides(short_labels(paths), [old_run, new_run])
    select_cases([base, head], caller_settings.select)
    run = replace(comparison.compare(base, head, known_drift), fail_on=list(project_settings.fail_on))
    _apply_weights(run, caller_settings.weights)
    return run


def _apply_weights(run: Run, weights: Mapping[str, float]) -> None:
    score.check_weights(weights, [row["id"] for row in run.rows])
    score.apply_weights(run.rows, weights)
