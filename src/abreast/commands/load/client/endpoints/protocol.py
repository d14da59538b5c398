"""What an endpoint must provide. Requests come to it in the form of OpenAI's chat API, and it translates them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import msgspec

from abreast.commands.load.client.endpoints.dialects import Dialect

type Message = Mapping[str, Any]
"""A message in the form of OpenAI's chat API."""

USER_MESSAGE_WRAPPER = (b'[{"role":"user","content":', b"}]")


class CannotSend(Exception):
    """The endpoint's API has no way to express a part of the request. The argument names that part."""


class Usage(msgspec.Struct, gc=False):
    """The server's counts of tokens. None stands for a count that it has not given."""

    input: int | None = None  # with the cached ones
    output: int | None = None  # with the reasoning
    cached: int | None = None
    reasoning: int | None = None


class Chunk(msgspec.Struct, gc=False):
    """What one event of a stream holds, or one whole reply."""

    answer: str = ""
    reasoning: str = ""
    action: str = ""  # a tool call
    summary: str = ""  # of reasoning that the server does not show
    finish_reason: str | None = None  # "length" if the reply reached its limit
    usage: Usage | None = None
    is_last: bool = False  # the API's own mark for the end of a stream
    is_reply: bool = True  # False for a document that has no place for generated content
    error: Any = None


class Endpoint(Protocol):
    name: str
    """The value of `--endpoint`."""
    path: str
    """Where servers usually offer it."""
    path_pattern: str
    """Finds the end of any path that leads to it."""
    prompt_field: str
    """The field of the request's body that holds the prompt."""
    text_wrapper: tuple[bytes, bytes] = (b"", b"")
    """The JSON that goes before and after a plain prompt in that field."""
    dialects: tuple[Dialect, ...]
    """The ways to ask for a reply's length, in the order in which they are tried."""
    vllm_backends: tuple[str, ...]
    """Its names in `vllm bench serve --backend`. The first is written into vLLM's result files."""
    generates: bool = True
    """Whether a reply has tokens. If not, each message of a request is one text of a batch."""
    has_roles: bool = True
    """Whether it takes conversations and images."""

    def matches(self, path: str) -> bool:
        """Return whether a path that the user gave is one of this endpoint's."""
        return bool(re.search(self.path_pattern, path))

    def headers(self, key: str | None) -> dict[str, str]:
        """Return the headers that this API needs besides `Authorization`."""
        return {}

    def encode_messages(self, messages: Sequence[Message]) -> bytes:
        """Return the JSON value of `prompt_field`, which more fields may follow. This may raise `CannotSend`."""

    def translate_fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Return a request's other fields, such as `stop`, under this API's names. This may raise `CannotSend`."""
        if "tools" in fields and not self.has_roles:
            raise CannotSend("tools")
        return fields

    def input_tokens(self, text_lengths: Sequence[int]) -> int:
        """Return the tokens that the server reads for texts of these lengths."""
        return sum(text_lengths)

    def decode_event(self, data: bytes) -> Chunk:
        """Read one event of a stream. This runs for many tokens, and raises msgspec's errors."""

    def decode_reply(self, data: bytes) -> Chunk:
        """Read a reply that is not streamed."""
        return self.decode_event(data)
