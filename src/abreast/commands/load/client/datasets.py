"""The user's files of requests: Mooncake and Azure traces, ShareGPT conversations, and prompts in JSONL or CSV."""

import contextlib
import csv
import itertools
import math
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from abreast.commands.load.client.prompts import Trace, Turn
from abreast.commands.load.client.vocabulary import Vocabulary
from abreast.common.errors import UsageError

MAX_BYTES = 2**30
MAX_TOKENS = 10_000_000
_TIME = ("timestamp", "time")
_INPUT = ("contexttokens", "inputlength", "inputlen", "inputtokens", "prompttokens")
_OUTPUT = ("generatedtokens", "outputlength", "outputlen", "outputtokens", "maxtokens", "completiontokens")
_PROMPT = ("prompt", "instruction", "text", "question", "input")
_ATTACHED = ("input", "context")  # to an instruction, as in Alpaca and Dolly
_MESSAGES = ("conversations", "conversation", "messages")
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bing": "assistant", "bard": "assistant"}
Record = Mapping[str, Any]


def _plain(name: str | None) -> str:
    return re.sub(r"[\W_]", "", name or "").lower()


@lru_cache
def _plain_keys(keys: tuple[str | None, ...]) -> list[str]:
    return list(map(_plain, keys))


def _records(path: Path, wanted: Sequence[str], example: str) -> Iterator[tuple[str, Record]]:
    """Each with its place in the file, and with its keys in lower case, without spaces or underscores.

    A table's header must have one of the `wanted` keys.
    """
    place, name = "the start", str(path)
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"{path} is larger than the limit, {MAX_BYTES >> 30} GiB.")
        with path.open(encoding="utf-8-sig", newline="") as file:
            skipped, first = next(((n, line) for n, line in enumerate(file) if line.strip()), (0, ""))
            lines, found = itertools.chain([first], file), 0
            numbered: Iterator[tuple[int, Any]]
            if first.lstrip().startswith("["):
                noun, numbered = "entry", enumerate(msgspec.json.decode("".join(lines), type=list[Any]), 1)
            elif first.strip() == "{":
                raise UsageError(f"{path} spreads an object over lines. Give one on each line, or a list in [ ].")
            elif first.lstrip().startswith("{"):
                noun, numbered = "line", ((n, line) for n, line in enumerate(lines, skipped + 1) if line.strip())
            else:
                csv.field_size_limit(MAX_BYTES)
                delimiter = max(",;\t", key=first.count) if any(mark in first for mark in ",;\t") else "\0"
                table = csv.DictReader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
                header = table.fieldnames or ()
                if header and not set(map(_plain, header)) & set(wanted):
                    raise UsageError(
                        f"{path} is read as a table, so its first line must name the columns, such as {example}. "
                        f"It is {first.strip()[:80]!r}."
                    )
                noun, numbered = "line", ((skipped + table.line_num, row) for row in table if any(row.values()))
            for number, entry in numbered:
                place = f"{noun} {number}"
                record = msgspec.json.decode(entry) if isinstance(entry, str) and noun == "line" else entry
                record = {"prompt": record} if isinstance(record, str) else record
                if not isinstance(record, dict) or any(record.get(None) or ()):
                    raise UsageError(
                        f"{path}, {place}: it is not one record. Does a value with a comma lack its quotes?"
                    )
                found += 1
                yield f"{name}, {place}", dict(zip(_plain_keys(tuple(record)), record.values(), strict=True))
            if not found:
                raise UsageError(f"{path} holds no requests.")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except (msgspec.DecodeError, csv.Error, RecursionError) as error:
        raise UsageError(f"{path} cannot be read from {place} on: {error}.") from None


def _field(record: Record, names: Sequence[str]) -> Any:
    for name in names:
        if (value := record.get(name)) is not None and value != "":
            return value
    return None


def _told(value: Any) -> str:
    return "empty" if value is None else reprlib.repr(value)


def _tokens(value: Any, what: str, where: str) -> int:
    """`1.024` could be a thousand or one, and is refused."""
    if type(value) is int and 0 < value <= MAX_TOKENS:
        return value
    text = str(value).strip().removesuffix(".0")
    if not (text.isascii() and text.isdigit() and len(text) < 10 and int(text) <= MAX_TOKENS):
        raise UsageError(f"{where}: the {what} length is {_told(value)}. Give a whole number, up to {MAX_TOKENS:,}.")
    return max(1, int(text))


def _seconds(value: Any, where: str) -> float:
    """A number is milliseconds, as in Mooncake's traces."""
    try:  # suppress() would take a second for a million
        if isinstance(value, str) and ":" in value:
            moment = datetime.fromisoformat(value.strip())
            return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
        if math.isfinite(number := float(value)):
            return number / 1e3
    except ValueError, TypeError:
        pass
    raise UsageError(f"{where}: the timestamp is {_told(value)}. Give milliseconds, or an ISO date and time.")


def trace(path: Path) -> Trace:
    seconds, inputs, outputs, blocks = [], [], [], []
    columns = "timestamp, input_length and output_length"
    for where, record in _records(path, _TIME, columns):
        moment, given, made = _field(record, _TIME), _field(record, _INPUT), _field(record, _OUTPUT)
        if None in (moment, given, made) and not all(record.keys() & names for names in (_TIME, _INPUT, _OUTPUT)):
            raise UsageError(f"{where} needs {columns}, but has {', '.join(record)}.")
        seconds.append(_seconds(moment, where))
        inputs.append(_tokens(given, "input", where))
        outputs.append(_tokens(made, "output", where))
        hashes = record.get("hashids") or ()
        if hashes and not (isinstance(hashes, list) and set(map(type, hashes)) == {int}):
            raise UsageError(f"{where}: hash_ids must be a list of whole numbers.")
        blocks.append(hashes)
    if 1e6 <= min(seconds) < 1e7 or min(seconds) >= 1e11:
        raise UsageError(
            f"{path}: the timestamps look like Unix time in another unit. Give milliseconds, or ISO dates."
        )
    order = np.argsort(seconds, kind="stable")
    times, *lengths = (np.array(column)[order] for column in (seconds, inputs, outputs))
    return Trace(times - times[0], lengths[0], lengths[1], [blocks[place] for place in order] if any(blocks) else [])


def conversations(
    path: Path, vocabulary: Vocabulary, output_len: int | None, is_chat: bool, most: int
) -> list[list[Turn]]:
    """The first `most`. A turn asks for `output_len` tokens, else what the file says or its reply had, else 128."""
    found: list[list[Turn]] = []
    for where, record in _records(path, (*_PROMPT, *_MESSAGES), "`prompt`"):
        given = _field(record, _OUTPUT)
        asked = output_len or (None if given is None else _tokens(given, "output", where))
        system, tools = _field(record, ("system", "systemprompt")), _tools(record, where)
        if tools and not is_chat:
            raise UsageError(f"{where} has tools, which only --endpoint chat can send.")
        messages = _field(record, _MESSAGES)
        text = _prompt(record, where, path.suffix.lower() in (".csv", ".tsv")) if messages is None else ""
        if text and not (system or tools):
            turns = [Turn(text, vocabulary.count(text), asked or 128)]
        else:
            messages = _messages([{"role": "user", "content": text}] if text else messages, system, where)
            turns = list(_turns(messages, vocabulary, asked, "messages" not in record))
            turns = turns if is_chat else list(map(_as_text, turns[:1]))
        if tools:
            size = vocabulary.count(tools.decode())
            turns = [turn._replace(input_len=turn.input_len + size, fields=tools) for turn in turns]
        found += [turns] if turns else []
        if len(found) >= most:
            break
    if not found:
        raise UsageError(f"{path} holds no conversation with a user's turn.")
    return found


def _prompt(record: Record, where: str, is_table: bool) -> str:
    if not isinstance(text := _field(record, _PROMPT), str):
        raise UsageError(f"{where} has no text in `prompt`, `messages` or `conversations`, but {', '.join(record)}.")
    for name in _ATTACHED:
        is_apart = text == record.get("instruction")  # a whole prompt may quote them already
        if isinstance(more := record.get(name), str) and more.strip() and (is_apart or more not in text):
            text += f"\n\n{more}"
    return text.replace("\r\n", "\n") if is_table else text


def _decoded(value: Any) -> Any:
    """A table's cell holds a list as JSON."""
    with contextlib.suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(value) if isinstance(value, str) else value
    return value


def _tools(record: Record, where: str) -> bytes:
    """As fields of a request, each after a comma."""
    if not (tools := _decoded(_field(record, ("tools",)))):
        return b""
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise UsageError(f"{where}: `tools` must be a list of objects.")
    fields = {"tools": [tool if "type" in tool else {"type": "function", "function": tool} for tool in tools]}
    fields |= {"tool_choice": _decoded(choice)} if (choice := _field(record, ("toolchoice",))) else {}
    return b"," + msgspec.json.encode(fields)[1:-1]


def _messages(given: Any, system: Any, where: str) -> list[dict[str, Any]]:
    given = _decoded(given)
    if not isinstance(given, list) or not all(
        isinstance(one, dict) and ("role" in one or "from" in one) for one in given
    ):
        raise UsageError(f"{where}: each message needs a `role` and `content`, or a `from` and `value`.")
    messages = [one if "role" in one else _from_sharegpt(one) for one in given]
    if system and not any(one["role"] == "system" and one.get("content") == system for one in messages):
        messages.insert(0, {"role": "system", "content": system})
    if not all(isinstance(one.get("content"), str | list | None) for one in messages):
        raise UsageError(f"{where}: a message's `content` must be text, or a list of parts.")
    return messages


def _from_sharegpt(message: Record) -> dict[str, Any]:
    speaker, value = str(message["from"]).strip().lower(), message.get("value")
    return {"role": _ROLES.get(speaker, speaker), "content": "" if value is None else str(value)}


def _turns(messages: list[dict[str, Any]], vocabulary: Vocabulary, asked: int | None, each: bool) -> Iterator[Turn]:
    """With `each`, one for every message of the user's; otherwise the last alone."""
    messages = list(itertools.dropwhile(lambda message: each and message["role"] == "assistant", messages))
    sizes = vocabulary.counts([str(message.get("content") or "") for message in messages])
    places = [place for place, message in enumerate(messages) if message["role"] in ("user", "tool")]
    for place in places if each else places[-1:]:
        has_reply = place + 1 < len(messages) and messages[place + 1]["role"] == "assistant"
        if has_reply or place == places[-1]:
            yield Turn(
                messages[: place + 1],
                sum(sizes[: place + 1]),
                asked or (max(1, sizes[place + 1]) if has_reply else 128),
            )


def _as_text(turn: Turn) -> Turn:
    assert not isinstance(turn.content, str)
    return turn._replace(content="\n".join(str(message.get("content") or "") for message in turn.content))
