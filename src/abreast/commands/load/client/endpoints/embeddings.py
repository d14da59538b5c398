"""OpenAI's embeddings."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from abreast.commands.load.client.endpoints.content import only_text_of
from abreast.commands.load.client.endpoints.dialects import NO_GENERATION
from abreast.commands.load.client.endpoints.protocol import Chunk, Endpoint, Message, Usage

_VECTOR_START = re.compile(rb'[\[\s]*-?\d|"[^"]')  # Numbers, or base64. llama.cpp writes a NaN as null.


class _Embedding(msgspec.Struct):
    embedding: msgspec.Raw  # It stays undecoded, because a batch has many thousands of numbers.


class InputUsage(msgspec.Struct):
    prompt_tokens: int | None = None
    total_tokens: int | None = None

    def as_usage(self) -> Usage:
        return Usage(input=self.prompt_tokens or self.total_tokens, output=0)


class _Reply(msgspec.Struct):
    data: list[_Embedding] = []
    usage: InputUsage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Reply, strict=False).decode


class EmbeddingsEndpoint(Endpoint):
    name = "embeddings"
    path = "/v1/embeddings"
    path_pattern = r"/embeddings$"
    prompt_field = "input"
    dialects = (NO_GENERATION,)
    vllm_backends = ("openai-embeddings",)
    generates = False
    has_roles = False

    def encode_messages(self, messages: Sequence[Message]) -> bytes:
        texts = list(map(only_text_of, messages))
        return msgspec.json.encode(texts if len(texts) > 1 else texts[0])

    def decode_event(self, data: bytes) -> Chunk:
        reply = _decode(data)
        has_vectors = bool(reply.data) and all(_VECTOR_START.match(memoryview(item.embedding)) for item in reply.data)
        return Chunk(usage=(reply.usage or InputUsage()).as_usage(), is_reply=has_vectors, error=reply.error)
