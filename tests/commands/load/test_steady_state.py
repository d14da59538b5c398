"""Schedules against simulated servers whose steady state is known, and the comparison of tails."""

import heapq
import itertools
import math
import random
from functools import partial

import numpy as np
import pytest
from pytest import approx

from abreast.commands.load.client import slo
from abreast.commands.load.client.prompts import Prompt
from abreast.commands.load.client.schedule import Pacing, Ticket, make_schedule, repeating
from abreast.commands.load.client.statistics import Distribution, Sketch
from abreast.commands.load.comparison import STREAMED_METRICS, ServerComparison
from abreast.commands.load.plan import LoadLevel
from abreast.commands.load.points import has_too_few_requests
from abreast.commands.load.rows import _is_client_bound
from abreast.commands.load.tails import estimate_tail
from abreast.results.row import new_metric, new_row
from abreast.results.statistics import VerdictCriteria


def conversations(turns):
    def prompt(turn):
        next_turn = (lambda _: prompt(turn + 1)) if turn < turns else None
        return Prompt(b"", 1, 1, turn=turn, turns=turns, next_turn=next_turn)

    return lambda _: prompt(1)


def simulate(pacing, server, turns=1):
    """Run a window on a virtual clock. `server` gives a request's end from its start, or None to refuse it.

    Return the schedule, and the ticket and the latency of each counted request that succeeded.
    """
    schedule = make_schedule(pacing, conversations(turns))
    now, order, open_requests, counted = 0.0, itertools.count(), [], []
    while schedule.is_sending or open_requests:
        ticket = schedule.take(now)
        if isinstance(ticket, Ticket):
            end = server(now)
            heapq.heappush(open_requests, (end or now + 1e-3, next(order), ticket, end is not None))
        elif open_requests and open_requests[0][0] <= now + ticket:
            now, _, ticket, has_succeeded = heapq.heappop(open_requests)
            next_turn = ticket.prompt.next_turn
            schedule.end(ticket, now, next_turn("") if next_turn and has_succeeded else None, has_succeeded)
            if ticket.is_counted and has_succeeded:
                counted.append((ticket, now - (ticket.due or ticket.issued)))
        else:
            now += ticket + 1e-12
    return schedule, counted


def slots(count, seconds, refuses=False):
    free_at = [0.0] * count

    def serve(now):
        if refuses and free_at[0] > now:
            return None
        end = max(now, free_at[0]) + seconds()
        heapq.heapreplace(free_at, end)
        return end

    return serve


def poisson(rate, count, seed):
    def arrivals():
        draw = random.Random(seed)
        return itertools.accumulate((draw.expovariate(rate) for _ in itertools.count()), initial=0.0)

    return partial(repeating, arrivals, count, rate)


@pytest.mark.parametrize("per_user", [1, 3, 10])
@pytest.mark.parametrize(
    ("server", "truth"),
    [
        (lambda: slots(99, lambda: 1), 32),
        (lambda: slots(99, partial(next, itertools.cycle([5] + [1] * 31))), 32 / (36 / 32)),
        (lambda: slots(4, lambda: 1), 4),
        (lambda: slots(5, lambda: 1), 5),
    ],
)
def test_throughput_does_not_depend_on_the_length_of_a_window(server, truth, per_user):
    schedule, counted = simulate(Pacing(32, 32 * per_user, ramp=1), server())
    assert len(counted) == 32 * per_user
    assert len(counted) / schedule.duration == approx(truth, rel=0.02)


@pytest.mark.parametrize("ramp", [0, 1.6, 500])
def test_the_first_wave_is_not_counted_however_wrong_the_ramp_is(ramp):
    prefill = slots(1, lambda: 0.02)
    schedule, counted = simulate(Pacing(48, 480, ramp=ramp), lambda now: prefill(now) + 1.55)
    assert max(latency for _, latency in counted) == approx(1.57, abs=0.03)
    assert schedule.counting_began < 60


def test_the_load_stays_on_until_the_last_counted_request_ends():
    starts = []
    _, counted = simulate(Pacing(8, 16, ramp=1), lambda now: starts.append(now) or now + 1)
    last_end = max(ticket.issued + latency for ticket, latency in counted)
    assert sum(start < last_end <= start + 1 + 1e-6 for start in starts) == 8


@pytest.mark.parametrize("users", [9, 32, 64])
def test_users_who_are_refused_do_not_change_the_throughput(users):
    schedule, counted = simulate(Pacing(users, 3 * users, ramp=0.1), slots(7, lambda: 0.1, refuses=True))
    assert len(counted) / schedule.duration == approx(70, rel=0.02)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("rate", "grows"), [(32, False), (52, True)])
def test_an_overload_shows_in_a_window_of_few_latencies(rate, grows, seed):
    schedule, _ = simulate(Pacing(requests=156, arrivals=poisson(rate, 156, seed), ramp=2), slots(80, lambda: 2))
    assert bool(schedule.queue_growth) == grows


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("rate", [10, 18, 22, 60, 1000])
def test_a_rate_is_met_or_its_queue_grows(rate, seed):
    draw = random.Random(seed)
    pacing = Pacing(requests=600, arrivals=poisson(rate, 600, seed), ramp=0.2)
    schedule, counted = simulate(pacing, slots(4, lambda: draw.uniform(0.16, 0.24)))
    # Just past its limit, a server is still idle now and then until its queue has built up.
    assert len(counted) / schedule.duration == approx(min(rate, 20), rel=0.03 if rate == 22 else 0.02)
    assert bool(schedule.queue_growth) == (rate > 20)


def test_a_queue_in_the_client_grows_too():
    pacing = Pacing(4, None, poisson(30, 300, 0), duration=10, ramp=0.2)
    schedule, counted = simulate(pacing, lambda now: now + 0.2)
    assert len(counted) + schedule.unsent == 300
    assert len(counted) / schedule.duration == approx(20, rel=0.03)
    assert schedule.queue_growth


def test_long_replies_at_a_rate_are_no_growing_queue():
    draw = random.Random(0)
    pacing = Pacing(requests=300, arrivals=poisson(10, 300, 0), ramp=0.1)
    schedule, _ = simulate(pacing, lambda now: now + draw.uniform(18, 22))
    assert not schedule.queue_growth


def test_a_duration_goes_on_until_the_slo_has_enough_requests():
    _, counted = simulate(Pacing(2, duration=3, min_requests=100, ramp=1), lambda now: now + 1)
    assert len(counted) == 100


@pytest.mark.parametrize("users", [1, 4, 32])
def test_every_turn_of_a_conversation_counts_alike_and_thinking_takes_time(users):
    pacing = Pacing(users, 3 * users, ramp=58, think_time=2, counts_whole_conversations=True)
    schedule, counted = simulate(pacing, lambda now: now + 1, turns=20)
    turns = [ticket.prompt.turn for ticket, _ in counted]
    assert sorted(turns) == sorted([*range(1, 21)] * math.ceil(3 * users / 20))
    assert len(counted) / schedule.duration == approx(users * 20 / 58)


def compare(first, second, requests):
    """Return the second server's judged row. Each server is a function that gives one TTFT."""
    comparison = ServerComparison(2, 0.02, 1, 24)
    pooled = [Distribution(), Distribution()]

    def row_of(ttft):
        metrics = {name: new_metric(name, value=1) for name in STREAMED_METRICS}
        return new_row(
            "", metrics | {"ttft": ttft.metric("ttft"), "completed": new_metric("completed", value=len(ttft))}
        )

    while not comparison.rounds or comparison.needs_more:
        windows = [Distribution(), Distribution()]
        for window, total, server in zip(windows, pooled, (first, second), strict=True):
            window.extend(np.array([server() for _ in range(requests)]))
            total.merge(window)
        comparison.add([row_of(window) for window in windows], [{"ttft": window} for window in windows])
    comparison.judge(rows := [row_of(total) for total in pooled])
    return rows[1]


@pytest.mark.parametrize("requests", [10, 96])
def test_a_longer_tail_is_worse_though_the_means_are_equal(requests):
    def even():
        return 0.16

    uneven = partial(next, itertools.cycle([0.8] + [(0.16 * 32 - 0.8) / 31] * 31))
    row = compare(even, uneven, requests)
    assert row["verdict"] == "worse"
    assert row["metrics"]["ttft_p99"]["ratio"] == approx(5)
    assert compare(uneven, even, requests)["metrics"]["ttft_p99"]["verdict"] == "better"


def test_equal_tails_are_the_same_and_a_few_milliseconds_do_not_matter():
    draw = random.Random(0)
    assert compare(*[partial(draw.gauss, 0.2, 0.002)] * 2, 96)["verdict"] == "same"
    assert compare(lambda: 0.002, lambda: 0.004, 96)["metrics"]["ttft_p99"]["verdict"] == "same"


@pytest.mark.parametrize("factor", [1, 1.2, 2])
def test_no_verdict_stands_beside_an_interval_that_holds_one(factor):
    draw = random.Random(1)

    def server(scale):
        return lambda: scale * draw.lognormvariate(-2, 0.1) + 5 * (draw.random() < 0.01)

    for _ in range(3):
        for metric in compare(server(1), server(factor), 10)["metrics"].values():
            if metric["verdict"] in ("worse", "better"):
                assert factor > 1
                assert metric["interval"][0] > 1


def test_one_stalled_window_widens_a_tails_interval_down_to_no_change():
    even = [Sketch(np.linspace(0.1, 0.2, 100), 100)] * 6
    stalled = [Sketch(np.linspace(5, 6, 100), 100), *even[1:]]
    estimate = estimate_tail(even, stalled, VerdictCriteria.for_ratios(0.1, 0.002), 0.005)
    assert math.exp(estimate.center) == approx(5.94 / 0.199, rel=0.01)
    assert estimate.low == approx(0)
    assert estimate.verdict == "inconclusive"


@pytest.mark.parametrize(("achieved", "is_too_few"), [(20, True), (39.9, False)])
def test_few_counted_requests_can_have_met_the_whole_concurrency(achieved, is_too_few):
    figures = {"completed": 20, "achieved_concurrency": achieved}
    metrics = {name: new_metric(name, value=value) for name, value in figures.items()}
    assert has_too_few_requests(new_row("", metrics, params={"concurrency": 40})) == is_too_few


@pytest.mark.parametrize(("delay", "ttft", "is_bound"), [(0.008, 0.06, False), (0.03, 3.6, False), (2, 2.1, True)])
def test_the_client_is_blamed_only_for_a_large_share_of_the_latency(delay, ttft, is_bound):
    figures = {"send_delay": delay, "read_delay": 0, "ttft": ttft, "e2e": ttft + 0.15}
    row = new_row("", {name: new_metric(name, p90=value) for name, value in figures.items()})
    assert _is_client_bound(row, LoadLevel(rate=5)) == is_bound


@pytest.mark.parametrize(
    ("limits", "goodput", "allowed"),
    [
        ("ttft.p99<1s", {"ttft": 1}, 11),
        ("ttft.p99<1s,e2e.p90<2s", {"ttft": 1, "e2e": 2}, 112),
        ("ttft.mean<1s", {"ttft": 1}, math.inf),
        ("ttft.p99<1s", {"ttft": 0.5}, math.inf),
        ("itl.p99<1s", {}, math.inf),
    ],
)
def test_a_probe_ends_early_only_when_it_has_surely_missed(limits, goodput, allowed):
    assert slo.most_not_good(slo.parse_limits([limits]), goodput, 1000) == allowed
