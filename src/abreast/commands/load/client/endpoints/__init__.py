"""The APIs that a load test can call. To add one, write a module with an `Endpoint` and list it in `ENDPOINTS`.

`--endpoint`, its help, the request's body, the reading of replies and vLLM's `--backend` all follow from that table.
"""

from abreast.commands.load.client.endpoints.chat import ChatEndpoint
from abreast.commands.load.client.endpoints.completions import CompletionsEndpoint
from abreast.commands.load.client.endpoints.embeddings import EmbeddingsEndpoint
from abreast.commands.load.client.endpoints.messages import MessagesEndpoint
from abreast.commands.load.client.endpoints.protocol import Endpoint
from abreast.commands.load.client.endpoints.rerank import RerankEndpoint
from abreast.commands.load.client.endpoints.responses import ResponsesEndpoint

__all__ = ["DEFAULT_ENDPOINT", "ENDPOINTS", "Endpoint", "endpoint_at"]

ENDPOINTS: dict[str, Endpoint] = {
    endpoint.name: endpoint
    for endpoint in (
        ChatEndpoint(),
        CompletionsEndpoint(),
        ResponsesEndpoint(),
        MessagesEndpoint(),
        EmbeddingsEndpoint(),
        RerankEndpoint(),
    )
}
"""Every endpoint by its name. A path belongs to the first one that matches it."""

DEFAULT_ENDPOINT = ENDPOINTS["chat"]


def endpoint_at(path: str) -> Endpoint:
    """Return the endpoint that a path leads to, or the default one if no endpoint matches it."""
    without_query = path.partition("?")[0]
    return next((endpoint for endpoint in ENDPOINTS.values() if endpoint.matches(without_query)), DEFAULT_ENDPOINT)
