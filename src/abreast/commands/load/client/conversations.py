"""The conversations of a file, and their prompts. A prompt is encoded only when its turn comes, to save memory."""

from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple

from abreast.commands.load.client.endpoints.content import parts_of
from abreast.commands.load.client.endpoints.protocol import Endpoint, Message
from abreast.commands.load.client.prompts import Prompt
from abreast.commands.load.client.vocabulary import UNIQUE_WORDS, Vocabulary

_TAG_TOKENS = UNIQUE_WORDS + 1  # The tag ends with a line break.

type Tagged = Literal["none", "repeats", "all"]


class Turn(NamedTuple):
    """One request of a conversation."""

    end: int  # It sends this many of the conversation's first messages.
    input_len: int
    output_len: int


class Conversation(NamedTuple):
    messages: Sequence[Message]
    turns: Sequence[Turn]
    fields_json: bytes = b""  # as in `Prompt`
    may_end_early: bool = False


class FilePrompts:
    """A file's conversations, from where the earlier windows stopped."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        endpoint: Endpoint,
        conversations: Sequence[Conversation],
        used: int,
        tagged: Tagged,
    ) -> None:
        """The conversations that are `tagged` get a few fresh words in front, to defeat caches."""
        self._endpoint = endpoint
        self._conversations = conversations
        self._used = used
        self._tagged = tagged
        self._tags = vocabulary.corpus(1)

    def __call__(self, number: int) -> Prompt:
        repeats, index = divmod(self._used + number, len(self._conversations))
        conversation = self._conversations[index]
        if self._tagged == "none" or (self._tagged == "repeats" and not repeats):
            return self._prompt(conversation, 0, 0)
        tag = self._tags.text(number, 0, UNIQUE_WORDS).decode() + "\n"
        messages = conversation.messages
        tag_count = 1 if self._endpoint.generates else len(messages)  # A server caches each text of a batch by itself.
        messages = [*(_with_tag(message, tag) for message in messages[:tag_count]), *messages[tag_count:]]
        tag_tokens = self._endpoint.input_tokens([_TAG_TOKENS] * tag_count)
        return self._prompt(conversation._replace(messages=messages), tag_tokens, 0)

    def _prompt(self, conversation: Conversation, tag_tokens: int, index: int, answer: str = "") -> Prompt:
        """Return a turn's prompt. It has the file's earlier replies, so the server's `answer` is not needed."""
        turn = conversation.turns[index]
        is_last = index + 1 == len(conversation.turns)
        return Prompt(
            json=self._endpoint.encode_messages(conversation.messages[: turn.end]),
            input_len=turn.input_len + tag_tokens,
            output_len=turn.output_len,
            is_plain_text=False,
            fields_json=conversation.fields_json,
            may_end_early=conversation.may_end_early,
            turn=index + 1,
            turns=len(conversation.turns),
            next_turn=None if is_last else partial(self._prompt, conversation, tag_tokens, index + 1),
        )


def _with_tag(message: Message, tag: str) -> Message:
    content = message.get("content") or ""
    tagged = tag + content if isinstance(content, str) else [{"type": "text", "text": tag}, *parts_of(message)]
    return {**message, "content": tagged}
