"""The loop that sends one process's share of a window's requests, and reads their replies."""

import contextlib
import errno
import itertools
import math
import ssl
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Literal, NamedTuple

from abreast.commands.load.client.accounting import RequestAccounting
from abreast.commands.load.client.connection import READ, STAMP, ServerConnection, SocketAddress, nanoseconds, stamp_now
from abreast.commands.load.client.prompts import Prompt, Prompts
from abreast.commands.load.client.reply import CONNECTION_CLOSED, TIMEOUT, ReplyReader, RequestFailed
from abreast.commands.load.client.request_writer import RequestWriter
from abreast.commands.load.client.statistics import RequestStatistics
from abreast.commands.load.client.target import ServerTarget
from abreast.worker.system.channels import HAS_TIMESTAMPS, make_poller, set_quick_ack

TICK_SECONDS = 0.25
"""How often the loop reports its progress and looks for timeouts."""

# Sending.
_SENDS_PER_POLL = 16  # More would make reads late during a burst of requests.
_QUEUED_SECONDS = 0.01  # A request that is later than this has waited for a free slot, not for the client.

# Connections.
_MAX_CONNECTING = 64  # at once, so that the server's backlog does not overflow
_MAX_CONNECT_SECONDS = 30
_STALE_SECONDS = 1.0  # After so long idle, a server may be closing a connection just as it is used.
_LINGER_NS = 1e8  # A delayed acknowledgement cannot explain a longer wait after [DONE].

# Waiting. A poll's timeout is rounded up to a millisecond, so the last part of a wait for an arrival is slept.
_SHORTEST_POLL_SECONDS = 0.002
_POLL_MARGIN_SECONDS = 0.0015
_SHORT_SLEEP_SECONDS = 2e-4
_MIN_REQUESTS_TO_BATCH_READS = 16

# Faults.
_MAX_CLOCK_DRIFT_SECONDS = 0.005  # If the wall clock moves further than this from the monotonic one, it was set.
_MAX_TIMEOUTS_IN_A_ROW = 16
_ENDLESS_FACTOR = 4  # A reply is endless past this many times the length asked for, plus the margin.
_ENDLESS_MARGIN = 10_000


class WindowSpec(NamedTuple):
    """Everything that the client needs to send one window of requests. It is pickled for other processes."""

    target: ServerTarget
    address: SocketAddress
    writer: RequestWriter
    prompts: Prompts
    concurrency: int | None
    requests: int | None
    timeout: float  # the longest wait for a token
    goodput_limits: Mapping[str, float]
    arrivals: Callable[[], Iterator[float]] | None = None  # gives seconds from the start
    duration: float | None = None
    count_tokens: Callable[[str], int] | None = None  # for a server that does not report its usage
    connections: int = 1  # to open before the clock starts
    reuses_connections: bool | None = None  # whether the server does; None if that is not known
    delays_acks: bool = False  # once a reply's tokens have begun, which saves a packet for each
    hangs_up_at_done: bool = False  # for a server that leaves a response open after [DONE]
    read_interval: float = 0.0  # seconds to sleep between polls, which saves waking for each token


class Tick(NamedTuple):
    """A window's progress so far."""

    completed: int = 0
    failed: int = 0
    ttft_sum: float = 0.0
    e2e_sum: float = 0.0
    busy: float = 0.0  # the share of the time since the last tick that the client worked
    seconds: float = 0.0  # since the start


StopMode = Literal["finish", "abandon"]
"""Both stop the sending. The open requests are then finished, or abandoned."""

Watcher = Callable[[Tick], StopMode | None]
"""A function that is called at each tick, and returns None to go on."""


class _OpenRequest:
    __slots__ = ("chunks", "connection", "delays_acks", "may_retry", "prompt", "quiet_since", "reply", "sent", "start")

    def __init__(self, prompt: Prompt, connection: ServerConnection, reply: ReplyReader, may_retry: bool) -> None:
        self.prompt = prompt
        self.connection = connection
        self.reply = reply
        self.may_retry = may_retry
        self.chunks = 0  # at the last tick
        self.quiet_since = time.monotonic()
        self.start = 0  # when it was due, in nanoseconds on the wall clock
        self.sent = 0
        self.delays_acks = False


class _LastSuccess(NamedTuple):
    """The counts at the last tick by which a new request had completed."""

    completed: int
    timeouts: int
    time: float


class LoadDriver:
    def __init__(self, spec: WindowSpec, rank: int = 0, processes: int = 1) -> None:
        """Prepare the share of the window that belongs to one of several processes."""

        def share_of(total: int | None) -> float:
            return math.inf if total is None else len(range(rank, total, processes))

        self._spec = spec
        self._accounting = RequestAccounting(spec.goodput_limits, spec.count_tokens, spec.target.scrub)
        self._stats = self._accounting.stats
        self._concurrency = share_of(spec.concurrency)
        self._first_connections = share_of(spec.connections)

        # Requests go to the users in turn, so a process with more users has more requests.
        users = spec.concurrency or processes
        self._remaining = math.inf
        if spec.requests is not None:
            full_rounds, extra = divmod(spec.requests, users)
            self._remaining = full_rounds * share_of(users) + share_of(extra)
        is_own_user = [user % processes == rank for user in range(users)]
        self._prompt_numbers = itertools.compress(itertools.count(), itertools.cycle(is_own_user))
        self._arrivals = itertools.compress(spec.arrivals(), itertools.cycle(is_own_user)) if spec.arrivals else None

        self._poller, self._poll = make_poller()
        self._open_requests: dict[int, _OpenRequest] = {}  # by file descriptor, as is `_idle`
        self._idle: dict[int, ServerConnection] = {}
        self._next_turns: deque[Prompt] = deque()
        self._reuses_connections = spec.reuses_connections
        self._start_time = 0.0  # on the wall clock
        self._next_due = 0.0  # seconds from the start
        self._seconds_waited = 0.0
        self._last_success = _LastSuccess(0, 0, -math.inf)

    def connect(self) -> None:
        """Open connections before the clock starts. Errors are ignored, since a request will meet and count them."""
        remaining = int(min(self._first_connections, self._remaining))
        deadline = time.monotonic() + min(self._spec.timeout, _MAX_CONNECT_SECONDS)
        pending: set[ServerConnection] = set()
        with contextlib.suppress(OSError):
            while (remaining or pending) and time.monotonic() < deadline:
                for _ in range(min(remaining, _MAX_CONNECTING - len(pending))):
                    connection = self._open_connection()
                    pending.add(connection)
                    self._idle[connection.fd] = connection
                    remaining -= 1
                for fd, events in self._poll(TICK_SECONDS):
                    self._handle_events(fd, events)
                pending = {each for each in pending if not each.is_ready and each.fd in self._idle}

    def run(self, watch: Watcher, start: float | None = None) -> RequestStatistics:
        """Send the requests and return their statistics. `start` is a wall-clock time that several processes share."""
        # The loop runs for every token, and local names are the fastest to look up.
        open_requests, monotonic = self._open_requests, time.monotonic
        time.sleep(max(0.0, (start or 0) - time.time()))
        self._start_time = self._stats.began = start or time.time()
        began = last_tick = monotonic()
        clock_offset = time.time() - began
        waited_at_last_tick = 0.0
        self._schedule_next()
        while self._remaining or open_requests:
            for fd, events in self._wait(self._send_due_requests()):
                request = open_requests.get(fd)
                if events != READ or request is None:
                    self._handle_events(fd, events)
                    continue
                try:
                    data, stamp = request.connection.receive()
                    if not (data and request.reply.feed(data, stamp)):
                        self._after_read(request, data, stamp)
                except (RequestFailed, OSError) as error:
                    self._fail(request, error)
            if (now := monotonic()) > last_tick + TICK_SECONDS:
                busy = 1 - (self._seconds_waited - waited_at_last_tick) / (now - last_tick)
                last_tick = now
                waited_at_last_tick = self._seconds_waited
                self._check_open_requests(now)
                self._renew_stale_connections(now)
                if stop := watch(self._tick(busy, now - began)):
                    self._remaining = 0
                    if stop == "abandon":
                        break
        self._accounting.flush()
        self._stats.counts["clock_steps"] += abs(time.time() - monotonic() - clock_offset) > _MAX_CLOCK_DRIFT_SECONDS
        self._stats.busy = 1 - self._seconds_waited / (monotonic() - began)
        self._stats.reuses_connections = self._reuses_connections
        return self._stats

    def close(self) -> None:
        for connection in [*self._idle.values(), *(request.connection for request in self._open_requests.values())]:
            connection.socket.close()

    def _tick(self, busy: float, seconds: float) -> Tick:
        completed, failed = self._stats.counts["completed"], self._stats.failures.total()
        return Tick(completed, failed, self._accounting.ttft_sum, self._accounting.e2e_sum, busy, seconds)

    def _schedule_next(self) -> None:
        if self._arrivals:
            self._next_due = next(self._arrivals, math.inf)
            if self._next_due >= (self._spec.duration or math.inf):
                self._remaining = 0

    def _send_due_requests(self) -> float:
        """Send some of the requests that are due, and return the seconds until the next one is."""
        for _ in range(_SENDS_PER_POLL):
            if not self._remaining or len(self._open_requests) >= self._concurrency:
                return TICK_SECONDS if self._open_requests else 0.0
            elapsed = time.time() - self._start_time
            if self._arrivals and elapsed < self._next_due:
                return self._next_due - elapsed
            if elapsed >= (self._spec.duration or math.inf) and not self._is_late_through_client(elapsed):
                self._discard_queue()
                continue
            self._remaining -= 1
            prompt = self._next_turns.popleft() if self._next_turns else self._next_prompt()
            self._send(prompt, int((self._start_time + self._next_due) * 1e9) if self._arrivals else None)
            self._schedule_next()
        return 0.0

    def _is_late_through_client(self, elapsed: float) -> bool:
        """Return whether only the client has delayed the next arrival, which is then sent even after the duration."""
        has_queued = self._spec.concurrency and elapsed > self._next_due + _QUEUED_SECONDS
        return self._arrivals is not None and not has_queued

    def _discard_queue(self) -> None:
        while self._arrivals and self._remaining:
            self._stats.counts["unsent"] += 1
            self._remaining -= 1
            self._schedule_next()
        self._remaining = 0

    def _next_prompt(self) -> Prompt:
        number = next(self._prompt_numbers)
        self._stats.prompts_used = number + 1
        return self._spec.prompts(number)

    def _wait(self, seconds: float) -> list[tuple[int, int]]:
        """Wait for at most this long, and return the sockets that are ready, each with its events."""
        began = time.monotonic()
        read_interval = self._spec.read_interval
        is_short = seconds < _SHORTEST_POLL_SECONDS
        # With the kernel's timestamps, reading a little later does not change any measured time.
        if is_short or (HAS_TIMESTAMPS and read_interval and len(self._open_requests) >= _MIN_REQUESTS_TO_BATCH_READS):
            events = self._poll(0) if is_short else []
            if seconds and not events:
                time.sleep(min(seconds, read_interval or _SHORT_SLEEP_SECONDS))
                events = self._poll(0)
        else:
            events = self._poll(min(seconds - _POLL_MARGIN_SECONDS, TICK_SECONDS))
        if seconds:
            self._seconds_waited += time.monotonic() - began
        return events

    def _open_connection(self) -> ServerConnection:
        connection = ServerConnection(self._spec.target, self._spec.address)
        self._poller.register(connection.fd, connection.polled_events)
        return connection

    def _send(self, prompt: Prompt, due: int | None, on_new_connection: bool = False) -> None:
        data = self._spec.writer.request(prompt)
        try:
            connection = self._idle.popitem()[1] if self._idle and not on_new_connection else self._open_connection()
        except OSError as error:
            self._accounting.add_failure(_as_failure(error), time.time_ns())
            return
        may_retry = connection.requests_served > 0 and not self._reuses_connections
        reply = ReplyReader(self._spec.target.endpoint, bool(self._spec.count_tokens) or prompt.needs_answer)
        request = _OpenRequest(prompt, connection, reply, may_retry)
        self._open_requests[connection.fd] = request
        request.sent = time.time_ns()
        request.start = due or request.sent
        try:
            connection.send(data)
            set_quick_ack(connection.socket, at_once=True)
            self._update_poller(connection)
        except OSError as error:
            self._fail(request, error)
        if due:
            self._stats.times["send_delay"].add(max(0, request.sent - due) / 1e9)

    def _update_poller(self, connection: ServerConnection) -> None:
        if connection.needed_events != connection.polled_events:
            connection.polled_events = connection.needed_events
            self._poller.modify(connection.fd, connection.polled_events)

    def _handle_events(self, fd: int, events: int) -> None:
        """Handle every event but the common one, which is that more of a reply can be read."""
        request = self._open_requests.get(fd)
        connection = request.connection if request else self._idle.get(fd)
        if connection is None:
            return
        try:
            if events != READ and not (events & READ and connection.is_ready):
                connection.on_writable()
            data, stamp = connection.receive()
            if request:
                if data:
                    request.reply.feed(data, stamp)
                self._after_read(request, data, stamp)
            elif data is not None:  # The server has closed an idle connection, or has sent something unasked.
                self._close_connection(connection)
            else:
                self._update_poller(connection)
        except (RequestFailed, OSError) as error:
            if request:
                self._fail(request, error)
            else:
                self._close_connection(connection)

    def _after_read(self, request: _OpenRequest, data: bytes | None, stamp: bytes) -> None:
        reply = request.reply
        if data == b"" or reply.is_complete or (reply.is_done and self._spec.hangs_up_at_done):
            self._finish(request, stamp)
            return
        if reply.stamps and self._spec.delays_acks and not request.delays_acks:
            request.delays_acks = True
            set_quick_ack(request.connection.socket, at_once=False)
        self._update_poller(request.connection)

    def _finish(self, request: _OpenRequest, stamp: bytes) -> None:
        reply = request.reply
        reply.finish(stamp)
        end = nanoseconds(stamp)
        self._accounting.add_success(request.prompt, reply, request.start, request.sent, end)
        self._stats.times["read_delay"].add(max(0, time.time_ns() - end) / 1e9)
        self._stats.counts["lingered"] += reply.is_done and end - nanoseconds(reply.done_at) > _LINGER_NS
        if request.prompt.next_turn:
            self._next_turns.append(request.prompt.next_turn(reply.answer))
        self._release_connection(request)

    def _release_connection(self, request: _OpenRequest) -> None:
        connection, reply = request.connection, request.reply
        del self._open_requests[connection.fd]
        if connection.requests_served and reply.status and self._reuses_connections is None:
            self._reuses_connections = True
        connection.requests_served += 1
        is_reusable = reply.is_complete and reply.keeps_alive and connection.needed_events == READ
        if is_reusable and self._reuses_connections is not False:
            connection.idle_since = time.monotonic()
            self._idle[connection.fd] = connection
        else:
            self._close_connection(connection)

    def _close_connection(self, connection: ServerConnection) -> None:
        self._idle.pop(connection.fd, None)
        self._poller.unregister(connection.fd)
        connection.socket.close()

    def _fail(self, request: _OpenRequest, error: RequestFailed | OSError) -> None:
        """Count a failure, or send the request again if the server had already closed its connection.

        Some servers close a connection after each reply without saying so. No other request is ever sent again.
        """
        reply = request.reply
        if isinstance(error, ConnectionResetError) and reply.is_done:
            self._finish(request, stamp_now())
            return
        failure = error if isinstance(error, RequestFailed) else _as_failure(error)
        if reply.status == 200:  # The rest of a broken reply may still come.
            reply.keeps_alive = False
        was_already_closed = (
            request.may_retry
            and failure.cause == CONNECTION_CLOSED
            and not reply.received_bytes
            and time.time_ns() - request.sent < _STALE_SECONDS * 1e9
        )
        if was_already_closed and self._reuses_connections is None:
            self._reuses_connections = False
        self._release_connection(request)
        if was_already_closed:
            self._stats.counts["resent"] += 1
            self._send(request.prompt, request.start if self._arrivals else None, on_new_connection=True)
        else:
            self._accounting.add_failure(failure, time.time_ns())

    def _check_open_requests(self, now: float) -> None:
        """End the requests that have stalled or never stop, and give up if the server no longer answers."""
        stats = self._stats
        if stats.counts["completed"] > self._last_success.completed:
            self._last_success = _LastSuccess(stats.counts["completed"], stats.failures[TIMEOUT], now)
        for request in list(self._open_requests.values()):
            reply = request.reply
            if reply.chunks > request.chunks:
                request.chunks = reply.chunks
                request.quiet_since = now
                if reply.chunks > _ENDLESS_FACTOR * request.prompt.output_len + _ENDLESS_MARGIN:
                    self._fail(request, RequestFailed("endless reply", f"{reply.chunks:,} chunks"))
            elif reply.is_done and now - request.quiet_since > TICK_SECONDS:  # The response stays open after [DONE].
                stats.counts["lingered"] += 1
                self._finish(request, bytes(reply.stamps[-STAMP.size :]) or stamp_now())
            elif now - request.quiet_since > self._spec.timeout:
                self._fail(request, RequestFailed(TIMEOUT, f"no token for {self._spec.timeout:g} s"))
        if self._remaining and self._has_server_stalled(now):
            stats.counts["given_up"] = 1
            self._remaining = 0

    def _has_server_stalled(self, now: float) -> bool:
        """Return whether every user has timed out since the last request completed."""
        last = self._last_success
        enough = min(self._concurrency, _MAX_TIMEOUTS_IN_A_ROW)
        if last.completed:  # One timeout after a success may be chance.
            enough = max(enough, 2)
        timeouts = self._stats.failures[TIMEOUT] - last.timeouts
        return now - last.time > self._spec.timeout and timeouts >= max(enough, 1)

    def _renew_stale_connections(self, now: float) -> None:
        """Replace the idle connections that the server may be about to close, before a request needs them."""
        if not self._remaining:
            return
        stale = [
            idle for idle in self._idle.values() if idle.requests_served and now - idle.idle_since > _STALE_SECONDS
        ]
        for connection in stale:
            self._close_connection(connection)
        with contextlib.suppress(OSError):
            for _ in range(min(len(stale), _MAX_CONNECTING)):
                connection = self._open_connection()
                # The last idle connection is used first, and this one is not ready yet.
                self._idle = {connection.fd: connection} | self._idle


def _as_failure(error: OSError) -> RequestFailed:
    if isinstance(error, ssl.SSLError):
        return RequestFailed("TLS", getattr(error, "verify_message", None) or error.reason)
    if error.errno in (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL):
        return RequestFailed("the client's own limit", error.strerror)
    if isinstance(error, (ConnectionResetError, BrokenPipeError)):
        return RequestFailed(CONNECTION_CLOSED, error.strerror)
    return RequestFailed("no connection", error.strerror)
