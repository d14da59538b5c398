"""Reads a trace of recorded requests, such as Mooncake's, Azure's or BurstGPT's."""

import logging
import math
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from abreast.commands.load.client.prompts import Trace
from abreast.commands.load.client.records import (
    OUTPUT_KEYS,
    FileRecord,
    describe,
    first_value,
    parse_length,
    read_records,
)
from abreast.common.errors import UsageError

logger = logging.getLogger(__name__)

_UNITS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_UNIT_OF_SUFFIX = {"": None, "sec": "s", "seconds": "s", "millis": "ms"} | {unit: unit for unit in _UNITS_PER_SECOND}
_UNIT_OF_TIME_KEY = {
    f"{name}{suffix}": unit for name in ("timestamp", "time", "arrivaltime") for suffix, unit in _UNIT_OF_SUFFIX.items()
}
# `timestamps` and `times` are more likely plurals than seconds.
_UNIT_OF_TIME_KEY |= {"timestamps": None, "times": None, "arrivaltimes": None}
_TIME_KEYS = tuple(_UNIT_OF_TIME_KEY)
_INPUT_KEYS = ("contexttokens", "inputlength", "inputlen", "inputtokens", "prompttokens", "requesttokens")
_COLUMNS = "timestamp, input_length and output_length"
_BLOCK_SIZES = (512, 16, 32, 64, 128, 256, 1024)  # Mooncake's, Qwen's, and others that engines use

_UNIX_SECONDS = (1e9, 4e9)  # the years 2001 to 2096
# As seconds, the lowest of these typical gaps would be three requests a minute, which is no load to test with.
_GAPS_IN_MILLISECONDS = (20, 60_000)


def read_trace(path: Path, unit: str | None = None) -> Trace:
    """Return the trace. `unit` is that of its timestamps, if the user has named it."""
    timestamps, input_lens, output_lens, block_hashes = [], [], [], []
    time_key = ""
    has_dates = False
    for location, record in read_records(path, _TIME_KEYS, _COLUMNS):
        if not time_key:
            time_key = next((key for key in _TIME_KEYS if key in record), _TIME_KEYS[0])
            has_dates = ":" in str(record.get(time_key))
        timestamp = record.get(time_key)
        input_len = first_value(record, _INPUT_KEYS)
        output_len = first_value(record, OUTPUT_KEYS)
        if None in (timestamp, input_len, output_len) and _lacks_column(record):
            raise UsageError(f"{location} needs {_COLUMNS}, but has {', '.join(record)}.")
        timestamps.append(_parse_timestamp(timestamp, has_dates, location))
        input_lens.append(parse_length(input_len, "input", location))
        output_lens.append(parse_length(output_len, "output", location))
        hashes = record.get("hashids") or ()
        if hashes and not (isinstance(hashes, list) and set(map(type, hashes)) == {int}):
            raise UsageError(f"{location}: hash_ids must be a list of whole numbers.")
        block_hashes.append(hashes)
    order = np.argsort(timestamps, kind="stable")
    times = np.array(timestamps)[order]
    unit = "s" if has_dates else unit or _UNIT_OF_TIME_KEY[time_key] or _infer_unit(times, path)
    logger.info("The unit of time in %s is %s.", path, unit)
    return Trace(
        seconds=(times - times[0]) / _UNITS_PER_SECOND[unit],
        input_lens=np.array(input_lens)[order],
        output_lens=np.array(output_lens)[order],
        block_hashes=[block_hashes[index] for index in order] if any(block_hashes) else [],
        block_tokens=_infer_block_tokens(input_lens, block_hashes),
    )


def _infer_block_tokens(input_lens: Sequence[int], block_hashes: Sequence[Sequence[int]]) -> int:
    """Return the size of block that gives the prompts as many blocks as they have hashes, or else Mooncake's."""
    counts = np.fromiter(map(len, block_hashes), int)
    lengths = np.array(input_lens)[counts > 0]
    fitting = (size for size in _BLOCK_SIZES if np.all(np.abs(lengths / size - counts[counts > 0]) < 1))
    return next(fitting, _BLOCK_SIZES[0])


def _lacks_column(record: FileRecord) -> bool:
    return any(record.keys().isdisjoint(keys) for keys in (_TIME_KEYS, _INPUT_KEYS, OUTPUT_KEYS))


def _parse_timestamp(value: Any, is_date: bool, location: str) -> float:
    """Return a date as Unix time, and a number as it is."""
    try:  # `contextlib.suppress` would add a second to a trace of a million requests.
        if is_date:
            moment = datetime.fromisoformat(str(value).strip())
            return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
        if math.isfinite(number := float(value)):
            return number
    except ValueError, TypeError, OverflowError:
        pass
    raise UsageError(f"{location}: the timestamp is {describe(value)}. Give all numbers, or all ISO dates and times.")


def _infer_unit(times: NDArray[np.float64], path: Path) -> str:
    """Return the only unit in which these sorted times make sense, or else ask for it."""
    earliest, latest = _UNIX_SECONDS
    for unit, per_second in _UNITS_PER_SECOND.items():
        if earliest <= times[0] / per_second and times[-1] / per_second < latest:
            return unit
    gaps = np.diff(np.unique(times))
    if not len(gaps):  # All the requests come at once, in any unit.
        return "s"
    typical_gap = np.median(gaps)
    if _GAPS_IN_MILLISECONDS[0] <= typical_gap <= _GAPS_IN_MILLISECONDS[1]:
        return "ms"
    if typical_gap < 1:  # As milliseconds, this would be over 1,000 requests a second, timed to a fraction of one.
        return "s"
    raise UsageError(
        f"{path} does not show its unit of time: its {len(times):,} requests span {times[-1] - times[0]:,g} units. "
        "Name it with --trace-unit s, ms, us or ns."
    )
