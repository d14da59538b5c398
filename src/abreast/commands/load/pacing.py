"""Works out from the plan how many requests a window counts, and at what pace they are sent."""

import itertools
import math
from functools import partial

from abreast.commands.load.client import slo
from abreast.commands.load.client.schedule import Pacing, repeating
from abreast.commands.load.plan import LoadLevel, LoadPlan
from abreast.commands.load.workload import Workload

_REQUESTS_PER_USER = 10
_REQUESTS_PER_USER_IN_TURNS = 3  # Short windows let the machine's noise hit the servers alike.
_MIN_REQUESTS_IN_TURNS = 10  # so that a window's ramp-up does not outweigh it
_CONFIRMATION_FACTOR = 2  # A capacity is confirmed with this many times the requests.
_MIN_REQUESTS_TO_CONFIRM_RATE = 200  # They show a rate that is 1 / sqrt(200), or 7%, above what the server can take.
_CONVERSATIONS_IN_A_ROW = 2  # At a rate, the counting lasts as long as this many conversations take.


def point_requests(plan: LoadPlan, load: LoadLevel) -> int | None:
    """Return the number of requests to count at a point, or None if something else ends its window."""
    count = plan.request_count(load, _REQUESTS_PER_USER)
    return count and max(count, slo.min_requests(plan.slo))


def confirmation_requests(plan: LoadPlan, load: LoadLevel) -> int | None:
    count = point_requests(plan, load)
    return count and max(_CONFIRMATION_FACTOR * count, _MIN_REQUESTS_TO_CONFIRM_RATE if load.rate else 0)


def turn_requests(plan: LoadPlan, load: LoadLevel) -> int | None:
    """Return the number of requests to count in one window of servers that take turns."""
    count = plan.request_count(load, _REQUESTS_PER_USER_IN_TURNS)
    return count and max(count, 0 if _has_fixed_count(plan) else _MIN_REQUESTS_IN_TURNS)


def _has_fixed_count(plan: LoadPlan) -> bool:
    return bool(plan.requests or plan.requests_per_user)


def make_pacing(
    plan: LoadPlan, workload: Workload, load: LoadLevel, count: int | None, window_number: int, latency: float
) -> Pacing:
    """Return the pacing of a window. `latency` is about the seconds that a request takes on the idle server."""
    arrivals = workload.arrivals(load, window_number)
    count = workload.request_count(count)
    if plan.trace:
        return Pacing(load.concurrency, count, arrivals, plan.duration, is_replay=True)
    if plan.is_burst:
        return Pacing(load.concurrency, load.concurrency, partial(itertools.repeat, 0.0), is_replay=True)

    min_requests = slo.min_requests(plan.slo)
    reaches_last_turn = count is not None and workload.turns > 1 and not (_has_fixed_count(plan) or plan.duration)
    turns = workload.mean_turns
    if count and not reaches_last_turn:  # No user gets further than this.
        turns = min(turns, max(1, count / (load.concurrency or 1)))
    ramp = turns * latency + (turns - 1) * plan.think_time

    concurrency = load.concurrency
    if arrivals and load.rate:
        if count and reaches_last_turn:  # Each turn also waits for an arrival.
            count = max(count, math.ceil(_CONVERSATIONS_IN_A_ROW * (load.rate * ramp + turns)))
        within_duration = plan.duration and max(1, min_requests, round(load.rate * plan.duration))
        if period := min(filter(None, [count, within_duration]), default=0):
            arrivals = partial(repeating, arrivals, int(period), load.rate)
    elif concurrency and count:  # A user without a counted request would only raise the load beyond what was asked.
        concurrency = min(concurrency, count)
    elif concurrency:  # However short the duration, every user gets a counted request.
        min_requests = max(min_requests, concurrency)
    return Pacing(
        concurrency=concurrency,
        requests=count,
        arrivals=arrivals,
        duration=plan.duration,
        min_requests=min_requests,
        ramp=ramp,
        min_warming_requests=plan.warmup_at_load,
        think_time=plan.think_time,
        counts_whole_conversations=reaches_last_turn,
    )
