import pytest
from hypothesis import given
from hypothesis import strategies as st

from abreast.results.row import new_metric, new_row
from abreast.results.verdicts import choose_winner, row_verdict

verdicts_by_metric = st.dictionaries(
    st.sampled_from(["time", "ttft", "tpot", "output_throughput", "peak_memory", "device_memory"]),
    st.sampled_from(["worse", "better", "same", "inconclusive", None]),
)


def verdict_of(verdicts):
    return row_verdict({name: new_metric(name, value=1.0) | {"verdict": verdict} for name, verdict in verdicts.items()})


def variant(label, value, interval=None, metric="time", **fields):
    """Return a row whose baseline has the value 1."""
    metrics = {metric: new_metric(metric, value=value) | {"ratio": value, "interval": interval}}
    return new_row("case", metrics, **{"variant": label, "baseline": False} | fields)


def labels(rows):
    return [row["variant"] for row in rows]


@pytest.mark.parametrize(
    ("verdicts", "expected"),
    [
        ({}, None),
        ({"time": None}, None),
        ({"time": "better", "peak_memory": "worse"}, "worse"),
        ({"time": "same", "peak_memory": "better"}, "same"),
        ({"time": "same", "peak_memory": "inconclusive"}, "same"),
        ({"peak_memory": "better"}, "better"),
        ({"ttft": "same", "tpot": "inconclusive"}, "inconclusive"),
        ({"ttft": "better", "tpot": "inconclusive"}, "better"),
    ],
)
def test_the_verdict_of_a_row(verdicts, expected):
    assert verdict_of(verdicts) == expected


@given(verdicts_by_metric)
def test_a_row_is_worse_exactly_when_a_metric_is(verdicts):
    assert (verdict_of(verdicts) == "worse") == ("worse" in verdicts.values())


@given(verdicts_by_metric)
def test_a_row_is_not_the_same_while_a_speed_is_in_doubt(verdicts):
    assert verdict_of(verdicts | {"tpot": "inconclusive"}) != "same"


@given(verdicts_by_metric)
def test_the_order_of_the_metrics_does_not_matter(verdicts):
    assert verdict_of(dict(reversed(verdicts.items()))) == verdict_of(verdicts)


@given(
    st.lists(st.tuples(st.floats(0.01, 100), st.sampled_from(["ok", "failed"]), st.sampled_from(["match", "differ"]))),
    st.sampled_from([("time", min), ("output_throughput", max)]),
)
def test_the_winner_is_the_best_row_that_ran_and_is_correct(results, metric_and_best):
    metric, best = metric_and_best
    rows = [variant("", value, metric=metric, status=status, outputs=outputs) for value, status, outputs in results]
    correct = [row for row in rows if row["status"] == "ok" and row["outputs"] == "match"]
    winner = choose_winner(rows, metric)
    assert (winner and winner.row) == best(correct, key=lambda row: row["metrics"][metric]["value"], default=None)


def test_rows_tie_when_their_intervals_overlap_the_winners():
    winner = choose_winner(
        [
            variant("baseline", 1.0, baseline=True),
            variant("behind", 0.7, [0.65, 0.75]),
            variant("close", 0.55, [0.52, 0.58]),
            variant("best", 0.5, [0.47, 0.53]),
            variant("wrong", 0.5, [0.47, 0.53], outputs="differ"),
            variant("without an interval", 2.0),
        ]
    )
    assert winner.row["variant"] == "best"
    assert labels(winner.ties) == ["close", "without an interval"]


def test_the_baseline_ties_with_a_winner_whose_interval_includes_no_change():
    winner = choose_winner([variant("baseline", 1.0, baseline=True), variant("best", 0.98, [0.95, 1.01])])
    assert labels(winner.ties) == ["baseline"]


def test_memory_needs_no_interval_to_win():
    rows = [variant("large", 0.9, metric="peak_memory"), variant("small", 0.5, metric="peak_memory")]
    winner = choose_winner(rows, "peak_memory")
    assert winner.row["variant"] == "small"
    assert winner.ties == []
