"""Reads one response, and keeps the time of each read that brought generated content.

Most events of a stream differ only in their text. Once one has been decoded, the bytes round its text are the
envelope, and later events that fit it are counted without being decoded.
"""

import codecs
import contextlib
from typing import Any

import httptools
import msgspec

from abreast.commands.load.client.connection import STAMP

_MOST_HEAD, _MOST_LINE, _MOST_BODY = 1 << 20, 1 << 22, 1 << 26
_FIELDS = (b'"content":', b'"text":', b'"reasoning_content":', b'"reasoning":')
_LESSONS = 3  # envelopes to make before any has fitted
_NOTHING = (b"\0", b"\0", 1 << 30, 0)


class Broken(Exception):
    """The request has failed, for this cause and with this detail."""

    def __init__(self, cause: str, detail: object = "") -> None:
        self.cause, self.detail = cause, detail


class _Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] | None = None


class _Choice(msgspec.Struct, gc=False):
    delta: _Delta | None = None
    message: _Delta | None = None
    text: str | None = None
    finish_reason: str | None = None


class _Details(msgspec.Struct, gc=False):
    cached_tokens: int | None = None


class Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Event(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    error: Any = None
    object: Any = None
    message: Any = None


_decode = msgspec.json.Decoder(_Event, strict=False).decode


def _call_texts(calls: list[dict[str, Any]]) -> list[str]:
    tools = [own for call in calls for own in call.values() if isinstance(own, dict)]
    return [str(own.get(key) or "") for own in tools for key in ("name", "arguments", "input")]


class Reply:
    def __init__(self, keeps_text: bool) -> None:
        self.stamps = bytearray()  # one for each read with content
        self.shared = 0  # chunks of content that came in the same read as another
        self.first_answer: bytes | None = None  # the stamp of the first content that is not reasoning or a tool call
        self.done_at = b""
        self.has_preamble = False
        self.text: list[str] | None = [] if keeps_text else None
        self.usage: Usage | None = None
        self.finish_reason: str | None = None
        self.status = self.received = 0
        self.is_stream: bool | None = None
        self.is_done = self.is_complete = self.keeps_alive = self._is_framed = self._names_error = False
        self._pieces: list[bytes] = []
        self._pending = bytearray()
        self._unfinished = b""  # the data lines so far of an event that has several
        self._prefix = self._suffix = b""
        self._expected = _NOTHING
        self._decoded = 0
        self.on_body = self._pieces.append
        self._parser: Any = httptools.HttpResponseParser(self)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._is_framed |= name.lower() in (b"content-length", b"transfer-encoding")

    def on_headers_complete(self) -> None:
        self.status, self.keeps_alive = self._parser.get_status_code(), self._parser.should_keep_alive()

    def on_message_complete(self) -> None:
        self.is_complete = self.status >= 200

    @property
    def chunks(self) -> int:
        return len(self.stamps) // STAMP.size + self.shared

    def feed(self, data: bytes, stamp: bytes) -> bool:
        """Returns whether it was just the next token, so that nothing else has changed."""
        prefix, tail, start, end = self._expected
        if data.startswith(prefix, start) and data.endswith(tail) and data.find(34, end) == len(data) - len(tail) > end:
            self.stamps += stamp
            return True
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError, httptools.HttpParserUpgrade:
            raise Broken("not HTTP", data) from None
        self.received += len(data)
        if not self.status and self.received > _MOST_HEAD:
            raise Broken("endless headers")
        body = b"".join(self._pieces)
        self._pieces.clear()
        self._take(body, stamp)
        # If this read ended with a whole HTTP chunk, the next may be one event in one chunk, after its size.
        self._expected = _NOTHING
        if self._prefix and not self._pending and body.endswith(b"\n") and data.endswith(body[-4:] + b"\r\n"):
            start = len(b"%x\r\n" % (len(self._prefix) + len(self._suffix) + 4))
            self._expected = (self._prefix, self._suffix + b"\r\n", start, start + len(self._prefix))
        return False

    def _take(self, body: bytes, stamp: bytes) -> None:
        if self.is_stream is None and (body := body.removeprefix(codecs.BOM_UTF8)).strip():
            self.is_stream = self.status == 200 and not body.lstrip().startswith(b"{")
        lines, newline, rest = body.rpartition(b"\n") if self.is_stream else (b"", b"", body)
        if newline:
            before = self.shared
            self._lines(bytes(self._pending) + lines + newline if self._pending else lines + newline, stamp)
            self._pending.clear()
            if self.shared > before:
                self.stamps += stamp
                self.shared -= 1
        self._pending += rest
        if len(self._pending) > (_MOST_BODY if self.status == 200 and not self.is_stream else _MOST_LINE):
            raise Broken("endless line") if self.status == 200 else self._refusal()

    def _lines(self, lines: bytes, stamp: bytes) -> None:
        start, may_skip = 0, True
        while start < len(lines):
            if may_skip and self._prefix and lines.startswith(self._prefix, start):
                start, may_skip = self._skip(lines, start), False
            end = lines.index(b"\n", start) + 1
            if end - start > 1 or self._unfinished:
                self._line(lines[start:end], stamp, lines[end : end + 2])
            start = end

    def _skip(self, lines: bytes, start: int) -> int:
        """Count a run of events that fit the envelope, but for the last. Returns where that starts."""
        *texts, last = lines[start + len(self._prefix) :].split(self._suffix + self._prefix)
        joined = b" ".join(texts)
        if not all(texts) or b"\n" in joined or b'"' in joined.replace(b"\\\\", b"").replace(b'\\"', b""):
            return start
        self.shared += len(texts)
        return len(lines) - len(last) - len(self._prefix)

    def _line(self, line: bytes, stamp: bytes, after: bytes) -> None:
        field, _, value = line.partition(b":")
        value = value.strip()
        if field == b"data" and value == b"[DONE]":
            self.is_done, self.done_at = True, stamp
        elif field == b"error" or (field == b"data" and self._names_error):
            raise Broken("error event", value)
        elif field == b"data" and value:
            try:
                event = _decode(self._unfinished + value)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                if "truncated" not in str(error) or len(self._unfinished) > _MOST_LINE // 64:
                    raise Broken("unreadable event", value) from None
                self._unfinished += value + b"\n"
                return
            text, is_whole, self._unfinished = self._event(event, stamp), not self._unfinished, b""
            if text and is_whole and self.text is None and self._decoded < _LESSONS + self.chunks / 8:
                self._learn(line + (b"\r\n" if after == b"\r\n" else b"\n" * after.startswith(b"\n")), text)
        elif field == b"event":
            self._names_error = value == b"error"
        elif self._unfinished or (field.strip() and field not in (b"data", b"id", b"retry")):
            raise Broken("unreadable event", self._unfinished or line)

    def _event(self, event: _Event, stamp: bytes) -> str | None:
        """Returns its text, if that is all that it holds."""
        if event.error or event.object == "error":
            raise Broken("error event", event.error or event.message)
        self.usage = event.usage or self.usage
        if not event.choices:
            return None
        choice = event.choices[0]
        self.finish_reason = choice.finish_reason or self.finish_reason
        if self.finish_reason in ("error", "abort"):
            raise Broken("error event", f"finish_reason is {self.finish_reason}")
        delta = choice.delta or choice.message or _Delta(choice.text)
        preamble = delta.reasoning_content or delta.reasoning
        calls = "".join(_call_texts(delta.tool_calls)) if delta.tool_calls else ""
        if not (delta.content or preamble or calls):
            return None
        self.shared += 1
        if delta.content:
            self.first_answer = self.first_answer or stamp
        else:
            self.has_preamble |= self.first_answer is None
        if self.text is not None:
            self.text += [preamble or "", delta.content or "", calls]
        is_plain = not (event.usage or choice.finish_reason or delta.tool_calls or (delta.content and preamble))
        return (delta.content or preamble) if is_plain else None

    def _learn(self, event: bytes, text: str) -> None:
        self._decoded += 1
        quoted = msgspec.json.encode(text)
        before, found, after = event.partition(quoted)
        if found and quoted not in after and before.rstrip().endswith(_FIELDS):
            self._prefix, self._suffix = before + b'"', b'"' + after

    def finish(self, stamp: bytes) -> None:
        """Called when the response or the connection has ended. Raises unless the reply is whole."""
        self._parser = None
        if not self.status:
            raise Broken("connection closed", "before any response")
        if self.status != 200:
            raise self._refusal()
        if self._is_framed and not (self.is_complete or self.is_done):
            raise Broken("connection cut", "in the middle of the reply")
        if self.is_stream:
            self._take(b"\n\n", stamp)
            if not (self.is_done or self.finish_reason):
                raise Broken("connection cut", "the stream has neither a finish_reason nor [DONE]")
            return
        event = None
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            event = _decode(self._pending)
        if not event or not (event.choices or event.error):
            raise Broken("unreadable reply", bytes(self._pending))
        self._event(event, stamp)

    def _refusal(self) -> Broken:
        return Broken(f"HTTP {self.status}", bytes(self._pending[: 1 << 16]))
