"""The requests of one block of a sweep: random, from a file, or replayed from a trace."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from abreast.commands.load.client.conversations import Conversation, FilePrompts, Tagged
from abreast.commands.load.client.datasets import FileOptions, read_conversations
from abreast.commands.load.client.endpoints import Endpoint
from abreast.commands.load.client.endpoints.content import has_media
from abreast.commands.load.client.endpoints.rerank import RerankEndpoint
from abreast.commands.load.client.images import SyntheticImages
from abreast.commands.load.client.prompts import Lengths, Prompts, RandomPrompts, Trace, TracePrompts
from abreast.commands.load.client.synthetic import SyntheticConversations, TextBatches
from abreast.commands.load.client.traces import read_trace
from abreast.commands.load.client.vocabulary import Vocabulary
from abreast.commands.load.plan import LoadLevel, LoadPlan
from abreast.commands.load.points import point_name

_FILE_WARM_UP_LENGTHS = Lengths(32, 16)
_MAX_WARM_UP_OUTPUT = 64  # so that the warm-up is quick
_GAPS_PER_DRAW = 256
# These extend a window's seed, to keep each kind of draws apart from that of the first texts' lengths.
_ARRIVALS = 1
_LATER_TEXTS = 2


class Workload:
    def __init__(
        self, plan: LoadPlan, lengths: Lengths, vocabulary: Vocabulary, endpoint: Endpoint, used: int | None = 0
    ) -> None:
        """`used` is how many of a file's conversations the server has been sent, or None if it may have had all."""
        self._plan = plan
        self._vocabulary = vocabulary
        self._endpoint = endpoint
        self._trace: Trace | None = None
        self._conversations: list[Conversation] = []
        self._images = [SyntheticImages(*plan.image_size)] * plan.images if plan.images else []
        self._longest_output = lengths.output
        self.lengths = lengths  # of random prompts, which with a file only the warm-up sends
        self.is_trace = bool(plan.trace)
        self.is_from_file = bool(plan.trace or plan.prompts)
        self.has_images = bool(plan.images)  # or other media, whose tokens only the server can count
        self.turns = plan.turns  # in the longest conversation
        self.mean_turns = float(plan.turns)
        self.mean_output_len = lengths.output * (lengths.min_share + lengths.max_share) / 2
        self.params: dict[str, Any] = {"input_len": lengths.input, "output_len": lengths.output}
        if plan.trace:
            self._read_trace(plan.trace)
        elif plan.prompts:
            self._read_conversations(plan.prompts)
        else:
            self.params |= self._synthetic_params()
        self.conversations_used = len(self._conversations) if used is None else used

    def _synthetic_params(self) -> dict[str, int | str]:
        plan = self._plan
        params: dict[str, int | str] = {}
        if self.lengths.prefix:
            params["prefix_len"] = self.lengths.prefix
        if plan.turns > 1:
            params["turns"] = plan.turns
        if plan.images:
            params |= {"images": plan.images, "image_size": "x".join(map(str, plan.image_size))}
        if plan.batch_size > 1:
            params["batch_size"] = plan.batch_size
        return params

    def _read_trace(self, path: Path) -> None:
        plan = self._plan
        trace = read_trace(path, plan.trace_unit)
        within_duration = int(np.searchsorted(trace.seconds / plan.speed, plan.duration or math.inf))
        self._trace = trace = trace.first(min(plan.requests or within_duration, within_duration))
        self._take_lengths(trace.input_lens, trace.output_lens)
        rate = (len(trace.seconds) - 1) * plan.speed / (trace.seconds[-1] or math.inf)
        self.params |= {"trace": path.name, "rate": float(f"{rate:.3g}")}

    def _read_conversations(self, path: Path) -> None:
        plan = self._plan
        options = FileOptions(
            output_len=self.lengths.output if plan.has_output_len else None,
            overridden_fields=[*plan.extra_body, "model"] if plan.model else list(plan.extra_body),
            shuffle_seed=plan.seed if plan.shuffle else None,
            samples_like_vllm=plan.vllm_sharegpt,
        )
        self._conversations = conversations = read_conversations(path, self._vocabulary, self._endpoint, options)
        turns = [turn for conversation in conversations for turn in conversation.turns]
        self._take_lengths([turn.input_len for turn in turns], [turn.output_len for turn in turns])
        self.params["prompts"] = path.name
        self.turns = max(len(conversation.turns) for conversation in conversations)
        self.mean_turns = len(turns) / len(conversations)
        self.has_images = any(has_media(message) for conversation in conversations for message in conversation.messages)

    def _take_lengths(self, input_lens: ArrayLike, output_lens: ArrayLike) -> None:
        """Describe the block by the mean lengths of a file's requests."""
        inputs, outputs = np.asarray(input_lens), np.asarray(output_lens)
        self.mean_output_len = float(outputs.mean())
        self.params = {"input_len": round(inputs.mean()), "output_len": round(self.mean_output_len)}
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
            return self._file_prompts("none" if self._plan.reuse_prompts else "repeats")
        return self._synthetic_prompts(self.lengths, count, (self._plan.seed, window_number), self._plan.turns)

    def uncounted_prompts(self, count: int | None) -> Prompts | None:
        """Return the file's next conversations, made fresh so that the server caches nothing for the counted ones."""
        return self._file_prompts("all") if self._conversations else None

    def _file_prompts(self, tagged: Tagged) -> Prompts:
        return FilePrompts(self._vocabulary, self._endpoint, self._conversations, self.conversations_used, tagged)

    def _synthetic_prompts(self, lengths: Lengths, count: int | None, seed: tuple[int, ...], turns: int = 1) -> Prompts:
        def texts(text_lengths: Lengths, per_request: int = 1, *more_seed: int) -> Prompts:
            return RandomPrompts(self._vocabulary, text_lengths, count and count * per_request, (*seed, *more_seed))

        endpoint, batch_size = self._endpoint, self._plan.batch_size
        unshared = lengths._replace(input=lengths.input - lengths.prefix, prefix=0)
        if isinstance(endpoint, RerankEndpoint):  # A query and a document share the input, as they do in vLLM's tests.
            query_len = max(1, unshared.input // 2)
            queries = texts(lengths._replace(input=lengths.prefix + query_len))
            documents = texts(unshared._replace(input=max(1, unshared.input - query_len)), batch_size, _LATER_TEXTS)
            return TextBatches(endpoint, queries, documents, batch_size)
        if not endpoint.generates:
            return TextBatches(endpoint, None, texts(lengths, batch_size), batch_size)
        if turns > 1 or self._images:
            follow_ups = texts(unshared, 1, _LATER_TEXTS)
            return SyntheticConversations(endpoint, texts(lengths), follow_ups, turns, self._images)
        return texts(lengths)

    @property
    def has_tagged_repeats(self) -> bool:
        """Whether any of the file's prompts has been sent again, with fresh words in front."""
        return 0 < len(self._conversations) < self.conversations_used and not self._plan.reuse_prompts

    def warm_up_prompts(self, count: int) -> Prompts:
        lengths = self.lengths._replace(output=min(self.lengths.output, _MAX_WARM_UP_OUTPUT))
        return self._synthetic_prompts(lengths, count, (0,))

    def full_length_prompts(self) -> Prompts:
        """Return prompts that ask for the block's longest reply."""
        return self._synthetic_prompts(self.lengths._replace(output=self._longest_output), 1, (0,))

    def arrivals(self, load: LoadLevel, window_number: int) -> Callable[[], Iterator[float]] | None:
        """Return a function that gives the times of the requests, or None if each user sends as soon as it can."""
        if self._trace:
            return partial(map, float, self._trace.seconds / self._plan.speed)
        if load.rate:
            seed = (self._plan.seed, window_number, _ARRIVALS)
            return partial(_arrival_times, load.rate, self._plan.burstiness, seed)
        return None


def _arrival_times(rate: float, burstiness: float, seed: tuple[int, ...]) -> Iterator[float]:
    gaps = itertools.repeat(1 / rate) if burstiness == math.inf else _random_gaps(rate, burstiness, seed)
    return itertools.accumulate(gaps, initial=0.0)


def _random_gaps(rate: float, burstiness: float, seed: tuple[int, ...]) -> Iterator[float]:
    generator = np.random.default_rng(seed)
    while True:
        yield from generator.gamma(burstiness, 1 / (rate * burstiness), _GAPS_PER_DRAW).tolist()
