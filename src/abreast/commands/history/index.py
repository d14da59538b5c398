"""Keeps the figures of all runs in a store in the cache, so that each run is read only once."""

import contextlib
import functools
import io
import logging
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from abreast.commands.history import tuning
from abreast.commands.history.figures import MeasuredSide, SeriesKey, SideFigures, figures
from abreast.commands.saved import opening, parsing
from abreast.commands.shared.team_store import TeamStore
from abreast.common.digests import digest
from abreast.common.errors import UsageError
from abreast.common.files import write_atomically
from abreast.common.version import VERSION
from abreast.results.masking import masked
from abreast.results.metrics import METRICS

logger = logging.getLogger(__name__)

INDEX_VERSION = 3
"""Raise this after changing the index's layout, or the code that takes figures from runs or finds steps in them."""

# Files are fetched in parallel, in batches that are small enough to hold in memory.
_BATCH_BYTES = 64 << 20
_BATCH_FILES = 256


def cache_name(team_store: TeamStore) -> str:
    """Return the name of a store's folder in the cache. It changes with the rules that its content depends on."""
    constants = {name: value for name, value in vars(tuning).items() if name.isupper()}
    return f"history-{digest(team_store.url, VERSION, INDEX_VERSION, METRICS, constants)}"


class _IndexedFile(msgspec.Struct):
    fingerprint: str
    sides: list[tuple[MeasuredSide, int, int]] = []  # each with the start and the end of its figures in the arrays
    error: str | None = None


class _Contents(msgspec.Struct):
    files: dict[str, _IndexedFile] = {}
    keys: list[SeriesKey] = []


class IndexEntry(NamedTuple):
    file: str
    side: MeasuredSide
    figures: slice  # of `Index.series` and `Index.values`


class Index:
    """Figure number n is `values[n]`, and belongs to the series `keys[series[n]]`."""

    def __init__(self, file: Path) -> None:
        """Load the index from its file. If that is missing or damaged, start with an empty one."""
        self._file = file
        self._contents = _Contents()
        self.series: NDArray[np.int32] = np.zeros(0, np.int32)
        self.values: NDArray[np.float64] = np.zeros(0)
        try:
            with file.open("rb") as stream, np.load(stream) as arrays:
                contents = msgspec.json.decode(arrays["contents"].tobytes(), type=_Contents)
                series, values = arrays["series"], arrays["values"]
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            logger.info("Starting a new index, because the cache has none that can be read: %s", error)
        else:
            self._contents = contents
            self.series, self.values = series, values

    @property
    def keys(self) -> list[SeriesKey]:
        return self._contents.keys

    @property
    def errors(self) -> list[str]:
        """A message for each file in the store that cannot be read."""
        return [file.error for file in self._contents.files.values() if file.error]

    def entries(self) -> Iterator[IndexEntry]:
        """Yield each side of each run once, even if several files hold it."""
        identities = set()
        for name, file in self._contents.files.items():
            for side, start, end in file.sides:
                values_hash = hash(self.values[start:end].tobytes())
                identity = (side.machine, side.commit, side.uncommitted, side.started, values_hash)
                if identity not in identities:
                    identities.add(identity)
                    yield IndexEntry(name, side, slice(start, end))

    def update(self, team_store: TeamStore, show_progress: Callable[[int, int], None]) -> None:
        """Read the store's new and changed files, and forget its deleted ones. An interruption loses nothing."""
        listing = team_store.listing()
        files = {
            name: file
            for name, file in self._contents.files.items()
            if name in listing and listing[name].fingerprint == file.fingerprint
        }
        unread_sizes = {name: listing[name].size for name in sorted(listing) if name not in files}
        logger.info("The index has %d of the %d files in %s.", len(files), len(listing), team_store.url)
        if not unread_sizes and len(files) == len(self._contents.files):
            return
        self._contents.files = files
        key_numbers = {key: number for number, key in enumerate(self.keys)}
        mask_keys = functools.lru_cache(_mask_keys)  # Most runs have the same keys as the one before.
        series_chunks = [self.series]
        value_chunks = [self.values]
        end = len(self.values)
        try:
            for done, (name, data) in enumerate(_fetch(team_store, unread_sizes)):
                show_progress(done, len(unread_sizes))
                sides, error = _read_figures(Path(name), data)
                file = _IndexedFile(listing[name].fingerprint, error=error)
                for side, values in sides:
                    numbers = [key_numbers.setdefault(key, len(key_numbers)) for key in mask_keys(tuple(values))]
                    series_chunks.append(np.array(numbers, np.int32))
                    value_chunks.append(np.array(list(values.values()), float))
                    file.sides.append((masked(side), end, end + len(values)))
                    end += len(values)
                files[name] = file
        finally:
            self._contents.keys = list(key_numbers)
            self.series = np.concatenate(series_chunks[: len(value_chunks)])  # Ctrl-C can come between the two appends.
            self.values = np.concatenate(value_chunks)
            self._save()

    def _save(self) -> None:
        contents = np.frombuffer(msgspec.json.encode(self._contents), np.uint8)
        buffer = io.BytesIO()
        np.savez(buffer, contents=contents, series=self.series, values=self.values)
        with contextlib.suppress(OSError):
            write_atomically(self._file, buffer.getvalue())


def _mask_keys(keys: tuple[SeriesKey, ...]) -> tuple[SeriesKey, ...]:
    return masked(keys, names=[key.id for key in keys])


def _fetch(team_store: TeamStore, sizes: dict[str, int]) -> Iterator[tuple[str, bytes | None]]:
    """Yield each file's name and content. The content is None for a file that is too large to read."""
    yield from ((name, None) for name, size in sizes.items() if size > opening.MAX_BYTES)
    names = [name for name, size in sizes.items() if size <= opening.MAX_BYTES]
    while names:
        largest = max(1, *(sizes[name] for name in names[:_BATCH_FILES]))
        batch_size = min(max(1, _BATCH_BYTES // largest), _BATCH_FILES)
        batch = names[:batch_size]
        del names[:batch_size]
        yield from zip(batch, team_store.read(batch), strict=True)


def _read_figures(path: Path, data: bytes | None) -> tuple[list[SideFigures], str | None]:
    """Return the figures in a file, and an error message if the file is broken."""
    if data is None:
        return [], str(opening.too_large_error(path))
    try:
        runs = parsing.parse(path, data, samples=False)
    except parsing.NotAResult:
        return [], None
    except UsageError as error:
        return [], str(error)
    return [side for run in runs for side in figures(run) if side.values], None
