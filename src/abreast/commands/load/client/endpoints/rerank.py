"""The rerank API of Cohere and Jina, which vLLM, SGLang and llama.cpp follow. The first text is the query."""

from collections.abc import Sequence
from typing import Any

import msgspec

from abreast.commands.load.client.endpoints.content import only_text_of
from abreast.commands.load.client.endpoints.dialects import NO_GENERATION
from abreast.commands.load.client.endpoints.embeddings import InputUsage
from abreast.commands.load.client.endpoints.protocol import CannotSend, Chunk, Endpoint, Message


class _Result(msgspec.Struct):
    relevance_score: float | None = None
    score: float | None = None


class _Reply(msgspec.Struct):
    results: list[_Result] = []
    data: list[_Result] = []
    usage: InputUsage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Reply | list[_Result], strict=False).decode  # SGLang answers with the bare list.


class RerankEndpoint(Endpoint):
    name = "rerank"
    path = "/v1/rerank"
    path_pattern = r"/rerank(ing)?$"
    prompt_field = "query"
    dialects = (NO_GENERATION,)
    vllm_backends = ("vllm-rerank",)
    generates = False
    has_roles = False

    def encode_messages(self, messages: Sequence[Message]) -> bytes:
        query, *documents = map(only_text_of, messages)
        if not documents:
            raise CannotSend("a query without `documents`")
        return b'%b,"documents":%b' % (msgspec.json.encode(query), msgspec.json.encode(documents))

    def input_tokens(self, text_lengths: Sequence[int]) -> int:
        """The model reads the query again with each document."""
        query, *documents = text_lengths
        return query * len(documents) + sum(documents)

    def decode_event(self, data: bytes) -> Chunk:
        decoded = _decode(data)
        reply = _Reply(decoded) if isinstance(decoded, list) else decoded
        results = reply.results or reply.data
        has_scores = bool(results) and all((each.relevance_score, each.score) != (None, None) for each in results)
        return Chunk(usage=(reply.usage or InputUsage()).as_usage(), is_reply=has_scores, error=reply.error)
