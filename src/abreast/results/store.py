"""Where a project's runs, trials and winners are kept."""

import re
import secrets
from pathlib import Path

from abreast.results.run import RunRecord

FOLDER = ".abreast"


def folder(root: Path, name: str) -> Path:
    """In the project's store, which git is told to ignore."""
    (root / FOLDER / name).mkdir(parents=True, exist_ok=True)
    if not (ignore := root / FOLDER / ".gitignore").exists():
        ignore.write_text("*\n")
    return root / FOLDER / name


def name(run: RunRecord, mark: str) -> str:
    """Of its file, in any store."""
    return f"{re.sub(r'[^0-9T]', '', run.started[:19]) or 'undated'}-{run.kind}-{mark}.json"


def new_path(root: Path, run: RunRecord) -> Path:
    return folder(root, "runs") / name(run, secrets.token_hex(6))
