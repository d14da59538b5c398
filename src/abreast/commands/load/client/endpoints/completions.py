"""OpenAI's completions of plain text. Its replies have the same form as those of the chat API."""

from collections.abc import Sequence

import msgspec

from abreast.commands.load.client.endpoints.chat import ChatEndpoint
from abreast.commands.load.client.endpoints.content import only_text_of
from abreast.commands.load.client.endpoints.protocol import Message


class CompletionsEndpoint(ChatEndpoint):
    name = "completions"
    path = "/v1/completions"
    path_pattern = r"completions$"
    prompt_field = "prompt"
    text_wrapper = (b"", b"")
    vllm_backends = ("openai", "vllm", "sglang", "lmdeploy")
    has_roles = False

    def encode_messages(self, messages: Sequence[Message]) -> bytes:
        return msgspec.json.encode("\n".join(map(only_text_of, messages)))
