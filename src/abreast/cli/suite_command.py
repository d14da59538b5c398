"""What the commands that measure a suite share: their options, and what becomes of their Run."""

import inspect
from collections.abc import Callable
from typing import Any

import typer

import abreast
from abreast.cli import options

_SHARED = {
    "select": options.Select,
    "command": options.Command,
    "smoke": options.Smoke,
    "threshold": options.Threshold,
    "timeout": options.Timeout,
    "max_time": options.MaxTime,
    "max_pairs": options.MaxPairs,
    "one_at_a_time": options.OneAtATime,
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
    "metadata": options.Metadata,
    "weights": options.Weight,
    "fail_on": options.FailOn,
    "format": options.Printed,
    "output": options.Output,
}
_DEFAULTS = {"smoke": False, "one_at_a_time": False, "no_build": False, "format": options.Format.table}


def suite_command(workflow: Callable[..., "abreast.Run"]) -> Callable[..., None]:
    """A command with the function's own options, and the shared ones in place of its `**settings`."""

    def command(format: options.Format, output: options.Output, **given: Any) -> None:
        from abreast.cli.output import deliver  # late, so that --help stays quick

        settings = options.settings(given)
        raise typer.Exit(deliver(lambda progress: workflow(progress=progress, **settings), format, output or []))

    own = list(inspect.signature(workflow).parameters.values())[:-1]
    shared = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=_DEFAULTS.get(name), annotation=kind)
        for name, kind in _SHARED.items()
    ]
    command.__doc__ = workflow.__doc__
    command.__signature__ = inspect.Signature(own + shared)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in own + shared}
    return command
