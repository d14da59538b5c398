"""Runs on disk. A file is replaced whole, so a reader never meets half of one."""

import os
import re
import secrets
import tempfile
from pathlib import Path
from typing import Any

import msgspec

from abreast.results.combination import sections
from abreast.results.run import Run
from abreast.results.score import scores
from abreast.worker.errors import UsageError

FOLDER = ".abreast"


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


def document(run: Run) -> dict[str, Any]:
    """The run with its scores, which follow from its rows and so are never read back."""
    fields = msgspec.structs.asdict(run)
    bulk = {name: fields.pop(name) for name in ("rows", "samples")}
    return fields | {"scores": [score for section in sections(run) for score in scores(section)]} | bulk


def encode(run: Run) -> bytes:
    return msgspec.json.encode(document(run)) + b"\n"


def folder(root: Path, name: str) -> Path:
    """In the project's store, which git is told to ignore."""
    (root / FOLDER / name).mkdir(parents=True, exist_ok=True)
    if not (ignore := root / FOLDER / ".gitignore").exists():
        ignore.write_text("*\n")
    return root / FOLDER / name


def name(run: Run, mark: str) -> str:
    """Of its file, in any store."""
    return f"{re.sub(r'[^0-9T]', '', run.started[:19]) or 'undated'}-{run.kind}-{mark}.json"


def new_path(root: Path, run: Run) -> Path:
    return folder(root, "runs") / name(run, secrets.token_hex(6))
