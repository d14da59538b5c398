"""A server's own metrics, and what they say about its limit."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from abreast.commands.load import limits, prometheus
from abreast.commands.load.server_metrics import ServerFigures, ServerReading
from abreast.results.row import new_metric, new_row

VLLM = """# HELP vllm:num_requests_waiting 99
vllm:num_requests_waiting{engine="0",model_name="a } b"} 2.0
vllm:num_requests_waiting{engine="1",model_name="a } b"} 3.0 1700000000
vllm:num_requests_waiting_by_reason{engine="0",reason="capacity"} 2.0
vllm:kv_cache_usage_perc{engine="0"} 0.25
vllm:kv_cache_usage_perc{engine="1"} 0.75
vllm:num_preemptions_total{engine="0"} 1e+01
vllm:num_preemptions_created{engine="0"} 1.7e+09
vllm:num_requests_running{engine="0"} NaN
"""
SGLANG = """sglang:num_running_reqs{dp_rank="0",priority="",tp_rank="0"} 4.0
sglang:num_running_reqs{dp_rank="0",priority="",tp_rank="1"} 4.0
sglang:num_running_reqs{dp_rank="0",priority="5",tp_rank="0"} 3.0
sglang:num_running_reqs{dp_rank="1",priority="",tp_rank="2"} 2.0
sglang_num_queue_reqs{tp_rank="0"} 7.0\r
"""


@pytest.mark.parametrize(
    ("text", "figures"),
    [
        (VLLM, {"server.waiting": 5, "server.kv_cache_usage": 0.5, "server.preemptions": 10}),
        (SGLANG, {"server.running": 6, "server.waiting": 7}),
        ("llamacpp:requests_processing 4\nllamacpp:requests_deferred 0", {"server.running": 4, "server.waiting": 0}),
        ("<html>Not found</html>", {}),
    ],
)
def test_every_engine_has_the_same_names(text, figures):
    assert prometheus.parse(text) == figures


@given(st.lists(st.sampled_from(["vllm:num_requests_waiting", "{", "}", " ", "\n", "1", "-", "e", "inf", '"'])))
def test_damaged_text_gives_only_sound_figures(pieces):
    assert all(0 <= value < float("inf") for value in prometheus.parse("".join(pieces)).values())


def test_gauges_are_of_the_counted_time_and_counters_of_its_growth():
    def reading(time, waiting, count):
        counters = {"server.preemptions": count, "cached tokens": 10 * count, "prompt tokens": 40 * count}
        return ServerReading(time, {"server.waiting": waiting, **counters})

    figures = ServerFigures()
    readings = [reading(0, 90, 0), reading(1, 90, 50), reading(3, 2, 51), reading(4, 6, 52), reading(6, 90, 53)]
    figures.add_window(readings, 2, 5)
    metrics = figures.metrics()
    assert (metrics["server.waiting"]["mean"], metrics["server.waiting"]["max"]) == (4, 6)
    assert metrics["server.preemptions"]["value"] == 3
    assert metrics["server.prefix_hit_rate"]["value"] == approx(0.25)


@pytest.mark.parametrize(
    ("running", "waiting", "cache", "limit", "words"),
    [
        ([4, 4, 3, 4], 12, 0.2, "slots", "at most 4 requests at once, and 12 waited"),
        ([4, 4, 4, 4], 12, 0.97, "kv-cache", "up to 97% full"),
        ([5, 9, 7, 6], 9, 0.2, "scheduler", "varied up to 9"),
        ([16, 16, 15, 16], 0, 0.95, "no-queue", "with no queue"),
        ([2, 2, 2, 2], 0, 0.1, "outside-engine", "2.0 of 16 open requests"),
        ([0, 0, 0, 0], 0, 0.0, None, ""),
        ([4, 4], 12, 0.2, None, ""),
    ],
)
def test_the_limit(running, waiting, cache, limit, words):
    figures = ServerFigures()
    figures.moments = [
        {"server.running": each, "server.waiting": waiting, "server.kv_cache_usage": cache} for each in running
    ]
    metrics = figures.metrics() | {
        name: new_metric(name, value=16) for name in ("achieved_concurrency", "output_tokens")
    }
    row = new_row("load", metrics, params={"concurrency": 16})
    assert limits.find_limit(row, figures.moments) == limit
    assert words in limits.limit_sentence(row | {"limit": limit})
