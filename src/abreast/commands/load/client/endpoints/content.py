"""Reads the content of a message in the form of OpenAI's chat API, which is a text or a list of parts."""

from collections.abc import Sequence
from typing import Any

from abreast.commands.load.client.endpoints.protocol import CannotSend, Message


def parts_of(message: Message) -> Sequence[dict[str, Any]]:
    content = message.get("content") or []
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def text_of(message: Message) -> str:
    """Return the message's text, without its images and other media."""
    return "\n".join(part["text"] for part in parts_of(message) if "text" in part)


def has_media(message: Message) -> bool:
    return any("text" not in part for part in parts_of(message))


def only_text_of(message: Message) -> str:
    """Return the text of a message that has nothing else, or raise `CannotSend`."""
    for part in parts_of(message):
        if "text" not in part:
            raise unsupported(part)
    return text_of(message)


def unsupported(part: dict[str, Any]) -> CannotSend:
    return CannotSend(f"a part of type {part.get('type')}")


def image_part(url: str) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": url}}
