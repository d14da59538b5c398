"""The Python functions of `abreast golden`.

A keyword that is a setting defaults to None, which leaves it to `[tool.abreast]`. docs/commands.md lists the settings.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from abreast.commands.golden import actions
from abreast.commands.golden.actions import GoldenCall
from abreast.commands.golden.coverage import measure_coverage
from abreast.commands.golden.diff import diff
from abreast.commands.golden.outcome import GoldenOutcome
from abreast.commands.golden.prune import prune
from abreast.commands.golden.result import GoldenCoverageRun, GoldenDiffRun, GoldenPruneRun, GoldenRun
from abreast.commands.golden.suite import open_suite
from abreast.commands.shared.keywords import public
from abreast.commands.shared.settings import Paths, settings_among
from abreast.common.progress import ProgressCallback


@public
def record_goldens(
    path: Paths = None,
    *,
    reason: str | None = None,
    new_inputs: bool = False,
    finite_differences: bool = True,
    golden_size: int | str | None = None,
    goldens_size: int | str | None = None,
    select: str | Sequence[str] | None = None,
    set: Mapping[str, Any] | None = None,
    device: str | None = None,
    fail_on: str | Sequence[str] | None = None,
    goldens: str | Path | None = None,
    timeout: float | str | None = None,
    max_time: float | str | None = None,
    cpus: int | str | Sequence[int] | None = None,
    threads: int | None = None,
    python: str | Path | None = None,
    build: str | bool | None = None,
    project: str | Path | None = None,
    pythonpath: Paths = None,
    extras: str | Sequence[str] | None = None,
    requirements: str | Sequence[str] | None = None,
    cache_dir: str | Path | None = None,
    cache_size: int | str | None = None,
    metadata: Mapping[str, Any] | None = None,
    progress: ProgressCallback | None = None,
) -> GoldenRun:
    """Record a golden for each benchmark that lacks one.

    A golden that differs is replaced only with a `reason`, and keeps its stored inputs unless `new_inputs` is true.
    `finite_differences=False` accepts gradients that are inexact on purpose.

    >>> abreast.record_goldens("benchmarks/", select="attention", reason="The scale is now applied first")
    """
    settings = settings_among(locals())
    with open_suite(settings, python, progress) as suite:

        def record(subject: GoldenCall) -> GoldenOutcome:
            subject = subject._replace(checks_gradients=finite_differences)
            return actions.record(suite.folder, subject, reason, new_inputs, "--reason")

        run = suite.run(record)
        if any(row.get("golden") == "replaced" for row in run.rows):
            suite.folder.remove_unused_tensors()
        return run


@public
def check_goldens(
    path: Paths = None,
    *,
    select: str | Sequence[str] | None = None,
    set: Mapping[str, Any] | None = None,
    device: str | None = None,
    fail_on: str | Sequence[str] | None = None,
    goldens: str | Path | None = None,
    timeout: float | str | None = None,
    max_time: float | str | None = None,
    cpus: int | str | Sequence[int] | None = None,
    threads: int | None = None,
    python: str | Path | None = None,
    build: str | bool | None = None,
    project: str | Path | None = None,
    pythonpath: Paths = None,
    extras: str | Sequence[str] | None = None,
    requirements: str | Sequence[str] | None = None,
    cache_dir: str | Path | None = None,
    cache_size: int | str | None = None,
    metadata: Mapping[str, Any] | None = None,
    progress: ProgressCallback | None = None,
) -> GoldenRun:
    """Run each benchmark on its golden's inputs, and compare the outputs and gradients.

    >>> run = abreast.check_goldens("benchmarks/", device="cuda")
    >>> [row["id"] for row in run.rows if row.get("golden") == "differs"]
    """
    settings = settings_among(locals())
    with open_suite(settings, python, progress) as suite:
        return suite.run(lambda subject: actions.check(suite.folder, subject))


@public
def diff_goldens(path: Paths = None, *, base: str | None = None) -> GoldenDiffRun:
    """Compare the working tree's goldens with those of `base`, by default the merge base with the default branch.

    >>> abreast.diff_goldens(base="v1.2").save("goldens.md")
    """
    return diff(path, base)


@public
def golden_coverage(
    path: Paths = None,
    *,
    select: str | Sequence[str] | None = None,
    set: Mapping[str, Any] | None = None,
    device: str | None = None,
    goldens: str | Path | None = None,
    timeout: float | str | None = None,
    max_time: float | str | None = None,
    cpus: int | str | Sequence[int] | None = None,
    threads: int | None = None,
    python: str | Path | None = None,
    build: str | bool | None = None,
    project: str | Path | None = None,
    pythonpath: Paths = None,
    extras: str | Sequence[str] | None = None,
    requirements: str | Sequence[str] | None = None,
    cache_dir: str | Path | None = None,
    cache_size: int | str | None = None,
    metadata: Mapping[str, Any] | None = None,
    progress: ProgressCallback | None = None,
) -> GoldenCoverageRun:
    """Return a row for each torch operator, whose `params` count the goldens that run it forward and backward.

    Benchmarks are run now. Tests count as they were recorded.

    >>> run = abreast.golden_coverage()
    >>> [row["id"] for row in run.rows if row["params"]["backward"]]
    """
    settings = settings_among(locals())
    return measure_coverage(settings, python, progress)


@public
def prune_goldens(
    path: Paths = None,
    *,
    dry_run: bool = False,
    goldens: str | Path | None = None,
    timeout: float | str | None = None,
    max_time: float | str | None = None,
    cpus: int | str | Sequence[int] | None = None,
    threads: int | None = None,
    python: str | Path | None = None,
    build: str | bool | None = None,
    project: str | Path | None = None,
    pythonpath: Paths = None,
    extras: str | Sequence[str] | None = None,
    requirements: str | Sequence[str] | None = None,
    cache_dir: str | Path | None = None,
    cache_size: int | str | None = None,
    metadata: Mapping[str, Any] | None = None,
    progress: ProgressCallback | None = None,
) -> GoldenPruneRun:
    """Remove the goldens whose benchmark or test is gone. With a `path`, look only at the files under it.

    There is no `select` or `set`, because only a complete listing shows what is gone.

    >>> print(abreast.prune_goldens("tests/", dry_run=True))
    """
    settings = settings_among(locals())
    return prune(settings, dry_run, python, progress)
