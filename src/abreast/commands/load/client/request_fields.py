"""The fields of a request that a record in a file of prompts can set, such as `temperature` and `tools`."""

import contextlib
import sys
from typing import Annotated, Any

import msgspec

from abreast.commands.load.client.records import FileRecord, describe, normalize_keys
from abreast.common.errors import UsageError

_RESERVED_FIELDS = {"max_tokens", "max_output_tokens", "stream", "messages", "prompt", "input", "query"}
"""The fields that only abreast may set, because its figures depend on them."""

_Object = dict[str, Any]
_Finite = Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
_SAMPLING = ("temperature", "top_p", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty")
_TYPES: dict[str, Any] = {
    **dict.fromkeys(("model", "reasoning_effort", "encoding_format", "grammar", "guided_regex", "guided_grammar"), str),
    **dict.fromkeys(_SAMPLING, _Finite),
    **dict.fromkeys(("top_k", "seed", "top_logprobs", "dimensions", "top_n"), int),
    **dict.fromkeys(("response_format", "structured_outputs", "json_schema", "guided_json"), _Object),
    **dict.fromkeys(("logit_bias", "chat_template_kwargs", "extra_body"), _Object),
    **dict.fromkeys(("parallel_tool_calls", "ignore_eos"), bool),
    "guided_choice": list[str],
    "logprobs": bool | int,
    "stop": str | list[str],
    "tools": list[_Object],
    "tool_choice": str | _Object,
    "n": Annotated[int, msgspec.Meta(ge=1, le=1)],  # The figures are those of one reply for each request.
}
_NAME_OF_KEY = dict(zip(normalize_keys(tuple(_TYPES)), _TYPES, strict=True))


def read_fields(record: FileRecord, location: str) -> dict[str, Any]:
    """Return the record's fields under the names of OpenAI's chat API."""
    fields = {
        _NAME_OF_KEY[key]: _checked(value, _NAME_OF_KEY[key], location)
        for key, value in record.items()
        if key in _NAME_OF_KEY and value not in (None, "")
    }
    if isinstance(fields.get("seed"), str):  # In a synthetic dataset, this is the text that the prompt was made from.
        del fields["seed"]
    fields |= fields.pop("extra_body", {})
    if name := reserved_field(fields):
        raise UsageError(f"{location}: `extra_body` cannot set {name}, which abreast's figures depend on.")
    if tools := _checked(fields.pop("tools", []), "tools", location):
        fields["tools"] = [tool if "type" in tool else {"type": "function", "function": tool} for tool in tools]
    else:
        fields.pop("tool_choice", None)
    return fields


def reserved_field(fields: dict[str, Any]) -> str | None:
    """Return the name of a field that the user must not set, if there is one."""
    return "n" if fields.get("n", 1) != 1 else min(fields.keys() & _RESERVED_FIELDS, default=None)


def _checked(value: Any, name: str, location: str) -> Any:
    decoded = decode_if_json(value)
    if isinstance(decoded, str) and name in _SAMPLING:
        with contextlib.suppress(ValueError):
            decoded = float(decoded)  # JSON has no `.5`.
    try:
        return msgspec.convert(decoded, _TYPES[name], strict=_TYPES[name] is not bool)
    except msgspec.ValidationError as error:
        if isinstance(value, str) and name in ("model", "stop", "seed"):
            return value
        advice = "Give a number, such as 0.7." if name in _SAMPLING else f"{error}."
        raise UsageError(f"{location}: `{name}` cannot be {describe(value)}. {advice}") from None


def decode_if_json(value: Any) -> Any:
    """Return the value, decoded if it is the JSON of anything but a text. That is how a table's cell holds it."""
    if isinstance(value, str) and not value.lstrip().startswith('"'):
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(value)
    return value
