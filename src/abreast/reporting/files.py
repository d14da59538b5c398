"""The formats in which a run is written."""

import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from abreast.common.errors import UsageError
from abreast.common.files import check_folder, write_atomically
from abreast.reporting.layout import Report
from abreast.results import formats
from abreast.results.run import RunRecord

FORMATS = ("json", "xlsx", "html", "md", "csv")


def render(run: RunRecord, reports: Callable[[], Sequence[Report]], format: str) -> bytes:
    """Return the content of a file in one of `FORMATS`. Only that format's writer is imported, since some are slow."""
    match format:
        case "json":
            return formats.encode(run)
        case "csv":
            from abreast.reporting.flat import as_csv

            return as_csv(run).encode()
        case "md":
            from abreast.reporting.markdown import as_markdown

            return as_markdown(reports()).encode()
        case "html":
            from abreast.reporting.html import as_html

            return as_html(run, reports()).encode()
        case "xlsx":
            from abreast.reporting.excel import as_xlsx

            return as_xlsx(run, reports())
    raise UsageError(f"There is no format {format!r}. Choose from: {', '.join(FORMATS)}.")


def check_target(path: Path) -> None:
    """Refuse a file that could not be written, before any time is spent on measuring."""
    if path.suffix.lower()[1:] not in FORMATS:
        raise UsageError(f"Cannot write {path}: its name must end in one of {', '.join(f'.{end}' for end in FORMATS)}.")
    try:
        with contextlib.suppress(FileNotFoundError):
            path.stat()  # Unlike the tests below, this raises for a name that is too long or a path through a file.
        if path.is_dir():
            raise UsageError(f"Cannot write {path}: it is a folder.")
        if path.exists() and not os.access(path, os.W_OK):
            raise UsageError(f"Cannot write {path}: it is read-only.")
        if path.is_file() or not path.exists():
            check_folder(path.resolve().parent)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None


def save(path: Path, content: Callable[[str], bytes]) -> None:
    """Write the file. `content` is called with the format that its ending names."""
    check_target(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content(path.suffix.lower()[1:]))
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
