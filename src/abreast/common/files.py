"""Writes files safely."""

import os
import secrets
import tempfile
from pathlib import Path

from abreast.common.errors import UsageError


def write_atomically(path: Path, data: bytes) -> None:
    path = path.resolve()
    if path.exists() and not path.is_file():  # a pipe or a device
        path.write_bytes(data)
        return
    draft = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def check_folder(folder: Path) -> None:
    """Refuse a folder that could not be made or written to."""
    try:
        tempfile.TemporaryFile(dir=next(p for p in [folder, *folder.resolve().parents] if p.exists())).close()
    except OSError as error:
        raise UsageError(f"Cannot write to {folder}: {error.strerror}.") from None
