import math

import error_rates
import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from abreast.results import statistics
from abreast.results.statistics import VerdictCriteria, judge, needs_more_pairs

series = st.lists(st.integers(-3000, 3000).map(lambda n: n / 8192), min_size=2, max_size=60)
QUESTION = VerdictCriteria(-0.02, 0.02, 0.01)


@pytest.mark.parametrize("machine", error_rates.MACHINES.values(), ids=list(error_rates.MACHINES))
def test_error_rates_under_the_stopping_rule(machine):
    unchanged = error_rates.simulate(machine, 1, cases=5, runs=300)
    assert unchanged["alarm"] <= 0.017
    assert unchanged["covered"] >= 0.93
    assert error_rates.simulate(machine, 1.03, cases=5, runs=200)["covered"] >= 0.93


@pytest.mark.full
def test_a_large_suite_has_no_more_false_alarms():
    assert error_rates.simulate(error_rates.MACHINES["two speeds"], 1, cases=500, runs=20)["alarm"] <= 0.05


@pytest.mark.parametrize("cases", [1, 24, 500, 100_000])
def test_the_risk_of_all_looks_adds_up_to_the_stated_one(cases):
    risk = statistics.FALSE_ALARM_RATE / cases
    spent = sum(2 * statistics.risk_per_tail(pairs, risk) for pairs in range(statistics.fewest_pairs(risk), 1000))
    assert 0.999 * risk < spent <= risk


def test_five_percent_is_caught_through_process_bias():
    assert error_rates.simulate(error_rates.MACHINES["process bias"], 1.05, cases=24, runs=20)["worse"] >= 0.98


@given(series)
def test_swapping_the_sides_mirrors_the_estimate(differences):
    estimate, mirrored = judge(differences, QUESTION), judge([-d for d in differences], QUESTION)
    assert (mirrored.center, mirrored.low) == pytest.approx((-estimate.center, -estimate.high))
    assert mirrored.verdict == {"worse": "better", "better": "worse"}.get(estimate.verdict, estimate.verdict)


@given(series, st.floats(-1, 1))
def test_a_verdict_agrees_with_its_interval(differences, shift):
    estimate = judge([d / 20 + shift for d in differences], QUESTION)
    assert estimate.low <= estimate.center <= estimate.high
    assert {
        "worse": estimate.low > 0 and estimate.center > 0.02,
        "better": estimate.high < 0 and estimate.center < -0.02,
        "same": estimate.low >= -0.02 and estimate.high <= 0.02,
        "inconclusive": True,
    }[estimate.verdict]


@given(series, st.randoms())
def test_order_does_not_matter(differences, random):
    assert judge(random.sample(differences, len(differences)), QUESTION) == judge(differences, QUESTION)


@given(series)
def test_every_case_stops(differences):
    long = (differences * 60)[:60]
    assert not needs_more_pairs(judge(long, QUESTION), 60, QUESTION)


def test_the_interval_is_yuens():
    values = np.random.default_rng(0).standard_t(3, 22)
    middle, low, high = statistics.interval(values.tolist())
    expected = scipy.stats.ttest_ind(values, np.zeros(22), equal_var=False, trim=0.15).confidence_interval(0.984)
    assert middle == pytest.approx(scipy.stats.trim_mean(values, 0.15))
    assert (low, high) == pytest.approx(expected)


def test_a_few_pairs_that_are_all_alike_prove_nothing_in_a_large_suite():
    assert judge([0.3] * 6, VerdictCriteria.for_ratios(0.02, 0.01)).verdict == "worse"
    assert judge([0.3] * 6, VerdictCriteria.for_ratios(0.02, 0.01 / 500)).verdict == "inconclusive"


def test_one_pair_has_no_bounds():
    assert judge([0.5], QUESTION) == (0.5, -math.inf, math.inf, "inconclusive")
