"""The requests of one block of a sweep: random, from a file, or replayed from a trace."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from abreast.commands.load.client import datasets
from abreast.commands.load.client.endpoints import Endpoint
from abreast.commands.load.client.prompts import FilePrompts, Lengths, Prompts, RandomPrompts, Trace, TracePrompts, Turn
from abreast.commands.load.client.vocabulary import Vocabulary
from abreast.commands.load.plan import LoadLevel, LoadPlan
from abreast.commands.load.points import point_name

_MAX_CONVERSATIONS = 20_000
_FILE_WARM_UP_LENGTHS = Lengths(32, 16)
_MAX_WARM_UP_OUTPUT = 64  # so that the warm-up is quick
_GAPS_PER_DRAW = 256


class Workload:
    def __init__(
        self, plan: LoadPlan, lengths: Lengths, vocabulary: Vocabulary, endpoint: Endpoint, used: int | None = 0
    ) -> None:
        """`used` is how many of a file's conversations the server has been sent, or None if it may have had all."""
        self._plan = plan
        self._vocabulary = vocabulary
        self._trace: Trace | None = None
        self._conversations: list[list[Turn]] = []
        self._longest_output = lengths.output
        self.lengths = lengths  # of random prompts, which with a file only the warm-up sends
        self.is_from_file = bool(plan.trace or plan.prompts)
        self.params: dict[str, Any] = {"input_len": lengths.input, "output_len": lengths.output}
        if plan.trace:
            self._read_trace(plan.trace)
        elif plan.prompts:
            self._read_conversations(plan.prompts, endpoint)
        elif lengths.prefix:
            self.params["prefix_len"] = lengths.prefix
        self.conversations_used = len(self._conversations) if used is None else used

    def _read_trace(self, path: Path) -> None:
        plan = self._plan
        trace = datasets.read_trace(path)
        within_duration = int(np.searchsorted(trace.seconds / plan.speed, plan.duration or math.inf))
        self._trace = trace = trace.first(min(plan.requests or within_duration, within_duration))
        self._take_lengths(trace.input_lens, trace.output_lens)
        rate = (len(trace.seconds) - 1) * plan.speed / (trace.seconds[-1] or math.inf)
        self.params |= {"trace": path.name, "rate": float(f"{rate:.3g}")}

    def _read_conversations(self, path: Path, endpoint: Endpoint) -> None:
        output_len = self.lengths.output if self._plan.has_output_len else None
        self._conversations = datasets.read_conversations(
            path, self._vocabulary, output_len, endpoint, _MAX_CONVERSATIONS
        )
        turns = [turn for conversation in self._conversations for turn in conversation]
        self._take_lengths([turn.input_len for turn in turns], [turn.output_len for turn in turns])
        self.params["prompts"] = path.name

    def _take_lengths(self, input_lens: ArrayLike, output_lens: ArrayLike) -> None:
        """Describe the block by the mean lengths of a file's requests."""
        inputs, outputs = np.asarray(input_lens), np.asarray(output_lens)
        self.params = {"input_len": round(inputs.mean()), "output_len": round(outputs.mean())}
        self.lengths = _FILE_WARM_UP_LENGTHS
        self._longest_output = int(outputs.max())

    def point_name(self, load: LoadLevel) -> str:
        return point_name(self.params | load.params)

    def request_count(self, planned: int | None) -> int | None:
        """Return the number of requests in a window. A trace has its own."""
        return len(self._trace.seconds) if self._trace else planned

    def prompts(self, count: int | None, window_number: int) -> Prompts:
        if self._trace:
            return TracePrompts(self._vocabulary, self._trace)
        if self._conversations:
            tags_repeats = not self._plan.reuse_prompts
            return FilePrompts(self._vocabulary, self._conversations, self.conversations_used, tags_repeats)
        return RandomPrompts(self._vocabulary, self.lengths, count, (self._plan.seed, window_number))

    @property
    def has_tagged_repeats(self) -> bool:
        """Whether any of the file's prompts has been sent again, with fresh words in front."""
        return 0 < len(self._conversations) < self.conversations_used and not self._plan.reuse_prompts

    def warm_up_prompts(self, count: int) -> Prompts:
        lengths = self.lengths._replace(output=min(self.lengths.output, _MAX_WARM_UP_OUTPUT))
        return RandomPrompts(self._vocabulary, lengths, count, (0,))

    def full_length_prompts(self) -> Prompts:
        """Return prompts that ask for the block's longest reply."""
        return RandomPrompts(self._vocabulary, self.lengths._replace(output=self._longest_output), 1, (0,))

    def arrivals(self, load: LoadLevel, window_number: int) -> Callable[[], Iterator[float]] | None:
        """Return a function that gives the times of the requests, or None if each user sends as soon as it can."""
        if self._trace:
            return partial(map, float, self._trace.seconds / self._plan.speed)
        if load.rate:
            seed = (self._plan.seed, window_number, 1)  # The 1 keeps these draws apart from those of the lengths.
            return partial(_arrival_times, load.rate, self._plan.burstiness, seed)
        return None


def _arrival_times(rate: float, burstiness: float, seed: tuple[int, ...]) -> Iterator[float]:
    gaps = itertools.repeat(1 / rate) if burstiness == math.inf else _random_gaps(rate, burstiness, seed)
    return itertools.accumulate(gaps, initial=0.0)


def _random_gaps(rate: float, burstiness: float, seed: tuple[int, ...]) -> Iterator[float]:
    generator = np.random.default_rng(seed)
    while True:
        yield from generator.gamma(burstiness, 1 / (rate * burstiness), _GAPS_PER_DRAW).tolist()
