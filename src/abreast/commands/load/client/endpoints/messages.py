"""Anthropic's Messages API."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from abreast.commands.load.client.endpoints.content import only_text_of, parts_of, unsupported
from abreast.commands.load.client.endpoints.dialects import dialects_with_usage
from abreast.commands.load.client.endpoints.protocol import (
    USER_MESSAGE_WRAPPER,
    CannotSend,
    Chunk,
    Endpoint,
    Message,
    Usage,
)

_API_VERSION = "2023-06-01"
_SYSTEM_ROLES = ("system", "developer")
_DATA_URL = re.compile(r"data:([^;,]+);base64,")


class _Usage(msgspec.Struct):
    input_tokens: int | None = None  # without the cached ones
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    output_tokens_details: dict[str, Any] | None = None


class _Block(msgspec.Struct, gc=False):
    """A block of content, or an addition to one."""

    text: str | None = None
    thinking: str | None = None
    name: str | None = None
    partial_json: str | None = None
    input: Any = None
    stop_reason: str | None = None


class _Message(msgspec.Struct):
    content: list[_Block] | None = None
    stop_reason: str | None = None
    usage: _Usage | None = None
    error: Any = None


class _Event(msgspec.Struct, gc=False):
    type: str = ""
    delta: _Block | None = None
    content_block: _Block | None = None
    message: _Message | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_event = msgspec.json.Decoder(_Event, strict=False).decode
_decode_message = msgspec.json.Decoder(_Message, strict=False).decode


class MessagesEndpoint(Endpoint):
    name = "messages"
    path = "/v1/messages"
    path_pattern = r"/messages$"
    prompt_field = "messages"
    text_wrapper = USER_MESSAGE_WRAPPER
    dialects = dialects_with_usage("max_tokens")
    vllm_backends = ("anthropic-messages",)

    def headers(self, key: str | None) -> dict[str, str]:
        return {"Anthropic-Version": _API_VERSION} | ({"X-Api-Key": key} if key else {})

    def encode_messages(self, messages: Sequence[Message]) -> bytes:
        encoded = msgspec.json.encode([_translate(each) for each in messages if each["role"] not in _SYSTEM_ROLES])
        if system := "\n\n".join(only_text_of(each) for each in messages if each["role"] in _SYSTEM_ROLES):
            return b'%b,"system":%b' % (encoded, msgspec.json.encode(system))
        return encoded

    def translate_fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        translated = dict(fields)
        if stop := translated.pop("stop", None):
            translated["stop_sequences"] = [stop] if isinstance(stop, str) else stop
        if "tools" in fields:
            translated["tools"] = list(map(_tool, fields["tools"]))
        if "tool_choice" in fields:
            translated["tool_choice"] = _tool_choice(fields["tool_choice"])
        match translated.pop("response_format", None):
            case {"json_schema": {"schema": schema}}:
                translated["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
            case None | {"type": "text"}:
                pass
            case _:
                raise CannotSend("a `response_format` without a schema")
        return translated

    def decode_event(self, data: bytes) -> Chunk:
        event = _decode_event(data)
        if event.error or event.type == "error":
            return Chunk(error=event.error or data)
        block = event.delta or event.content_block
        chunk = _read_block(block) if block else Chunk(is_last=event.type == "message_stop")
        if event.usage:
            chunk.usage = _read_usage(event.usage)
        elif event.message and event.message.usage:
            chunk.usage = _read_usage(event.message.usage)
            chunk.usage.output = None  # At the start of a stream, this is a placeholder.
        return chunk

    def decode_reply(self, data: bytes) -> Chunk:
        message = _decode_message(data)
        blocks = list(map(_read_block, message.content or ()))
        return Chunk(
            answer="".join(block.answer for block in blocks),
            reasoning="".join(block.reasoning for block in blocks),
            action="".join(block.action for block in blocks),
            finish_reason=_finish_reason(message.stop_reason),
            usage=_read_usage(message.usage) if message.usage else None,
            is_reply=message.content is not None,
            error=message.error,
        )


def _translate(message: Message) -> Message:
    if message["role"] == "tool":
        result = {"type": "tool_result", "tool_use_id": message.get("tool_call_id"), "content": only_text_of(message)}
        return {"role": "user", "content": [result]}
    calls = message.get("tool_calls") or ()
    if isinstance(message.get("content"), str) and not calls:
        return {"role": message["role"], "content": message["content"]}
    return {"role": message["role"], "content": [*map(_block, parts_of(message)), *map(_tool_use, calls)]}


def _block(part: dict[str, Any]) -> dict[str, Any]:
    if part["type"] in ("input_audio", "audio_url", "video_url", "file"):
        raise unsupported(part)
    if part["type"] != "image_url":  # A text has the same form in both APIs, and other types are this API's own.
        return part
    url = part["image_url"]["url"]
    if match := _DATA_URL.match(url):
        return {"type": "image", "source": {"type": "base64", "media_type": match[1], "data": url[match.end() :]}}
    return {"type": "image", "source": {"type": "url", "url": url}}


def _tool_use(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"].get("arguments") or {}
    try:
        parsed = msgspec.json.decode(arguments) if isinstance(arguments, str) else arguments
    except msgspec.DecodeError, RecursionError:
        raise CannotSend("a tool call whose arguments are not JSON") from None
    return {"type": "tool_use", "id": call.get("id"), "name": call["function"].get("name"), "input": parsed}


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(function := tool.get("function"), dict):
        return tool
    kept = {key: function[key] for key in ("name", "description", "input_schema") if key in function}
    return {"input_schema": function.get("parameters", {"type": "object"})} | kept


def _tool_choice(choice: Any) -> Any:
    match choice:
        case "required":
            return {"type": "any"}
        case str():
            return {"type": choice}
        case {"function": {"name": name}}:
            return {"type": "tool", "name": name}
        case _:
            return choice


def _read_block(block: _Block) -> Chunk:
    action = f"{block.name}{block.input or ''}" if block.name else block.partial_json
    return Chunk(block.text or "", block.thinking or "", action or "", finish_reason=_finish_reason(block.stop_reason))


def _finish_reason(stop_reason: str | None) -> str | None:
    return "length" if stop_reason == "max_tokens" else stop_reason


def _read_usage(usage: _Usage) -> Usage:
    inputs = [usage.input_tokens, usage.cache_read_input_tokens, usage.cache_creation_input_tokens]
    thinking = (usage.output_tokens_details or {}).get("thinking_tokens")
    return Usage(
        input=None if usage.input_tokens is None else sum(filter(None, inputs)),
        output=usage.output_tokens,
        cached=usage.cache_read_input_tokens,
        reasoning=thinking if isinstance(thinking, int) else None,
    )
