"""Picks requests from a ShareGPT file as `vllm bench serve` does, so that the figures of both tools can be compared."""

from abreast.commands.load.client.conversations import Conversation
from abreast.commands.load.client.records import FileRecord

_MIN_TOKENS = 4
_MAX_INPUT_TOKENS = 1024
_MAX_TOTAL_TOKENS = 2048


def first_exchange(record: FileRecord) -> FileRecord | None:
    """Return a record with only the first two messages, which count as a prompt and its reply whoever wrote them."""
    match record.get("conversations"):
        case [{"value": prompt}, {"value": reply}, *_]:
            messages = [{"from": "human", "value": prompt}, {"from": "gpt", "value": reply}]
            return {"conversations": messages, "image": record.get("image"), "video": record.get("video")}
        case _:
            return None


def has_accepted_lengths(conversation: Conversation, has_output_len: bool) -> bool:
    [turn] = conversation.turns
    return (
        _MIN_TOKENS <= turn.input_len <= _MAX_INPUT_TOKENS
        and (has_output_len or turn.output_len >= _MIN_TOKENS)
        and turn.input_len + turn.output_len <= _MAX_TOTAL_TOKENS
    )
