"""Writes files safely."""

import contextlib
import os
import secrets
import shutil
import tempfile
from pathlib import Path

from abreast.common.errors import UsageError


def write_atomically(path: Path, data: bytes) -> None:
    """Replace a file in one step, so that a reader or a kill never leaves it half written. It keeps its mode."""
    path = path.resolve()
    if path.exists() and not path.is_file():  # A pipe or a device cannot be replaced.
        path.write_bytes(data)
        return
    temporary = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("wb") as file:
            with contextlib.suppress(OSError):  # The file is new, or its file system has no modes.
                shutil.copymode(path, temporary)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def ignore_in_git(folder: Path) -> None:
    """Give a folder a `.gitignore` that ignores all of it. An empty one, which a full disk can leave, is replaced."""
    file = folder / ".gitignore"
    if not file.exists() or not file.stat().st_size:
        write_atomically(file, b"*\n")


def check_folder(folder: Path) -> None:
    """Raise a UsageError if the folder could not be made or written to."""
    try:
        tempfile.TemporaryFile(dir=next(filter(_exists, [folder, *folder.resolve().parents]))).close()
    except OSError as error:
        raise UsageError(f"Cannot write to {folder}: {error.strerror}.") from None


def _exists(path: Path) -> bool:
    """Return whether the path exists. Unlike `Path.exists`, raise for other errors, such as a name that is too long."""
    try:
        path.stat()
    except FileNotFoundError:
        return False
    return True
