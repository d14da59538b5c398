"""`abreast report` and `abreast compare`: saved runs, abreast's own or other tools'."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from abreast.commands.saved import comparison
from abreast.commands.saved.opening import labels, open_each, open_run
from abreast.commands.saved.result import CompareRun
from abreast.commands.shared.location import locate
from abreast.commands.shared.run import Run
from abreast.commands.shared.settings import resolve, texts
from abreast.common import units
from abreast.common.errors import UsageError
from abreast.results import score

__all__ = ["compare", "open_run", "report"]

File = str | os.PathLike[str]


def report(
    files: File | Sequence[File],
    *,
    weights: Mapping[str, float] | None = None,
    fail_on: str | Sequence[str] | None = None,
    metadata: Mapping[str, str] | None = None,
) -> Run:
    """The runs in some files and folders, as one."""
    settings = resolve(None, {"weights": weights, "fail_on": fail_on, "metadata": metadata})
    if not (paths := list(map(Path, texts(files, "files")))):
        raise UsageError("Give at least one result file, or a folder of them.")
    [run] = open_each([paths])
    run = replace(run, is_merged=True) if run.shards else run
    for own in [run, *run.sources]:
        own.metadata.update({str(name): str(fact) for name, fact in settings.metadata.items()})
    return _weighed(run if fail_on is None else replace(run, fail_on=list(settings.fail_on)), settings.weights)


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
    """Compare two runs that were measured apart. A folder's runs of the same case count as repeats.

    `drift` is the most by which runs of identical code differ on the machine, where that is known.
    """
    given = {"select": select, "threshold": threshold, "weights": weights, "fail_on": fail_on}
    settings = resolve(None, given)
    project = resolve(locate([], prefer_git=False).home, given)
    known_drift = None if drift is None else units.fraction(drift, "drift")
    paths = [Path(old), Path(new)]
    runs = open_each([[path] for path in paths])
    for part in runs[1].parts():
        for row in part.rows if threshold is not None or part.tool != "abreast" else ():
            row["threshold"] = project.threshold
    base, head = comparison.sides(labels(paths), runs)
    for text in settings.select:
        if not any(text in case for case in [*base.cases, *head.cases]):
            raise UsageError(f"-k {text!r} selects no case.")
    for side in (base, head) if settings.select else ():
        side.cases = {case: rows for case, rows in side.cases.items() if any(text in case for text in settings.select)}
    run = comparison.compare(base, head, known_drift)
    return _weighed(replace(run, fail_on=list(project.fail_on)), settings.weights)


def _weighed[R: Run](run: R, weights: Mapping[str, float]) -> R:
    score.check_weights(weights, [row["id"] for row in run.rows])
    score.apply_weights(run.rows, weights)
    return run
