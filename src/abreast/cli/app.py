"""The `abreast` command."""

import gc
import signal
import sys
from typing import Annotated

import typer

import abreast
from abreast.cli import ab, bisect, golden, history, load, machine, model, run, saved, tune

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
app.command("ab")(ab.command)
app.command("run")(run.command)
app.command("bisect")(bisect.command)
app.command("model")(model.command)
app.command("tune")(tune.command)
app.command("load")(load.command)
app.add_typer(golden.app, name="golden")
app.command("report")(saved.report)
app.command("compare")(saved.compare)
app.command("history")(history.command)
app.add_typer(machine.app, name="machine")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"abreast {abreast.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Tell whether a change made code slower or wrong, by measuring both sides abreast."""


def main() -> None:
    gc.set_threshold(50_000)  # imports and saved runs make many objects and few cycles
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a cancelled CI job keeps its results too
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        app(prog_name="abreast")
    except abreast.AbreastError as error:
        print(f"abreast: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except OSError as error:
        print(f"abreast: {error}", file=sys.stderr)
        sys.exit(3)
    except Exception:  # Python's own status, 1, would read as a finding
        sys.excepthook(*sys.exc_info())
        sys.exit(3)
