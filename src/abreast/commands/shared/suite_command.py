"""Turns a function that returns a Run into a command that has the shared options and prints that Run."""

from collections.abc import Callable, Collection
from typing import Any

import typer

import abreast
from abreast.commands.shared import options
from abreast.commands.shared.signatures import with_options

_SHARED_OPTIONS = {
    "select": options.Select,
    "command": options.Command,
    "smoke": options.Smoke,
    "threshold": options.Threshold,
    "timeout": options.Timeout,
    "max_time": options.MaxTime,
    "max_pairs": options.MaxPairs,
    "one_at_a_time": options.OneAtATime,
    "cpus": options.Cpus,
    "threads": options.Threads,
    "timer": options.Timer,
    "l2": options.L2,
    "set": options.Set,
    "device": options.Device,
    "pytest_args": options.PytestArgs,
    "build": options.Build,
    "no_build": options.NoBuild,
    "project": options.Project,
    "requirements": options.With,
    "cache_dir": options.CacheDir,
    "shard": options.Shard,
    "cluster": options.Cluster,
    "store": options.Store,
    "metadata": options.Metadata,
    "weights": options.Weight,
    "fail_on": options.FailOn,
    "format": options.OutputFormat,
    "output": options.Output,
}

SELECTION_OPTIONS = ("select", "timeout", "max_time", "set", "device")
TIMING_OPTIONS = ("threshold", "max_pairs", "cpus", "threads", "timer", "l2", "metadata")
BUILD_OPTIONS = ("build", "no_build", "project", "requirements", "cache_dir")
Workflow = Callable[..., "abreast.Run"]


def shared_command(
    names: Collection[str], printed: options.Format = options.Format.table, judge: bool = True
) -> Callable[[Workflow], Callable[..., None]]:
    """Return a decorator that makes a command with the function's options and the shared ones in `names`.

    The function receives the shared options, and `progress`, as further keywords. `printed` is the default of
    `--format`, and `judge` says whether findings count in the exit status.
    """

    def declare(workflow: Workflow) -> Callable[..., None]:
        shared = {
            name: annotation for name, annotation in _SHARED_OPTIONS.items() if name in (*names, "format", "output")
        }

        @with_options(workflow, shared, {"format": printed})
        def command(format: options.Format, output: options.Output, **given: Any) -> None:
            from abreast.commands.shared.output import run_and_report  # Imported late, so that --help stays quick.

            settings = options.as_keywords(given)
            raise typer.Exit(
                run_and_report(lambda progress: workflow(progress=progress, **settings), format, output or [], judge)
            )

        command.__name__ = workflow.__name__
        return command

    return declare


suite_command = shared_command(_SHARED_OPTIONS)
