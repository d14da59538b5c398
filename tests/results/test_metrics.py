import pytest
from hypothesis import given
from hypothesis import strategies as st

from abreast.results.metrics import MEMORY_METRICS, METRICS, RATES, Rule, change_words, judged_metrics, spec_of
from abreast.results.row import new_metric

metric_names = st.lists(st.sampled_from([*METRICS, "unknown"]), unique=True)


@pytest.mark.parametrize(
    "unit", ["items/s", "tok / sec", "GB/s", "Samples per Second", "tok/s/GPU", "1/min", "FPS", "kHz"]
)
def test_a_rate_is_better_when_higher(unit):
    assert new_metric("value", unit=unit)["better"] == "higher"


@pytest.mark.parametrize("unit", ["", "unit", "s", "ms/step", "s/s", "bytes/item", "steps", "seconds per token"])
def test_any_other_value_is_better_when_lower(unit):
    assert new_metric("value", unit=unit)["better"] == "lower"


def test_the_table_refers_only_to_its_own_metrics():
    replaced = {spec.stands_in_for for spec in METRICS.values()} - {None}
    assert {*replaced, *MEMORY_METRICS, *(rate.metric for rate in RATES.values())} <= METRICS.keys()


def test_a_new_metric_takes_its_unit_and_direction_from_the_table():
    metric = new_metric("output_throughput", value=1.0)
    assert metric["unit"] == "tok/s"
    assert metric["better"] == "higher"


def test_a_new_metric_drops_figures_that_are_not_finite():
    metric = new_metric("time", mean=1.0, median=None, stdev=float("nan"), max=float("inf"))
    assert metric.keys() & {"mean", "median", "stdev", "max"} == {"mean"}


def test_an_unknown_metric_is_only_reported():
    assert spec_of("unknown").label == "unknown"
    assert judged_metrics(["unknown"]) == []


@given(metric_names)
def test_judged_metrics_are_in_the_order_of_the_table(names):
    judged = judged_metrics(names)
    assert set(judged) <= set(names)
    assert judged == [name for name in METRICS if name in judged]


@given(metric_names)
def test_a_row_with_a_primary_metric_always_has_one_that_is_judged(names):
    has_primary = any(spec_of(name).rule is Rule.PRIMARY for name in names)
    assert any(spec_of(name).rule is Rule.PRIMARY for name in judged_metrics(names)) == has_primary


@pytest.mark.parametrize(("stand_in", "preferred"), [("e2e", "ttft"), ("items_per_s", "time")])
def test_a_stand_in_is_judged_only_without_the_metric_that_it_replaces(stand_in, preferred):
    assert judged_metrics([stand_in]) == [stand_in]
    assert judged_metrics([stand_in, preferred]) == [preferred]


@pytest.mark.parametrize(
    ("name", "better", "words"),
    [
        ("time", "lower", ("slower", "faster")),
        ("output_throughput", "higher", ("slower", "faster")),
        ("peak_memory", "lower", ("more memory", "less memory")),
        ("goodput", "higher", ("lower", "higher")),
        ("unknown", "lower", ("higher", "lower")),
    ],
)
def test_the_words_for_worse_and_for_better(name, better, words):
    assert change_words(name, better) == words
