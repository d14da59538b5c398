"""Builds larger requests from random texts: conversations, prompts with images, and batches of texts."""

from collections.abc import Sequence
from functools import partial

import msgspec

from abreast.commands.load.client.endpoints.content import image_part
from abreast.commands.load.client.endpoints.protocol import Endpoint, Message
from abreast.commands.load.client.images import SyntheticImages
from abreast.commands.load.client.prompts import Prompt, Prompts

_EMPTY_ANSWER = "."  # Some APIs refuse an empty message, and a reply may have been all reasoning.


def _user_message(text: Prompt) -> Message:
    return {"role": "user", "content": msgspec.json.decode(text.json)}


class SyntheticConversations:
    """Each turn repeats the server's own earlier answers, so that its cache works as it does for a real user."""

    def __init__(
        self, endpoint: Endpoint, openings: Prompts, follow_ups: Prompts, turns: int, images: Sequence[SyntheticImages]
    ) -> None:
        """The first turn has a text from `openings` and one image from each of `images`."""
        self._endpoint = endpoint
        self._openings = openings
        self._follow_ups = follow_ups
        self._turns = turns
        self._images = images

    def __call__(self, number: int) -> Prompt:
        text = self._openings(number)
        message = _user_message(text)
        if self._images:  # The text comes first, so that a shared prefix is still at the start.
            images = [image_part(source.new_url()) for source in self._images]
            message = {"role": "user", "content": [{"type": "text", "text": message["content"]}, *images]}
        return self._prompt(number, 1, [message], text.input_len, text.output_len)

    def _follow_up(self, number: int, turn: int, history: list[Message], history_len: int, answer: str) -> Prompt:
        text = self._follow_ups(number * (self._turns - 1) + turn - 2)
        messages = [*history, {"role": "assistant", "content": answer or _EMPTY_ANSWER}, _user_message(text)]
        return self._prompt(number, turn, messages, history_len + text.input_len, text.output_len)

    def _prompt(self, number: int, turn: int, messages: list[Message], input_len: int, output_len: int) -> Prompt:
        is_last = turn == self._turns
        return Prompt(
            json=self._endpoint.encode_messages(messages),
            input_len=input_len,
            output_len=output_len,
            is_plain_text=False,
            turn=turn,
            turns=self._turns,
            next_turn=None if is_last else partial(self._follow_up, number, turn + 1, messages, input_len + output_len),
            needs_answer=not is_last,
        )


class TextBatches:
    """Requests for an endpoint that generates nothing: a batch of texts, after a query if there are `queries`."""

    def __init__(self, endpoint: Endpoint, queries: Prompts | None, texts: Prompts, batch_size: int) -> None:
        self._endpoint = endpoint
        self._queries = queries
        self._texts = texts
        self._batch_size = batch_size

    def __call__(self, number: int) -> Prompt:
        texts = [self._queries(number)] if self._queries else []
        texts += map(self._texts, range(number * self._batch_size, (number + 1) * self._batch_size))
        return Prompt(
            json=self._endpoint.encode_messages(list(map(_user_message, texts))),
            input_len=self._endpoint.input_tokens([text.input_len for text in texts]),
            output_len=0,
            is_plain_text=False,
        )
