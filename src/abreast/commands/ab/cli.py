"""`abreast ab`."""

from typing import Annotated, Any

import typer

import abreast
from abreast.commands.shared.options import Paths, Texts, option
from abreast.commands.shared.suite_command import suite_command


@suite_command
def command(
    path: Paths = None,
    base: Annotated[
        str | None,
        option(
            "--base",
            metavar="REV",
            help="Default: the merge base with the default branch. REV... means the merge base with REV.",
        ),
    ] = None,
    head: Annotated[str | None, option("--head", metavar="REV", help="Default: the working tree.")] = None,
    python: Annotated[
        Texts, option("--python", metavar="PATH", help="The interpreter. Two or more are compared with each other.")
    ] = None,
    env: Annotated[
        Texts, option("--env", metavar="PACKAGES", help="Packages to add, as for pip. Two or more sets are compared.")
    ] = None,
    accept: Annotated[
        Texts, option("--accept", metavar="CASE", help="Let an intended change pass. Repeatable.")
    ] = None,
    reason: Annotated[Texts, option("--reason", metavar="TEXT", help="Why it is accepted, for the report.")] = None,
    explain: Annotated[bool, option("--explain", help="Profile each regression, and list what grew.")] = False,
    **settings: Any,
) -> abreast.Run:
    """Find the benchmarks that a change made slower or wrong."""
    return abreast.ab(
        path, base=base, head=head, python=python, env=env, accept=accept, reason=reason, explain=explain, **settings
    )


def register(app: typer.Typer) -> None:
    app.command("ab")(command)
