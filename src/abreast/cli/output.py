"""Shows progress while a workflow runs, then prints and writes its Run."""

import contextlib
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from abreast.cli.options import Format
from abreast.cli.progress import ProgressLine
from abreast.render import files
from abreast.results.run import Interrupted, Run
from abreast.worker.errors import UsageError, describe
from abreast.workflows.journal import Observer

_INTERRUPTED = 130
_PIPED_WIDTH = 80


def deliver(
    workflow: Callable[[Observer], Run],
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
    exports: dict[object, Callable[[Run], None]] = {target: partial(files.save, path=target) for target in targets}
    exports |= {"the result files": also} if also else {}
    faults = [fault for target, export in exports.items() if (fault := _export(run, target, export))]
    if printed is Format.table:
        _print_table(run)
    else:
        sys.stdout.buffer.write(files.written(run, printed))
        sys.stdout.flush()
    for fault in faults:
        print(f"abreast: {fault}", file=sys.stderr)
    if faults and judge and run.kind != "compare":
        print("abreast: The run is kept in .abreast/runs/, and `abreast report` can write it again.", file=sys.stderr)
    return max(status, UsageError.exit_status) if faults else status


def _print_table(run: Run) -> None:
    from rich.console import Console

    from abreast.render import terminal

    width = None if sys.stdout.isatty() or os.environ.get("COLUMNS") else _PIPED_WIDTH
    colours = None if os.environ.get("NO_COLOR") else "auto"  # rich alone would leave bold on
    terminal.show(run, Console(width=width, color_system=colours))  # type: ignore[arg-type]


def _export(run: Run, target: object, export: Callable[[Run], None]) -> str | None:
    """Whatever goes wrong with one file, the others are written and the result is printed."""
    try:
        export(run)
    except UsageError as error:
        return str(error)
    except Exception as error:
        return f"Cannot write {target}: {describe(error)}"
    return None


def refuse_overwriting(sources: Sequence[Path], targets: Sequence[Path]) -> None:
    from abreast.results.readers import files_in

    for target in filter(os.path.isfile, targets):
        if any(file.exists() and file.samefile(target) for source in sources for file in files_in(source)):
            raise UsageError(f"Cannot write {target}: it is one of the files being read.")
