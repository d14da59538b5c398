"""Caches the exports and builds of a model.

A build's folder is `MODEL/CASE/NAME-KEY`. `MODEL` is named after the model's source, the packages and the hardware,
`CASE` after its weights, code and input shapes, and `KEY` after the build's own options.
"""

import fcntl
import glob
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from abreast.common.digests import digest_bytes
from abreast.worker.models.spec import Artifact

_SECONDS_FILE = ".seconds"  # It is written last, so it also marks a build as finished.


class ArtifactCache:
    """The cached builds of one model at one batch size."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.used: dict[Path, Artifact] = {}

    def get(self, name: str, build: Callable[[Path], object], *key: object) -> Path:
        """Return the artifact's folder, after calling `build` to fill it unless it is cached."""
        folder = self._folder / f"{name}-{digest_bytes(repr(key).encode())}"
        self._folder.mkdir(parents=True, exist_ok=True)
        miss_reason = None
        with open(f"{folder}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / _SECONDS_FILE).exists():
                miss_reason = self._miss_reason(name, folder)
                _build_into(folder, build)
        seconds = float((folder / _SECONDS_FILE).read_text())
        self.used.setdefault(folder, Artifact(name, str(folder), seconds, miss_reason))
        return folder

    def _miss_reason(self, name: str, folder: Path) -> str:
        if folder.exists():
            return "an earlier build did not finish"
        finished = [marker.parent for marker in self._folder.parent.glob(f"*/{glob.escape(name)}-*/{_SECONDS_FILE}")]
        case_folders = {other.parent for other in finished if other.name.rpartition("-")[0] == name}
        if self._folder in case_folders:
            return "the cached builds have other options, such as the precision or the threads"
        if case_folders:
            return "the cached builds have other weights, code or input shapes"
        return "none is cached for this model with these packages and this hardware"


def _build_into(folder: Path, build: Callable[[Path], object]) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    began = time.perf_counter()
    build(folder)
    temporary = folder / f"{_SECONDS_FILE}.new"
    temporary.write_text(str(time.perf_counter() - began))
    temporary.replace(folder / _SECONDS_FILE)
