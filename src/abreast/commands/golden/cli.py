"""`abreast golden` and its commands."""

from typing import Annotated, Any

import typer

import abreast
from abreast.commands.shared.options import Format, Paths, Python, option
from abreast.commands.shared.suite_command import BUILD_OPTIONS, SELECTION_OPTIONS, shared_command

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Stored outputs and gradients.")
_RUN_OPTIONS = (*SELECTION_OPTIONS, *BUILD_OPTIONS, "fail_on")


@app.command()
@shared_command(_RUN_OPTIONS)
def record(
    path: Paths = None,
    reason: Annotated[
        str | None, option("--reason", metavar="TEXT", help="Replace the goldens that differ, and store this reason.")
    ] = None,
    new_inputs: Annotated[bool, option("--new-inputs", help="With a reason, record on the present inputs.")] = False,
    no_finite_differences: Annotated[
        bool, option("--no-finite-differences", help="Accept gradients that are inexact on purpose.")
    ] = False,
    python: Python = None,
    **settings: Any,
) -> abreast.Run:
    """Record the goldens that are missing."""
    return abreast.record_goldens(
        path,
        reason=reason,
        new_inputs=new_inputs,
        finite_differences=not no_finite_differences,
        python=python,
        **settings,
    )


@app.command()
@shared_command(_RUN_OPTIONS)
def check(path: Paths = None, python: Python = None, **settings: Any) -> abreast.Run:
    """Run each benchmark on its golden's inputs, and compare the results."""
    return abreast.check_goldens(path, python=python, **settings)


@app.command()
@shared_command((), Format.md, judge=False)
def diff(
    path: Paths = None,
    base: Annotated[
        str | None, option("--base", metavar="REV", help="Default: the merge base with the default branch.")
    ] = None,
    **_: Any,
) -> abreast.Run:
    """Show what this branch changed in the goldens, as Markdown unless --format says otherwise."""
    return abreast.diff_goldens(path, base=base)


@app.command()
@shared_command((*SELECTION_OPTIONS, *BUILD_OPTIONS), judge=False)
def coverage(path: Paths = None, python: Python = None, **settings: Any) -> abreast.Run:
    """List the torch operators that the goldens exercise, and those that they do not."""
    return abreast.golden_coverage(path, python=python, **settings)


@app.command()
@shared_command(BUILD_OPTIONS, judge=False)
def prune(
    path: Paths = None,
    dry_run: Annotated[bool, option("--dry-run", help="List the goldens, and remove nothing.")] = False,
    python: Python = None,
    **settings: Any,
) -> abreast.Run:
    """Remove the goldens whose benchmark or test is gone."""
    return abreast.prune_goldens(path, dry_run=dry_run, python=python, **settings)


def register(parent: typer.Typer) -> None:
    parent.add_typer(app, name="golden")
