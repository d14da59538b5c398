"""The folder of goldens: a manifest for each, and tensors/ with one file for each distinct tensor."""

import contextlib
import fcntl
import os
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from abreast.commands.golden.storage import manifest
from abreast.commands.golden.storage.manifest import Manifest
from abreast.common.digests import of_bytes
from abreast.common.errors import UsageError
from abreast.common.files import write_atomically
from abreast.results import tensor_store

TENSORS = "tensors"
_ATTRIBUTES = "*.json text eol=lf\n*.safetensors binary linguist-generated\n"


class Refused(Exception):
    """A golden is not recorded, for this reason."""


def values_in(data: bytes, name: str) -> bytes:
    """A tensor's bytes, from those of its file."""
    if of_bytes(data) != name:
        cause = (
            "is a Git LFS pointer. Run `git lfs pull`" if data.startswith(b"version https://git-lfs") else "is damaged"
        )
        raise UsageError(f"The golden's file {TENSORS}/{name}.safetensors {cause}.")
    return tensor_store.values(data)


class Folder:
    def __init__(self, path: Path, limit_each: int, limit: int) -> None:
        self.path, self._limit_each, self._limit = path, limit_each, limit
        self._size, self._weighed_until = 0, 0.0

    def file_of(self, golden: str) -> Path:
        """A name that any file system takes, and that no other id has even where letter case is ignored."""
        file, _, name = golden.partition("::")
        folder, own = (re.sub(r"[^A-Za-z0-9_=,-]+", "_", part).strip("_")[:80] for part in (file, name))
        is_plain = re.fullmatch(r"[a-z0-9_]{1,70}\.py::[a-z0-9]([a-z0-9_]{0,70}[a-z0-9])?", golden) and golden[0] != "_"
        return self.path / (folder or "_") / f"{own}{'' if is_plain else '-' + of_bytes(golden.encode())[:8]}.json"

    def read(self, golden: str) -> Manifest | None:
        with contextlib.suppress(FileNotFoundError):
            return manifest.decode((file := self.file_of(golden)).read_bytes(), file)
        return None

    def manifests(self) -> dict[Path, Manifest]:
        return {file: manifest.decode(file.read_bytes(), file) for file in sorted(self.path.glob("*/*.json"))}

    def _tensor_file(self, name: str) -> Path:
        if not re.fullmatch("[0-9a-f]+", name):
            raise UsageError(f"A golden names the file {name!r}, which is not one of its tensors.")
        return self.path / TENSORS / f"{name}.safetensors"

    def values(self, name: str) -> bytes:
        try:
            return values_in(self._tensor_file(name).read_bytes(), name)
        except FileNotFoundError:
            raise UsageError(f"The golden's file {TENSORS}/{name}.safetensors is missing. Was it committed?") from None

    def write(self, made: Manifest, files: Mapping[str, bytes]) -> None:
        """The manifest comes last, so that an interruption leaves the old golden whole."""
        text = manifest.encode(made)
        if (size := len(text) + sum(map(len, files.values()))) > self._limit_each:
            raise Refused(
                f"It would take {size / 1e6:.3g} MB, and the limit for one golden is {self._limit_each / 1e6:g} MB. "
                "Give it smaller inputs, or raise golden-size."
            )
        with self._locked(fcntl.LOCK_SH):
            new = {self._tensor_file(name): data for name, data in files.items() if not self._has(name, data)}
            added = sum(map(len, new.values())) + len(text)
            if (total := self._weigh() + added) > self._limit:
                raise Refused(
                    f"The goldens would take {total / 1e6:.3g} MB, and their limit is {self._limit / 1e6:g} MB. "
                    "Run `abreast golden prune`, or raise goldens-size."
                )
            if not (attributes := self.path / ".gitattributes").exists():
                new[attributes] = _ATTRIBUTES.encode()
            for file, data in (new | {self.file_of(made.id): text}).items():
                file.parent.mkdir(exist_ok=True)
                write_atomically(file, data)
            self._size += added

    def _has(self, name: str, data: bytes) -> bool:
        return (file := self._tensor_file(name)).exists() and file.read_bytes() == data

    def _weigh(self) -> int:
        """Afresh now and then, since other processes may be recording too."""
        if (began := time.monotonic()) > self._weighed_until:
            self._size = sum(
                file.stat().st_size for pattern in ("*/*.json", "*/*.safetensors") for file in self.path.glob(pattern)
            )
            self._weighed_until = began + 20 * (time.monotonic() - began)
        return self._size

    def sweep(self) -> int:
        """Remove the tensors that no manifest names. Returns their bytes."""
        if not self.path.is_dir():
            return 0
        with self._locked(fcntl.LOCK_EX):
            used = {name for own in self.manifests().values() for name in own.files}
            files = (self.path / TENSORS).glob("*.safetensors")
            unused = {
                file: file.stat().st_size
                for file in files
                if re.fullmatch("[0-9a-f]{20}", file.stem) and file.stem not in used
            }
            for file in unused:
                file.unlink()
        return sum(unused.values())

    @contextlib.contextmanager
    def _locked(self, mode: int) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, mode)
            yield
        finally:
            os.close(descriptor)
