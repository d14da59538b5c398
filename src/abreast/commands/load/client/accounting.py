"""Adds finished requests to a window's statistics. Only generated content starts or stops a clock."""

import contextlib
import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from abreast.commands.load.client.connection import STAMP, nanoseconds
from abreast.commands.load.client.prompts import Prompt
from abreast.commands.load.client.reply import ReplyReader, RequestFailed
from abreast.commands.load.client.request_record import RequestRecord
from abreast.commands.load.client.statistics import RequestStatistics

_BATCH_BYTES = 8192 * STAMP.size  # The gaps between stamps are worked out in batches, which is faster.
_MAX_TOKENS_PER_STEP = 8  # With speculative decoding, a server can make this many tokens at once.
_MAX_DETAIL_CHARACTERS = 200


class RequestAccounting:
    def __init__(
        self,
        goodput_limits: Mapping[str, float],
        count_tokens: Callable[[str], int] | None,
        scrub: Callable[[str], str],
        is_counted: bool,
        keeps_records: bool,
        has_client_queue: bool,
    ) -> None:
        """`count_tokens` is for a server that does not report its usage."""
        self.stats = RequestStatistics()
        self.ttft_sum = 0.0
        self.e2e_sum = 0.0
        self._goodput_limits = goodput_limits
        self._count_tokens = count_tokens
        self._scrub = scrub
        self._is_counted = is_counted
        self._keeps_records = keeps_records
        self._has_client_queue = has_client_queue
        self._start_batch()

    def _start_batch(self) -> None:
        self._stamps = bytearray()
        self._request_ends = [0]  # positions among the stamps
        self._zero_gaps = 0

    def add_success(
        self, prompt: Prompt, reply: ReplyReader, first_chunks: int, start: int, sent: int, end: int
    ) -> None:
        """Add a whole reply, of whose chunks `first_chunks` came in the first read.

        Times are nanoseconds on the wall clock. A request may be sent after its `start`.
        """
        stats, counts = self.stats, self.stats.counts
        tokens = self._add_tokens(prompt, reply)
        streamed_tokens = tokens - reply.hidden_tokens
        times = _latencies(reply, streamed_tokens, first_chunks, start, end)
        input_tokens = reply.input_tokens or prompt.input_len
        if self._keeps_records:
            stats.records.append(RequestRecord(start, end, self._is_counted, times, input_tokens, tokens))
        if prompt.turns > 1:
            stats.turns[prompt.turn].add(input_tokens, reply.cached_tokens, times)
        for name, seconds in times.items():
            stats.times[name].add(max(0.0, seconds))
        if self._has_client_queue:
            for name in times.keys() & {"ttft", "e2e"}:
                stats.times[f"{name}_from_send"].add(max(0.0, times[name] - (sent - start) / 1e9))
        self.e2e_sum += times["e2e"]
        self.ttft_sum += times.get("ttft", 0.0)
        if reply.stamps:
            self._add_chunks(reply)

        # A reply that reached its limit without any text consists of special tokens.
        is_empty = prompt.output_len > 0 and not reply.chunks and not (tokens and reply.finish_reason == "length")
        is_buffered = streamed_tokens > _MAX_TOKENS_PER_STEP and reply.chunks > 0 and "tpot" not in times
        counts["completed"] += 1
        counts["empty"] += is_empty
        counts["buffered"] += is_buffered
        counts["open_ns"] += end - sent
        # A reply without a first token waited for it until its end. A reply of one token meets any limit on TPOT.
        judged = {"ttft": times["e2e"], "tpot": math.inf if is_buffered else 0.0} | times
        counts["good"] += not is_empty and all(judged[name] <= limit for name, limit in self._goodput_limits.items())
        stats.ended = max(stats.ended, end / 1e9)

    def _add_tokens(self, prompt: Prompt, reply: ReplyReader) -> int:
        """Count a request's tokens, and return the number in its reply."""
        counts = self.stats.counts
        tokens = reply.output_tokens
        if not tokens and reply.chunks:  # Some servers always report zero.
            tokens = None
        is_reported = tokens is not None
        if tokens is None:
            tokens = self._count_tokens("".join(reply.text)) if self._count_tokens and reply.text else reply.chunks
        counts["without_usage"] += not is_reported
        counts["output_tokens"] += tokens
        counts["asked_input_tokens"] += prompt.input_len
        counts["asked_output_tokens"] += prompt.output_len
        counts["input_tokens"] += reply.input_tokens or prompt.input_len
        counts["cached_tokens"] += reply.cached_tokens
        expected = 0 if prompt.may_end_early else prompt.output_len
        has_stopped = tokens < expected and reply.finish_reason != "length"
        counts["stopped"] += has_stopped
        # Servers differ by one in whether they count the last token.
        counts["short"] += has_stopped or (is_reported and tokens < expected - 1)
        counts["long"] += is_reported and tokens > prompt.output_len + 1
        return tokens

    def _add_chunks(self, reply: ReplyReader) -> None:
        self._stamps += reply.stamps
        self._request_ends.append(len(self._stamps) // STAMP.size)
        self._zero_gaps += reply.shared_chunks
        self.stats.counts["chunks"] += reply.chunks
        self.stats.counts["shared_reads"] += reply.shared_chunks
        if len(self._stamps) > _BATCH_BYTES:
            self.flush()

    def add_failure(self, failure: RequestFailed, start: int, end: int) -> None:
        stats = self.stats
        if self._keeps_records:
            stats.records.append(RequestRecord(start, end, self._is_counted, error=failure.cause))
        stats.failures[failure.cause] += 1
        stats.ended = max(stats.ended, end / 1e9)
        if failure.cause not in stats.failure_details:
            one_line = " ".join(self._scrub(_error_message(failure.detail)).split())
            stats.failure_details[failure.cause] = one_line[:_MAX_DETAIL_CHARACTERS]

    def flush(self) -> None:
        """Add the gaps between the chunks of this batch to the statistics."""
        stamps = np.frombuffer(self._stamps, np.int64).reshape(-1, 2)
        gaps = np.diff(stamps[:, 0]) + np.diff(stamps[:, 1]) / 1e9
        between_requests = np.array(self._request_ends[1:-1], int) - 1
        self.stats.times["itl"].extend(np.delete(gaps, between_requests).clip(0), self._zero_gaps)
        self._start_batch()


def _latencies(reply: ReplyReader, streamed_tokens: int, first_chunks: int, start: int, end: int) -> dict[str, float]:
    """Return those of a request's latencies that could be measured, in seconds."""
    stamps = reply.stamps
    if not stamps:
        return {"e2e": (end - start) / 1e9}
    first, last = nanoseconds(stamps), nanoseconds(stamps, -STAMP.size)
    times = {"e2e": (last - start) / 1e9, "ttft": (first - start) / 1e9}
    # TPOT's clock starts at the first visible token, and whatever came in the same read was made before that.
    timed_tokens = streamed_tokens - (first_chunks if reply.first_visible == bytes(stamps[: STAMP.size]) else 1)
    if timed_tokens > 0 and reply.first_visible and reply.first_visible != stamps[-STAMP.size :]:
        times["tpot"] = (last - nanoseconds(reply.first_visible)) / 1e9 / timed_tokens
    if reply.has_preamble and reply.first_answer:
        times["first_answer"] = (nanoseconds(reply.first_answer) - start) / 1e9
    return times


def _error_message(detail: Any) -> str:
    """Return a server's error message, without the JSON around it."""
    if isinstance(detail, bytes):
        detail = detail.decode(errors="replace")
        with contextlib.suppress(ValueError, RecursionError):
            detail = json.loads(detail)
    while isinstance(detail, dict) and (inner := detail.get("error") or detail.get("message") or detail.get("detail")):
        detail = inner
    return str(detail).encode(errors="replace").decode()
