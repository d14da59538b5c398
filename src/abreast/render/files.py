"""The formats in which a run is written."""

import os
from importlib import import_module
from pathlib import Path

from abreast.results import store
from abreast.results.run import Run
from abreast.worker.errors import UsageError

WRITERS = {
    "json": ("results.store", "encode"),
    "xlsx": ("render.excel", "as_xlsx"),
    "html": ("render.html", "as_html"),
    "md": ("render.markdown", "as_markdown"),
    "csv": ("render.flat", "as_csv"),
}
"""By a file's ending. They are named, so that only the one in use is imported."""


def written(run: Run, ending: str) -> bytes:
    module, function = WRITERS[ending]
    made: str | bytes = getattr(import_module(f"abreast.{module}"), function)(run)
    return made.encode() if isinstance(made, str) else made


def check_target(path: Path) -> None:
    """Refuse a file that could not be written, before any time is spent on measuring."""
    if path.suffix.lower()[1:] not in WRITERS:
        raise UsageError(f"Cannot write {path}: its name must end in one of {', '.join(f'.{end}' for end in WRITERS)}.")
    try:
        if path.is_dir():
            raise UsageError(f"Cannot write {path}: it is a folder.")
        if path.exists() and not os.access(path, os.W_OK):
            raise UsageError(f"Cannot write {path}: it is read-only.")
        if path.is_file() or not path.exists():
            store.check_folder(path.resolve().parent)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None


def save(run: Run, path: Path) -> None:
    check_target(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        store.write_atomically(path, written(run, path.suffix.lower()[1:]))
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
