"""A window's prompts. Each is a function of its number, so that several processes can divide them up."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from abreast.commands.load.client.vocabulary import Vocabulary

_MAX_CORPUS_TOKENS = 1 << 21  # unless one prompt is longer
_MAX_DRAWN_LENGTHS = 1 << 16  # After so many prompts, their lengths repeat.
_STRIDE = 7919  # A prime, which spreads the starts of prompts over the corpus.


class Prompt(NamedTuple):
    json: bytes  # a string, or what the endpoint has made of some messages
    input_len: int
    output_len: int
    is_plain_text: bool = True
    fields_json: bytes = b""  # an object with this request's own fields, such as `tools`
    may_end_early: bool = False  # by a grammar or a stop sequence, which is then no fault of the server
    turn: int = 1
    turns: int = 1  # in its conversation
    next_turn: Callable[[str], Prompt] | None = None  # makes the conversation's next prompt from this one's answer
    needs_answer: bool = False  # If not, `next_turn` ignores the answer, so it need not be kept.


Prompts = Callable[[int], Prompt]
"""A function from a prompt's number to the prompt. It must be possible to pickle it."""


class Lengths(NamedTuple):
    """The lengths of random prompts and of their replies, in tokens."""

    input: int
    output: int
    min_share: float = 1.0  # Each length is drawn from between these two shares of it.
    max_share: float = 1.0
    prefix: int = 0  # the shared tokens at the start of the input
    prefixes: int = 1  # how many different prefixes there are


class RandomPrompts:
    def __init__(self, vocabulary: Vocabulary, lengths: Lengths, count: int | None, seed: Sequence[int]) -> None:
        generator = np.random.default_rng(seed)
        count = count or _MAX_DRAWN_LENGTHS

        def draw(length: int) -> list[int]:
            low, high = max(1, int(length * lengths.min_share)), max(1, int(length * lengths.max_share))
            drawn: list[int] = generator.integers(low, high, min(count, _MAX_DRAWN_LENGTHS), endpoint=True).tolist()
            return drawn

        self._input_lens = draw(lengths.input - lengths.prefix)  # without the prefix
        self._output_lens = draw(lengths.output)
        self._longest = max(self._input_lens)
        corpus_tokens = max(min(count * self._longest, _MAX_CORPUS_TOKENS), 2 * self._longest)
        self._corpus = vocabulary.corpus(corpus_tokens + lengths.prefix)
        self._prefix_len = lengths.prefix
        self._prefixes = [b""]
        if lengths.prefix:  # Their numbers are negative, so that no prefix starts like a prompt.
            self._prefixes = [
                self._corpus.text(-1 - index, -_STRIDE * index, lengths.prefix) + b" "
                for index in range(lengths.prefixes)
            ]

    def __call__(self, number: int) -> Prompt:
        tokens = self._input_lens[number % len(self._input_lens)]
        prefix = self._prefixes[number % len(self._prefixes)]
        text = b'"%b%b"' % (prefix, self._corpus.text(number, number * self._longest, tokens))
        return Prompt(text, self._prefix_len + tokens, self._output_lens[number % len(self._output_lens)])


class Trace(NamedTuple):
    """Recorded requests, in the order of their arrival."""

    seconds: NDArray[np.float64]
    input_lens: NDArray[np.int64]
    output_lens: NDArray[np.int64]
    block_hashes: Sequence[Sequence[int]]  # for each request's prompt; empty if the trace has none
    block_tokens: int  # that one hash stands for

    def first(self, count: int) -> Trace:
        columns = (self.input_lens[:count], self.output_lens[:count], self.block_hashes[:count])
        return Trace(self.seconds[:count], *columns, self.block_tokens)


class TracePrompts:
    """Blocks with the same hash get the same text, so prompts share what they shared when they were recorded."""

    def __init__(self, vocabulary: Vocabulary, trace: Trace) -> None:
        self._trace = trace
        corpus_tokens = max(min(int(trace.input_lens.sum()), _MAX_CORPUS_TOKENS), int(trace.input_lens.max()))
        self._corpus = vocabulary.corpus(corpus_tokens + trace.block_tokens)

    def __call__(self, number: int) -> Prompt:
        trace = self._trace
        tokens = remaining = int(trace.input_lens[number])
        hashes = trace.block_hashes[number] if trace.block_hashes else ()
        block_tokens = trace.block_tokens
        parts = []
        # Blocks have even numbers and the unshared ends have odd ones, so that they never start alike.
        for block_hash in hashes[: math.ceil(tokens / block_tokens)]:
            block = self._corpus.text(2 * block_hash, block_hash * block_tokens, block_tokens)
            parts.append(block if remaining >= block_tokens else b" ".join(block.split(b" ")[:remaining]))
            remaining -= block_tokens
        if remaining > 0:
            parts.append(self._corpus.text(2 * number + 1, number * _STRIDE, remaining))
        return Prompt(b'"%b"' % b" ".join(parts), tokens, int(trace.output_lens[number]))
