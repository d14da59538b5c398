"""The folder of goldens: a manifest for each, and tensors/ with one file for each distinct tensor."""

import contextlib
import fcntl
import logging
import os
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from abreast.commands.golden.storage import manifest
from abreast.commands.golden.storage.manifest import Manifest
from abreast.commands.shared.settings import Settings
from abreast.common.digests import digest_bytes
from abreast.common.errors import UsageError
from abreast.common.files import write_atomically
from abreast.common.redaction import sanitize
from abreast.environments.project import read_pyproject
from abreast.results import tensor_store

logger = logging.getLogger(__name__)

_TENSORS = "tensors"
_GIT_ATTRIBUTES = b"*.json text eol=lf\n*.safetensors binary linguist-generated\n"
_MAX_NAME_LENGTH = 80  # This is well within every file system's limit.
_PLAIN_ID = re.compile(r"[a-z0-9][a-z0-9_]{0,69}\.py::[a-z0-9]([a-z0-9_]{0,70}[a-z0-9])?")
"""An id of this form loses nothing when it becomes a file name."""
_SIZE_REUSE_FACTOR = 20
"""The folder's size is reused for this many times as long as it took to measure, so measuring takes 5% of the time."""


class RecordingRefused(Exception):
    """A golden is not recorded. The message says why."""


def tensor_path(name: str) -> str:
    """Return the path of a tensor's file, relative to the folder of goldens."""
    return f"{_TENSORS}/{name}.safetensors"


def verified_values(content: bytes, name: str) -> bytes:
    """Return a tensor's raw bytes from its file's content, after checking the digest that is the file's name."""
    if digest_bytes(content) == name:
        return tensor_store.tensor_bytes(content)
    if content.startswith(b"version https://git-lfs"):
        raise UsageError(f"The golden's file {tensor_path(name)} is a Git LFS pointer. Run `git lfs pull`.")
    raise UsageError(f"The golden's file {tensor_path(name)} is damaged.")


class GoldenFolder:
    def __init__(self, path: Path, max_golden_bytes: int, max_total_bytes: int) -> None:
        self.path = path
        self._max_golden_bytes = max_golden_bytes
        self._max_total_bytes = max_total_bytes
        self._size = 0
        self._size_expires = 0.0

    def manifest_path(self, golden_id: str) -> Path:
        """Return a path that any file system accepts, and that no other id has even where letter case is ignored."""
        file, _, name = golden_id.partition("::")
        folder = self.path / (_safe_name(file) or "_")
        if _PLAIN_ID.fullmatch(golden_id):
            return folder / f"{_safe_name(name)}.json"
        return folder / f"{_safe_name(sanitize(name))}-{manifest.id_digest(golden_id)}.json"

    def _stored_path(self, golden_id: str) -> Path:
        """Return where a golden is stored, which may be under a name in which other credentials were masked."""
        path = self.manifest_path(golden_id)
        if _PLAIN_ID.fullmatch(golden_id) or path.exists() or not path.parent.is_dir():
            return path
        ending = f"-{manifest.id_digest(golden_id)}.json"
        return next((path.with_name(name) for name in os.listdir(path.parent) if name.endswith(ending)), path)

    def read(self, golden_id: str) -> Manifest | None:
        """Return a golden's manifest, or None if it has not been recorded."""
        file = self._stored_path(golden_id)
        try:
            return manifest.decode(file.read_bytes(), file)
        except FileNotFoundError:
            return None

    def manifests(self) -> dict[Path, Manifest]:
        return {file: manifest.decode(file.read_bytes(), file) for file in sorted(self.path.glob("*/*.json"))}

    def read_tensor(self, name: str) -> bytes:
        """Return the raw bytes of the tensor in the file of this name."""
        try:
            return verified_values(self._tensor_file(name).read_bytes(), name)
        except FileNotFoundError:
            raise UsageError(f"The golden's file {tensor_path(name)} is missing. Was it committed?") from None

    def write(self, golden: Manifest, tensor_files: Mapping[str, bytes]) -> None:
        """Store a golden, or raise `RecordingRefused` if that would exceed a size limit."""
        text = manifest.encode(golden)
        size = len(text) + sum(map(len, tensor_files.values()))
        if size > self._max_golden_bytes:
            raise RecordingRefused(
                f"The golden would take {size / 1e6:.3g} MB, and the limit for one golden is "
                f"{self._max_golden_bytes / 1e6:g} MB. Give the call smaller inputs, or raise golden-size."
            )
        with self._locked(fcntl.LOCK_SH):
            new_files = {
                self._tensor_file(name): content
                for name, content in tensor_files.items()
                if not self._has_tensor(name, content)
            }
            added_bytes = sum(map(len, new_files.values())) + len(text)
            total = self._current_size() + added_bytes
            if total > self._max_total_bytes:
                raise RecordingRefused(
                    f"The goldens would take {total / 1e6:.3g} MB, and their limit is "
                    f"{self._max_total_bytes / 1e6:g} MB. Run `abreast golden prune`, or raise goldens-size."
                )
            if not (attributes := self.path / ".gitattributes").exists():
                new_files[attributes] = _GIT_ATTRIBUTES
            # The manifest comes last, so that an interruption leaves the old golden whole.
            old_path, path = self._stored_path(golden.id), self.manifest_path(golden.id)
            new_files[path] = text
            for file, content in new_files.items():
                file.parent.mkdir(exist_ok=True)
                write_atomically(file, content)
            if old_path != path:
                old_path.unlink(missing_ok=True)
            self._size += added_bytes

    def remove_unused_tensors(self) -> int:
        """Remove the tensor files that no manifest names, and return how many bytes that freed."""
        if not self.path.is_dir():
            return 0
        freed_bytes = 0
        with self._locked(fcntl.LOCK_EX):
            used = {name for golden in self.manifests().values() for name in golden.files}
            for file in list((self.path / _TENSORS).glob("*.safetensors")):
                is_named_by_digest = re.fullmatch("[0-9a-f]{20}", file.stem)  # Any other file is the user's.
                if is_named_by_digest and file.stem not in used:
                    logger.debug("Removing %s, because no golden uses it.", file)
                    freed_bytes += file.stat().st_size
                    file.unlink()
        return freed_bytes

    def _tensor_file(self, name: str) -> Path:
        if not re.fullmatch("[0-9a-f]+", name):
            raise UsageError(f"A golden names the file {name!r}, which is not one of its tensors.")
        return self.path / tensor_path(name)

    def _has_tensor(self, name: str, content: bytes) -> bool:
        file = self._tensor_file(name)
        return file.exists() and file.read_bytes() == content

    def _current_size(self) -> int:
        """Return the folder's size. It is measured again now and then, because other processes may be recording."""
        started = time.monotonic()
        if started > self._size_expires:
            files = [*self.path.glob("*/*.json"), *self.path.glob("*/*.safetensors")]
            self._size = sum(file.stat().st_size for file in files)
            self._size_expires = started + _SIZE_REUSE_FACTOR * (time.monotonic() - started)
        return self._size

    @contextlib.contextmanager
    def _locked(self, mode: int) -> Iterator[None]:
        """Lock the folder. Writers share the lock, so that a tensor is never removed before its manifest is written."""
        self.path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, mode)
            yield
        finally:
            os.close(descriptor)


def _safe_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_=,-]+", "_", text).strip("_")[:_MAX_NAME_LENGTH]


def open_folder(home: Path, settings: Settings) -> GoldenFolder:
    """Return the project's folder of goldens, which need not exist yet."""
    path, reason = _choose_path(home, settings)
    logger.info("The goldens are in %s, because %s.", path, reason)
    return GoldenFolder(path, settings.golden_size, settings.goldens_size)


def _choose_path(home: Path, settings: Settings) -> tuple[Path, str]:
    if settings.goldens:
        return Path(settings.goldens), "the setting `goldens` says so"
    top_level, in_tests = home / "goldens", home / "tests" / "goldens"
    for path in (top_level, in_tests):
        if path.is_dir():
            return path, "that folder exists"
    if _setuptools_finds_any_folder(home):
        return in_tests, "setuptools would take a top-level goldens/ for a package"
    return top_level, "that is the default"


def _setuptools_finds_any_folder(home: Path) -> bool:
    """Return whether setuptools would take any top-level folder of the project for a package."""
    setup_py = home / "setup.py"
    if setup_py.is_file() and b"find_namespace_packages" in setup_py.read_bytes():
        return True
    pyproject = read_pyproject(home)
    if not pyproject.project or (pyproject.build_system and "setuptools" not in str(pyproject.build_system.requires)):
        return False
    config = pyproject.tool.get("setuptools", {})
    if isinstance(config.get("packages"), dict):
        find = config["packages"].get("find", {})
        return bool(find.get("namespaces", True) and "include" not in find and "." in find.get("where", ["."]))
    lists_its_packages = config.keys() & {"packages", "py-modules", "package-dir"}
    return not (lists_its_packages or (home / "src").is_dir() or setup_py.is_file())
