"""The loop that sends one process's share of a point's requests, and reads their replies."""

import contextlib
import errno
import itertools
import math
import ssl
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from abreast.commands.load.client.accounting import Ledger
from abreast.commands.load.client.connection import READ, Address, Connection, nanoseconds, stamp_now
from abreast.commands.load.client.endpoint import Endpoint, Writer
from abreast.commands.load.client.prompts import Prompt, Prompts
from abreast.commands.load.client.reply import Broken, Reply
from abreast.commands.load.client.statistics import RequestStatistics
from abreast.worker.system.channels import HAS_STAMPS, acknowledge, make_poller

TICK = 0.25
_LAUNCHES = 16  # between two looks at the sockets, so that a wave of requests makes no read late
_CONNECTS = 64  # under way at once, before the clock starts
_STALE = 1.0  # seconds idle, after which a server may be closing a connection just as it is used
_LINGER = 1e8  # nanoseconds, which is more than a delayed acknowledgement explains
_LATE = 0.01  # seconds, past which a request has waited for a place


class LoadOrder(NamedTuple):
    target: Endpoint
    address: Address
    writer: Writer
    prompts: Prompts
    concurrency: int | None
    arrivals: Callable[[], Iterator[float]] | None  # seconds from the start
    requests: int | None
    duration: float | None
    timeout: float  # without a token
    limits: Mapping[str, float]
    count_tokens: Callable[[str], int] | None = None  # where the server does not
    connections: int = 1  # to open beforehand
    reuses: bool | None = None
    acknowledges_late: bool = False  # once tokens flow
    lingers: bool = False  # the server leaves a response open after [DONE], so its end is not waited for
    nap: float = 0.0  # between looks, which saves waking for each token


class Tick(NamedTuple):
    completed: int
    failed: int
    ttft: float  # summed, as is `e2e`
    e2e: float
    busy: float  # since the last tick
    seconds: float = 0.0  # since the start


Watcher = Callable[[Tick], str | None]
"""Answers "stop" to let the open requests finish, "abandon" to drop them, or None."""


class Flight:
    __slots__ = ("chunks", "connection", "is_flowing", "may_retry", "prompt", "quiet_since", "reply", "sent", "start")

    def __init__(self, prompt: Prompt, connection: Connection, reply: Reply, may_retry: bool) -> None:
        self.prompt, self.connection, self.reply, self.may_retry = prompt, connection, reply, may_retry
        self.chunks, self.quiet_since = 0, time.monotonic()
        self.start = self.sent = 0
        self.is_flowing = False


class Driver:
    def __init__(self, order: LoadOrder, share: int = 0, shares: int = 1) -> None:
        def own(total: int | None) -> float:
            return math.inf if total is None else len(range(share, total, shares))

        self._order, self._ledger = order, Ledger(order.limits, order.count_tokens, order.target.scrub)
        self._concurrency, self._connections = own(order.concurrency), own(order.connections)
        # Requests are dealt out to the users, so a process with more of those has more requests.
        users = order.concurrency or shares
        is_ours = [user % shares == share for user in range(users)]
        self._left = (
            math.inf if order.requests is None else order.requests // users * own(users) + own(order.requests % users)
        )
        self._numbers = itertools.compress(itertools.count(), itertools.cycle(is_ours))
        self._arrivals = itertools.compress(order.arrivals(), itertools.cycle(is_ours)) if order.arrivals else None
        self._poller, self._poll = make_poller()
        self._flights: dict[int, Flight] = {}
        self._idle: dict[int, Connection] = {}
        self._follow_ups: deque[Prompt] = deque()
        self._reuses = order.reuses
        self._waited = self._due = self._origin = 0.0
        self._last_success = (0, 0, -math.inf)  # the requests that had completed and timed out by then, and its time

    def connect(self) -> None:
        """Before the clock starts. What goes wrong here will go wrong again, and be counted, with a request."""
        left, end = int(min(self._connections, self._left)), time.monotonic() + min(self._order.timeout, 30)
        opening: set[Connection] = set()
        with contextlib.suppress(OSError):
            while (left or opening) and time.monotonic() < end:
                for _ in range(min(left, _CONNECTS - len(opening))):
                    opening.add(connection := self._open())
                    self._idle[connection.fd] = connection
                    left -= 1
                for fd, events in self._poll(TICK):
                    self._attend(fd, events)
                opening = {one for one in opening if not one.is_ready and one.fd in self._idle}

    def run(self, watch: Watcher, start: float | None = None) -> RequestStatistics:
        """`start` is a time on the wall clock that several processes share."""
        tally, flights, attend, monotonic = self._ledger.tally, self._flights, self._attend, time.monotonic
        time.sleep(max(0.0, (start or 0) - time.time()))
        self._origin = tally.began = start or time.time()
        began = last_tick = monotonic()
        offset, waited_before = time.time() - began, 0.0
        self._advance()
        while self._left or flights:
            for fd, events in self._wait(self._launch_some()):
                flight = flights.get(fd)
                if events != READ or flight is None:
                    attend(fd, events)
                    continue
                try:
                    data, stamp = flight.connection.receive()
                    if not (data and flight.reply.feed(data, stamp)):
                        self._after_read(flight, data, stamp)
                except (Broken, OSError) as fault:
                    self._fail(flight, fault)
            if (now := monotonic()) > last_tick + TICK:
                busy = 1 - (self._waited - waited_before) / (now - last_tick)
                last_tick, waited_before = now, self._waited
                self._expire(now)
                self._renew(now)
                counts = (tally.counts["completed"], tally.failures.total())
                if answer := watch(
                    Tick(*counts, self._ledger.sums["ttft"], self._ledger.sums["e2e"], busy, now - began)
                ):
                    self._left = 0
                    if answer == "abandon":
                        break
        self._ledger.flush()
        tally.counts["clock_steps"] += abs(time.time() - monotonic() - offset) > 0.005
        tally.busy, tally.reuses = 1 - self._waited / (monotonic() - began), self._reuses
        return tally

    def close(self) -> None:
        for connection in [*self._idle.values(), *(flight.connection for flight in self._flights.values())]:
            connection.socket.close()

    def _advance(self) -> None:
        if self._arrivals:
            self._due = next(self._arrivals, math.inf)
            if self._due >= (self._order.duration or math.inf):
                self._left = 0

    def _launch_some(self) -> float:
        """Returns the seconds until the next is due."""
        for _ in range(_LAUNCHES):
            if not self._left or len(self._flights) >= self._concurrency:
                return TICK if self._flights else 0.0
            elapsed = time.time() - self._origin
            if self._arrivals and elapsed < self._due:
                return self._due - elapsed
            if elapsed >= (self._order.duration or math.inf) and self._close_queue(elapsed):
                continue
            self._left -= 1
            prompt = self._follow_ups.popleft() if self._follow_ups else self._draw()
            self._launch(prompt, int((self._origin + self._due) * 1e9) if self._arrivals else None)
            self._advance()
        return 0.0

    def _close_queue(self, elapsed: float) -> bool:
        """The time is up, for all but a request that is late through the client's own fault."""
        if self._arrivals and not (self._order.concurrency and elapsed > self._due + _LATE):
            return False
        while self._arrivals and self._left:
            self._ledger.tally.counts["unsent"] += 1
            self._left -= 1
            self._advance()
        self._left = 0
        return True

    def _draw(self) -> Prompt:
        number = next(self._numbers)
        self._ledger.tally.drawn = number + 1
        return self._order.prompts(number)

    def _wait(self, seconds: float) -> list[tuple[int, int]]:
        """A poll's timeout is rounded up to a millisecond, so the last of a wait for an arrival is slept."""
        began = time.monotonic()
        if seconds < 0.002 or (HAS_STAMPS and self._order.nap and len(self._flights) >= 16):
            events = self._poll(0) if seconds < 0.002 else []
            if seconds and not events:
                time.sleep(min(seconds, self._order.nap or 2e-4))
                events = self._poll(0)
        else:
            events = self._poll(min(seconds - 0.0015, TICK))
        self._waited += time.monotonic() - began if seconds else 0.0
        return events

    def _open(self) -> Connection:
        connection = Connection(self._order.target, self._order.address)
        self._poller.register(connection.fd, connection.watched)
        return connection

    def _launch(self, prompt: Prompt, due: int | None, fresh: bool = False) -> None:
        request = self._order.writer.request(prompt)
        try:
            connection = self._idle.popitem()[1] if self._idle and not fresh else self._open()
        except OSError as error:
            return self._ledger.fail(_as_broken(error), time.time_ns())
        is_doubtful = connection.served and not self._reuses
        flight = self._flights[connection.fd] = Flight(
            prompt, connection, Reply(bool(self._order.count_tokens)), bool(is_doubtful)
        )
        flight.sent = time.time_ns()
        flight.start = due or flight.sent
        try:
            connection.send(request)
            acknowledge(connection.socket, at_once=True)
            self._watch(connection)
        except OSError as error:
            self._fail(flight, error)
        if due:
            self._ledger.tally.times["send_delay"].add(max(0, flight.sent - due) / 1e9)
        return None

    def _watch(self, connection: Connection) -> None:
        if connection.wants != connection.watched:
            connection.watched = connection.wants
            self._poller.modify(connection.fd, connection.watched)

    def _attend(self, fd: int, events: int) -> None:
        """All but the plain case of a reply's next bytes."""
        flight = self._flights.get(fd)
        if (connection := flight.connection if flight else self._idle.get(fd)) is None:
            return
        try:
            if events != READ and not (events & READ and connection.is_ready):
                connection.on_writable()
            data, stamp = connection.receive()
            if flight:
                if data:
                    flight.reply.feed(data, stamp)
                self._after_read(flight, data, stamp)
            elif data is not None:  # the server has closed it, or speaks out of turn
                self._drop(connection)
            else:
                self._watch(connection)
        except (Broken, OSError) as fault:
            self._fail(flight, fault) if flight else self._drop(connection)

    def _after_read(self, flight: Flight, data: bytes | None, stamp: bytes) -> None:
        connection, reply = flight.connection, flight.reply
        if data != b"" and not reply.is_complete and not (reply.is_done and self._order.lingers):
            if reply.stamps and self._order.acknowledges_late and not flight.is_flowing:
                flight.is_flowing = True
                acknowledge(connection.socket, at_once=False)
            return self._watch(connection)
        reply.finish(stamp)
        end = nanoseconds(stamp)
        self._ledger.succeed(flight.prompt, reply, flight.start, flight.sent, end)
        self._ledger.tally.times["read_delay"].add(max(0, time.time_ns() - end) / 1e9)
        self._ledger.tally.counts["lingered"] += reply.is_done and end - nanoseconds(reply.done_at) > _LINGER
        self._follow_ups.extend(filter(None, [flight.prompt.follow]))
        return self._release(flight)

    def _release(self, flight: Flight) -> None:
        connection, reply = flight.connection, flight.reply
        del self._flights[connection.fd]
        if connection.served and reply.status and self._reuses is None:
            self._reuses = True
        connection.served += 1
        if reply.is_complete and reply.keeps_alive and self._reuses is not False and connection.wants == READ:
            connection.idle_since = time.monotonic()
            self._idle[connection.fd] = connection
        else:
            self._drop(connection)

    def _drop(self, connection: Connection) -> None:
        self._idle.pop(connection.fd, None)
        self._poller.unregister(connection.fd)
        connection.socket.close()

    def _fail(self, flight: Flight, fault: Broken | OSError) -> None:
        """Some servers close a connection after a reply without saying so. Nothing else is ever sent again."""
        reply, broken = flight.reply, fault if isinstance(fault, Broken) else _as_broken(fault)
        if isinstance(fault, ConnectionResetError) and reply.is_done:
            return self._after_read(flight, b"", stamp_now())
        reply.keeps_alive &= reply.status != 200
        is_stale = flight.may_retry and not reply.received and broken.cause == "connection closed"
        is_stale &= time.time_ns() - flight.sent < _STALE * 1e9
        if is_stale and self._reuses is None:
            self._reuses = False
        self._release(flight)
        if is_stale:
            self._ledger.tally.counts["resent"] += 1
            return self._launch(flight.prompt, flight.start if self._arrivals else None, fresh=True)
        return self._ledger.fail(broken, time.time_ns())

    def _expire(self, now: float) -> None:
        tally = self._ledger.tally
        if tally.counts["completed"] > self._last_success[0]:
            self._last_success = (tally.counts["completed"], tally.failures["timeout"], now)
        for flight in list(self._flights.values()):
            reply = flight.reply
            if reply.chunks > flight.chunks:
                flight.chunks, flight.quiet_since = reply.chunks, now
                if reply.chunks > 4 * flight.prompt.output_len + 10_000:
                    self._fail(flight, Broken("endless reply", f"{reply.chunks:,} chunks"))
            elif reply.is_done and now - flight.quiet_since > TICK:  # it has said all, but leaves the response open
                tally.counts["lingered"] += 1
                self._after_read(flight, b"", bytes(reply.stamps[-16:]) or stamp_now())
            elif now - flight.quiet_since > self._order.timeout:
                self._fail(flight, Broken("timeout", f"no token for {self._order.timeout:g} s"))
        # It gives up once every user has timed out and nothing has completed meanwhile. One timeout may be chance.
        completed, timeouts, since = self._last_success
        if self._left and now - since > self._order.timeout:
            enough = max(min(self._concurrency, 16), 2 if completed else 1)
            if tally.failures["timeout"] - timeouts >= enough:
                tally.counts["given_up"], self._left = 1, 0

    def _renew(self, now: float) -> None:
        """Replaces the connections that a server's keep-alive may be about to end, before a request needs them."""
        stale = (
            [one for one in self._idle.values() if one.served and now - one.idle_since > _STALE] if self._left else []
        )
        for connection in stale:
            self._drop(connection)
        with contextlib.suppress(OSError):
            for _ in stale[:_CONNECTS]:
                connection = self._open()
                self._idle = {connection.fd: connection} | self._idle  # the last is used first


def _as_broken(error: OSError) -> Broken:
    if isinstance(error, ssl.SSLError):
        return Broken("TLS", getattr(error, "verify_message", None) or error.reason)
    if error.errno in (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL):
        return Broken("the client's own limit", error.strerror)
    is_closed = isinstance(error, (ConnectionResetError, BrokenPipeError))
    return Broken("connection closed" if is_closed else "no connection", error.strerror)
