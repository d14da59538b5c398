"""Refuses an output file that is also one of the command's inputs, whichever option names that input."""

import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from abreast.common.errors import UsageError

_OUTPUT_OPTIONS = ("output", "report", "save_requests", "export")
_RESULT_FOLDER_OPTIONS = ("files", "old", "new", "store", "add")  # Every result file in such a folder is read.


def with_check(command: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(command)
    def run(**options: Any) -> Any:
        targets = [path for name in _OUTPUT_OPTIONS for path in _texts(options.get(name)) if os.path.isfile(path)]
        for target in targets:
            if any(os.path.isfile(path) and os.path.samefile(path, target) for path in _inputs(options)):
                raise UsageError(f"Cannot write {target}: it is one of the files being read.")
        return command(**options)

    return run


def _inputs(options: dict[str, Any]) -> Iterator[str | Path]:
    """Yield everything among the options that may be the path of an input, including each word of a shell command."""
    for name, value in options.items():
        if name in _OUTPUT_OPTIONS:
            continue
        for text in _texts(value):
            yield text
            yield from (word.strip("'\"<;") for word in text.split())
            if name in _RESULT_FOLDER_OPTIONS and os.path.isdir(text):
                from abreast.commands.saved.opening import files_in  # Imported late, so that --help stays quick.

                yield from files_in(Path(text))


def _texts(value: object) -> list[str]:
    items = value if isinstance(value, (list, tuple)) else [value]
    return [os.fspath(item) for item in items if isinstance(item, (str, Path))]
