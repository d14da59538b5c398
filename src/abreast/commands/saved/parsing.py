"""Turns the content of a result file into runs. The content tells which tool wrote it, whatever the file's name."""

import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from abreast.commands.saved.readers import (
    aiperf,
    asv,
    google_benchmark,
    guidellm,
    hyperfine,
    pyperf,
    pytest_benchmark,
    serving,
    torchbench,
)
from abreast.commands.saved.readers.common import Reader
from abreast.commands.shared.run import Run
from abreast.commands.shared.run_types import run_type
from abreast.common.errors import UsageError
from abreast.results import formats
from abreast.results.run import FORMAT

logger = logging.getLogger(__name__)

READERS: Sequence[Reader] = (
    pytest_benchmark,
    asv,
    pyperf,
    google_benchmark,
    hyperfine,
    torchbench,
    serving,
    guidellm,
    aiperf,
)
"""To read another tool's files, add a module to `readers/` and list it here."""


class NotAResult(UsageError):
    """The file is valid JSON, but holds no results of a known tool."""


class _FormatField(msgspec.Struct):
    format: object = None


def parse(path: Path, data: bytes, samples: bool = True) -> list[Run]:
    """Return the runs in a file's content. Leaving out their `samples` saves most of the time."""
    try:
        text = data.decode(json.detect_encoding(data))
        if _is_abreast_run(text):
            return [_parse_abreast_run(path, text, samples)]
        return [_parse_other_tool(path, document) for document in _documents(text)]
    except json.JSONDecodeError as error:
        raise UsageError(f"{path} {_describe_json_error(text, error)}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Result files are JSON, saved as UTF-8.") from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply to be a result file.") from None


def _is_abreast_run(text: str) -> bool:
    try:
        return msgspec.json.decode(text, type=_FormatField).format == FORMAT
    except msgspec.DecodeError:  # Other tools write NaN, or one object after another.
        return False


def _describe_json_error(text: str, error: json.JSONDecodeError) -> str:
    """Return the rest of a sentence that starts with the file's name."""
    if not text.strip():
        return "is empty"
    if not text.lstrip().startswith(("{", "[")):
        return "is not JSON"
    if error.msg.startswith("Unterminated") or not any(mark in text[error.pos :] for mark in ",:]}"):
        return "is truncated: its JSON stops before its end"
    return f"is not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}"


def _documents(text: str) -> Iterator[Any]:
    """Yield the JSON values in a text, which must hold at least one."""
    decoder = json.JSONDecoder()
    position = _skip_whitespace(text, 0)
    while True:
        document, end = decoder.raw_decode(text, position)
        yield document
        position = _skip_whitespace(text, end)
        if position == len(text):
            return


def _skip_whitespace(text: str, position: int) -> int:
    while text[position : position + 1].isspace():
        position += 1
    return position


def _parse_abreast_run(path: Path, text: str, samples: bool) -> Run:
    try:
        return formats.decode(text, run_type, samples)
    except UsageError as error:
        raise UsageError(f"{path} {error}") from None
    except msgspec.DecodeError as error:  # such as a number that is out of range
        raise UsageError(f"{path} is not a whole abreast run: {error}.") from None


def _parse_other_tool(path: Path, document: Any) -> Run:
    reader = _choose_reader(path, document)
    logger.debug("Reading %s as a result of %s.", path, reader.TOOL)
    try:
        run = reader.read(document, path)
        msgspec.json.encode(run)  # A run that cannot be saved is refused here, and not after its first report.
    except UsageError as error:
        raise UsageError(f"{path} {error}") from None
    except (ValueError, OverflowError) as error:  # msgspec's ValidationError is a ValueError.
        raise UsageError(f"{path} looks like a result of {reader.TOOL}, but is not a valid one: {error}.") from None
    if not run.rows:
        raise NotAResult(f"{path} is a result file of {reader.TOOL} that holds no benchmarks.")
    return run


def _choose_reader(path: Path, document: Any) -> Reader:
    if isinstance(document, dict):
        if document.get("format") == FORMAT:
            raise UsageError(f"{path} is not a whole abreast run: it holds NaN, or more than one object.")
        for reader in READERS:
            if reader.recognises(document):
                return reader
    tools = ", ".join(reader.TOOL for reader in READERS)
    raise NotAResult(f"{path} is JSON, but not a result file of a known tool: abreast, {tools}.")
