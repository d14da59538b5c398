"""Writes winners into a file that can be committed, and shipped with a program."""

import json
from collections.abc import Iterable
from pathlib import Path

from abreast.common.errors import UsageError
from abreast.common.files import check_folder, write_atomically
from abreast.worker import winners
from abreast.worker.winners import ExportedWinner


def check_target(file: Path) -> None:
    """Refuse a file that could not be written, or that holds something else, before any time is spent on tuning."""
    check_folder(file.resolve().parent)
    if file.exists():
        winners.read_export(file)


def add_winners(file: Path, new_winners: Iterable[ExportedWinner]) -> None:
    """Add winners to the file. It keeps those of other cases and of other hardware."""
    earlier = winners.read_export(file) if file.exists() else []
    by_key = {json.dumps({**winner, "knobs": None}, sort_keys=True): winner for winner in [*earlier, *new_winners]}
    ordered = [by_key[key] for key in sorted(by_key)]  # A fixed order keeps the file's diffs small.
    document = {"format": winners.EXPORT_FORMAT, "version": winners.EXPORT_VERSION, "winners": ordered}
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, f"{json.dumps(document, indent=2)}\n".encode())
    except OSError as error:
        raise UsageError(f"Cannot write {file}: {error.strerror}. The same command will reuse the trials.") from None
