"""The command line of `abreast run`."""

from typing import Any

import typer

import abreast
from abreast.commands.shared.options import Paths, Python
from abreast.commands.shared.suite_command import suite_command


@suite_command
def command(path: Paths = None, python: Python = None, **settings: Any) -> abreast.Run:
    """Measure a suite, with each benchmark's variants side by side, or the models of a YAML or TOML config."""
    return abreast.run(path, python=python, **settings)


def register(app: typer.Typer) -> None:
    app.command("run")(command)
