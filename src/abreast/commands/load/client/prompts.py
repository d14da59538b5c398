"""A point's prompts. Each is a function of its number, so that several processes can share them out."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from abreast.commands.load.client.vocabulary import Vocabulary

BLOCK = 512
"""Tokens under one hash of a Mooncake trace."""
_MOST_TOKENS = 1 << 21  # in a corpus, unless one prompt is longer
_DRAWS = 1 << 16


class Prompt(NamedTuple):
    json: bytes  # a string or, in a conversation, the list of messages
    input_len: int
    output_len: int
    is_conversation: bool = False
    follow: Prompt | None = None  # is sent once this has its reply


Prompts = Callable[[int], Prompt]


class Lengths(NamedTuple):
    input: int
    output: int
    least: float = 1.0  # and `most`: each length is drawn from between these shares of it
    most: float = 1.0
    shared: int = 0  # of the input's tokens, at its start
    prefixes: int = 1


def random(vocabulary: Vocabulary, lengths: Lengths, count: int | None, seed: Sequence[int]) -> Prompts:
    draw, own = np.random.default_rng(seed), lengths.input - lengths.shared
    inputs, outputs = (
        draw.integers(
            max(1, int(size * lengths.least)), int(size * lengths.most), min(count or _DRAWS, _DRAWS), endpoint=True
        ).tolist()
        for size in (own, lengths.output)
    )
    longest = max(inputs)
    corpus = vocabulary.corpus(max(min((count or _DRAWS) * longest, _MOST_TOKENS), 2 * longest) + lengths.shared)
    shared = [
        corpus.piece(-1 - n, -7919 * n, lengths.shared) + b" " * bool(lengths.shared) for n in range(lengths.prefixes)
    ]

    def prompt(number: int) -> Prompt:
        tokens = inputs[number % len(inputs)]
        text = b'"%b%b"' % (shared[number % len(shared)], corpus.piece(number, number * longest, tokens))
        return Prompt(text, lengths.shared + tokens, outputs[number % len(outputs)])

    return prompt


class Trace(NamedTuple):
    seconds: Any  # arrays, in the order of arrival
    inputs: Any
    outputs: Any
    blocks: Sequence[Sequence[int]]  # empty, or for each request the hashes of its prompt's blocks


def replayed(vocabulary: Vocabulary, trace: Trace) -> Prompts:
    """Blocks with one hash have one text, so prompts share what they shared when they were recorded."""
    corpus = vocabulary.corpus(max(min(int(trace.inputs.sum()), _MOST_TOKENS), int(trace.inputs.max())) + BLOCK)

    def prompt(number: int) -> Prompt:
        tokens, pieces = int(trace.inputs[number]), []
        for place, block in enumerate(trace.blocks[number][: -(-tokens // BLOCK)] if trace.blocks else ()):
            whole = corpus.piece(2 * block, block * BLOCK, BLOCK)
            left = tokens - place * BLOCK
            pieces.append(whole if left >= BLOCK else b" ".join(whole.split(b" ")[:left]))
        if (left := tokens - len(pieces) * BLOCK) > 0:
            pieces.append(corpus.piece(2 * number + 1, number * 7919, left))
        return Prompt(b'"%b"' % b" ".join(pieces), tokens, int(trace.outputs[number]))

    return prompt


class Turn(NamedTuple):
    content: str | list[dict[str, Any]]  # a prompt, or the messages so far
    input_len: int
    output_len: int
    fields: bytes = b""  # more of the request, as JSON that follows the messages


def recorded(vocabulary: Vocabulary, conversations: Sequence[Sequence[Turn]], used: int, tagged: bool) -> Prompts:
    """They go on from where earlier points stopped. One that comes round again gets a few fresh words in front."""
    tags = vocabulary.corpus(1)

    def prompt(number: int) -> Prompt:
        laps, place = divmod(used + number, len(conversations))
        tag = f"{tags.piece(number, 0, 4).decode()}\n" if laps and tagged else ""
        made = None
        for content, input_len, output_len, fields in reversed(conversations[place]):
            is_conversation = not isinstance(content, str)
            made = Prompt(
                msgspec.json.encode(_tagged(content, tag)) + fields,
                input_len + 5 * bool(tag),
                output_len,
                is_conversation,
                made,
            )
        assert made
        return made

    return prompt


def _tagged(content: str | list[dict[str, Any]], tag: str) -> object:
    if isinstance(content, str):
        return tag + content
    first = content[0].get("content") or ""
    own = tag + first if isinstance(first, str) else [{"type": "text", "text": tag}, *first]
    return [content[0] | {"content": own}, *content[1:]] if tag else content
