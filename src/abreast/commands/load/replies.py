"""Asks a server for its greedy replies to the same prompts as every other server."""

import contextlib
import logging
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from abreast.commands.load.client import plain_http
from abreast.commands.load.client.endpoints import Endpoint
from abreast.commands.load.client.target import ServerTarget
from abreast.commands.load.reply_prompts import PROMPTS, Messages

logger = logging.getLogger(__name__)

REPLY_TOKENS = 24
_TOP_LOGPROBS = 5  # The completions API allows no more.
_POLL_SECONDS = 0.25
_REFUSED_FIELD_STATUSES = (400, 422, 500, 501)
_LOGPROB_FIELDS: dict[str, dict[str, Any]] = {  # by the endpoint's name
    "chat": {"logprobs": True, "top_logprobs": _TOP_LOGPROBS},
    "completions": {"logprobs": _TOP_LOGPROBS},
}


class Token(NamedTuple):
    text: str
    logprob: float
    alternatives: Mapping[str, float]  # the likeliest tokens at its place, with their log-probabilities


class Reply(NamedTuple):
    text: str
    tokens: Sequence[Token] = ()  # empty if the server gives no log-probabilities


class NoReply(Exception):
    def __init__(self, cause: str, status: int | None = None) -> None:
        super().__init__(cause)
        self.status = status


class ReplyCollector:
    def __init__(
        self, target: ServerTarget, fields: Mapping[str, Any], timeout: float, while_waiting: Callable[[], object]
    ) -> None:
        """`fields` are part of every request, such as the model. `while_waiting` may raise to end the wait."""
        self._target = target
        self._fields = fields
        self._timeout = timeout
        self._while_waiting = while_waiting
        self._options: Mapping[str, Any] | None = None

    def collect(self, concurrency: int) -> list[Reply | None]:
        """Return the reply to each prompt, or None where it failed. Raise `NoReply` if the first prompt gets none."""
        replies = self._in_threads(self._ask_first, [0], 1)
        if isinstance(replies[0], NoReply):
            raise replies[0]
        replies |= self._in_threads(self._ask, range(1, len(PROMPTS)), concurrency)
        # A server may refuse so many requests at once.
        refused = [index for index, reply in replies.items() if isinstance(reply, NoReply) and reply.status]
        replies |= self._in_threads(self._ask, refused, 1)
        return [reply if isinstance(reply := replies[index], Reply) else None for index in range(len(PROMPTS))]

    def _in_threads(
        self, ask: Callable[[Messages], Reply], indices: Sequence[int], concurrency: int
    ) -> dict[int, Reply | NoReply]:
        """Send these prompts. The threads are daemons, so that Ctrl-C need not wait for a slow server."""
        unsent: queue.Queue[int] = queue.Queue()
        finished: queue.Queue[tuple[int, Reply | NoReply]] = queue.Queue()
        for index in indices:
            unsent.put(index)

        def work() -> None:
            with contextlib.suppress(queue.Empty, queue.ShutDown):
                while True:
                    index = unsent.get_nowait()
                    result: Reply | NoReply = NoReply("an answer that cannot be read")
                    try:
                        result = ask(PROMPTS[index])
                    except NoReply as error:
                        result = error
                    finally:
                        finished.put((index, result))

        for _ in range(min(concurrency, len(indices))):
            threading.Thread(target=work, daemon=True).start()
        results: dict[int, Reply | NoReply] = {}
        try:
            while len(results) < len(indices):
                self._while_waiting()
                with contextlib.suppress(queue.Empty):
                    results.update([finished.get(timeout=_POLL_SECONDS)])
        finally:
            unsent.shutdown(immediate=True)
        return results

    def _ask_first(self, messages: Messages) -> Reply:
        """Ask with each set of optional fields in turn, and keep the first that the server accepts."""
        *preferred, last = [self._options] if self._options else _option_sets(self._target.endpoint)
        for self._options in preferred:
            try:
                return self._ask(messages)
            except NoReply as error:
                if error.status not in _REFUSED_FIELD_STATUSES:
                    raise
                logger.info("%s refuses %s: %s.", self._target.label, ", ".join(self._options), error)
        self._options = last
        return self._ask(messages)

    def _ask(self, messages: Messages) -> Reply:
        endpoint = self._target.endpoint
        fields = {**self._fields, **(self._options or {}), "stream": False}
        opening = msgspec.json.encode({name: value for name, value in fields.items() if value is not None})
        body = b'%b,"%b":%b}' % (opening[:-1], endpoint.prompt_field.encode(), endpoint.encode_messages(messages))
        try:
            response = plain_http.fetch(self._target, self._target.path, self._timeout, body)
        except plain_http.NETWORK_ERRORS as error:
            raise NoReply(self._target.scrub(getattr(error, "strerror", None) or str(error))) from None
        if response.status != 200:
            raise NoReply(f"HTTP {response.status}", response.status)
        return read_reply(endpoint, response.body)


def _option_sets(endpoint: Endpoint) -> list[Mapping[str, Any]]:
    """Return the fields that ask for a short greedy reply, in the order in which they are tried."""
    plain = {str(endpoint.dialects[0].limit_field): REPLY_TOKENS, "temperature": 0}
    if endpoint.name in _LOGPROB_FIELDS:
        return [plain | _LOGPROB_FIELDS[endpoint.name], plain]
    return [plain]


def read_reply(endpoint: Endpoint, body: bytes) -> Reply:
    """Return the reply in the body of a response. Some servers stream it, although they were asked not to."""
    body = body.decode(errors="replace").encode()  # A token can be half of a character.
    events = [line.removeprefix(b"data:").strip() for line in body.splitlines() if line.startswith(b"data:")]
    documents = [event for event in events if event != b"[DONE]"] if events else [body]
    try:
        chunks = list(map(endpoint.decode_event if events else endpoint.decode_reply, documents))
    except msgspec.DecodeError, RecursionError:
        raise NoReply("an answer that cannot be read") from None
    if any(chunk.error for chunk in chunks) or not any(chunk.is_reply for chunk in chunks):
        raise NoReply("an answer that holds no reply")
    return Reply("".join(chunk.reasoning + chunk.answer + chunk.action for chunk in chunks), _tokens(documents))


class _ChatToken(msgspec.Struct):
    token: str
    logprob: float
    top_logprobs: list[_ChatToken] | None = None


class _Logprobs(msgspec.Struct):
    content: list[_ChatToken] | None = None  # the chat API's form, which llama.cpp also uses for completions
    tokens: list[str] = []
    token_logprobs: list[float] = []
    top_logprobs: list[dict[str, float] | None] | None = None


class _Choice(msgspec.Struct):
    logprobs: _Logprobs | None = None


class _Document(msgspec.Struct):
    choices: list[_Choice] = []


def _tokens(documents: Sequence[bytes]) -> list[Token]:
    """Return the tokens with their log-probabilities, or none if those are missing or in an unknown form."""
    try:
        choices = [msgspec.json.decode(document, type=_Document).choices for document in documents]
    except msgspec.DecodeError, RecursionError:
        return []
    tokens: list[Token] = []
    for logprobs in filter(None, (each[0].logprobs for each in choices if each)):
        for entry in logprobs.content or ():
            alternatives = {other.token: other.logprob for other in reversed(entry.top_logprobs or [])}
            tokens.append(Token(entry.token, entry.logprob, alternatives))
        tops = logprobs.top_logprobs or [None] * len(logprobs.tokens)
        entries = zip(logprobs.tokens, logprobs.token_logprobs, tops, strict=False)
        tokens += [Token(text, logprob, top or {}) for text, logprob, top in entries]
    return tokens
