"""The options of `abreast history`."""

from typing import Annotated, Any

import typer

import abreast
from abreast.commands.shared.options import Texts, option
from abreast.commands.shared.suite_command import shared_command

_Text = str | None


@shared_command(("select", "threshold", "metadata", "cache_dir"), judge=False)
def command(
    store: Annotated[
        _Text,
        typer.Argument(
            metavar="STORE", help="A folder, or a URL such as s3://bucket/runs. Default: .abreast/.", show_default=False
        ),
    ] = None,
    machine: Annotated[
        _Text, option("--machine", metavar="TEXT", help="Only machines whose name contains TEXT.")
    ] = None,
    branch: Annotated[
        _Text, option("--branch", metavar="REV", help="Show the commits of this branch. Default: HEAD.")
    ] = None,
    by_time: Annotated[bool, option("--by-time", help="Show every run, in the order in which they were made.")] = False,
    add: Annotated[
        Texts,
        option(
            "--add", metavar="FILE", help="First put a result file, or a folder of them, into the store. Repeatable."
        ),
    ] = None,
    commit: Annotated[
        _Text, option("--commit", metavar="REV", help="The commit that the added files measured.")
    ] = None,
    **settings: Any,
) -> abreast.Run:
    """Show the figures of saved runs from commit to commit, and where they changed."""
    return abreast.history(store, machine=machine, branch=branch, by_time=by_time, add=add, commit=commit, **settings)


def register(app: typer.Typer) -> None:
    app.command("history")(command)
