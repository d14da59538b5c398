"""The APIs that a load test can call. To add one, write a class that follows `Endpoint` and list it in `ENDPOINTS`.

`--endpoint`, its help, the request's body and vLLM's `--backend` all follow from that table. One parser reads the
replies of every endpoint, so add any new field of a reply to the structs in `reply.py`.
"""

import re
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:  # The command line imports this module, and `prompts` needs numpy, which is slow to import.
    from abreast.commands.load.client.prompts import Turn


class Endpoint(Protocol):
    name: str
    """The value of `--endpoint`."""
    path: str
    """Where servers usually offer it."""
    prompt_field: str
    """The field of the request's body that holds the prompt."""
    text_wrapper: tuple[bytes, bytes]
    """The JSON that goes before and after a plain prompt in that field."""
    accepts_tools: bool
    vllm_backends: tuple[str, ...]
    """Its names in `vllm bench serve --backend`. The first is written into vLLM's result files."""

    def matches(self, path: str) -> bool:
        """Return whether a path that the user gave is one of this endpoint's."""

    def adapt(self, turns: list[Turn]) -> list[Turn]:
        """Return the turns of a file's conversation that this endpoint sends, in the form that it takes."""


class ChatEndpoint(Endpoint):
    name = "chat"
    path = "/v1/chat/completions"
    prompt_field = "messages"
    text_wrapper = (b'[{"role":"user","content":', b"}]")
    accepts_tools = True
    vllm_backends = ("openai-chat",)

    def matches(self, path: str) -> bool:
        return bool(re.search(r"/chat[/_-]?completions$", path))

    def adapt(self, turns: list[Turn]) -> list[Turn]:
        return turns


class CompletionsEndpoint(Endpoint):
    name = "completions"
    path = "/v1/completions"
    prompt_field = "prompt"
    text_wrapper = (b"", b"")
    accepts_tools = False
    vllm_backends = ("openai", "vllm", "sglang", "lmdeploy")

    def matches(self, path: str) -> bool:
        return path.endswith("completions")

    def adapt(self, turns: list[Turn]) -> list[Turn]:
        """Return only the first turn, as plain text, because this endpoint has no roles."""
        return [turn.as_text() for turn in turns[:1]]


ENDPOINTS: dict[str, Endpoint] = {endpoint.name: endpoint for endpoint in (ChatEndpoint(), CompletionsEndpoint())}
"""Every endpoint by its name. A path belongs to the first one that matches it."""

DEFAULT_ENDPOINT = ENDPOINTS["chat"]


def endpoint_at(path: str) -> Endpoint:
    """Return the endpoint that a path leads to, or the default one if no endpoint matches it."""
    without_query = path.partition("?")[0]
    return next((endpoint for endpoint in ENDPOINTS.values() if endpoint.matches(without_query)), DEFAULT_ENDPOINT)
