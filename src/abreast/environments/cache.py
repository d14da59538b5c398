"""The cache of builds, dependencies and checkouts. Runs share it through file locks, which end with their process."""

import contextlib
import fcntl
import itertools
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import platformdirs

from abreast.common.errors import UsageError

DEFAULT_SIZE = 20 * 10**9
_DONE = ".size"


def default_folder() -> str:
    return os.environ.get("ABREAST_CACHE_DIR") or platformdirs.user_cache_dir("abreast")


class Cache:
    def __init__(self, folder: Path, limit: int, held: contextlib.ExitStack) -> None:
        """What this run uses stays locked until `held` closes."""
        self.folder, self._limit, self._held = folder.expanduser().resolve() / "v1", limit, held
        try:
            for name in ("entries", "locks"):
                (self.folder / name).mkdir(parents=True, exist_ok=True)
            (self.folder / ".gitignore").write_text("*\n")
        except OSError as error:
            raise UsageError(f"Cannot write to the cache {folder}: {error.strerror}. Give --cache-dir.") from None
        self._grew = False
        self._used: set[str] = set()
        held.callback(self._prune)

    def entry(self, name: str, fill: Callable[[Path], None]) -> Path:
        """A folder that is filled once and then only read."""
        folder = self._use(name)
        with self._lock(f"{name}.fill", fcntl.LOCK_EX):
            if not (folder / _DONE).exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                try:
                    fill(folder)
                except BaseException:
                    shutil.rmtree(folder, ignore_errors=True)
                    raise
                self._weigh(folder)
        return folder

    def shared(self, name: str) -> Path:
        """A folder that all runs write to at once."""
        folder = self._use(name)
        folder.mkdir(exist_ok=True)
        return folder

    def growing(self, name: str) -> Path:
        """A shared folder that may grow by much, so that the cache is weighed afterwards."""
        self._grew = True
        return self.shared(name)

    def workspace(self, name: str) -> Path:
        """A folder that is this run's alone and, unless another run has that one, the same as last time."""
        for number in itertools.count():
            with contextlib.suppress(BlockingIOError):
                self._held.enter_context(self._lock(f"{name}-{number}.fill", fcntl.LOCK_EX | fcntl.LOCK_NB))
                return self.shared(f"{name}-{number}")
        raise AssertionError

    @contextlib.contextmanager
    def exclusive(self, name: str) -> Iterator[Path]:
        """A folder at one fixed path, for which runs take turns."""
        with self._lock(f"{name}.fill", fcntl.LOCK_EX):
            yield self.shared(name)

    def _use(self, name: str) -> Path:
        self._held.enter_context(self._lock(name, fcntl.LOCK_SH))
        self._used.add(name)
        (self.folder / "locks" / name).touch()
        return self.folder / "entries" / name

    @contextlib.contextmanager
    def _lock(self, name: str, mode: int) -> Iterator[None]:
        with (self.folder / "locks" / name).open("a") as file:
            fcntl.flock(file, mode)
            yield

    def _weigh(self, folder: Path) -> None:
        (folder / _DONE).write_text(str(_size(folder)))
        self._grew = True

    def _prune(self) -> None:
        """Remove what was used longest ago until the rest fits. Weighing takes time, so it is not done each run."""
        stamp = self.folder / "pruned"
        if not self._grew and stamp.exists() and time.time() - stamp.stat().st_mtime < 86400:
            return
        with contextlib.suppress(OSError):
            stamp.touch()
            sizes = {folder: _known_size(folder) for folder in (self.folder / "entries").iterdir()}
            total = sum(sizes.values())
            for folder in sorted(sizes, key=lambda folder: (self.folder / "locks" / folder.name).stat().st_mtime):
                if total > self._limit and folder.name not in self._used:
                    with contextlib.suppress(BlockingIOError), self._lock(folder.name, fcntl.LOCK_EX | fcntl.LOCK_NB):
                        (folder / _DONE).unlink(missing_ok=True)
                        shutil.rmtree(folder, ignore_errors=True)
                        total -= sizes[folder]


def _known_size(folder: Path) -> int:
    try:
        return int((folder / _DONE).read_text())
    except OSError, ValueError:
        return _size(folder)


def _size(folder: Path) -> int:
    total = 0
    for place, _, names in os.walk(folder):
        with contextlib.suppress(OSError):  # another run is at work in it
            total += sum(os.lstat(os.path.join(place, name)).st_size for name in names)
    return total
