"""The loop that sends one process's share of a window's requests, and reads their replies."""

import contextlib
import errno
import math
import ssl
import time
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from abreast.commands.load.client.accounting import RequestAccounting
from abreast.commands.load.client.connection import READ, STAMP, ServerConnection, SocketAddress, nanoseconds, stamp_now
from abreast.commands.load.client.prompts import Prompts
from abreast.commands.load.client.reply import CONNECTION_CLOSED, TIMEOUT, ReplyReader, RequestFailed
from abreast.commands.load.client.request_writer import RequestWriter
from abreast.commands.load.client.schedule import Pacing, Ticket, make_schedule
from abreast.commands.load.client.statistics import RequestStatistics
from abreast.commands.load.client.target import ServerTarget
from abreast.worker.system.channels import HAS_TIMESTAMPS, make_poller, set_quick_ack

TICK_SECONDS = 0.25
"""How often the loop reports its progress and looks for timeouts."""

# Sending.
_SENDS_PER_POLL = 16  # More would make reads late during a burst of requests.

# Connections.
_MAX_CONNECTING = 64  # at once, so that the server's backlog does not overflow
_MAX_CONNECT_SECONDS = 30
_STALE_SECONDS = 1.0  # After so long idle, a server may be closing a connection just as it is used.
_LINGER_NS = 1e8  # A delayed acknowledgement cannot explain a longer wait after [DONE].

# Waiting. A poll's timeout is rounded up to a millisecond, so the last part of a wait for an arrival is slept.
_SHORTEST_POLL_SECONDS = 0.002
_LONGEST_POLL_SECONDS = 0.05  # so that a pause of the client cannot hide in a wait
_POLL_MARGIN_SECONDS = 0.0015
_SHORT_SLEEP_SECONDS = 2e-4
_MIN_REQUESTS_TO_BATCH_READS = 16

# Faults.
_MAX_CLOCK_DRIFT_SECONDS = 0.005  # If the wall clock moves further than this from the monotonic one, it was set.
_MAX_HANGS_IN_A_ROW = 16

# A reply is endless if it passes this many times the length asked for, plus the margin, and then goes on for so many
# more seconds or chunks. Some servers do not hold reasoning to the limit, so their replies need room to end.
_OVERRUN_FACTOR = 4
_OVERRUN_MARGIN = 64
_MAX_OVERRUN_SECONDS = 10.0
_MAX_OVERRUN_CHUNKS = 10_000

# The client has been paused if the stalls of its loop add up to this many seconds, and to this share of the time.
_MIN_STALL_SECONDS = 2 * _LONGEST_POLL_SECONDS
_MIN_PAUSE_SECONDS = 0.25
_MIN_PAUSE_SHARE = 0.01


class WindowSpec(NamedTuple):
    """Everything that the client needs to send one window of requests. It is pickled for other processes."""

    target: ServerTarget
    address: SocketAddress
    writer: RequestWriter
    prompts: Prompts
    pacing: Pacing
    timeout: float  # the longest wait for a token
    goodput_limits: Mapping[str, float]
    uncounted_prompts: Prompts | None = None  # if they are not to come from `prompts`
    keeps_records: bool = False
    count_tokens: Callable[[str], int] | None = None  # for a server that does not report its usage
    connections: int = 1  # to open before the clock starts
    reuses_connections: bool | None = None  # whether the server does; None if that is not known
    delays_acks: bool = False  # once a reply's tokens have begun, which saves a packet for each
    hangs_up_at_done: bool = False  # for a server that leaves a response open after [DONE]
    read_interval: float = 0.0  # seconds to sleep between polls, which saves waking for each token


class Tick(NamedTuple):
    """A window's progress so far. Only the counted requests are in it."""

    completed: int = 0
    failed: int = 0
    ttft_sum: float = 0.0
    e2e_sum: float = 0.0
    busy: float = 0.0  # the share of the time since the last tick that the client worked
    seconds: float = 0.0  # since the first request
    counting_seconds: float = 0.0  # since the first counted request
    not_good: int = 0  # failed, or missed a limit of goodput
    has_paused: bool = False
    has_finished_counting: bool = False


StopMode = Literal["finish", "hurry", "abandon", "release"]
"""How to end a window.

finish   Count no further request. Keep the load on until the counted ones have ended, and then let the others end.
hurry    The same, but hang up on the others.
abandon  Hang up on every request at once.
release  Every process has finished counting, so the load need not stay on.
"""

Watcher = Callable[[Tick], StopMode | None]
"""A function that is called at each tick, and returns None to go on."""


class _OpenRequest:
    __slots__ = (
        "chunks",
        "connection",
        "delays_acks",
        "first_chunks",
        "may_retry",
        "overrun_since",
        "quiet_since",
        "reply",
        "sent",
        "start",
        "ticket",
    )

    def __init__(self, ticket: Ticket, connection: ServerConnection, reply: ReplyReader, may_retry: bool) -> None:
        self.ticket = ticket
        self.connection = connection
        self.reply = reply
        self.may_retry = may_retry
        self.chunks = 0  # at the last tick
        self.first_chunks = 0  # in the first read that had any
        self.quiet_since = time.monotonic()
        self.overrun_since = math.inf
        self.start = 0  # when it was due, in nanoseconds on the wall clock
        self.sent = 0
        self.delays_acks = False


class LoadDriver:
    def __init__(self, spec: WindowSpec, rank: int = 0, processes: int = 1) -> None:
        """Prepare the share of the window that belongs to one of several processes."""
        self._spec = spec
        self._schedule = make_schedule(spec.pacing, spec.prompts, spec.uncounted_prompts, rank, processes)
        has_client_queue = bool(spec.pacing.concurrency and spec.pacing.arrivals)
        self._counted, self._uncounted = (
            RequestAccounting(
                spec.goodput_limits,
                spec.count_tokens,
                spec.target.scrub,
                is_counted,
                spec.keeps_records,
                has_client_queue,
            )
            for is_counted in (True, False)
        )
        self._stats = self._counted.stats
        self._first_connections = len(range(rank, spec.connections, processes))
        self._poller, self._poll = make_poller()
        self._open_requests: dict[int, _OpenRequest] = {}  # by file descriptor, as is `_idle`
        self._idle: dict[int, ServerConnection] = {}
        self._reuses_connections = spec.reuses_connections
        self._began = 0.0  # on the monotonic clock
        self._start_time = 0.0  # on the wall clock
        self._seconds_waited = 0.0
        self._seconds_stalled = 0.0
        self._is_in_a_hurry = False
        self._last_success = -math.inf
        self._hangs = 0  # requests that timed out or never ended, since the last success

    def connect(self) -> None:
        """Open connections before the clock starts. Errors are ignored, since a request will meet and count them."""
        remaining = self._first_connections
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
        open_requests, schedule, monotonic = self._open_requests, self._schedule, time.monotonic
        time.sleep(max(0.0, (start or 0) - time.time()))
        self._start_time = time.time()
        self._began = last_tick = now = monotonic()
        waited_at_last_tick = 0.0
        cpu_at_last_tick = time.thread_time()
        while schedule.is_sending or (open_requests and not (self._is_in_a_hurry and schedule.has_finished_counting)):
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
            earlier, now = now, monotonic()
            if now - earlier > _MIN_STALL_SECONDS and (schedule.is_sending or not schedule.has_finished_counting):
                # The time in which the client worked is saturation, which more processes cure, and no pause.
                self._seconds_stalled += max(0.0, now - earlier - (time.thread_time() - cpu_at_last_tick))
            if now > last_tick + TICK_SECONDS:
                busy = 1 - (self._seconds_waited - waited_at_last_tick) / (now - last_tick)
                last_tick = now
                waited_at_last_tick = self._seconds_waited
                cpu_at_last_tick = time.thread_time()
                self._check_open_requests(now)
                self._renew_stale_connections(now)
                stop = watch(self._tick(busy, now - self._began))
                if stop == "abandon":
                    break
                if stop == "release":
                    schedule.waits_for_others = False
                elif stop:
                    schedule.stop_counting()
                    self._is_in_a_hurry |= stop == "hurry"
        return self._final_statistics()

    def _final_statistics(self) -> RequestStatistics:
        stats, schedule, seconds = self._stats, self._schedule, self._elapsed()
        clock_drift = abs(time.time() - self._start_time - seconds)
        self._counted.flush()
        stats.add_uncounted(self._uncounted.stats)
        stats.first_sent = self._start_time
        stats.began = self._start_time + schedule.counting_began
        stats.duration = schedule.duration
        stats.weight = schedule.weight
        stats.queue_growth = schedule.queue_growth
        stats.prompts_used = schedule.prompts_used
        stats.counts["unsent"] = schedule.unsent
        stats.counts["pauses"] = int(self._has_paused(seconds))
        stats.counts["clock_steps"] = int(clock_drift > _MAX_CLOCK_DRIFT_SECONDS)
        stats.busy = 1 - self._seconds_waited / seconds
        stats.reuses_connections = self._reuses_connections
        return stats

    def _elapsed(self) -> float:
        return time.monotonic() - self._began

    def _has_paused(self, seconds: float) -> bool:
        return self._seconds_stalled > max(_MIN_PAUSE_SECONDS, _MIN_PAUSE_SHARE * seconds)

    def close(self) -> None:
        for connection in [*self._idle.values(), *(request.connection for request in self._open_requests.values())]:
            connection.socket.close()

    def _tick(self, busy: float, seconds: float) -> Tick:
        return Tick(
            completed=self._stats.counts["completed"],
            failed=self._stats.failures.total(),
            ttft_sum=self._counted.ttft_sum,
            e2e_sum=self._counted.e2e_sum,
            busy=busy,
            seconds=seconds,
            counting_seconds=max(0.0, seconds - self._schedule.counting_began),
            not_good=self._stats.failures.total() + self._stats.counts["completed"] - self._stats.counts["good"],
            has_paused=self._has_paused(seconds),
            has_finished_counting=self._schedule.has_finished_counting,
        )

    def _send_due_requests(self) -> float:
        """Send some of the requests that are due, and return the seconds until the next one may be."""
        for _ in range(_SENDS_PER_POLL):
            ticket = self._schedule.take(self._elapsed())
            if not isinstance(ticket, Ticket):
                return ticket if self._open_requests or self._schedule.is_sending else 0.0
            self._send(ticket)
        return 0.0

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
            events = self._poll(min(seconds - _POLL_MARGIN_SECONDS, _LONGEST_POLL_SECONDS))
        if seconds:
            self._seconds_waited += time.monotonic() - began
        return events

    def _open_connection(self) -> ServerConnection:
        connection = ServerConnection(self._spec.target, self._spec.address)
        self._poller.register(connection.fd, connection.polled_events)
        return connection

    def _send(self, ticket: Ticket, on_new_connection: bool = False) -> None:
        data = self._spec.writer.request(ticket.prompt)
        due = None if ticket.due is None else int((self._start_time + ticket.due) * 1e9)
        try:
            connection = self._idle.popitem()[1] if self._idle and not on_new_connection else self._open_connection()
        except OSError as error:
            self._add_failure(ticket, _as_failure(error), due or time.time_ns())
            return
        may_retry = connection.requests_served > 0 and not self._reuses_connections
        reply = ReplyReader(self._spec.target.endpoint, bool(self._spec.count_tokens) or ticket.prompt.needs_answer)
        request = _OpenRequest(ticket, connection, reply, may_retry)
        self._open_requests[connection.fd] = request
        request.sent = time.time_ns()
        request.start = due or request.sent
        try:
            connection.send(data)
            set_quick_ack(connection.socket, at_once=True)
            self._update_poller(connection)
        except OSError as error:
            self._fail(request, error)
        if due and ticket.is_counted:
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
        request.first_chunks = request.first_chunks or reply.chunks
        if data == b"" or reply.is_complete or (reply.is_done and self._spec.hangs_up_at_done):
            self._finish(request, stamp)
            return
        if reply.stamps and self._spec.delays_acks and not request.delays_acks:
            request.delays_acks = True
            set_quick_ack(request.connection.socket, at_once=False)
        self._update_poller(request.connection)

    def _finish(self, request: _OpenRequest, stamp: bytes) -> None:
        reply, ticket = request.reply, request.ticket
        reply.finish(stamp)
        end = nanoseconds(stamp)
        accounting = self._counted if ticket.is_counted else self._uncounted
        accounting.add_success(ticket.prompt, reply, request.first_chunks, request.start, request.sent, end)
        accounting.stats.times["read_delay"].add(max(0, time.time_ns() - end) / 1e9)
        accounting.stats.counts["lingered"] += reply.is_done and end - nanoseconds(reply.done_at) > _LINGER_NS
        self._release_connection(request)
        self._last_success = time.monotonic()
        self._hangs = 0
        next_turn = ticket.prompt.next_turn(reply.answer) if ticket.prompt.next_turn else None
        self._schedule.end(ticket, self._last_success - self._began, next_turn, has_succeeded=True)

    def _add_failure(self, ticket: Ticket, failure: RequestFailed, start: int) -> None:
        accounting = self._counted if ticket.is_counted else self._uncounted
        accounting.add_failure(failure, start, time.time_ns())
        self._schedule.end(ticket, self._elapsed(), None, has_succeeded=False)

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
            self._send(request.ticket, on_new_connection=True)
        else:
            self._add_failure(request.ticket, failure, request.start)

    def _check_open_requests(self, now: float) -> None:
        """End the requests that have stalled or never stop."""
        timeout = self._spec.timeout
        for request in list(self._open_requests.values()):
            reply = request.reply
            if reply.chunks > request.chunks:
                request.chunks = reply.chunks
                request.quiet_since = now
                self._check_overrun(request, now)
            elif reply.is_done and now - request.quiet_since > TICK_SECONDS:  # The response stays open after [DONE].
                self._stats.counts["lingered"] += request.ticket.is_counted
                self._finish(request, bytes(reply.stamps[-STAMP.size :]) or stamp_now())
            elif now - request.quiet_since > timeout:
                self._hang_up(request, RequestFailed(TIMEOUT, f"no token for {timeout:g} s"), now - timeout)

    def _check_overrun(self, request: _OpenRequest, now: float) -> None:
        asked = request.ticket.prompt.output_len
        overrun = request.chunks - (_OVERRUN_FACTOR * asked + _OVERRUN_MARGIN)
        if overrun <= 0:
            return
        request.overrun_since = min(request.overrun_since, now)
        patience = min(self._spec.timeout, _MAX_OVERRUN_SECONDS)
        if overrun > _MAX_OVERRUN_CHUNKS or now - request.overrun_since > patience:
            detail = f"the server ignores the limit of {asked:,} tokens, and had sent {request.chunks:,} chunks"
            self._hang_up(request, RequestFailed("endless reply", detail), now - patience)

    def _hang_up(self, request: _OpenRequest, failure: RequestFailed, hung_since: float) -> None:
        """Fail a request that hangs, and give up if one of every user's has hung since the last success."""
        self._fail(request, failure)
        self._hangs += 1
        enough = min(self._schedule.concurrency, _MAX_HANGS_IN_A_ROW)
        if self._last_success > -math.inf:  # One hang after a success may be chance.
            enough = max(enough, 2)
        if self._hangs >= enough and self._last_success < hung_since and self._schedule.has_more_to_count:
            self._stats.counts["given_up"] = 1
            self._schedule.give_up()

    def _renew_stale_connections(self, now: float) -> None:
        """Replace the idle connections that the server may be about to close, before a request needs them."""
        if not self._schedule.is_sending:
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
