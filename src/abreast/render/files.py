"""The formats in which a run is written."""

import os
from collections.abc import Callable
from pathlib import Path

from abreast.render.markdown import as_markdown
from abreast.results import store
from abreast.results.run import Run
from abreast.worker.errors import UsageError

WRITERS: dict[str, Callable[[Run], bytes]] = {"json": store.encode, "md": lambda run: as_markdown(run).encode()}


def check_target(path: Path) -> None:
    """Refuse a file that could not be written, before any time is spent on measuring."""
    if path.suffix.lower()[1:] not in WRITERS:
        raise UsageError(f"Cannot write {path}: its name must end in {' or '.join(f'.{end}' for end in WRITERS)}.")
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if path.is_dir():
        raise UsageError(f"Cannot write {path}: it is a folder.")
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UsageError(f"Cannot write {path}: {folder} is not a folder that you can write to.")


def save(run: Run, path: Path) -> None:
    check_target(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        store.write_atomically(path, WRITERS[path.suffix.lower()[1:]](run))
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
