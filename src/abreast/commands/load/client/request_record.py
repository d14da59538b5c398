"""What is kept of a single request for `--save-requests`."""

from collections.abc import Mapping
from typing import NamedTuple


class RequestRecord(NamedTuple):
    start: int  # nanoseconds on the wall clock, as is `end`
    end: int
    is_counted: bool  # it is part of its point's figures
    times: Mapping[str, float] = {}  # its latencies in seconds, by the metric's name
    input_tokens: int | None = None
    output_tokens: int | None = None
    error: str | None = None  # the cause, if it failed
