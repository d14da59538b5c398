"""Finds the messages of a record in a file of prompts, and gives them the form of OpenAI's chat API."""

from collections.abc import Callable
from typing import Any

from abreast.commands.load.client.endpoints.content import image_part, parts_of
from abreast.commands.load.client.endpoints.protocol import Message
from abreast.commands.load.client.records import FileRecord, first_value
from abreast.commands.load.client.request_fields import decode_if_json
from abreast.common.errors import UsageError

PROMPT_KEYS = ("prompt", "instruction", "text", "question", "input", "query", "content", "turns")
RECORDED_CHAT_KEYS = ("conversations", "conversation")
MESSAGES_KEYS = (*RECORDED_CHAT_KEYS, "messages")
_CONTEXT_KEYS = ("input", "context")  # These go with an instruction, as in Alpaca and Dolly.
_IMAGE_KEYS = ("image", "images", "imageurl", "imageurls", "imagepath", "imagefiles")
_UNSENT_MEDIA_KEYS = ("video", "audio")
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bing": "assistant", "bard": "assistant"}

type _ImageUrl = Callable[[str, str], str]
"""A function from an image's path or URL, and the record's location, to the URL to send."""


def read_messages(record: FileRecord, location: str, image_url: _ImageUrl) -> list[Message]:
    for key in _UNSENT_MEDIA_KEYS:
        if first_value(record, (key,)):
            raise UsageError(f"{location} has `{key}`, which cannot be sent. Put it into `messages` as a part.")
    raw_messages = first_value(record, MESSAGES_KEYS)
    if raw_messages is None:
        content = record["content"] if isinstance(record.get("content"), list) else _prompt_text(record, location)
        raw_messages = [{"role": "user", "content": content}]
    messages = _parse_messages(raw_messages, location, image_url)
    if "messages" not in record:  # ShareGPT splits long conversations, so a part may start with a reply.
        messages = messages[next((i for i, each in enumerate(messages) if each["role"] != "assistant"), 0) :]
    system_prompt = first_value(record, ("system", "systemprompt"))
    if system_prompt and {"role": "system", "content": system_prompt} not in messages:
        messages.insert(0, _checked({"role": "system", "content": system_prompt}, location, image_url))
    images = [image_part(image_url(name, location)) for name in _texts(record, _IMAGE_KEYS, location)]
    first_user = next((index for index, message in enumerate(messages) if message["role"] == "user"), None)
    if images and first_user is not None:
        messages[first_user] = {**messages[first_user], "content": [*parts_of(messages[first_user]), *images]}
    return messages


def read_batch(record: FileRecord, location: str) -> list[Message]:
    """Return a message for each text of a batch: a query with its documents, or a list of inputs. There may be none."""
    if "documents" in record:
        texts = [_prompt_text(record, location), *_texts(record, ("documents",), location)]
    else:
        texts = _texts(record, ("input",), location) if isinstance(record.get("input"), list) else []
    return [{"role": "user", "content": text} for text in texts]


def _texts(record: FileRecord, keys: tuple[str, ...], location: str) -> list[str]:
    """Return the text or the list of texts under the first of these keys."""
    value = first_value(record, keys)
    texts = decode_if_json(value)
    if not isinstance(texts, list):
        texts = [] if value is None else [value]
    if not all(isinstance(text, str) for text in texts):
        raise UsageError(f"{location}: `{keys[0]}` must be a text, or a list of texts.")
    return texts


def _prompt_text(record: FileRecord, location: str) -> str:
    text = first_value(record, PROMPT_KEYS)
    turns = record.get("turns")
    if text is turns and isinstance(turns, list) and turns:  # MT-Bench has no replies to go with its later turns.
        text = turns[0]
    if not isinstance(text, str):
        raise UsageError(
            f"{location} has no text in `prompt`, `messages` or `conversations`. Its keys are {', '.join(record)}."
        )
    for key in _CONTEXT_KEYS:
        context = record.get(key)
        is_bare_instruction = text == record.get("instruction")  # A whole prompt may quote its context already.
        if isinstance(context, str) and context.strip() and (is_bare_instruction or context not in text):
            text += f"\n\n{context}"
    return text


def _parse_messages(raw_messages: Any, location: str, image_url: _ImageUrl) -> list[Message]:
    raw_messages = decode_if_json(raw_messages)
    if not isinstance(raw_messages, list) or not all(map(_is_message, raw_messages)):
        raise UsageError(f"{location}: each message needs a `role` and `content`, or a `from` and `value`.")
    return [
        _checked(message, location, image_url) if "role" in message else _from_sharegpt(message)
        for message in raw_messages
    ]


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("role", value.get("from")), str)


def _role(speaker: str) -> str:
    speaker = speaker.strip().lower()
    return _ROLES.get(speaker, speaker)


def _from_sharegpt(message: Message) -> Message:
    value = message.get("value")
    return {"role": _role(message["from"]), "content": "" if value is None else str(value)}


def _checked(message: Message, location: str, image_url: _ImageUrl) -> Message:
    message = {**message, "role": _role(message["role"])}
    calls = message.get("tool_calls") or []
    if not (isinstance(calls, list) and all(map(_is_tool_call, calls))):
        raise UsageError(f"{location}: each of a message's `tool_calls` needs a `function` with its name.")
    content = message.get("content")
    if isinstance(content, list):
        return {**message, "content": [_checked_part(part, location, image_url) for part in content]}
    if not isinstance(content, str | None):
        raise UsageError(f"{location}: a message's `content` must be text, or a list of parts.")
    return message


def _is_tool_call(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("function"), dict)


def _checked_part(part: Any, location: str, image_url: _ImageUrl) -> dict[str, Any]:
    match part:
        case str():
            return {"type": "text", "text": part}
        case {"type": "image_url" | "input_image", "image_url": str(name)} | {"type": "image", "image": str(name)}:
            return image_part(image_url(name, location))
        case {"type": "image_url", "image_url": {"url": str(name), **details}}:
            return {**part, "image_url": {"url": image_url(name, location), **details}}
        case {"text": str()}:
            return {**part, "type": "text"}
        case {"type": str(kind)} if kind != "image_url" and part.get("text") is None:
            return {key: value for key, value in part.items() if key != "text"}
        case _:
            raise UsageError(f"{location}: each part of a message's `content` needs a `type` with its text or URL.")
