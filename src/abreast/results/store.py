"""Runs on disk. A file is replaced whole, so a reader never meets half of one."""

import os
import secrets
from pathlib import Path

import msgspec

from abreast.results.run import FORMAT, VERSION, Run
from abreast.worker.errors import UsageError

FOLDER = ".abreast"


class _Heading(msgspec.Struct):
    format: object = None
    version: object = None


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


def encode(run: Run) -> bytes:
    return msgspec.json.encode(run) + b"\n"


def new_path(root: Path, run: Run) -> Path:
    """A new name in the project's store, which git is told to ignore."""
    runs = root / FOLDER / "runs"
    runs.mkdir(parents=True, exist_ok=True)
    if not (ignore := root / FOLDER / ".gitignore").exists():
        ignore.write_text("*\n")
    stamp = run.started[:19].replace("-", "").replace(":", "")
    return runs / f"{stamp}-{run.kind}-{secrets.token_hex(3)}.json"


def open_run(path: str | os.PathLike[str]) -> Run:
    """Read a run that abreast saved or printed as JSON."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
        heading = msgspec.json.decode(text, type=_Heading)
        if heading.format == FORMAT and heading.version == VERSION:
            return msgspec.json.decode(text, type=Run)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not a whole abreast run: {error}.") from None
    if heading.format != FORMAT:
        raise UsageError(f"{path} is not an abreast run: it lacks the format name {FORMAT!r}.")
    raise UsageError(
        f"{path} has format version {heading.version!r}, and this abreast reads {VERSION}. Upgrade abreast."
    )
