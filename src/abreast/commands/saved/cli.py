"""The options of `abreast report` and `abreast compare`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import abreast
from abreast.commands.shared import options


def _argument(name: str, help: str) -> Any:
    return typer.Argument(metavar=name, help=help, show_default=False)


def report(
    files: Annotated[list[Path], _argument("FILE...", "Saved runs, other tools' result files, or folders of them.")],
    weight: options.Weight = None,
    metadata: options.Metadata = None,
    fail_on: options.FailOn = None,
    format: options.OutputFormat = options.Format.table,
    output: options.Output = None,
) -> None:
    """Show saved runs, other tools' included, or write them in another format.

    The exit status is 0 whatever they hold, unless --fail-on is given.
    """
    from abreast.commands.shared.output import run_and_report

    settings = options.as_keywords({"weights": weight, "metadata": metadata, "fail_on": fail_on})
    raise typer.Exit(
        run_and_report(lambda _: abreast.report(files, **settings), format, output or [], fail_on is not None)
    )


def compare(
    old: Annotated[Path, _argument("OLD", "The base: a result file, or a folder of them.")],
    new: Annotated[Path, _argument("NEW", "The head: a result file, or a folder of them.")],
    select: options.Select = None,
    threshold: options.Threshold = None,
    drift: Annotated[
        str | None,
        options.option("--drift", metavar="PERCENT", help="The most by which runs of identical code differ, if known."),
    ] = None,
    weight: options.Weight = None,
    fail_on: options.FailOn = None,
    format: options.OutputFormat = options.Format.table,
    output: options.Output = None,
) -> None:
    """Compare two saved runs, other tools' included."""
    from abreast.commands.shared.output import run_and_report

    arguments = {"select": select, "threshold": threshold, "drift": drift, "weights": weight, "fail_on": fail_on}
    settings = options.as_keywords(arguments)
    raise typer.Exit(run_and_report(lambda _: abreast.compare(old, new, **settings), format, output or []))


def register(app: typer.Typer) -> None:
    app.command("report")(report)
    app.command("compare")(compare)
