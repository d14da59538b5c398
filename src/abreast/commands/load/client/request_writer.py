"""Makes the bytes of a request, with the fields that the server accepts."""

from collections.abc import Mapping
from typing import Any

import msgspec

from abreast.commands.load.client.endpoints.dialects import Dialect, is_structured
from abreast.commands.load.client.prompts import Prompt
from abreast.commands.load.client.target import ServerTarget

_MAX_KEPT_OPENINGS = 4096  # Each of a file's prompts may have its own tools, and so its own opening.


class RequestWriter:
    """Encodes all but the prompt in advance, so that making a request only joins bytes."""

    def __init__(self, target: ServerTarget, dialect: Dialect, fields: Mapping[str, Any]) -> None:
        """`fields` override the dialect's, and a prompt's own override both. A value of None leaves a field out."""
        lines = [f"POST {target.path} HTTP/1.1", *(f"{name}: {value}" for name, value in target.headers.items())]
        self._head = "\r\n".join([*lines, "Content-Length: "]).encode()
        self._dialect = dialect
        self._fields = dict(fields) if target.endpoint.generates else {**fields, "stream": None}
        self._prompt_field = target.endpoint.prompt_field
        self._before_text, self._after_text = target.endpoint.text_wrapper
        self._openings: dict[tuple[int, bytes], bytes] = {}

    def request(self, prompt: Prompt) -> bytes:
        opening = self._openings.get((prompt.output_len, prompt.fields_json)) or self._make_opening(prompt)
        if prompt.is_plain_text:
            body: tuple[bytes, ...] = (opening, self._before_text, prompt.json, self._after_text, b"}")
        else:
            body = (opening, prompt.json, b"}")
        return b"".join((self._head, b"%d\r\n\r\n" % sum(map(len, body)), *body))

    def _make_opening(self, prompt: Prompt) -> bytes:
        """Return the body up to the place of the prompt, and keep it for later requests."""
        given = self._fields | msgspec.json.decode(prompt.fields_json or b"{}")
        dialect = self._dialect._replace(forcing_field=None) if is_structured(given) else self._dialect
        fields = dialect.fields(prompt.output_len, bool(given.get("stream"))) | given
        sent = {name: value for name, value in fields.items() if value is not None}
        opening = msgspec.json.encode(sent | {self._prompt_field: 0}).removesuffix(b"0}")
        if len(self._openings) < _MAX_KEPT_OPENINGS:
            self._openings[prompt.output_len, prompt.fields_json] = opening
        return opening
