"""Reads one response, and keeps the time of each read that brought generated content.

Most events of a stream differ only in their text. Once one has been decoded, the bytes before and after its text
become the envelope. Later events that fit the envelope are counted without being decoded, which is much faster.
"""

import codecs
import contextlib
from typing import Any

import httptools
import msgspec

from abreast.commands.load.client.connection import STAMP
from abreast.commands.load.client.endpoints.protocol import Chunk, Endpoint, Usage

# These limits keep a faulty server from filling the memory.
_MAX_HEADER_BYTES = 1 << 20
_MAX_LINE_BYTES = 1 << 22
_MAX_BODY_BYTES = 1 << 26
_MAX_MULTILINE_EVENT_BYTES = 1 << 16
_MAX_ERROR_BYTES = 1 << 16

# Making an envelope is wasted on a server whose events never fit it, so the number of tries is limited.
_FIRST_ENVELOPES = 3
_READS_PER_ENVELOPE = 8
_NO_FAST_PATH = (b"\0", b"\0", 1 << 30, 0)  # No read matches this.
_QUOTE = ord('"')

CONNECTION_CLOSED = "connection closed"
TIMEOUT = "timeout"


class RequestFailed(Exception):
    """A request has failed. `cause` is a code, and is saved as a key of the row's `failures`."""

    def __init__(self, cause: str, detail: object = "") -> None:
        self.cause = cause
        self.detail = detail


class ReplyReader:
    # Without slots, an object with over 30 attributes gets a slower dictionary, which costs a tenth of the parsing.
    __slots__ = (
        *("_answer_parts", "_body_parts", "_endpoint", "_next_envelope_at", "_fast_path"),
        *("_is_error_event", "_name_line", "_parser", "_partial_event", "_prefix", "_reasoning_tokens"),
        *("_shows_reasoning", "_states_its_end", "_suffix", "_unparsed", "cached_tokens", "done_at"),
        *("finish_reason", "first_answer", "first_visible", "has_preamble", "input_tokens"),
        *("is_complete", "is_done", "is_stream", "keeps_alive", "on_body", "output_tokens"),
        *("received_bytes", "shared_chunks", "stamps", "status", "text"),
    )

    def __init__(self, endpoint: Endpoint, keeps_text: bool) -> None:
        self.stamps = bytearray()  # one for each read with content
        self.shared_chunks = 0  # chunks of content that came in the same read as an earlier one
        self.first_answer: bytes | None = None  # the stamp of the first content that is not reasoning or a tool call
        self.first_visible: bytes | None = None  # the stamp of the first content that is not a summary of reasoning
        self.has_preamble = False  # reasoning or a tool call came before the answer
        self.text: list[str] | None = [] if keeps_text else None
        self.input_tokens: int | None = None  # This and the next two are the server's counts.
        self.output_tokens: int | None = None
        self.cached_tokens = 0
        self.finish_reason: str | None = None
        self.status = 0
        self.received_bytes = 0
        self.is_stream: bool | None = None
        self.is_done = False  # [DONE] has come, or the API's own last event
        self.done_at = b""
        self.is_complete = False  # the HTTP response has ended
        self.keeps_alive = False
        self._states_its_end = False  # by a length or by chunks, and not by closing the connection
        self._endpoint = endpoint
        self._answer_parts: list[str] = []
        self._reasoning_tokens = 0
        self._shows_reasoning = False
        self._is_error_event = False
        self._name_line = b""  # the `event:` line, if it came just before
        self._body_parts: list[bytes] = []
        self._unparsed = bytearray()
        self._partial_event = b""  # the data lines so far of an event that has several
        self._prefix = self._suffix = b""  # the envelope
        self._next_envelope_at = (1 - _FIRST_ENVELOPES) * _READS_PER_ENVELOPE * STAMP.size  # a length of `stamps`
        self._fast_path = _NO_FAST_PATH
        # httptools calls `on_body` and the three methods below.
        self.on_body = self._body_parts.append
        self._parser: Any = httptools.HttpResponseParser(self)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._states_its_end |= name.lower() in (b"content-length", b"transfer-encoding")

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()
        self.keeps_alive = self._parser.should_keep_alive()

    def on_message_complete(self) -> None:
        self.is_complete = self.status >= 200

    @property
    def chunks(self) -> int:
        return len(self.stamps) // STAMP.size + self.shared_chunks

    @property
    def answer(self) -> str:
        """The reply without its reasoning and tool calls. It is empty unless the text is kept."""
        return "".join(self._answer_parts)

    @property
    def hidden_tokens(self) -> int:
        """The output tokens that were reasoning and were not sent. They were made before `first_visible`."""
        return 0 if self._shows_reasoning else self._reasoning_tokens

    def feed(self, data: bytes, stamp: bytes) -> bool:
        """Take one read. Return True if it was only the next token, so that nothing else has changed."""
        # This test runs for every token: is the read one event in the envelope, with no quote in its text?
        prefix, suffix, prefix_start, text_start = self._fast_path
        if (
            data.startswith(prefix, prefix_start)
            and data.endswith(suffix)
            and data.find(_QUOTE, text_start) == len(data) - len(suffix) > text_start
        ):
            self.stamps += stamp
            return True
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError, httptools.HttpParserUpgrade:
            raise RequestFailed("not HTTP", data) from None
        self.received_bytes += len(data)
        if not self.status and self.received_bytes > _MAX_HEADER_BYTES:
            raise RequestFailed("endless headers")
        body = b"".join(self._body_parts)
        self._body_parts.clear()
        self._read_body(body, stamp)
        # If this read ended with a whole HTTP chunk, the next may be one event in one chunk, after the chunk's size.
        self._fast_path = _NO_FAST_PATH
        if self._prefix and not self._unparsed and body.endswith(b"\n") and data.endswith(body[-4:] + b"\r\n"):
            size_line = b"%x\r\n" % (len(self._prefix) + len(self._suffix) + 4)  # A typical token has 4 bytes.
            start = len(size_line)
            self._fast_path = (self._prefix, self._suffix + b"\r\n", start, start + len(self._prefix))
        return False

    def _read_body(self, body: bytes, stamp: bytes) -> None:
        if self.is_stream is None and (body := body.removeprefix(codecs.BOM_UTF8)).strip():
            self.is_stream = self.status == 200 and not body.lstrip().startswith((b"{", b"["))
        lines, newline, rest = body.rpartition(b"\n") if self.is_stream else (b"", b"", body)
        if newline:
            shared_before = self.shared_chunks
            self._read_lines(bytes(self._unparsed) + lines + newline if self._unparsed else lines + newline, stamp)
            self._unparsed.clear()
            if self.shared_chunks > shared_before:  # The first chunk of this read gets the stamp.
                self.stamps += stamp
                self.shared_chunks -= 1
        self._unparsed += rest
        is_whole_reply = self.status == 200 and not self.is_stream
        if len(self._unparsed) > (_MAX_BODY_BYTES if is_whole_reply else _MAX_LINE_BYTES):
            raise RequestFailed("endless line") if self.status == 200 else self._http_error()

    def _read_lines(self, lines: bytes, stamp: bytes) -> None:
        start = 0
        may_skip = True
        while start < len(lines):
            if may_skip and self._prefix and lines.startswith(self._prefix, start):
                start = self._skip_plain_events(lines, start)
                may_skip = False
            end = lines.index(b"\n", start) + 1
            if end - start > 1 or self._partial_event:
                self._read_line(lines[start:end], stamp, lines[end : end + 2])
            start = end

    def _skip_plain_events(self, lines: bytes, start: int) -> int:
        """Count a series of events that fit the envelope, apart from the last. Return where the last one starts."""
        *texts, last = lines[start + len(self._prefix) :].split(self._suffix + self._prefix)
        joined = b" ".join(texts)
        if not all(texts) or b"\n" in joined or b'"' in joined.replace(b"\\\\", b"").replace(b'\\"', b""):
            return start
        self.shared_chunks += len(texts)
        return len(lines) - len(last) - len(self._prefix)

    def _read_line(self, line: bytes, stamp: bytes, next_bytes: bytes) -> None:
        field, _, value = line.partition(b":")
        value = value.strip()
        if value == b"[DONE]" and field == b"data":
            self._mark_done(stamp)
        elif field == b"error" or (field == b"data" and self._is_error_event):
            raise RequestFailed("error event", value)
        elif field == b"data" and value:
            try:
                chunk = self._endpoint.decode_event(self._partial_event + value)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                # Only msgspec's message tells JSON that continues on the next line from JSON that is wrong.
                if "truncated" not in str(error) or len(self._partial_event) > _MAX_MULTILINE_EVENT_BYTES:
                    raise RequestFailed("unreadable event", value) from None
                self._partial_event += value + b"\n"
                return
            text = self._add_chunk(chunk, stamp)
            if self._partial_event:
                self._partial_event = b""
            elif text and self.text is None and len(self.stamps) >= self._next_envelope_at:
                self._learn_envelope(self._name_line + line, next_bytes, text)
            self._name_line = b""
        elif field == b"event":
            self._is_error_event = value == b"error"
            self._name_line = line
        elif self._partial_event or (field.strip() and field not in (b"data", b"id", b"retry")):
            raise RequestFailed("unreadable event", self._partial_event or line)

    def _mark_done(self, stamp: bytes) -> None:
        self.is_done = True
        self.done_at = stamp

    def _add_chunk(self, chunk: Chunk, stamp: bytes) -> str | None:
        """Take a decoded event. Return its text, if that is all that it holds."""
        has_ending = chunk.finish_reason or chunk.usage or chunk.is_last or chunk.error
        if has_ending:
            self._add_ending(chunk, stamp)
        answer = chunk.answer
        preamble = chunk.reasoning or chunk.action or chunk.summary
        if not (answer or preamble):
            return None
        self.shared_chunks += 1
        if self.first_answer is None:
            self.first_answer = stamp if answer else None
            self.has_preamble |= not answer
            if answer or chunk.reasoning or chunk.action:
                self.first_visible = self.first_visible or stamp
        if self.text is not None:
            self.text += [chunk.reasoning, answer, chunk.action]
            self._answer_parts.append(answer)
        if not preamble:
            return None if has_ending else answer
        self._shows_reasoning |= bool(chunk.reasoning)
        return None if has_ending or answer or chunk.action or chunk.summary else chunk.reasoning

    def _add_ending(self, chunk: Chunk, stamp: bytes) -> None:
        """Take the parts of an event that are not content. Most servers send them only at the end."""
        if chunk.error:
            raise RequestFailed("error event", chunk.error)
        if chunk.finish_reason in ("error", "abort"):
            raise RequestFailed("error event", f"finish_reason is {chunk.finish_reason}")
        self.finish_reason = chunk.finish_reason or self.finish_reason
        if chunk.usage:
            self._add_usage(chunk.usage)
        if chunk.is_last:
            self._mark_done(stamp)

    def _add_usage(self, usage: Usage) -> None:
        self.input_tokens = usage.input or self.input_tokens
        self.output_tokens = self.output_tokens if usage.output is None else usage.output
        self.cached_tokens = usage.cached or self.cached_tokens
        self._reasoning_tokens = usage.reasoning or self._reasoning_tokens

    def _learn_envelope(self, line: bytes, next_bytes: bytes, text: str) -> None:
        self._next_envelope_at += _READS_PER_ENVELOPE * STAMP.size
        if next_bytes == b"\r\n":  # The empty line that ends the event belongs to the envelope.
            line += b"\r\n"
        elif next_bytes.startswith(b"\n"):
            line += b"\n"
        quoted = msgspec.json.encode(text)
        before, match, after = line.partition(quoted)
        if match and quoted not in after and before.rstrip().endswith(b'":'):
            self._prefix = before + b'"'
            self._suffix = b'"' + after

    def finish(self, stamp: bytes) -> None:
        """Take the end of the response or of the connection. Raise RequestFailed unless the reply is whole."""
        self._parser = None
        if not self.status:
            raise RequestFailed(CONNECTION_CLOSED, "before any response")
        if self.status != 200:
            raise self._http_error()
        if self._states_its_end and not (self.is_complete or self.is_done):
            raise RequestFailed("connection cut", "in the middle of the reply")
        if self.is_stream:
            self._read_body(b"\n\n", stamp)
            if not (self.is_done or self.finish_reason):
                raise RequestFailed("connection cut", "the stream has neither a finish_reason nor [DONE]")
            return
        chunk = Chunk(is_reply=False)
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            chunk = self._endpoint.decode_reply(bytes(self._unparsed))
        if not (chunk.is_reply or chunk.error):
            raise RequestFailed("unreadable reply", bytes(self._unparsed[:_MAX_ERROR_BYTES]))
        self._add_chunk(chunk, stamp)

    def _http_error(self) -> RequestFailed:
        return RequestFailed(f"HTTP {self.status}", bytes(self._unparsed[:_MAX_ERROR_BYTES]))
