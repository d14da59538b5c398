"""Enters finished requests in a tally. Only generated content starts or stops a clock."""

import contextlib
import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from abreast.commands.load.client.connection import STAMP, nanoseconds
from abreast.commands.load.client.prompts import Prompt
from abreast.commands.load.client.reply import Broken, Reply
from abreast.commands.load.client.statistics import RequestStatistics

_BACKLOG = 8192 * STAMP.size  # bytes of stamps, whose gaps are then taken together
_STEP = 8  # tokens that one step of a server may make


class Ledger:
    def __init__(
        self, limits: Mapping[str, float], count: Callable[[str], int] | None, scrub: Callable[[str], str]
    ) -> None:
        """`limits` are those of goodput, and `count` counts tokens where the server does not."""
        self.tally = RequestStatistics()
        self.sums = {"ttft": 0.0, "e2e": 0.0}
        self._limits, self._count, self._scrub = limits, count, scrub
        self._stamps, self._ends, self._zeros = bytearray(), [0], 0

    def succeed(self, prompt: Prompt, reply: Reply, start: int, sent: int, end: int) -> None:
        """Times are nanoseconds on the wall clock. A request starts when it is due, and may be sent later."""
        tally, counts, stamps, usage = self.tally, self.tally.counts, reply.stamps, reply.usage
        tokens = usage.completion_tokens if usage else None
        if not tokens and reply.chunks:  # some servers leave it at zero
            tokens = None
        is_told, is_cut = tokens is not None, reply.finish_reason == "length"
        counts["without_usage"] += not is_told
        if tokens is None:
            tokens = self._count("".join(reply.text)) if self._count and reply.text else reply.chunks
        last = nanoseconds(stamps, -STAMP.size) if stamps else end
        times = {"e2e": (last - start) / 1e9}
        if stamps:
            first = nanoseconds(stamps)
            times["ttft"] = (first - start) / 1e9
            if tokens > 1 and len(stamps) > STAMP.size:
                times["tpot"] = (last - first) / 1e9 / (tokens - 1)
            if reply.has_preamble and reply.first_answer:
                times["first_answer"] = (nanoseconds(reply.first_answer) - start) / 1e9
            self._stamps += stamps
            self._ends.append(len(self._stamps) // STAMP.size)
            self._zeros += reply.shared
            counts["chunks"] += reply.chunks
            counts["shared_reads"] += reply.shared
            if len(self._stamps) > _BACKLOG:
                self.flush()
        for name, seconds in times.items():
            tally.times[name].add(max(0.0, seconds))
        self.sums["e2e"] += times["e2e"]
        self.sums["ttft"] += times.get("ttft", 0.0)
        counts["completed"] += 1
        counts["output_tokens"] += tokens
        counts["asked_input_tokens"] += prompt.input_len
        counts["input_tokens"] += (usage and usage.prompt_tokens) or prompt.input_len
        counts["cached_tokens"] += (
            usage and usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens
        ) or 0
        # Servers differ by one in whether they count the last token.
        has_stopped = tokens < prompt.output_len and not is_cut
        counts["stopped"] += has_stopped
        counts["short"] += has_stopped or (is_told and tokens < prompt.output_len - 1)
        counts["long"] += is_told and tokens > prompt.output_len + 1
        is_empty = not reply.chunks and not (tokens and is_cut)  # special tokens have no text
        is_buffered = tokens > _STEP and reply.chunks > 0 and "tpot" not in times
        counts["empty"] += is_empty
        counts["buffered"] += is_buffered
        counts["open_ns"] += end - sent
        # A reply without a first token has waited for it to its end, and one token has no pace.
        judged = {"ttft": times["e2e"], "tpot": math.inf if is_buffered else 0.0} | times
        counts["good"] += not is_empty and all(judged[name] <= limit for name, limit in self._limits.items())
        tally.ended = max(tally.ended, end / 1e9)

    def fail(self, fault: Broken, end: int) -> None:
        self.tally.failures[fault.cause] += 1
        self.tally.ended = max(self.tally.ended, end / 1e9)
        if fault.cause not in self.tally.details:
            self.tally.details[fault.cause] = " ".join(self._scrub(_message(fault.detail)).split())[:200]

    def flush(self) -> None:
        pairs = np.frombuffer(self._stamps, np.int64).reshape(-1, 2)
        gaps = np.diff(pairs[:, 0]) + np.diff(pairs[:, 1]) / 1e9
        between_requests = np.array(self._ends[1:-1], int) - 1
        self.tally.times["itl"].extend(np.delete(gaps, between_requests).clip(0), self._zeros)
        self._stamps, self._ends, self._zeros = bytearray(), [0], 0


def _message(detail: Any) -> str:
    """What a server said, without its wrapping."""
    if isinstance(detail, bytes):
        detail = detail.decode(errors="replace")
        with contextlib.suppress(ValueError, RecursionError):
            detail = json.loads(detail)
    while isinstance(detail, dict) and (inner := detail.get("error") or detail.get("message") or detail.get("detail")):
        detail = inner
    return str(detail).encode(errors="replace").decode()
