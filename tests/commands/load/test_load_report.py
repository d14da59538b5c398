"""The sentences and the workbook of a load test."""

import io

import openpyxl
import pytest
import samples

from abreast.commands.load.result import LoadRun


def test_the_capacity_comes_with_its_limit():
    assert samples.load_test().report().closing == (
        "The capacity with ISL=1024, OSL=128 is concurrency 4, which gives 410 output tokens/s. The server's slots are "
        "the limit: at concurrency 8 it ran at most 4 requests at once, and 4.0 waited on average."
    )


def test_a_narrow_table_keeps_what_the_slo_limits():
    assert "P90" in repr(samples.load_test())


def test_a_long_conversation_is_drawn_by_turn():
    run = samples.load_test()
    figures = {"requests": 1, "input_tokens": 9, "cached_tokens": 0, "ttft": None}
    run.rows[2]["turns"] = [{"turn": turn, "e2e": turn / 1e3, **figures} for turn in range(1, 1001)]
    [series] = next(chart for chart in run.report().views()[0].charts if chart.title == "Latency by turn").series
    assert [point.x for point in series.points] == list(range(1, 1001, 10))
    assert series.points[-1].y == pytest.approx(991)


@pytest.mark.parametrize(
    ("ratio", "margin", "verdict", "words"),
    [
        (1.005, 0.001, "same", "a and b cannot be told apart, and reach about"),
        (1.05, 0.1, "inconclusive", "a and b cannot be told apart, and reach about"),
        (1.5, 0.1, "better", "OSL=128 (b)."),
        (0.5, 0.1, "worse", "OSL=128 (a)."),
    ],
)
def test_only_a_server_that_is_surely_faster_is_named_the_highest(ratio, margin, verdict, words):
    rows = [
        samples.load_point(2, 0.05, variant="a"),
        samples.load_point(2, 0.05, 10 / ratio, variant="b", baseline=False, verdict=verdict),
    ]
    judgement = {"ratio": ratio, "interval": [ratio - margin, ratio + margin], "verdict": verdict}
    rows[1]["metrics"]["output_throughput"] |= judgement
    run = LoadRun(started="", ending="complete", sides=[{"label": "a"}, {"label": "b"}], rows=rows)
    assert words in run.report().closing


def test_the_workbook_draws_the_slo_and_the_capacity():
    book = openpyxl.load_workbook(io.BytesIO(samples.load_test().render("xlsx")))
    names = {cell.value for cell in book["Chart figures"]["A"]}
    assert {"SLO: ttft.p90<100ms", "capacity", "Time to the first token, p90"} <= names


def test_a_tie_in_throughput_does_not_hide_a_worse_latency():
    rows = [
        samples.load_point(2, 0.05, variant="a"),
        samples.load_point(2, 0.2, variant="b", baseline=False, verdict="worse"),
    ]
    rows[1]["metrics"]["output_throughput"] |= {"ratio": 1.0, "interval": [0.99, 1.01], "verdict": "same"}
    rows[1]["metrics"]["ttft"] |= {"ratio": 4.0, "interval": [3.9, 4.1], "verdict": "worse"}
    closing = LoadRun(started="", ending="complete", sides=[{"label": "a"}, {"label": "b"}], rows=rows).report().closing
    assert "a and b cannot be told apart in throughput" in closing
    assert "b is worse in TTFT." in closing
