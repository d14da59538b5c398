"""A store of runs: a folder, here or at an fsspec URL, of files that are written once and never changed.

A file is named after its content, so writers need no lock, and adding a run twice adds it once.
"""

import contextlib
import posixpath
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec

from abreast.commands.shared.run import Run
from abreast.common.digests import of_bytes
from abreast.common.errors import UsageError, describe, missing
from abreast.common.files import check_folder, write_atomically
from abreast.common.redaction import redact
from abreast.results import formats, store

_CHANGE_MARKS = ("size", "mtime", "ETag", "etag")


class TeamStore:
    def __init__(self, url: str) -> None:
        self.url, self.label = url, redact(url)
        with self._reaching():
            self._files, self._root = fsspec.url_to_fs(url, skip_instance_cache=True)
        if self._files.protocol == "memory":
            raise UsageError(f"The store {self.label} would be gone when abreast ends. Give a folder or another URL.")
        self._is_local = "file" in self._files.protocol

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each kind of storage has errors of its own
            cause = redact(describe(error).rpartition(" (")[0])
            if isinstance(error, ImportError) and self.url.startswith("s3"):
                cause = missing("s3fs")
            raise UsageError(f"The store {self.label} cannot be used: {cause}") from None

    def check(self) -> None:
        """Before anything is measured for it."""
        if self._is_local:
            check_folder(Path(self._root))
        else:
            with self._reaching():
                self._files.exists(self._root)

    def add(self, run: Run) -> None:
        data = formats.encode(run)
        path = posixpath.join(self._root, "runs", store.name(run, of_bytes(data)))
        with self._reaching():
            if self._is_local:
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                write_atomically(Path(path), data)
                return
            if not self._files.async_impl:  # the others are stores of objects, which have buckets and no folders
                self._files.makedirs(posixpath.dirname(path), exist_ok=True)
            self._files.pipe_file(path, data)

    def listing(self) -> dict[str, tuple[int, str]]:
        """Each file's size, and what changes with its content."""
        with self._reaching():
            found = self._files.find(self._root, detail=True)
        return {
            path.removeprefix(self._root).lstrip("/"): (about["size"], repr(list(map(about.get, _CHANGE_MARKS))))
            for path, about in found.items()
            if path.lower().endswith(".json") and "/." not in path.removeprefix(self._root)
        }

    def read(self, names: Sequence[str]) -> list[bytes]:
        paths = [posixpath.join(self._root, name).removesuffix("/") for name in names]
        with self._reaching(), ThreadPoolExecutor(1 if self._is_local else 16) as threads:
            return list(threads.map(self._files.cat_file, paths))
