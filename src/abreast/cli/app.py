"""The `abreast` command."""

import gc
import signal
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Annotated, Any

import typer

from abreast.cli import overwriting, streams, verbose
from abreast.commands import COMMANDS
from abreast.common.errors import AbreastError
from abreast.common.version import VERSION

# Imports and saved runs make many objects and few cycles, so frequent collections would only cost time.
_GC_THRESHOLD = 50_000


def wrap_commands(group: typer.Typer, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Apply a decorator to each command of a group and of the groups inside it."""
    for command in group.registered_commands:
        if command.callback:
            command.callback = wrap(command.callback)
    for inner in group.registered_groups:
        if subcommands := inner.typer_instance:
            wrap_commands(subcommands, wrap)
            if (default := subcommands.registered_callback) and default.callback:
                default.callback = wrap(default.callback)


app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
for package in COMMANDS:
    import_module(f"abreast.commands.{package}.cli").register(app)
wrap_commands(app, overwriting.with_check)
wrap_commands(app, verbose.with_option)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"abreast {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Tell whether a change made code slower or wrong, by measuring both sides abreast."""


def main() -> None:
    """Run the command line, and turn each error into a message and an exit status."""
    gc.set_threshold(_GC_THRESHOLD)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # A cancelled CI job keeps its results too.
    streams.prepare()
    try:
        app(prog_name="abreast")
    except AbreastError as error:
        print(f"abreast: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except OSError as error:
        print(f"abreast: {error}", file=sys.stderr)
        sys.exit(AbreastError.exit_status)
    except Exception:  # Python would exit with 1, which means that abreast found a regression.
        sys.excepthook(*sys.exc_info())
        sys.exit(AbreastError.exit_status)
