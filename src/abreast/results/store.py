"""Where a project's runs, trials and winners are kept."""

import re
import secrets
from pathlib import Path

from abreast.results.run import RunRecord

FOLDER = ".abreast"


def make_folder(root: Path, name: str) -> Path:
    """Return a folder in the project's `.abreast/`, after making it and telling git to ignore it."""
    (root / FOLDER / name).mkdir(parents=True, exist_ok=True)
    if not (ignore := root / FOLDER / ".gitignore").exists():
        ignore.write_text("*\n")
    return root / FOLDER / name


def file_name(run: RunRecord, mark: str) -> str:
    """Return the name of a run's file. Names sort by time, and `mark` keeps those of the same second apart."""
    timestamp = re.sub(r"[^0-9T]", "", run.started[: len("YYYY-MM-DDThh:mm:ss")])
    return f"{timestamp or 'undated'}-{run.kind}-{mark}.json"


def new_path(root: Path, run: RunRecord) -> Path:
    return make_folder(root, "runs") / file_name(run, secrets.token_hex(6))
