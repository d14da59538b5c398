"""Where a project's runs, trials and winners are kept."""

import re
import secrets
from pathlib import Path

from abreast.common.files import ignore_in_git, write_atomically
from abreast.results import formats
from abreast.results.run import RunRecord

FOLDER = ".abreast"

_saved_files: dict[tuple[str, str, float], Path] = {}  # by each run's kind, start and duration


def make_folder(root: Path, name: str) -> Path:
    """Return a folder in the project's `.abreast/`, after making it and telling git to ignore it."""
    (root / FOLDER / name).mkdir(parents=True, exist_ok=True)
    ignore_in_git(root / FOLDER)
    return root / FOLDER / name


def file_name(run: RunRecord, mark: str) -> str:
    """Return the name of a run's file. Names sort by time, and `mark` keeps those of the same second apart."""
    timestamp = re.sub(r"[^0-9T]", "", run.started[: len("YYYY-MM-DDThh:mm:ss")])
    return f"{timestamp or 'undated'}-{run.kind}-{mark}.json"


def new_path(root: Path, run: RunRecord) -> Path:
    return make_folder(root, "runs") / file_name(run, secrets.token_hex(6))


def save(run: RunRecord, file: Path) -> None:
    write_atomically(file, formats.encode(run))
    _saved_files[run.kind, run.started, run.seconds] = file


def saved_file(run: RunRecord) -> Path | None:
    """Return the file in which this process has saved the run as it is now, if it has."""
    return _saved_files.get((run.kind, run.started, run.seconds))
