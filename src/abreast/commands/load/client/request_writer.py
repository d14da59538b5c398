"""Makes the bytes of a request, with the fields that the server accepts."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from abreast.commands.load.client.prompts import Prompt
from abreast.commands.load.client.target import ServerTarget


class Dialect(NamedTuple):
    """The optional fields that a server accepts. Servers differ, and many refuse a field that they do not know."""

    forcing_field: str | None = "ignore_eos"  # makes a reply as long as was asked
    asks_for_usage: bool = True
    limit_field: str = "max_tokens"

    def __str__(self) -> str:
        fields = [self.limit_field, self.forcing_field, "stream_options" if self.asks_for_usage else None]
        return ", ".join(filter(None, fields))

    def fields(self, output_len: int, is_stream: bool) -> dict[str, Any]:
        """Return the fields that ask for a reply of this length."""
        fields: dict[str, Any] = {self.limit_field: output_len}
        if self.forcing_field:
            values = {
                "ignore_eos": True,
                "min_tokens": output_len,
                "generation_config": f'{{"min_new_tokens": {output_len}}}',
            }
            fields[self.forcing_field] = values[self.forcing_field]
        if self.asks_for_usage and is_stream:
            fields["stream_options"] = {"include_usage": True}
        if self.limit_field == "max_tokens":  # The models that refuse `max_tokens` also refuse a temperature.
            fields["temperature"] = 0
        return fields


DIALECTS = (
    Dialect("ignore_eos"),
    Dialect("min_tokens"),
    Dialect("generation_config"),
    Dialect(None),
    Dialect("ignore_eos", asks_for_usage=False),
    Dialect(None, asks_for_usage=False),
    Dialect(None, limit_field="max_completion_tokens"),
)
"""The dialects in the order in which they are tried."""


class RequestWriter:
    """Encodes all but the prompt in advance, so that making a request only joins bytes."""

    def __init__(self, target: ServerTarget, dialect: Dialect, fields: Mapping[str, Any]) -> None:
        """`fields` override the dialect's. A field whose value is None is left out."""
        lines = [f"POST {target.path} HTTP/1.1", *(f"{name}: {value}" for name, value in target.headers.items())]
        self._head = "\r\n".join([*lines, "Content-Length: "]).encode()
        self._dialect = dialect
        self._fields = dict(fields)
        self._prompt_field = target.endpoint.prompt_field
        self._before_text, self._after_text = target.endpoint.text_wrapper
        self._openings: dict[int, bytes] = {}  # by output length

    def request(self, prompt: Prompt) -> bytes:
        opening = self._openings.get(prompt.output_len) or self._make_opening(prompt.output_len)
        if prompt.is_conversation:
            body: tuple[bytes, ...] = (opening, prompt.json, b"}")
        else:
            body = (opening, self._before_text, prompt.json, self._after_text, b"}")
        return b"".join((self._head, b"%d\r\n\r\n" % sum(map(len, body)), *body))

    def _make_opening(self, output_len: int) -> bytes:
        """Return the body up to the place of the prompt, and keep it for later requests."""
        fields = self._dialect.fields(output_len, bool(self._fields.get("stream"))) | self._fields
        encoded = msgspec.json.encode({name: value for name, value in fields.items() if value is not None})
        self._openings[output_len] = b'%b,"%b":' % (encoded[:-1], self._prompt_field.encode())
        return self._openings[output_len]
