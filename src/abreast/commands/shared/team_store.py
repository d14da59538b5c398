"""A store of runs: a folder, local or at an fsspec URL, of files that are written once and never changed.

A file is named after its content, so writers need no lock, and adding a run twice adds it once.
"""

import contextlib
import logging
import posixpath
import secrets
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import fsspec

from abreast.commands.shared.run import Run
from abreast.common.digests import digest_bytes
from abreast.common.errors import UsageError, describe_error, install_advice
from abreast.common.files import check_folder, write_atomically
from abreast.common.redaction import Redactor
from abreast.results import formats, store

logger = logging.getLogger(__name__)

_FINGERPRINT_KEYS = ("size", "mtime", "ETag", "etag")  # Each kind of storage has some of these.
_REMOTE_READ_THREADS = 16  # Reading a small remote file is mostly waiting.


class StoredFile(NamedTuple):
    size: int
    fingerprint: str  # changes with the file's content


class TeamStore:
    def __init__(self, url: str) -> None:
        self.url = url
        self._paths: dict[str, str] = {}  # of the files that `listing` has named
        with self._explaining_errors():
            self._filesystem, self._root = fsspec.url_to_fs(url, skip_instance_cache=True)
        if self._filesystem.protocol == "memory":
            raise UsageError(f"The store {self.url} would be gone when abreast ends. Give a folder or another URL.")
        self._is_local = "file" in self._filesystem.protocol

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        """Turn any error of the storage into a UsageError that names the store."""
        try:
            yield
        except Exception as error:  # Each kind of storage has errors of its own.
            cause = describe_error(error).rpartition(" (")[0]
            if isinstance(error, ImportError) and self.url.startswith("s3"):
                cause = install_advice("s3fs")
            raise UsageError(f"The store {self.url} cannot be used: {cause}") from None

    def check(self) -> None:
        """Raise a UsageError if a run could not be added, so that a command fails before it measures."""
        if self._is_local:
            check_folder(Path(self._root, "runs"))
            return
        # Only writing proves it. A missing bucket, or one that the credentials cannot see, reads as an empty store.
        probe = posixpath.join(self._root, "runs", f".check-{secrets.token_hex(8)}")
        self._write(probe, b"")
        with contextlib.suppress(Exception):  # The right to add files need not include the right to delete them.
            self._filesystem.rm_file(probe)

    def add(self, run: Run) -> None:
        data = formats.encode(run)
        path = posixpath.join(self._root, "runs", store.file_name(run, digest_bytes(data)))
        logger.info("Adding %s to the store %s.", posixpath.basename(path), self.url)
        self._write(path, data)

    def _write(self, path: str, data: bytes) -> None:
        with self._explaining_errors():
            if self._is_local:
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                write_atomically(Path(path), data)
                return
            if not self._filesystem.async_impl:  # The async ones are object stores, which have no folders.
                self._filesystem.makedirs(posixpath.dirname(path), exist_ok=True)
            self._filesystem.pipe_file(path, data)

    def listing(self) -> dict[str, StoredFile]:
        """Return the store's JSON files, apart from hidden ones, by their path inside the store."""
        with self._explaining_errors():
            details = self._filesystem.find(self._root, detail=True)
        files = {}
        names = Redactor().sanitize_names(path.removeprefix(self._root).lstrip("/") for path in details)
        for path, info in details.items():
            relative_path = path.removeprefix(self._root)
            if path.lower().endswith(".json") and "/." not in relative_path:
                fingerprint = repr([info.get(key) for key in _FINGERPRINT_KEYS])
                name = names[relative_path.lstrip("/")]  # The index saves it.
                files[name] = StoredFile(info["size"], fingerprint)
                self._paths[name] = path
        return files

    def read(self, names: Sequence[str]) -> list[bytes]:
        """Return the content of some of the files that `listing` names."""
        paths = [self._paths[name] for name in names]
        with self._explaining_errors(), ThreadPoolExecutor(1 if self._is_local else _REMOTE_READ_THREADS) as threads:
            return list(threads.map(self._filesystem.cat_file, paths))
