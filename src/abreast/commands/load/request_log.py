"""`--save-requests`: a file with one line for each request."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from abreast.commands.load.client.request_record import RequestRecord
from abreast.common.errors import UsageError
from abreast.common.files import check_folder
from abreast.reporting.flat import escape_formula
from abreast.results.masking import masked

_ENDINGS = (".jsonl", ".csv")


class _Line(msgspec.Struct):
    """One request. Times are in seconds."""

    id: str  # of its point
    variant: str
    window: int  # counts every window of the run, so it tells the tries at one point apart
    counted: bool
    start: float  # since 1970
    end: float
    ttft: float | None
    tpot: float | None
    e2e: float | None
    input_tokens: int | None
    output_tokens: int | None
    error: str | None


class RequestLog:
    def __init__(self, path: Path, inputs: Iterable[Path | None], appends: bool) -> None:
        """Check that the file can be written. An older file is replaced only once there are requests to save."""
        if path.suffix.lower() not in _ENDINGS:
            raise UsageError(f"Cannot write {path}: the file of --save-requests must end in {' or '.join(_ENDINGS)}.")
        check_folder(path.resolve().parent)
        try:
            exists = path.exists()
            if exists and any(each and each.exists() and path.samefile(each) for each in inputs):
                raise UsageError(f"Cannot write {path}: the requests are read from it.")
            if exists:
                path.open("ab").close()
        except OSError as error:
            raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
        self.path = path
        self._is_started = appends and exists
        self._windows = 0

    def add_window(self, point: str, server: str, records: Sequence[RequestRecord]) -> None:
        """Write a window's requests in the order in which they started."""
        self._windows += 1
        lines = [
            _Line(
                id=point,
                variant=server,
                window=self._windows,
                counted=record.is_counted,
                start=record.start / 1e9,
                end=record.end / 1e9,
                ttft=record.times.get("ttft"),
                tpot=record.times.get("tpot"),
                e2e=record.times.get("e2e"),
                input_tokens=record.input_tokens,
                output_tokens=record.output_tokens,
                error=record.error,
            )
            for record in sorted(records, key=lambda record: record.start)
        ]
        lines = masked(lines)
        is_csv = self.path.suffix.lower() == ".csv"
        content = self._as_csv(lines) if is_csv else msgspec.json.Encoder().encode_lines(lines)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab" if self._is_started else "wb") as file:
            file.write(content)
        self._is_started = True

    def _as_csv(self, lines: Sequence[_Line]) -> bytes:
        text = io.StringIO()
        writer = csv.writer(text)
        if not self._is_started:
            writer.writerow(_Line.__struct_fields__)
        writer.writerows(map(escape_formula, msgspec.structs.astuple(line)) for line in lines)
        return text.getvalue().encode()
