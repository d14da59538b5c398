"""Shows progress while a command runs, then prints and writes its Run."""

import contextlib
import logging
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from abreast.commands.shared.options import Format
from abreast.commands.shared.progress import ProgressLine
from abreast.commands.shared.run import Interrupted, Run
from abreast.common.errors import UsageError, describe_error
from abreast.common.progress import ProgressCallback
from abreast.reporting import files
from abreast.results import store

logger = logging.getLogger(__name__)

_INTERRUPTED_STATUS = 130  # what a shell reports for a process that Ctrl-C ended
_PIPED_WIDTH = 80


def run_and_report(
    workflow: Callable[[ProgressCallback], Run],
    printed: Format,
    targets: Sequence[Path],
    judge: bool = True,
    also: Callable[[Run], None] | None = None,
) -> int:
    """Run a command's function, print its result, write it to `targets`, and return the exit status.

    The run's findings count in the status only if `judge` is set. `also` writes further files.
    """
    for target in targets:
        files.check_target(target)
    try:
        with contextlib.closing(ProgressLine(sys.stderr)) as progress:
            run = workflow(progress.show)
        status = run.exit_status if judge else 0
    except Interrupted as interrupted:
        run = interrupted.run
        status = _INTERRUPTED_STATUS
    if logger.isEnabledFor(logging.INFO):
        _log_status(run, status)
    exports: dict[object, Callable[[Run], None]] = {target: partial(Run.save, path=target) for target in targets}
    if also:
        exports["the result files"] = also
    errors = [message for target, export in exports.items() if (message := _export(run, target, export))]
    if printed is Format.table:
        _print_table(run)
    else:
        sys.stdout.buffer.write(run.render(printed))
        sys.stdout.flush()
    for message in errors:
        print(f"abreast: {message}", file=sys.stderr)
    if errors and (file := store.saved_file(run)):
        print(f"abreast: The run is kept in {file}, and `abreast report` can write it again.", file=sys.stderr)
    return max(status, UsageError.exit_status) if errors else status


def _log_status(run: Run, status: int) -> None:
    findings = ", ".join(f"{len(cases)} {kind}" for kind, cases in run.findings().items() if cases)
    logger.info(
        "The run gives exit status %d. Failed rows: %d. Findings: %s. --fail-on: %s.",
        status,
        len(run.failures()),
        findings or "none",
        ",".join(run.fail_on) or "none",
    )


def _print_table(run: Run) -> None:
    from rich.console import Console

    from abreast.reporting import terminal

    width = None if sys.stdout.isatty() or os.environ.get("COLUMNS") else _PIPED_WIDTH
    colours = None if os.environ.get("NO_COLOR") else "auto"  # Otherwise rich would still print bold text.
    terminal.show(run.reports(), Console(width=width, color_system=colours))  # type: ignore[arg-type]


def _export(run: Run, target: object, export: Callable[[Run], None]) -> str | None:
    """Write one file, and return a message if that fails, so that the other files are still written."""
    try:
        export(run)
    except UsageError as error:
        return str(error)
    except Exception as error:
        return f"Cannot write {target}: {describe_error(error)}"
    return None
