"""Shows progress while a workflow runs, then prints and writes its Run."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from rich.console import Console

from abreast.cli.options import Format
from abreast.cli.progress import ProgressLine
from abreast.render import files, terminal
from abreast.results.run import Interrupted, Run
from abreast.workflows.recorder import Observer

_INTERRUPTED = 130


def deliver(workflow: Callable[[Observer], Run], printed: Format, targets: Sequence[Path]) -> int:
    """Returns the exit status."""
    for target in targets:
        files.check_target(target)
    try:
        with contextlib.closing(ProgressLine(sys.stderr)) as progress:
            run = workflow(progress.show)
        status = run.exit_status
    except Interrupted as interrupted:
        run, status = interrupted.run, _INTERRUPTED
    try:
        for target in targets:
            files.save(run, target)
    finally:
        if printed is Format.table:
            terminal.show(run, Console(width=None if sys.stdout.isatty() else 120))
        else:
            sys.stdout.buffer.write(files.WRITERS[printed](run))
            sys.stdout.flush()
    return status
