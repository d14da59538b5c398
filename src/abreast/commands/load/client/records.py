"""Reads the records of a JSON, JSONL or CSV file, whichever of them it is."""

import csv
import itertools
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec

from abreast.common.errors import UsageError

MAX_BYTES = 2**30
MAX_TOKENS = 10_000_000
OUTPUT_KEYS = (
    *("generatedtokens", "outputlength", "outputlen", "outputtokens", "completiontokens", "responsetokens"),
    *("maxtokens", "maxcompletiontokens", "maxoutputtokens"),
)
_DELIMITERS = ",;\t"

FileRecord = Mapping[str, Any]
"""One record. Its keys are in lower case, without spaces or underscores."""


def read_records(path: Path, known_keys: Sequence[str], example: str) -> Iterator[tuple[str, FileRecord]]:
    """Yield each record with its location, such as `a.csv, line 3`.

    A table's header must have one of any `known_keys`. The message for one that does not quotes `example`.
    """
    name = str(path)
    position = "the start"
    has_records = False
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"{path} is larger than the limit, {MAX_BYTES >> 30} GiB.")
        with path.open(encoding="utf-8-sig", newline="") as file:
            noun, entries = _numbered_entries(path, file, known_keys, example)
            for number, entry in entries:
                position = f"{noun} {number}"
                location = f"{name}, {position}"
                is_json_line = noun == "line" and isinstance(entry, str)
                has_records = True
                yield location, as_record(msgspec.json.decode(entry) if is_json_line else entry, location)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except (msgspec.DecodeError, csv.Error, RecursionError) as error:
        raise UsageError(f"{path} cannot be read from {position} on: {error}.") from None
    if not has_records:
        raise UsageError(f"{path} holds no requests.")


def count_records(path: Path) -> int:
    return sum(1 for _ in read_records(path, (), ""))


def _numbered_entries(
    path: Path, file: Iterator[str], known_keys: Sequence[str], example: str
) -> tuple[str, Iterable[tuple[int, Any]]]:
    """Tell the format from the first line. Return the word for an entry, and the entries with their numbers."""
    blank_lines, first_line = next(((index, line) for index, line in enumerate(file) if line.strip()), (0, ""))
    lines = itertools.chain([first_line], file)
    opening = first_line.strip()
    if opening.startswith("["):
        return "entry", enumerate(msgspec.json.decode("".join(lines), type=list[Any]), 1)
    if opening == "{":
        raise UsageError(f"{path} spreads an object over lines. Give one on each line, or a list in [ ].")
    if opening.startswith("{"):
        return "line", ((number, line) for number, line in enumerate(lines, blank_lines + 1) if line.strip())

    csv.field_size_limit(MAX_BYTES)
    delimiter = max(_DELIMITERS, key=first_line.count)
    if delimiter not in first_line:  # There is one column, whose values may hold commas.
        delimiter = "\0"
    table = csv.DictReader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    if known_keys and table.fieldnames and set(normalize_keys(tuple(table.fieldnames))).isdisjoint(known_keys):
        raise UsageError(
            f"{path} is read as a table, so its first line must name the columns, such as {example}. "
            f"That line is {opening[:80]!r}."
        )
    return "line", ((blank_lines + table.line_num, row) for row in table if any(row.values()))


def as_record(entry: Any, location: str) -> FileRecord:
    if isinstance(entry, str):
        return {"prompt": entry}
    # The csv module puts a row's surplus values under the key None.
    if not isinstance(entry, dict) or any(entry.get(None) or ()):
        raise UsageError(f"{location} is not one record. Does a value with a comma lack its quotes?")
    return dict(zip(normalize_keys(tuple(entry)), entry.values(), strict=True))


@lru_cache
def normalize_keys(keys: tuple[str | None, ...]) -> list[str]:
    return [re.sub(r"[\W_]", "", key or "").lower() for key in keys]


def first_value(record: FileRecord, keys: Sequence[str]) -> Any:
    """Return the value of the first of these keys that is not empty, or None."""
    for key in keys:
        if (value := record.get(key)) is not None and value != "":
            return value
    return None


def describe(value: Any) -> str:
    return "empty" if value is None else reprlib.repr(value)


def parse_length(value: Any, kind: str, location: str) -> int:
    """Return a number of tokens. `1.024` is refused, because it could mean a thousand or one."""
    if type(value) is int and 0 < value <= MAX_TOKENS:
        return value
    text = str(value).strip().removesuffix(".0")
    if not (text.isascii() and text.isdigit() and len(text) < 10 and int(text) <= MAX_TOKENS):
        raise UsageError(
            f"{location}: the {kind} length is {describe(value)}. Give a whole number, up to {MAX_TOKENS:,}."
        )
    return max(1, int(text))
