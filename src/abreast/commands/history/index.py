"""The figures of all runs in a store, kept in the cache so that each run is read once."""

import contextlib
import io
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from abreast.commands.history.figures import Key, Measured, figures
from abreast.commands.saved import opening
from abreast.commands.shared.team_store import TeamStore
from abreast.common.errors import UsageError
from abreast.common.files import write_atomically

_BATCH_BYTES, _BATCH_FILES = 64 << 20, 256


class _File(msgspec.Struct):
    stamp: str
    sides: list[tuple[Measured, int, int]]  # each with the range of its figures
    fault: str | None = None


class _Contents(msgspec.Struct):
    files: dict[str, _File] = {}
    keys: list[Key] = []


class IndexEntry(NamedTuple):
    file: str
    measured: Measured
    figures: slice


class Index:
    def __init__(self, file: Path) -> None:
        """The file's name must change with abreast's version. One that is damaged is made again."""
        self._file, self._contents = file, _Contents()
        self.series: NDArray[np.int32] = np.zeros(0, np.int32)  # places in `keys`
        self.values: NDArray[np.float64] = np.zeros(0)
        with contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(file) as arrays:
            contents = msgspec.json.decode(arrays["contents"].tobytes(), type=_Contents)
            self._contents, self.series, self.values = contents, arrays["series"], arrays["values"]

    @property
    def keys(self) -> list[Key]:
        return self._contents.keys

    @property
    def faults(self) -> list[str]:
        return [file.fault for file in self._contents.files.values() if file.fault]

    def entries(self) -> Iterator[IndexEntry]:
        """A run counts once, whatever files hold it."""
        seen = set()
        for name, file in self._contents.files.items():
            for measured, start, end in file.sides:
                if (mark := (*measured[:4], hash(self.values[start:end].tobytes()))) not in seen:
                    seen.add(mark)
                    yield IndexEntry(name, measured, slice(start, end))

    def update(self, archive: TeamStore, observe: Callable[[int, int], None]) -> None:
        """What has been read is kept even if this is interrupted."""
        listing, known = archive.listing(), self._contents.files
        files = {name: file for name, file in known.items() if name in listing and listing[name][1] == file.stamp}
        new = {name: size for name, (size, _) in sorted(listing.items()) if name not in files}
        if not new and len(files) == len(known):
            return
        self._contents.files = files
        places = {key: place for place, key in enumerate(self.keys)}
        series, values, end = [self.series], [self.values], len(self.values)
        try:
            for done, (name, data) in enumerate(_fetched(archive, new)):
                observe(done, len(new))
                file = _File(listing[name][1], [])
                for measured, found in _figures(name, data, file):
                    series.append(np.array([places.setdefault(key, len(places)) for key in found], np.int32))
                    values.append(np.array(list(found.values()), float))
                    file.sides.append((measured, end, end := end + len(found)))
                files[name] = file
        finally:
            self._contents.keys = list(places)
            self.series, self.values = np.concatenate(series[: len(values)]), np.concatenate(values)
            self._save()

    def _save(self) -> None:
        contents = np.frombuffer(msgspec.json.encode(self._contents), np.uint8)
        np.savez(buffer := io.BytesIO(), contents=contents, series=self.series, values=self.values)
        with contextlib.suppress(OSError):
            write_atomically(self._file, buffer.getvalue())


def _fetched(archive: TeamStore, sizes: dict[str, int]) -> Iterator[tuple[str, bytes | None]]:
    """None stands for a file past the limit."""
    yield from ((name, None) for name, size in sizes.items() if size > opening.MAX_BYTES)
    names = [name for name, size in sizes.items() if size <= opening.MAX_BYTES]
    while names:
        count = max(1, _BATCH_BYTES // max(1, *(sizes[name] for name in names[:_BATCH_FILES])))
        batch = names[: min(count, _BATCH_FILES)]
        del names[: len(batch)]
        yield from zip(batch, archive.read(batch), strict=True)


def _figures(name: str, data: bytes | None, file: _File) -> list[tuple[Measured, dict[Key, float]]]:
    try:
        if data is None:
            raise opening.too_large(Path(name))
        return [side for run in opening.parse(Path(name), data, samples=False) for side in figures(run) if side[1]]
    except UsageError as error:
        file.fault = None if isinstance(error, opening.NotAResult) else str(error)
        return []
