"""The user's files of requests: Mooncake and Azure traces, ShareGPT conversations, and prompts in JSONL or CSV."""

import contextlib
import itertools
import math
import reprlib
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from abreast.commands.load.client.endpoints import ENDPOINTS, Endpoint
from abreast.commands.load.client.prompts import Trace, Turn
from abreast.commands.load.client.records import FileRecord, read_records
from abreast.commands.load.client.vocabulary import Vocabulary
from abreast.common.errors import UsageError

MAX_TOKENS = 10_000_000
DEFAULT_OUTPUT_LEN = 128

_TIME_KEYS = ("timestamp", "time")
_INPUT_KEYS = ("contexttokens", "inputlength", "inputlen", "inputtokens", "prompttokens")
_OUTPUT_KEYS = ("generatedtokens", "outputlength", "outputlen", "outputtokens", "maxtokens", "completiontokens")
_PROMPT_KEYS = ("prompt", "instruction", "text", "question", "input")
_CONTEXT_KEYS = ("input", "context")  # These go with an instruction, as in Alpaca and Dolly.
_MESSAGES_KEYS = ("conversations", "conversation", "messages")
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bing": "assistant", "bard": "assistant"}
_TRACE_COLUMNS = "timestamp, input_length and output_length"

_Message = dict[str, Any]


def _first_value(record: FileRecord, keys: Sequence[str]) -> Any:
    """Return the value of the first of these keys that is not empty, or None."""
    for key in keys:
        if (value := record.get(key)) is not None and value != "":
            return value
    return None


def _describe(value: Any) -> str:
    return "empty" if value is None else reprlib.repr(value)


def _parse_length(value: Any, kind: str, location: str) -> int:
    """Return a number of tokens. `1.024` is refused, because it could mean a thousand or one."""
    if type(value) is int and 0 < value <= MAX_TOKENS:
        return value
    text = str(value).strip().removesuffix(".0")
    if not (text.isascii() and text.isdigit() and len(text) < 10 and int(text) <= MAX_TOKENS):
        raise UsageError(
            f"{location}: the {kind} length is {_describe(value)}. Give a whole number, up to {MAX_TOKENS:,}."
        )
    return max(1, int(text))


def _parse_timestamp(value: Any, location: str) -> float:
    """Return seconds, from an ISO date or from milliseconds, which Mooncake's traces use."""
    try:  # `contextlib.suppress` would add a second to a trace of a million requests.
        if isinstance(value, str) and ":" in value:
            moment = datetime.fromisoformat(value.strip())
            return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
        if math.isfinite(milliseconds := float(value)):
            return milliseconds / 1e3
    except ValueError, TypeError:
        pass
    raise UsageError(f"{location}: the timestamp is {_describe(value)}. Give milliseconds, or an ISO date and time.")


def read_trace(path: Path) -> Trace:
    seconds, input_lens, output_lens, block_hashes = [], [], [], []
    for location, record in read_records(path, _TIME_KEYS, _TRACE_COLUMNS):
        timestamp = _first_value(record, _TIME_KEYS)
        input_len = _first_value(record, _INPUT_KEYS)
        output_len = _first_value(record, _OUTPUT_KEYS)
        if None in (timestamp, input_len, output_len) and _lacks_trace_column(record):
            raise UsageError(f"{location} needs {_TRACE_COLUMNS}, but has {', '.join(record)}.")
        seconds.append(_parse_timestamp(timestamp, location))
        input_lens.append(_parse_length(input_len, "input", location))
        output_lens.append(_parse_length(output_len, "output", location))
        hashes = record.get("hashids") or ()
        if hashes and not (isinstance(hashes, list) and set(map(type, hashes)) == {int}):
            raise UsageError(f"{location}: hash_ids must be a list of whole numbers.")
        block_hashes.append(hashes)
    if _is_unix_time_in_another_unit(min(seconds)):
        raise UsageError(
            f"{path}: the timestamps look like Unix time in another unit. Give milliseconds, or ISO dates."
        )
    order = np.argsort(seconds, kind="stable")
    times = np.array(seconds)[order]
    return Trace(
        seconds=times - times[0],
        input_lens=np.array(input_lens)[order],
        output_lens=np.array(output_lens)[order],
        block_hashes=[block_hashes[index] for index in order] if any(block_hashes) else [],
    )


def _lacks_trace_column(record: FileRecord) -> bool:
    return any(record.keys().isdisjoint(keys) for keys in (_TIME_KEYS, _INPUT_KEYS, _OUTPUT_KEYS))


def _is_unix_time_in_another_unit(seconds: float) -> bool:
    """Unix time is about 1e9 seconds. Misread as milliseconds, seconds give about 1e6 and microseconds 1e12."""
    return 1e6 <= seconds < 1e7 or seconds >= 1e11


def read_conversations(
    path: Path, vocabulary: Vocabulary, output_len: int | None, endpoint: Endpoint, limit: int
) -> list[list[Turn]]:
    """Return the file's first conversations, up to the limit.

    A turn asks for `output_len` tokens, or else for what the file says, or else for as many as its recorded reply had.
    """
    is_table = path.suffix.lower() in (".csv", ".tsv")
    conversations: list[list[Turn]] = []
    for location, record in read_records(path, (*_PROMPT_KEYS, *_MESSAGES_KEYS), "`prompt`"):
        tools_json = _tools_json(record, location)
        if tools_json and not endpoint.accepts_tools:
            names = " or ".join(name for name, other in ENDPOINTS.items() if other.accepts_tools)
            raise UsageError(f"{location} has tools, which only --endpoint {names} can send.")
        turns = endpoint.adapt(_record_turns(record, location, vocabulary, output_len, is_table, bool(tools_json)))
        if tools_json:
            tool_tokens = vocabulary.count(tools_json.decode())
            turns = [turn._replace(input_len=turn.input_len + tool_tokens, extra_json=tools_json) for turn in turns]
        if turns:
            conversations.append(turns)
        if len(conversations) >= limit:
            break
    if not conversations:
        raise UsageError(f"{path} holds no conversation with a user's turn.")
    return conversations


def _record_turns(
    record: FileRecord, location: str, vocabulary: Vocabulary, output_len: int | None, is_table: bool, has_tools: bool
) -> list[Turn]:
    if not output_len and (file_output_len := _first_value(record, _OUTPUT_KEYS)) is not None:
        output_len = _parse_length(file_output_len, "output", location)
    system_prompt = _first_value(record, ("system", "systemprompt"))
    raw_messages = _first_value(record, _MESSAGES_KEYS)
    if raw_messages is None:
        text = _prompt_text(record, location, is_table)
        if not (system_prompt or has_tools):
            return [Turn(text, vocabulary.count(text), output_len or DEFAULT_OUTPUT_LEN)]
        raw_messages = [{"role": "user", "content": text}]
    messages = _parse_messages(raw_messages, system_prompt, location)
    return list(_message_turns(messages, vocabulary, output_len, sends_every_turn="messages" not in record))


def _prompt_text(record: FileRecord, location: str, is_table: bool) -> str:
    text = _first_value(record, _PROMPT_KEYS)
    if not isinstance(text, str):
        raise UsageError(
            f"{location} has no text in `prompt`, `messages` or `conversations`. Its keys are {', '.join(record)}."
        )
    for key in _CONTEXT_KEYS:
        context = record.get(key)
        is_bare_instruction = text == record.get("instruction")  # A whole prompt may quote its context already.
        if isinstance(context, str) and context.strip() and (is_bare_instruction or context not in text):
            text += f"\n\n{context}"
    return text.replace("\r\n", "\n") if is_table else text


def _decode_if_json(value: Any) -> Any:
    """Return the value, decoded if it is JSON text. That is how a table's cell holds a list."""
    if isinstance(value, str):
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(value)
    return value


def _tools_json(record: FileRecord, location: str) -> bytes:
    """Return the record's tools as fields of a request, each after a comma."""
    tools = _decode_if_json(record.get("tools"))
    if not tools:
        return b""
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise UsageError(f"{location}: `tools` must be a list of objects.")
    fields = {"tools": [tool if "type" in tool else {"type": "function", "function": tool} for tool in tools]}
    if choice := record.get("toolchoice"):
        fields["tool_choice"] = _decode_if_json(choice)
    return b"," + msgspec.json.encode(fields)[1:-1]


def _parse_messages(raw_messages: Any, system_prompt: Any, location: str) -> list[_Message]:
    raw_messages = _decode_if_json(raw_messages)
    if not isinstance(raw_messages, list) or not all(map(_is_message, raw_messages)):
        raise UsageError(f"{location}: each message needs a `role` and `content`, or a `from` and `value`.")
    messages = [message if "role" in message else _from_sharegpt(message) for message in raw_messages]
    system_prompts = [message.get("content") for message in messages if message["role"] == "system"]
    if system_prompt and system_prompt not in system_prompts:
        messages.insert(0, {"role": "system", "content": system_prompt})
    if not all(isinstance(message.get("content"), str | list | None) for message in messages):
        raise UsageError(f"{location}: a message's `content` must be text, or a list of parts.")
    return messages


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def _from_sharegpt(message: _Message) -> _Message:
    speaker = str(message["from"]).strip().lower()
    value = message.get("value")
    return {"role": _ROLES.get(speaker, speaker), "content": "" if value is None else str(value)}


def _message_turns(
    messages: list[_Message], vocabulary: Vocabulary, output_len: int | None, sends_every_turn: bool
) -> Iterator[Turn]:
    """Yield a turn for every message of the user's, or only for the last one."""
    if sends_every_turn:
        messages = list(itertools.dropwhile(lambda message: message["role"] == "assistant", messages))
    lengths = vocabulary.counts([str(message.get("content") or "") for message in messages])
    turn_ends = [end for end, message in enumerate(messages, 1) if message["role"] in ("user", "tool")]
    if not sends_every_turn:
        turn_ends = turn_ends[-1:]
    for end in turn_ends:
        has_reply = end < len(messages) and messages[end]["role"] == "assistant"
        if has_reply or end == turn_ends[-1]:
            reply_len = max(1, lengths[end]) if has_reply else DEFAULT_OUTPUT_LEN
            yield Turn(messages[:end], sum(lengths[:end]), output_len or reply_len)
