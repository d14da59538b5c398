"""OpenAI's Responses API."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from abreast.commands.load.client.endpoints.content import parts_of, text_of, unsupported
from abreast.commands.load.client.endpoints.dialects import dialects_with_usage
from abreast.commands.load.client.endpoints.protocol import CannotSend, Chunk, Endpoint, Message, Usage

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class _TokenDetails(msgspec.Struct):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Usage(msgspec.Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: _TokenDetails | None = None
    output_tokens_details: _TokenDetails | None = None


class _Part(msgspec.Struct):
    text: str | None = None
    refusal: str | None = None


class _Item(msgspec.Struct):
    type: str = ""
    content: list[_Part] | None = None
    summary: list[_Part] | None = None
    name: str | None = None
    arguments: Any = None


class _Response(msgspec.Struct):
    status: str | None = None
    output: list[_Item] | None = None
    incomplete_details: dict[str, Any] | None = None
    usage: _Usage | None = None
    error: Any = None


class _Event(msgspec.Struct, gc=False):
    type: str = ""
    delta: Any = None
    item: _Item | None = None
    response: _Response | None = None
    error: Any = None


_decode_event = msgspec.json.Decoder(_Event, strict=False).decode
_decode_response = msgspec.json.Decoder(_Response, strict=False).decode


class ResponsesEndpoint(Endpoint):
    name = "responses"
    path = "/v1/responses"
    path_pattern = r"/responses$"
    prompt_field = "input"
    dialects = dialects_with_usage("max_output_tokens")
    vllm_backends = ("openai-responses",)

    def encode_messages(self, messages: Sequence[Message]) -> bytes:
        return msgspec.json.encode([item for message in messages for item in _input_items(message)])

    def translate_fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        if "stop" in fields:
            raise CannotSend("`stop`")
        translated = dict(fields)
        if "tools" in fields:
            translated["tools"] = list(map(_flatten, fields["tools"]))
        if "tool_choice" in fields:
            translated["tool_choice"] = _flatten(fields["tool_choice"])
        if "response_format" in fields:
            translated["text"] = {"format": _flatten(translated.pop("response_format"))}
        if "reasoning_effort" in fields:
            translated["reasoning"] = {"effort": translated.pop("reasoning_effort")}
        return translated

    def decode_event(self, data: bytes) -> Chunk:
        event = _decode_event(data)
        kind = event.type
        if kind.endswith(".delta") and isinstance(event.delta, str):
            return _read_delta(kind, event.delta)
        if kind in _LAST_EVENTS:
            chunk = _read_ending(event.response or _Response())
            chunk.is_last = True
            return chunk
        if kind == "error" or event.error:
            return Chunk(error=event.error or data)
        if kind == "response.output_item.added" and event.item:
            return Chunk(action=event.item.name or "")
        return Chunk()

    def decode_reply(self, data: bytes) -> Chunk:
        response = _decode_response(data)
        chunk = _read_ending(response)
        chunk.is_reply = response.output is not None and response.status not in ("queued", "in_progress")
        for item in response.output or ():
            text = "".join(part.text or part.refusal or "" for part in item.content or ())
            if item.type == "reasoning":
                chunk.reasoning += text
                chunk.summary += "".join(part.text or "" for part in item.summary or ())
            else:
                chunk.answer += text
                chunk.action += f"{item.name or ''}{item.arguments or ''}"
        return chunk


def _flatten(value: Any) -> Any:
    """Turn chat's `{"type": "x", "x": {…}}` into this API's `{"type": "x", …}`."""
    if isinstance(value, dict) and isinstance(inner := value.get(str(value.get("type"))), dict):
        return {"type": value["type"], **inner}
    return value


def _input_items(message: Message) -> Iterator[dict[str, Any]]:
    role, content = message["role"], message.get("content")
    if role == "tool":
        yield {"type": "function_call_output", "call_id": message.get("tool_call_id"), "output": text_of(message)}
    elif role == "assistant" and content:
        yield {"type": "message", "role": role, "content": text_of(message)}
    elif role != "assistant":
        parts = content if isinstance(content, str) else list(map(_input_part, parts_of(message)))
        yield {"type": "message", "role": role, "content": parts}
    for call in message.get("tool_calls") or ():
        yield {"type": "function_call", "call_id": call.get("id"), **call["function"]}


def _input_part(part: dict[str, Any]) -> dict[str, Any]:
    if "text" in part:
        return {"type": "input_text", "text": part["text"]}
    if part["type"] != "image_url":
        raise unsupported(part)
    image = part["image_url"]
    return {"type": "input_image", "image_url": image["url"], "detail": image.get("detail", "auto")}


def _read_delta(kind: str, text: str) -> Chunk:
    if "reasoning" in kind:
        return Chunk(summary=text) if "summary" in kind else Chunk(reasoning=text)
    return Chunk(action=text) if "call" in kind else Chunk(text)


def _read_ending(response: _Response) -> Chunk:
    if response.error or response.status in ("failed", "cancelled"):
        return Chunk(error=response.error or f"the status is {response.status}")
    reason = (response.incomplete_details or {}).get("reason", "max_output_tokens")
    is_at_limit = response.status == "incomplete" and reason in ("max_output_tokens", "max_tokens")
    chunk = Chunk(finish_reason="length" if is_at_limit else "stop")
    if usage := response.usage:
        cached = (usage.input_tokens_details or _TokenDetails()).cached_tokens
        reasoning = (usage.output_tokens_details or _TokenDetails()).reasoning_tokens
        chunk.usage = Usage(usage.input_tokens, usage.output_tokens, cached, reasoning)
    return chunk
