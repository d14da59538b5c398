"""Reads a file of prompts: ShareGPT conversations, or requests in JSON, JSONL or CSV."""

import itertools
import logging
import os
import random
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from abreast.commands.load.client import file_messages, images, records, vllm_sharegpt
from abreast.commands.load.client.conversations import Conversation, Turn
from abreast.commands.load.client.endpoints.content import parts_of, text_of
from abreast.commands.load.client.endpoints.dialects import is_structured
from abreast.commands.load.client.endpoints.protocol import CannotSend, Endpoint, Message
from abreast.commands.load.client.records import FileRecord
from abreast.commands.load.client.request_fields import read_fields
from abreast.commands.load.client.vocabulary import Vocabulary
from abreast.common.errors import UsageError

logger = logging.getLogger(__name__)

DEFAULT_OUTPUT_LEN = 128
_MAX_CONVERSATIONS = 20_000
_KNOWN_KEYS = (*file_messages.PROMPT_KEYS, *file_messages.MESSAGES_KEYS)


class FileOptions(NamedTuple):
    """What the command line says about a file of prompts. It wins over the file."""

    output_len: int | None = None
    overridden_fields: Collection[str] = ()
    shuffle_seed: int | None = None
    samples_like_vllm: bool = False


def read_conversations(
    path: Path, vocabulary: Vocabulary, endpoint: Endpoint, options: FileOptions
) -> list[Conversation]:
    """Return the file's first conversations, as many as the limits on their number and their images allow."""
    entries: Iterable[tuple[str, FileRecord]] = _read_records(path)
    if options.samples_like_vllm:
        entries = ((location, pair) for location, record in entries if (pair := vllm_sharegpt.first_exchange(record)))
    if options.shuffle_seed is not None:
        entries = list(entries)
        random.Random(options.shuffle_seed).shuffle(entries)  # vLLM's generator, so that a seed picks the same prompts.
    reader = _RecordReader(path.parent, vocabulary, endpoint, options)
    has_output_len = bool(options.output_len) or not endpoint.generates
    conversations = []
    for location, record in entries:
        if not (conversation := reader.conversation(record, location)):
            continue
        if not options.samples_like_vllm or vllm_sharegpt.has_accepted_lengths(conversation, has_output_len):
            conversations.append(conversation)
        if len(conversations) >= _MAX_CONVERSATIONS or reader.image_bytes > records.MAX_BYTES:
            logger.info("Using only the first %d conversations of %s.", len(conversations), path)
            break
    if not conversations and options.samples_like_vllm:
        raise UsageError(f"{path} holds no ShareGPT conversation of the lengths that vLLM accepts. Use --prompts FILE.")
    if not conversations:
        raise UsageError(f"{path} holds no conversation with a user's turn.")
    return conversations


def _read_records(path: Path) -> Iterator[tuple[str, FileRecord]]:
    is_table = path.suffix.lower() in (".csv", ".tsv")
    for location, record in records.read_records(path, _KNOWN_KEYS, "`prompt`"):
        if isinstance(record.get("body"), dict):  # a line of OpenAI's batch format
            yield location, records.as_record(record["body"], location)
        elif is_table:
            yield location, {key: _with_unix_newlines(value) for key, value in record.items()}
        else:
            yield location, record


class _RecordReader:
    def __init__(self, folder: Path, vocabulary: Vocabulary, endpoint: Endpoint, options: FileOptions) -> None:
        self._folder = folder
        self._vocabulary = vocabulary
        self._endpoint = endpoint
        self._output_len = options.output_len
        self._overridden_fields = options.overridden_fields
        self._image_urls: dict[str, str] = {}  # by the name in the file
        self.image_bytes = 0

    def conversation(self, record: FileRecord, location: str) -> Conversation | None:
        """Return the record's conversation, or None if it has no turn of the user's."""
        endpoint = self._endpoint
        fields = self._fields(record, location)
        if endpoint.generates:
            messages = file_messages.read_messages(record, location, self._image_url)
            turns = self._turns(messages, fields, self._record_output_len(record, location))
        else:
            messages = file_messages.read_batch(record, location) or self._first_user_message(record, location)
            lengths = self._vocabulary.counts(list(map(text_of, messages)))
            turns = [Turn(len(messages), endpoint.input_tokens(lengths), 0)] if messages else []
        if not turns:
            return None
        if not endpoint.has_roles:
            del turns[1:]
        messages = messages[: turns[-1].end]
        try:
            endpoint.encode_messages(messages)  # This finds a fault now, and not in the middle of a load.
            translated = endpoint.translate_fields(fields)
        except CannotSend as error:
            raise UsageError(f"{location} has {error}, which --endpoint {endpoint.name} cannot send.") from None
        sent = {name: value for name, value in translated.items() if name not in self._overridden_fields}
        may_end_early = is_structured(sent) or bool(fields.get("stop")) or sent.get("ignore_eos") is False
        return Conversation(messages, turns, msgspec.json.encode(sent) if sent else b"", may_end_early)

    def _fields(self, record: FileRecord, location: str) -> dict[str, Any]:
        fields = read_fields(record, location)
        # In a collection of chats, such as LMSYS's, `model` names the author of the recorded replies.
        if "model" in fields and records.first_value(record, file_messages.RECORDED_CHAT_KEYS):
            logger.debug("%s is a recorded chat, so its model is not asked for.", location)
            del fields["model"]
        return fields

    def _first_user_message(self, record: FileRecord, location: str) -> list[Message]:
        messages = file_messages.read_messages(record, location, self._image_url)
        return [message for message in messages if message["role"] == "user"][:1]

    def _record_output_len(self, record: FileRecord, location: str) -> int | None:
        if self._output_len or (value := records.first_value(record, records.OUTPUT_KEYS)) is None:
            return self._output_len
        return records.parse_length(value, "output", location)

    def _turns(self, messages: Sequence[Message], fields: dict[str, Any], output_len: int | None) -> list[Turn]:
        """Return a turn for each reply, and one for a last message that has none.

        A turn asks for `output_len` tokens, or else for as many as its recorded reply had.
        """
        lengths = self._vocabulary.counts(list(map(_counted_text, messages)))
        tool_tokens = self._vocabulary.count(_json_text(fields["tools"])) if "tools" in fields else 0
        input_lens = list(itertools.accumulate(lengths, initial=tool_tokens))
        ends = [end for end, message in enumerate(messages, 1) if message["role"] in ("user", "tool")]
        turns = []
        for end in ends:
            has_reply = end < len(messages) and messages[end]["role"] == "assistant"
            if has_reply or end == ends[-1]:
                reply_len = max(1, lengths[end]) if has_reply else DEFAULT_OUTPUT_LEN
                turns.append(Turn(end, input_lens[end], output_len or reply_len))
        return turns

    def _image_url(self, name: str, location: str) -> str:
        """Return a URL as it is, for the server to fetch. A path starts at the file's folder or the current one."""
        if name.startswith("data:") or "://" in name:
            return name
        if name not in self._image_urls:
            path = self._folder / name if os.path.exists(self._folder / name) else Path(name)
            self._image_urls[name] = images.file_url(path, location)
            self.image_bytes += len(self._image_urls[name])
        return self._image_urls[name]


def _with_unix_newlines(value: Any) -> Any:
    return value.replace("\r\n", "\n") if isinstance(value, str) else value


def _json_text(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def _counted_text(message: Message) -> str:
    """Return what the model reads as text. Only the server knows how many tokens an image becomes."""
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    calls += [part for part in parts_of(message) if part["type"] == "tool_use"]
    return text_of(message) + "".join(map(_json_text, calls))
