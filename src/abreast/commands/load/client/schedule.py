"""Decides when each request of a window is sent, and whether it is counted.

The start and the end of a load are not its steady state, so a window has three phases:

    warming    the load ramps up and runs at its full level; nothing is counted
    counting   each request that starts is counted
    closing    the load stays on until the last counted request has ended

A schedule has no clock and no socket. Its times are seconds from the window's first request.
"""

import heapq
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import NamedTuple

from abreast.commands.load.client.prompts import Prompt, Prompts

_QUEUED_SECONDS = 0.01  # A request that is later than this has waited for a free slot, not for the client.

_LATENCIES_WITH_REFUSALS = 4  # If most requests fail, the counting lasts as long as this many successes in a row.

# At a rate, the warming lasts until this many requests have ended for each open one, which takes three latencies.
_ENDED_PER_OPEN = 2
_MAX_WARMING_LATENCIES = 6  # An overloaded server never gets there.

# A queue grows if it gained more requests during the counting than chance explains.
_MIN_GROWTH_SHARE = 0.01  # of the counted requests
_GROWTH_DEVIATIONS = 2  # The number of open requests varies as a Poisson count does.

Arrivals = Callable[[], Iterator[float]]
"""A function that gives the times at which requests are due. It must be possible to pickle it."""


class Pacing(NamedTuple):
    """The load of a window, and when it has counted enough."""

    concurrency: int | None = None
    requests: int | None = None  # to count
    arrivals: Arrivals | None = None  # without them, each user sends as soon as it can
    duration: float | None = None  # of the counting
    min_requests: int = 0  # to count, even if that takes longer than `duration`
    ramp: float = 0.0  # about the seconds that one user's conversation takes
    think_time: float = 0.0  # between a reply and its conversation's next turn
    counts_whole_conversations: bool = False
    min_warming_requests: int = 0  # that must end before the counting begins
    is_replay: bool = False  # of a trace or a burst


class Ticket(NamedTuple):
    """A request that is to be sent now."""

    prompt: Prompt
    is_counted: bool
    issued: float
    due: float | None = None


class _Phase(Enum):
    WARMING = auto()
    COUNTING = auto()
    CLOSING = auto()


class _Turn(NamedTuple):
    """What a user does next. These are kept in a heap, with the earliest first."""

    ready: float
    order: int
    prompt: Prompt | None = None  # None starts a new conversation
    follows_counted: bool = False


def repeating(arrivals: Arrivals, count: int, rate: float) -> Iterator[float]:
    """Yield the first `count` arrivals again and again, stretched so that they have exactly this rate.

    Any `count` arrivals in a row then have the same gaps, and leave a steady server as they found it. Free draws
    would miss the rate by 1 / sqrt(count), which is 4% for 600 requests.
    """
    period = count / rate
    span = next(itertools.islice(arrivals(), count, None))
    for cycle in itertools.count():
        for seconds in itertools.islice(arrivals(), count):
            yield period * (cycle + seconds / (span or 1))


def make_schedule(
    pacing: Pacing, prompts: Prompts, uncounted_prompts: Prompts | None = None, rank: int = 0, processes: int = 1
) -> SendSchedule:
    """Return the share of a window that belongs to one of several processes."""
    if pacing.is_replay:
        return _ReplaySchedule(pacing, prompts, None, rank, processes)
    kind = _RateSchedule if pacing.arrivals else _UserSchedule
    return kind(pacing, prompts, uncounted_prompts, rank, processes)


class SendSchedule(ABC):
    def __init__(
        self, pacing: Pacing, prompts: Prompts, uncounted_prompts: Prompts | None, rank: int, processes: int
    ) -> None:
        # Requests go to the users in turn, so a process with more users has more requests.
        all_users = pacing.concurrency or processes
        self._own_users = range(rank, all_users, processes)
        self._is_own_user = [user in self._own_users for user in range(all_users)]

        def share_of(requests: int) -> int:
            full_rounds, extra = divmod(requests, all_users)
            return full_rounds * len(self._own_users) + len(range(rank, extra, processes))

        self.concurrency = len(self._own_users) if pacing.concurrency else math.inf
        self.is_sending = True
        self.waits_for_others = processes > 1  # The load stays on for their counted requests too.
        self.prompts_used = 0  # every number that `prompts` was given is lower
        self.unsent = 0
        self.counting_began = math.inf

        self._pacing = pacing
        self._prompts = prompts
        self._uncounted_prompts = uncounted_prompts
        self._numbers = self._own_share(itertools.count())
        self._uncounted_numbers = self._own_share(itertools.count())
        self._max_counted = math.inf if pacing.requests is None else share_of(pacing.requests)
        self._min_counted = share_of(pacing.min_requests)
        self._required_ends = share_of(pacing.min_warming_requests)
        self._duration = pacing.duration or math.inf
        self._phase = _Phase.WARMING
        self._turns: list[_Turn] = []
        self._order = itertools.count()
        self._counted = 0
        self._unfinished = 0  # of the counted requests
        self._open = 0
        self._prepare()

    def _own_share[T](self, values: Iterator[T]) -> Iterator[T]:
        return itertools.compress(values, itertools.cycle(self._is_own_user))

    @abstractmethod
    def _prepare(self) -> None: ...

    @abstractmethod
    def take(self, now: float) -> Ticket | float:
        """Return the request to send, or else the seconds until there may be one."""

    @property
    @abstractmethod
    def duration(self) -> float:
        """The seconds that the server needed for the counted requests, at the pace of its steady state."""

    @property
    def weight(self) -> int:
        """How much `duration` weighs among those of several processes. With zero, the longest one holds."""
        return len(self._own_users)

    @property
    def queue_growth(self) -> float:
        """The requests that the queue gained during the counting, if that is more than chance explains."""
        return 0.0

    @property
    def has_finished_counting(self) -> bool:
        return self._phase is _Phase.CLOSING and not self._unfinished

    @property
    def has_more_to_count(self) -> bool:
        return self._phase is not _Phase.CLOSING and self._counted < self._max_counted

    def end(self, ticket: Ticket, now: float, next_turn: Prompt | None, has_succeeded: bool) -> None:
        """Take the end of a request."""
        self._open -= 1
        self._required_ends -= 1
        self._unfinished -= ticket.is_counted
        if next_turn:
            ready = now + self._pacing.think_time
            heapq.heappush(self._turns, _Turn(ready, next(self._order), next_turn, ticket.is_counted))

    def stop_counting(self) -> None:
        self._phase = _Phase.CLOSING

    def give_up(self) -> None:
        self.stop_counting()
        self.is_sending = False

    def _begin_counting(self, now: float) -> None:
        self._phase = _Phase.COUNTING
        self.counting_began = now

    def _is_over(self) -> bool:
        """Return whether no further request is needed, and if so, stop sending."""
        if self.has_finished_counting and not self.waits_for_others:
            self.is_sending = False
        return not self.is_sending

    def _new_conversation(self, is_counted: bool) -> Prompt:
        if self._uncounted_prompts and not is_counted:
            return self._uncounted_prompts(next(self._uncounted_numbers))
        number = next(self._numbers)
        self.prompts_used = number + 1
        return self._prompts(number)

    def _issue(self, prompt: Prompt | None, now: float, due: float | None = None) -> Ticket:
        is_counted = self._phase is _Phase.COUNTING
        self._open += 1
        self._counted += is_counted
        self._unfinished += is_counted
        return Ticket(prompt or self._new_conversation(is_counted), is_counted, now, due)


class _UserSchedule(SendSchedule):
    """A fixed number of users, each of whom sends a request when the last one has ended.

    The users start one after another, over the time of one conversation, so that they do not move in step.
    """

    def _prepare(self) -> None:
        all_users = len(self._is_own_user)
        self._turns += [_Turn(self._pacing.ramp * user / all_users, next(self._order)) for user in self._own_users]
        self._unstarted = len(self._own_users)
        self._ended_in_ramp = 0  # conversations
        self._left_to_warm = len(self._own_users)  # requests, once every user has started
        self._first_ticket: Ticket | None = None
        self._has_first_ended = False
        self._counts_whole_conversations = self._pacing.counts_whole_conversations
        self._user_seconds = 0.0  # that the users spent on counted requests, and on the pause after each
        self._counted_failures = 0
        self._counted_successes = 0
        self._last_latency = 0.0  # of a success
        self._counting_ended = math.inf
        self._success_seconds = 0.0  # that the counted successes took
        self._served_seconds = 0.0  # that any success was open during the counting

    @property
    def duration(self) -> float:
        # Both are Little's law. Unlike the time from the first request to the last reply, it has no idle edges.
        if self._is_mostly_failures and self._served_seconds and self._counting_ended < math.inf:
            # The users are not alike, since some spend all their time on refusals. So only those being served count.
            mean_served = self._served_seconds / (self._counting_ended - self.counting_began)
            return self._success_seconds / mean_served
        return self._user_seconds / len(self._own_users)

    @property
    def weight(self) -> int:
        return self._counted_successes if self._is_mostly_failures else super().weight

    @property
    def _is_mostly_failures(self) -> bool:
        return 2 * self._counted_failures > self._counted

    def take(self, now: float) -> Ticket | float:
        if self._phase is _Phase.WARMING and self._required_ends <= 0 and self._is_warm():
            self._begin_counting(now)
        if self._phase is _Phase.COUNTING and self._has_counted_enough(now):
            self._phase = _Phase.CLOSING
        if self._phase is _Phase.CLOSING:
            self._counting_ended = min(self._counting_ended, now)
        if self._is_over() or not self._turns:
            return math.inf
        if self._turns[0].ready > now:
            return self._turns[0].ready - now
        ticket = self._start_turn(heapq.heappop(self._turns), now)
        self._first_ticket = self._first_ticket or ticket
        return ticket

    def _start_turn(self, turn: _Turn, now: float) -> Ticket:
        self._unstarted -= turn.order < len(self._own_users)
        if turn.follows_counted:
            self._user_seconds += now - turn.ready
        if not self._counts_whole_conversations:
            return self._issue(turn.prompt, now)
        if turn.prompt:  # A later turn is counted if the first one was.
            self._open += 1
            return Ticket(turn.prompt, turn.follows_counted, now)
        ticket = self._issue(None, now)
        if ticket.is_counted:
            self._counted += ticket.prompt.turns - 1
        return ticket

    def _is_warm(self) -> bool:
        if len(self._is_own_user) == 1:  # A single user has no start to get past.
            return True
        # Refused requests end at once, so their number alone does not show that a latency has passed.
        return self._has_first_ended and not self._left_to_warm

    def _has_counted_enough(self, now: float) -> bool:
        seconds = now - self.counting_began
        # A user who is refused at once could use up the whole count before any other user has had a turn.
        lacks_successes = self._is_mostly_failures and self._counted_successes < self._max_counted
        if lacks_successes and self._open and seconds < _LATENCIES_WITH_REFUSALS * self._last_latency:
            return False
        return self._counted >= self._max_counted or (seconds >= self._duration and self._counted >= self._min_counted)

    def end(self, ticket: Ticket, now: float, next_turn: Prompt | None, has_succeeded: bool) -> None:
        super().end(ticket, now, next_turn, has_succeeded)
        if not next_turn:
            heapq.heappush(self._turns, _Turn(now, next(self._order), None, ticket.is_counted))
        self._has_first_ended |= ticket is self._first_ticket
        if has_succeeded:
            self._last_latency = now - ticket.issued
            self._success_seconds += self._last_latency if ticket.is_counted else 0.0
            self._served_seconds += max(0.0, min(now, self._counting_ended) - max(ticket.issued, self.counting_began))
        if ticket.is_counted:
            self._user_seconds += now - ticket.issued + (self._pacing.think_time if next_turn else 0)
            self._unfinished += bool(next_turn and self._counts_whole_conversations)
            self._counted_successes += has_succeeded
            self._counted_failures += not has_succeeded
        if not self._unstarted:
            self._left_to_warm = max(0, self._left_to_warm - 1)
        elif not next_turn:
            self._ended_in_ramp += 1
            if self._ended_in_ramp == len(self._own_users):  # Conversations are much shorter than was expected.
                self._turns = sorted(turn._replace(ready=min(turn.ready, now)) for turn in self._turns)

    def stop_counting(self) -> None:
        super().stop_counting()
        if self._counts_whole_conversations:
            self._counts_whole_conversations = False
            self._unfinished -= sum(bool(turn.prompt and turn.follows_counted) for turn in self._turns)


class _RateSchedule(SendSchedule):
    """Requests arrive whatever the server does. A conversation's next turn takes the first arrival after its pause."""

    def _prepare(self) -> None:
        assert self._pacing.arrivals
        self._arrivals = self._own_share(self._pacing.arrivals())
        self._next_due = next(self._arrivals, math.inf)
        self._peak_open = 0
        self._ended = 0  # in the warming, and then again since the counting began
        self._first_end = math.inf
        self._last_end = 0.0
        # The counted requests were offered over this time.
        self._first_due = 0.0
        self._seconds_offered = 0.0
        # The server's pace is taken from the last end before the counting, over about as many ends as were counted.
        self._pace_from = 0.0
        self._pace_ends = 0
        # The open requests at each arrival of the warming, halfway through it, and at its end.
        self._open_in_warming: list[int] = []
        self._open_halfway = 0
        self._open_at_first = 0

    @property
    def duration(self) -> float:
        seconds_served = (self._last_end - self._pace_from) * self._counted / max(1, self._pace_ends)
        return max(self._seconds_offered, seconds_served)

    @property
    def queue_growth(self) -> float:
        if not self.duration:
            return 0.0
        growth = self._counted * (1 - self._seconds_offered / self.duration)
        # A queue that only just keeps up wanders by the square root of its arrivals.
        has_grown = growth > max(math.sqrt(self._counted), _MIN_GROWTH_SHARE * self._counted)
        # The counting may last only a latency or two, so the second half of the warming is evidence too.
        long_growth = growth + max(0, self._open_at_first - self._open_halfway)
        is_beyond_chance = long_growth > _GROWTH_DEVIATIONS * math.sqrt(2 * self._open_halfway)
        return growth if has_grown and is_beyond_chance else 0.0

    def take(self, now: float) -> Ticket | float:
        if self._phase is _Phase.COUNTING and self._has_counted_enough(now):
            self._phase = _Phase.CLOSING
        if self._is_over() or self._open >= self.concurrency:
            return math.inf
        due = self._next_due
        if due > now:
            return due - now
        if self._phase is _Phase.WARMING and self._required_ends <= 0 and self._is_warm(now):
            self._begin_counting(now)
        self._next_due = next(self._arrivals, math.inf)
        if self._phase is _Phase.WARMING:
            self._open_in_warming.append(self._open)
        elif self._phase is _Phase.COUNTING:
            self._seconds_offered = self._next_due - self._first_due
        elif self._phase is _Phase.CLOSING and self._open >= self._peak_open:
            return 0.0  # The load is kept on, but an overloaded server's queue need not grow any further.
        has_ready_turn = self._turns and self._turns[0].ready <= now
        ticket = self._issue(heapq.heappop(self._turns).prompt if has_ready_turn else None, now, due)
        self._peak_open = max(self._peak_open, self._open)
        return ticket

    def _is_warm(self, now: float) -> bool:
        latency = max(self._pacing.ramp, self._first_end)
        has_settled = self._ended >= _ENDED_PER_OPEN * self._open
        return now >= latency and (has_settled or now >= _MAX_WARMING_LATENCIES * latency)

    def _begin_counting(self, now: float) -> None:
        super()._begin_counting(now)
        self._first_due = self._next_due
        self._pace_from = self._last_end
        self._open_at_first = self._open
        if history := self._open_in_warming:
            self._open_halfway = history[len(history) // 2]
        self._ended = 0

    def _has_counted_enough(self, now: float) -> bool:
        if self._counted >= self._max_counted:
            return True
        if self._counted < self._min_counted:
            return False
        # The tolerance keeps rounding from adding the arrival that lies exactly at the end.
        last_due = self._first_due + self._duration * (1 - 1e-9)
        has_queued = self._pacing.concurrency and now > self._next_due + _QUEUED_SECONDS
        if has_queued and now >= self.counting_began + self._duration:
            while self._next_due < last_due and self._counted + self.unsent < self._max_counted:
                self.unsent += 1
                self._next_due = next(self._arrivals, math.inf)
            return True
        return self._next_due >= last_due

    def end(self, ticket: Ticket, now: float, next_turn: Prompt | None, has_succeeded: bool) -> None:
        super().end(ticket, now, next_turn, has_succeeded)
        self._ended += 1
        self._first_end = min(self._first_end, now)
        if self._phase is not _Phase.CLOSING or self._ended <= self._counted:
            self._last_end = now
            self._pace_ends = self._ended


class _ReplaySchedule(_RateSchedule):
    """A trace or a burst has its own start and end, so all of it is counted, and nothing else is sent."""

    def _prepare(self) -> None:
        super()._prepare()
        self._begin_counting(0.0)
        self._first_due = 0.0

    @property
    def duration(self) -> float:
        return self._last_end

    @property
    def weight(self) -> int:
        return 0

    @property
    def queue_growth(self) -> float:
        return 0.0

    def _is_over(self) -> bool:
        if self._phase is _Phase.CLOSING:
            self.is_sending = False
        return not self.is_sending
