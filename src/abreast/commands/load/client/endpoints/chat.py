"""OpenAI's chat completions."""

from collections.abc import Sequence
from typing import Any

import msgspec

from abreast.commands.load.client.endpoints.dialects import OPENAI_DIALECTS
from abreast.commands.load.client.endpoints.protocol import USER_MESSAGE_WRAPPER, Chunk, Endpoint, Message, Usage

_TEXT_KEYS = ("text", "content", "refusal", "thinking", "transcript", "name", "arguments", "input")
_NESTED_KEYS = ("function", "custom")  # where a tool call keeps its name and arguments
_MEDIA = "\N{OBJECT REPLACEMENT CHARACTER}"  # stands for generated sound or an image


class _Delta(msgspec.Struct, gc=False):
    """Servers put generated content into any of these fields, as a text, an object or a list of parts."""

    content: Any = None
    refusal: Any = None
    audio: Any = None
    images: Any = None
    reasoning_content: Any = None
    reasoning: Any = None
    reasoning_text: Any = None
    thinking: Any = None
    thinking_blocks: Any = None
    reasoning_details: Any = None
    tool_calls: Any = None
    function_call: Any = None


class _Choice(msgspec.Struct, gc=False):
    delta: _Delta | None = None
    message: _Delta | None = None
    text: str | None = None
    finish_reason: str | None = None


class _TokenDetails(msgspec.Struct, gc=False):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    reasoning_tokens: int | None = None  # where SGLang puts them
    prompt_tokens_details: _TokenDetails | None = None
    completion_tokens_details: _TokenDetails | None = None


class _Event(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: Any = None
    message: Any = None


_decode = msgspec.json.Decoder(_Event, strict=False).decode


class ChatEndpoint(Endpoint):
    name = "chat"
    path = "/v1/chat/completions"
    path_pattern = r"/chat[/_-]?completions$"
    prompt_field = "messages"
    text_wrapper = USER_MESSAGE_WRAPPER
    dialects = OPENAI_DIALECTS
    vllm_backends: tuple[str, ...] = ("openai-chat",)

    def encode_messages(self, messages: Sequence[Message]) -> bytes:
        return msgspec.json.encode(messages)

    def decode_event(self, data: bytes) -> Chunk:
        event = _decode(data)
        if event.error or event.object == "error":
            return Chunk(error=event.error or event.message or data)
        if not event.choices:
            chunk = Chunk(is_reply=False)
        else:
            choice = event.choices[0]
            delta = choice.delta or choice.message
            chunk = _read_delta(delta) if delta else Chunk(choice.text or "")
            chunk.finish_reason = choice.finish_reason
        if event.usage:
            chunk.usage = _read_usage(event.usage)
        return chunk


def _read_delta(delta: _Delta) -> Chunk:
    content = delta.content
    if type(content) is str:
        chunk = Chunk(content)
    else:
        chunk = Chunk()
        _add_parts(chunk, content or [])
    # Servers that have several of these fields repeat the same reasoning in each.
    if reasoning := delta.reasoning_content or delta.reasoning or delta.reasoning_text or delta.thinking:
        chunk.reasoning = _text_in(reasoning)
    if details := delta.reasoning_details or delta.thinking_blocks:
        _add_reasoning_details(chunk, details)
    if delta.refusal or delta.audio or delta.images:
        chunk.answer += _text_in([delta.refusal, delta.audio]) or _media_in([delta.audio, delta.images])
    if calls := delta.tool_calls or delta.function_call:
        chunk.action = _text_in(calls)
    return chunk


def _add_parts(chunk: Chunk, content: Any) -> None:
    for part in content if isinstance(content, list) else [content]:
        kind = str(part.get("type")) if isinstance(part, dict) else "text"
        if "summary" in kind or (kind == "reasoning" and "summary" in part):
            chunk.summary += _text_in([part, part.get("summary")])
        elif "thinking" in kind or "reasoning" in kind:
            chunk.reasoning += _text_in(part) or _text_in(part.get("reasoning"))
        elif "tool" in kind:
            chunk.action += _text_in(part)
        else:
            chunk.answer += _text_in(part) or _media_in(part)


def _add_reasoning_details(chunk: Chunk, details: Any) -> None:
    """Read the list in which gateways say whether their reasoning is the model's own, a summary or encrypted."""
    detailed = Chunk()
    _add_parts(detailed, details)
    if detailed.summary:
        chunk.summary = detailed.summary
        chunk.reasoning = detailed.reasoning
    else:
        chunk.reasoning = chunk.reasoning or detailed.reasoning or _text_in(details)


def _text_in(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return "".join(map(_text_in, value))
    if not isinstance(value, dict):
        return ""
    if isinstance(arguments := value.get("arguments"), dict) and arguments:  # Some servers send them already parsed.
        value = value | {"arguments": msgspec.json.encode(arguments).decode()}
    return "".join(_text_in(value[key]) for key in (*_TEXT_KEYS, *_NESTED_KEYS) if key in value)


def _media_in(value: Any) -> str:
    if isinstance(value, list):
        return "".join(map(_media_in, value))
    has_media = isinstance(value, dict) and any(value.get(key) for key in ("data", "audio", "image_url"))
    return _MEDIA if has_media else ""


def _read_usage(usage: _Usage) -> Usage:
    details = usage.completion_tokens_details
    reasoning = (details.reasoning_tokens if details else None) or usage.reasoning_tokens
    output = usage.completion_tokens
    if reasoning and output is not None:
        # OpenAI counts the reasoning among the completion's tokens. Gemini and xAI count it beside them.
        is_beside = reasoning > output or usage.total_tokens == (usage.prompt_tokens or 0) + output + reasoning
        if is_beside:
            output += reasoning
    cached = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None
    return Usage(usage.prompt_tokens, output, cached, reasoning)
