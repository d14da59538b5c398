"""The requests of one block of a sweep: random, from a file, or replayed from a trace."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from abreast.commands.load.client import datasets, prompts
from abreast.commands.load.client.prompts import Lengths, Prompts
from abreast.commands.load.client.vocabulary import Vocabulary
from abreast.commands.load.plan import LoadLevel, LoadPlan

_MOST_CONVERSATIONS = 20_000


class Workload:
    def __init__(
        self, plan: LoadPlan, lengths: Lengths, vocabulary: Vocabulary, is_chat: bool, used: int | None = 0
    ) -> None:
        """`used` is how many of a file's conversations the server has been sent; None if it may be all."""
        self._plan, self._vocabulary, self.lengths = plan, vocabulary, lengths
        self.trace = datasets.trace(plan.trace) if plan.trace else None
        self._conversations: list[list[prompts.Turn]] = []
        self._longest = lengths.output
        self.params: dict[str, Any] = {"input_len": lengths.input, "output_len": lengths.output}
        self.params |= {"prefix_len": lengths.shared} if lengths.shared else {}
        if plan.trace and self.trace:
            in_time = int(np.searchsorted(self.trace.seconds / plan.speed, plan.duration or math.inf))
            kept = slice(min(plan.requests or in_time, in_time))
            self.trace = trace = prompts.Trace(*(column[kept] for column in self.trace))
            self._describe(trace.inputs, trace.outputs, trace=plan.trace.name)
            self.params["rate"] = float(
                f"{(len(trace.seconds) - 1) * plan.speed / (trace.seconds[-1] or math.inf):.3g}"
            )
        elif plan.prompts:
            given = lengths.output if plan.output_len else None
            self._conversations = datasets.conversations(plan.prompts, vocabulary, given, is_chat, _MOST_CONVERSATIONS)
            turns = [turn for conversation in self._conversations for turn in conversation]
            self._describe(
                [turn.input_len for turn in turns], [turn.output_len for turn in turns], prompts=plan.prompts.name
            )
        self.is_from_file = bool(plan.trace or plan.prompts)
        self.used = len(self._conversations) if used is None else used

    def _describe(self, inputs: Any, outputs: Any, **source: str) -> None:
        self.params = {"input_len": round(np.mean(inputs)), "output_len": round(np.mean(outputs)), **source}
        self.lengths, self._longest = Lengths(32, 16), int(np.max(outputs))  # for warming up

    def requests(self, count: int | None) -> int | None:
        """Of a point. A trace has its own number."""
        return len(self.trace.seconds) if self.trace else count

    def prompts(self, count: int | None, window: int) -> Prompts:
        if self.trace:
            return prompts.replayed(self._vocabulary, self.trace)
        if self._conversations:
            return prompts.recorded(self._vocabulary, self._conversations, self.used, not self._plan.reuse_prompts)
        return prompts.random(self._vocabulary, self.lengths, count, (self._plan.seed, window))

    def use(self, conversations: int) -> bool:
        """Returns whether the file's prompts have come round again."""
        self.used += conversations
        return 0 < len(self._conversations) < self.used and not self._plan.reuse_prompts

    def warm_up(self, count: int, in_full: bool = False) -> Prompts:
        """Like the real ones, but with replies that do not take long, unless they are wanted `in_full`."""
        output = self._longest if in_full else min(self.lengths.output, 64)
        return prompts.random(self._vocabulary, self.lengths._replace(output=output), count, (0,))

    def arrivals(self, load: LoadLevel, window: int) -> Callable[[], Iterator[float]] | None:
        if trace := self.trace:
            return lambda: map(float, trace.seconds / self._plan.speed)
        rate, shape = load.rate, self._plan.burstiness
        if not rate:
            return None

        def gaps() -> Iterator[float]:
            draw = np.random.default_rng((self._plan.seed, window, 1))
            while True:
                yield from [1 / rate] if shape == math.inf else draw.gamma(shape, 1 / (rate * shape), 256).tolist()

        return lambda: itertools.accumulate(gaps(), initial=0.0)
