"""The optional fields with which a request asks for a reply of a certain length."""

from collections.abc import Mapping
from typing import Any, NamedTuple

_GRAMMAR_FIELDS = ("grammar", "json_schema", "regex", "ebnf", "structured_outputs", "structural_tag")


class Dialect(NamedTuple):
    """The optional fields that a server accepts. Servers differ, and many refuse a field that they do not know."""

    forcing_field: str | None = "ignore_eos"  # makes a reply as long as was asked
    asks_for_usage: bool = True
    limit_field: str = "max_tokens"
    is_greedy: bool = True  # Reasoning models refuse a temperature.

    def __str__(self) -> str:
        fields = [self.limit_field, self.forcing_field, "stream_options" if self.asks_for_usage else None]
        return ", ".join(filter(None, fields)) or "none"

    def fields(self, output_len: int, is_stream: bool) -> dict[str, Any]:
        """Return the fields that ask for a reply of this length."""
        fields: dict[str, Any] = {self.limit_field: output_len} if self.limit_field else {}
        if self.forcing_field:
            values = {
                "ignore_eos": True,
                "min_tokens": output_len,
                "generation_config": f'{{"min_new_tokens": {output_len}}}',
            }
            fields[self.forcing_field] = values[self.forcing_field]
        if self.asks_for_usage and is_stream:
            fields["stream_options"] = {"include_usage": True}
        if self.is_greedy:
            fields["temperature"] = 0
        return fields


OPENAI_DIALECTS = (
    Dialect("ignore_eos"),
    Dialect("min_tokens"),
    Dialect("generation_config"),
    Dialect(None),
    Dialect("ignore_eos", asks_for_usage=False),
    Dialect(None, asks_for_usage=False),
    Dialect(None, limit_field="max_completion_tokens", is_greedy=False),
)
NO_GENERATION = Dialect(None, asks_for_usage=False, limit_field="", is_greedy=False)


def dialects_with_usage(limit_field: str) -> tuple[Dialect, ...]:
    """Return the dialects of an API that reports its usage without being asked."""
    plain = Dialect(None, asks_for_usage=False, limit_field=limit_field)
    return plain._replace(forcing_field="ignore_eos"), plain, plain._replace(is_greedy=False)


def is_structured(fields: Mapping[str, Any]) -> bool:
    """Return whether a request's fields make the reply follow a grammar.

    The length of such a reply must not be forced. A finished grammar allows only the end token, and llama.cpp crashes
    if that token is forbidden too.
    """
    if fields.get("tools") and _kind(fields.get("tool_choice")) != "none":
        return True
    if any(value and (name in _GRAMMAR_FIELDS or name.startswith("guided_")) for name, value in fields.items()):
        return True
    formats = [fields.get("response_format")]
    formats += [fields[name].get("format") for name in ("text", "output_config") if isinstance(fields.get(name), dict)]
    return any(each and _kind(each) != "text" for each in formats)


def _kind(value: Any) -> Any:
    return value.get("type") if isinstance(value, dict) else value
