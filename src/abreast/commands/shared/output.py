"""Shows progress while a workflow runs, then prints and writes its Run."""

import contextlib
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from abreast.commands.shared.options import Format
from abreast.commands.shared.progress import ProgressLine
from abreast.commands.shared.run import Interrupted, Run
from abreast.common.errors import UsageError, describe
from abreast.common.progress import ProgressCallback
from abreast.reporting import files

_INTERRUPTED = 130
_PIPED_WIDTH = 80


def deliver(
    workflow: Callable[[ProgressCallback], Run],
    printed: Format,
    targets: Sequence[Path],
    judge: bool = True,
    also: Callable[[Run], None] | None = None,
) -> int:
    """Returns the exit status, in which the run's findings count only if `judge`. `also` is one more export."""
    for target in targets:
        files.check_target(target)
    try:
        with contextlib.closing(ProgressLine(sys.stderr)) as progress:
            run = workflow(progress.show)
        status = run.exit_status if judge else 0
    except Interrupted as interrupted:
        run, status = interrupted.run, _INTERRUPTED
    exports: dict[object, Callable[[Run], None]] = {target: partial(Run.save, path=target) for target in targets}
    exports |= {"the result files": also} if also else {}
    faults = [fault for target, export in exports.items() if (fault := _export(run, target, export))]
    if printed is Format.table:
        _print_table(run)
    else:
        sys.stdout.buffer.write(run.render(printed))
        sys.stdout.flush()
    for fault in faults:
        print(f"abreast: {fault}", file=sys.stderr)
    if faults and judge and not run.is_measured_apart:
        print("abreast: The run is kept in .abreast/runs/, and `abreast report` can write it again.", file=sys.stderr)
    return max(status, UsageError.exit_status) if faults else status


def _print_table(run: Run) -> None:
    from rich.console import Console

    from abreast.reporting import terminal

    width = None if sys.stdout.isatty() or os.environ.get("COLUMNS") else _PIPED_WIDTH
    colours = None if os.environ.get("NO_COLOR") else "auto"  # rich alone would leave bold on
    terminal.show(run.reports(), Console(width=width, color_system=colours))  # type: ignore[arg-type]


def _export(run: Run, target: object, export: Callable[[Run], None]) -> str | None:
    """Whatever goes wrong with one file, the others are written and the result is printed."""
    try:
        export(run)
    except UsageError as error:
        return str(error)
    except Exception as error:
        return f"Cannot write {target}: {describe(error)}"
    return None
