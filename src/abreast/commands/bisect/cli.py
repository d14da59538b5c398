"""`abreast bisect`."""

from typing import Annotated, Any

import typer

import abreast
from abreast.commands.shared.options import Paths, Python, option
from abreast.commands.shared.suite_command import BUILD_OPTIONS, SELECTION_OPTIONS, TIMING_OPTIONS, shared_command


@shared_command(
    (*SELECTION_OPTIONS, *BUILD_OPTIONS, *TIMING_OPTIONS, "command", "smoke", "one_at_a_time", "pytest_args")
)
def command(
    good: Annotated[str, typer.Argument(help="The older revision, or version.")],
    bad: Annotated[str, typer.Argument(help="The newer one.")],
    path: Paths = None,
    package: Annotated[
        str | None,
        option("--package", metavar="NAME", help="Bisect its published versions. pip's options may follow it."),
    ] = None,
    python: Python = None,
    **settings: Any,
) -> abreast.Run:
    """Find the commits that changed a benchmark's time, memory or outputs."""
    return abreast.bisect(good, bad, path, package=package, python=python, **settings)


def register(app: typer.Typer) -> None:
    app.command("bisect")(command)
