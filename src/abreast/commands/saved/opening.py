"""Opens saved runs: abreast's own, and other tools' result files, which are recognised by their content."""

import contextlib
import gzip
import itertools
import json
import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from abreast.commands.saved.readers import (
    asv,
    google_benchmark,
    hyperfine,
    pyperf,
    pytest_benchmark,
    serving,
    torchbench,
)
from abreast.commands.saved.readers.common import Reader
from abreast.commands.shared.combination import combine
from abreast.commands.shared.run import Run
from abreast.commands.shared.run_types import run_type
from abreast.common.errors import UsageError
from abreast.results import formats
from abreast.results.run import FORMAT

MAX_BYTES = 2**30
READERS: Sequence[Reader] = (pytest_benchmark, asv, pyperf, google_benchmark, hyperfine, torchbench, serving)
_ENDINGS = (".json", ".jsonl", ".json.gz")


class NotAResult(UsageError):
    """Whole JSON, but of no known tool."""


class _Heading(msgspec.Struct):
    format: object = None


def open_run(path: str | os.PathLike[str]) -> Run:
    """Read a run that abreast saved, another tool's result file, or a folder of them."""
    return open_each([[Path(path)]])[0]


def open_each(groups: Sequence[Sequence[Path]]) -> list[Run]:
    """One run for each group of files and folders. Load points of all groups get their lengths on the same terms."""
    opened = [_open_group(paths) for paths in groups]
    serving.align([run for runs, _ in opened for run in runs if run.tool != "abreast"])
    combined = [combine(runs) for runs, _ in opened]
    for run, (_, passed_over) in zip(combined, opened, strict=True):
        if passed_over:
            names = ", ".join(passed_over[:5]) + (f" and {len(passed_over) - 5:,} more" * (len(passed_over) > 5))
            run.notes.append(f"Left out, as no known tool's results: {names}.")
    return combined


def files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    found = [file for file in path.rglob("*") if file.name.lower().endswith(_ENDINGS) and file.is_file()]
    return sorted(file for file in found if not any(part.startswith(".") for part in file.relative_to(path).parts))


def _open_group(paths: Sequence[Path]) -> tuple[list[Run], list[str]]:
    """The labelled runs, and the files in folders that hold none. A broken file is an error wherever it is."""
    runs: dict[Path, list[Run]] = {}
    passed_over = []
    for path in paths:
        before = len(runs)
        for file in (files := files_in(path)):
            try:
                runs[Path(os.path.abspath(file))] = parse(file, _load(file))
            except NotAResult:
                if file is path:
                    raise
                passed_over += [] if file.name in asv.COMPANIONS else [str(file.relative_to(path))]
        if len(runs) == before and not any(Path(os.path.abspath(file)) in runs for file in files):
            raise UsageError(f"The folder {path} holds no result files.")
    names = {file.name for file in runs}
    for file, own in list(runs.items()):  # an earlier report of these very files
        if own[0].sources and all(
            Path(source.label).name.partition(":")[0] in names - {file.name} for source in own[0].sources
        ):
            del runs[file]
    labelled = [
        msgspec.structs.replace(run, label=label + (f":{line}" if len(own) > 1 else ""))
        for label, own in zip(labels(list(runs)), runs.values(), strict=True)
        for line, run in enumerate(own, 1)
    ]
    return labelled, list(map(_text, passed_over))


def labels(paths: Sequence[Path]) -> list[str]:
    """As few of their last parts as tell them apart. The rest means nothing to a report's readers."""
    whole = [Path(os.path.abspath(path)).parts for path in paths]
    depth = next(n for n in itertools.count(1) if len({parts[-n:] for parts in whole}) == len(set(whole)))
    return [_text(os.path.join(*parts[-depth:])) for parts in whole]


def _text(text: str) -> str:
    """Lone surrogates, from a file's name, could never be written again."""
    return text.encode(errors="backslashreplace").decode()


def parse(path: Path, data: bytes, samples: bool = True) -> list[Run]:
    """The runs in a file's content. Leaving out their `samples` saves most of the time."""
    try:
        text = data.decode(json.detect_encoding(data))
        with contextlib.suppress(msgspec.DecodeError):  # others write NaN, or one object after another
            if msgspec.json.decode(text, type=_Heading).format == FORMAT:
                return [_own(path, text, samples)]
        return [_foreign(path, document) for document in _documents(text)]
    except json.JSONDecodeError as error:
        if not text.lstrip().startswith(("{", "[")):
            cause = "is not JSON" if text.strip() else "is empty"
        elif error.msg.startswith("Unterminated") or not any(mark in text[error.pos :] for mark in ",:]}"):
            cause = "is truncated: its JSON stops before its end"
        else:
            cause = f"is not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}"
        raise UsageError(f"{path} {cause}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Result files are JSON, saved as UTF-8.") from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply to be a result file.") from None


def too_large(path: Path) -> UsageError:
    return UsageError(f"{path} is larger than the limit for a result file, {MAX_BYTES >> 30} GiB.")


def _load(path: Path) -> bytes:
    try:
        data = b""
        if (size := path.stat().st_size) <= MAX_BYTES:
            with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
                data = file.read(MAX_BYTES + 1)
        if max(size, len(data)) > MAX_BYTES:
            raise too_large(path)
        return data
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def _documents(text: str) -> Iterator[Any]:
    decoder, place = json.JSONDecoder(), 0
    while not place or place < len(text):
        document, place = decoder.raw_decode(text, _after_space(text, place))
        place = _after_space(text, place)
        yield document


def _after_space(text: str, place: int) -> int:
    while text[place : place + 1].isspace():
        place += 1
    return place


def _own(path: Path, text: str, samples: bool) -> Run:
    try:
        return formats.decode(text, run_type, samples)
    except UsageError as error:
        raise UsageError(f"{path} {error}") from None


def _foreign(path: Path, document: Any) -> Run:
    if isinstance(document, dict) and document.get("format") == FORMAT:
        raise UsageError(f"{path} is not a whole abreast run: it holds NaN, or more than one object.")
    reader = next((reader for reader in READERS if isinstance(document, dict) and reader.recognises(document)), None)
    if reader is None:
        tools = ", ".join(reader.TOOL for reader in READERS)
        raise NotAResult(f"{path} is JSON, but not a result file of a known tool: abreast, {tools}.")
    try:
        run = reader.read(document, path)
        msgspec.json.encode(run)  # what cannot be saved is refused here, not after the first report
    except UsageError as error:
        raise UsageError(f"{path} {error}") from None
    except (ValueError, OverflowError) as error:  # msgspec's errors of validation among them
        raise UsageError(f"{path} looks like a result of {reader.TOOL}, but is not a valid one: {error}.") from None
    if not run.rows:
        raise NotAResult(f"{path} is a result file of {reader.TOOL} that holds no benchmarks.")
    return run
