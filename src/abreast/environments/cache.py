"""The cache of builds, dependencies and checkouts. Runs share it through file locks, which end with their process."""

import contextlib
import fcntl
import itertools
import logging
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import platformdirs

from abreast.common.errors import UsageError
from abreast.common.files import ignore_in_git

logger = logging.getLogger(__name__)

DEFAULT_SIZE = 20 * 10**9
_SIZE_FILE = ".size"  # It is written last, so it also marks an entry as complete.
_PRUNE_EVERY_SECONDS = 24 * 3600  # Adding up the sizes takes time, so a run that adds nothing seldom does it.


def default_folder() -> str:
    return os.environ.get("ABREAST_CACHE_DIR") or platformdirs.user_cache_dir("abreast")


class Cache:
    def __init__(self, folder: Path, limit: int, exit_stack: contextlib.ExitStack) -> None:
        """Open the cache. What this run uses stays locked until `exit_stack` closes."""
        self.folder = folder.expanduser().resolve() / "v1"
        self._limit = limit
        self._exit_stack = exit_stack
        try:
            for name in ("entries", "locks"):
                (self.folder / name).mkdir(parents=True, exist_ok=True)
            ignore_in_git(self.folder)
        except OSError as error:
            raise UsageError(f"Cannot write to the cache {folder}: {error.strerror}. Give --cache-dir.") from None
        self._has_grown = False
        self._growing: list[Path] = []
        self._used: set[str] = set()
        exit_stack.callback(self._prune)

    def has(self, name: str) -> bool:
        """Return whether `entry` would find this folder filled already."""
        return (self.folder / "entries" / name / _SIZE_FILE).exists()

    def entry(self, name: str, fill: Callable[[Path], None], *, is_small: bool = False) -> Path:
        """Return a folder that `fill` fills once, and that is then only read. A small one causes no pruning."""
        folder = self._use(name)
        with self._lock(f"{name}.fill", fcntl.LOCK_EX):
            if not (folder / _SIZE_FILE).exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                try:
                    fill(folder)
                except BaseException:
                    shutil.rmtree(folder, ignore_errors=True)
                    raise
                (folder / _SIZE_FILE).write_text(str(_size(folder)))
                self._has_grown |= not is_small
        return folder

    def shared_folder(self, name: str) -> Path:
        """Return a folder that all runs may write to at once."""
        folder = self._use(name)
        folder.mkdir(exist_ok=True)
        return folder

    def growing_folder(self, name: str) -> Path:
        """Return a shared folder that may grow a lot, and check the cache's size when the run ends."""
        folder = self.shared_folder(name)
        self._growing.append(folder)
        return folder

    def workspace(self, name: str) -> Path:
        """Return a folder for this run alone. It is the same one as last time, unless another run holds that."""
        for number in itertools.count():
            with contextlib.suppress(BlockingIOError):
                self._exit_stack.enter_context(self._lock(f"{name}-{number}.fill", fcntl.LOCK_EX | fcntl.LOCK_NB))
                return self.shared_folder(f"{name}-{number}")
        raise AssertionError

    @contextlib.contextmanager
    def exclusive(self, name: str) -> Iterator[Path]:
        """Yield a folder at one fixed path, for which runs take turns."""
        with self._lock(f"{name}.fill", fcntl.LOCK_EX):
            yield self.shared_folder(name)

    def _use(self, name: str) -> Path:
        """Protect an entry from pruning until the run ends, and return its folder."""
        self._exit_stack.enter_context(self._lock(name, fcntl.LOCK_SH))
        self._used.add(name)
        (self.folder / "locks" / name).touch()
        return self.folder / "entries" / name

    @contextlib.contextmanager
    def _lock(self, name: str, mode: int) -> Iterator[None]:
        with (self.folder / "locks" / name).open("a") as file:
            fcntl.flock(file, mode)
            yield

    def _prune(self) -> None:
        """Remove the entries that were used longest ago, until the rest fits the limit."""
        stamp = self.folder / "pruned"
        has_grown = self._has_grown or any(any(folder.glob("*")) for folder in self._growing)
        if not has_grown and stamp.exists() and time.time() - stamp.stat().st_mtime < _PRUNE_EVERY_SECONDS:
            return
        with contextlib.suppress(OSError):
            stamp.touch()
            sizes = {entry: _known_size(entry) for entry in (self.folder / "entries").iterdir()}
            total = sum(sizes.values())
            for entry in sorted(sizes, key=self._last_used):
                if total > self._limit and entry.name not in self._used and self._remove_if_idle(entry):
                    total -= sizes[entry]

    def _last_used(self, entry: Path) -> float:
        return (self.folder / "locks" / entry.name).stat().st_mtime

    def _remove_if_idle(self, entry: Path) -> bool:
        """Remove an entry unless another run is using it, and return whether it was removed."""
        try:
            with self._lock(entry.name, fcntl.LOCK_EX | fcntl.LOCK_NB):
                (entry / _SIZE_FILE).unlink(missing_ok=True)
                shutil.rmtree(entry, ignore_errors=True)
        except BlockingIOError:
            return False
        logger.info("Removed %s, because the cache is over its limit and this was used longest ago.", entry)
        return True


def _known_size(folder: Path) -> int:
    try:
        return int((folder / _SIZE_FILE).read_text())
    except OSError, ValueError:
        return _size(folder)


def _size(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        with contextlib.suppress(OSError):  # Another run may be removing files.
            total += sum(os.lstat(os.path.join(parent, name)).st_size for name in names)
    return total
