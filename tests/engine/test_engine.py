"""The whole engine, on a fake pool whose calls take the time that each test states."""

import logging

import pytest
from fakes import FakePool, fake_ab

from abreast.engine.pool import WorkerFailed
from abreast.worker.protocol import Failure

SEEDS = range(12)


def noise(pool, size=0.01):
    return pool.rng.lognormvariate(0, size)


def time_of(row):
    return row["metrics"]["time"]


@pytest.mark.parametrize(("ratio", "verdict"), [(1, "same"), (1.005, "same"), (1.05, "worse"), (0.9, "better")])
def test_the_verdict_follows_the_ratio(tmp_path, ratio, verdict):
    [row] = fake_ab(FakePool(lambda pool, slot, _: 1e-3 * ratio**slot * noise(pool)), tmp_path)
    assert row["verdict"] == verdict
    assert time_of(row)["ratio"] == pytest.approx(ratio, abs=0.01)


@pytest.mark.parametrize("seconds", [pytest.param(5e-8, marks=pytest.mark.full), 3e-6, 2e-4, 0.03, 2, 60])
def test_calls_of_any_length_are_measured_in_reasonable_time(tmp_path, seconds):
    pool = FakePool(lambda pool, slot, _: seconds * 1.1**slot)
    [row] = fake_ab(pool, tmp_path)
    assert row["verdict"] == "worse"
    assert time_of(row)["mean"] == pytest.approx(seconds * 1.1)
    assert pool.clock < 6 + 60 * seconds + 100 * min(seconds, 0.05)


def test_a_call_of_a_minute_gets_no_needless_warm_up(tmp_path):
    pool = FakePool(lambda *_: 60)
    assert fake_ab(pool, tmp_path)[0]["verdict"] == "same"
    assert pool.total_calls["0", 1] <= 8


def test_a_slow_call_that_compiles_first_is_warmed_up_every_time(tmp_path):
    [row] = fake_ab(FakePool(lambda _, slot, call: 2 + 30 * (call == 0) * slot), tmp_path)
    assert row["verdict"] == "same"
    assert time_of(row)["max"] == 2


def test_sides_alternate(tmp_path):
    pool = FakePool(lambda *_: 1e-3)
    fake_ab(pool, tmp_path)
    assert all(set(pool.timed_slots[start : start + 2]) == {0, 1} for start in range(0, len(pool.timed_slots), 2))
    assert pool.timed_slots[:4] in ([0, 1, 1, 0], [1, 0, 0, 1])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "slowdown", [lambda t: 1 + t / 3, lambda t: 1.6 if t > 0.9 else 1, lambda t: 1 + (t % 0.6 > 0.3)]
)
def test_a_machine_that_slows_down_causes_no_false_alarm(tmp_path, seed, slowdown):
    pool = FakePool(lambda pool, *_: 1e-3 * slowdown(pool.clock) * noise(pool), seed)
    assert {row["verdict"] for row in fake_ab(pool, tmp_path, cases=4)} <= {"same", "inconclusive"}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("period", "factor"), [(20, 3), (20, 21), (30, 10), (7, 2)])
def test_a_slowdown_in_only_some_calls_is_found(tmp_path, seed, period, factor):
    def cost(pool, slot, call):
        return 2e-3 * noise(pool) * (factor if slot and pool.case == "0" and call % period == period - 1 else 1)

    first, *others = fake_ab(FakePool(cost, seed), tmp_path, cases=24)
    assert first["verdict"] == "worse"
    assert time_of(first)["ratio"] - 1 == pytest.approx((factor - 1) / period, rel=0.2)
    assert time_of(first)["median"] == pytest.approx(2e-3, rel=0.01)
    assert {row["verdict"] for row in others} == {"same"}
    assert min(time_of(row)["consecutive_calls"] for row in others) >= 32


def test_faster_calls_that_are_paid_for_by_a_flush_are_no_improvement(tmp_path):
    [row] = fake_ab(FakePool(lambda _, slot, call: 1e-3 * ((10 if call % 25 == 24 else 0.8) if slot else 1)), tmp_path)
    assert row["verdict"] == "worse"


def test_processes_with_two_speeds_get_a_note_and_cause_no_false_alarm(tmp_path):
    rows = []
    for seed in range(40):
        pool = FakePool(lambda pool, slot, _: 1e-2 * (1.4 if pool.process_bias[slot] < 0.5 else 1) * noise(pool), seed)
        rows += fake_ab(pool, tmp_path)
    assert {row["verdict"] for row in rows} <= {"same", "inconclusive"}
    noted = [row for row in rows if "two-modes" in row.get("note_codes", [])]
    assert len(noted) >= 36
    assert time_of(noted[0])["modes"] == pytest.approx([0.01, 0.014], rel=0.02)


@pytest.mark.parametrize("warm_up", [lambda call: 5 if call < 40 else 1, lambda call: 1 + 4 * 0.9**call])
def test_warm_up_ends_when_timings_settle(tmp_path, warm_up):
    [row] = fake_ab(FakePool(lambda pool, slot, call: 1e-3 * (warm_up(call) if slot else 1) * noise(pool)), tmp_path)
    assert row["verdict"] == "same"
    assert time_of(row)["max"] < 1.15e-3


def test_time_goes_to_the_undecided_case(tmp_path):
    def cost(pool, slot, _):
        return 1e-3 * (1 + 0.2 * pool.process_bias[slot] * (pool.case == "0"))

    noisy, quiet = fake_ab(FakePool(cost), tmp_path, cases=2)
    assert noisy["verdict"] == "inconclusive"
    assert quiet["verdict"] == "same"
    assert time_of(quiet)["processes"] == 5
    assert time_of(noisy)["processes"] >= 12


def test_rounds_that_another_process_disturbed_do_not_count(tmp_path):
    def busy(pool):
        return pool.clock % 0.5 > 0.3

    pool = FakePool(lambda pool, slot, _: 1e-3 * 1.05**slot * (1 + 9 * pool.rng.random() * busy(pool)), 0, busy)
    for row in fake_ab(pool, tmp_path, cases=3):
        assert row["verdict"] == "worse"
        assert time_of(row)["max"] == pytest.approx(1.05e-3)


def test_a_machine_that_is_never_quiet_still_gives_a_result_and_says_so(tmp_path):
    [row] = fake_ab(FakePool(lambda pool, slot, _: 1e-3 * 2**slot * noise(pool), 0, lambda _: True), tmp_path)
    assert row["verdict"] == "worse"
    assert "Other processes" in row["notes"][0]


def test_sides_that_do_not_fit_in_memory_together_take_turns(tmp_path):
    rows = fake_ab(FakePool(lambda pool, slot, _: 1e-3 * 1.2**slot * noise(pool), max_open=1), tmp_path, cases=2)
    assert [row["verdict"] for row in rows] == ["worse", "worse"]
    assert all("one at a time" in row["notes"][0] for row in rows)


def test_a_smoke_test_calls_each_case_once(tmp_path):
    pool = FakePool(lambda *_: 1e-3)
    fake_ab(pool, tmp_path, cases=3, smoke=True)
    assert list(pool.total_calls.values()) == [1] * 6


def test_sides_that_take_turns_each_get_the_warm_up_that_they_need(tmp_path):
    [row] = fake_ab(FakePool(lambda _, slot, call: 2 if slot else 1.1 if call else 10, max_open=1), tmp_path)
    assert time_of(row)["ratio"] == pytest.approx(2 / 1.1)


def test_calls_of_minutes_reach_a_verdict_in_a_large_suite(tmp_path):
    rows = fake_ab(FakePool(lambda _, slot, call: 100 * 2**slot), tmp_path, cases=30)
    assert {row["verdict"] for row in rows} == {"worse"}


def test_work_whose_state_grows_is_compared_at_the_same_state(tmp_path):
    [row] = fake_ab(FakePool(lambda _, slot, call: 1e-5 * (call + 1) * 3**slot), tmp_path)
    assert time_of(row)["ratio"] == pytest.approx(3)


def test_a_base_that_fails_later_on_is_a_failure_and_no_new_case(tmp_path):
    def cost(pool, slot, _):
        if slot == 0 and pool.clock > 1:
            raise WorkerFailed(0, Failure("failed", "flaky"))
        return 1e-3

    pool = FakePool(cost)
    assert fake_ab(pool, tmp_path, side=0)[0]["status"] == "failed"


def test_one_long_stall_of_the_machine_does_not_lengthen_every_visit(tmp_path):
    def cost(pool, slot, _):
        return 0.2 if (pool.case, slot, pool.total_calls["0", 1]) == ("0", 1, 10) else 1e-3

    pool = FakePool(cost)
    assert fake_ab(pool, tmp_path, cases=24)[0]["verdict"] == "same"
    assert pool.total_calls["0", 1] < 1000  # diluting it to 1% would take 20,000


def test_the_log_says_why_warm_up_ended_and_why_a_case_went_on_and_stopped(tmp_path, caplog):
    caplog.set_level(logging.INFO, "abreast")
    fake_ab(FakePool(lambda _, slot, call: 1e-3 * 1.1**slot * (5 if call < 20 else 1)), tmp_path)
    assert "because times were then within 5% of the last rounds" in caplog.text
    assert "0 needs another pair after pair 2, because its time is still uncertain (head: 2 of the 5" in caplog.text
    assert "0 stops after pair 5, because it is decided" in caplog.text
    assert "(head: worse, +10.0%, from +10.0% to +10.0%, in 5 pairs)" in caplog.text


def test_the_log_says_why_the_sides_take_turns(tmp_path, caplog):
    caplog.set_level(logging.INFO, "abreast")
    fake_ab(FakePool(lambda *_: 1e-3, max_open=1), tmp_path)
    assert "0 runs one at a time from now on, because a worker ran out of memory." in caplog.messages
