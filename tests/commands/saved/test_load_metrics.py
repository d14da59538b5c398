"""`compare` and `history` judge a load test's metrics by the same table, and use the same words for them."""

import contextlib
import copy
from pathlib import Path

import foreign
import pytest
import servers
from helpers import only
from msgspec.structs import replace

import abreast
from abreast.commands.history import index, tuning
from abreast.results.metrics import METRICS, Rule

REPLY = {"choices": [{"message": {"content": " a a"}, "finish_reason": "length"}], "usage": {"completion_tokens": 2}}


@pytest.fixture
def unstreamed_run():
    """A real run of `load --no-stream`, which has `e2e` and no other latency."""
    with contextlib.closing(servers.MockServer(lambda _: (200, REPLY))) as server:
        return abreast.load(server.url, input_len=20, output_len=2, concurrency=1, requests=20, stream=False)


def with_figures(run, e2e=0.02, throughput=1000.0, day=1):
    """Return a copy of a run with exact figures in place of the measured ones."""
    [row] = copy.deepcopy(run.rows)
    row["metrics"]["e2e"] |= {"mean": e2e, "median": e2e, "p25": e2e * 0.99, "p75": e2e * 1.01, "stdev": e2e / 100}
    row["metrics"]["output_throughput"]["value"] = throughput
    return replace(run, rows=[row], started=f"2026-01-{day:02}T00:00:00+00:00")


def compare(run, drift=None, **head_figures):
    with_figures(run).save("old.json")
    with_figures(run, **head_figures).save("new.json")
    return abreast.compare("old.json", "new.json", drift=drift)


def save_history(run, **later_figures):
    Path("store").mkdir()
    for day in range(1, 13):
        with_figures(run, day=day, **(later_figures if day > 6 else {})).save(f"store/{day}.json")


def steps(history):
    return [(change["metric"], change["verdict"]) for change in history.changes]


def test_compare_finds_a_slower_e2e_without_streaming(unstreamed_run):
    run = compare(unstreamed_run, e2e=0.06)
    assert only(run)["metrics"]["e2e"]["verdict"] == "worse"
    assert run.exit_status == 1
    assert "slower" in repr(run)
    assert "told apart" not in repr(run)


def test_history_finds_a_slower_e2e_without_streaming(unstreamed_run):
    save_history(unstreamed_run, e2e=0.06)
    assert steps(abreast.history("store")) == [("e2e", "worse")]


def test_compare_calls_half_the_throughput_slower(unstreamed_run):
    run = compare(unstreamed_run, drift="5%", throughput=500.0)
    assert only(run)["metrics"]["output_throughput"]["verdict"] == "worse"
    assert "slower" in repr(run)
    assert "higher" not in repr(run)


def test_history_calls_half_the_throughput_slower(unstreamed_run):
    save_history(unstreamed_run, throughput=500.0)
    run = abreast.history("store")
    assert steps(run) == [("output_throughput", "worse")]
    assert "slower" in repr(run)
    assert "higher" not in repr(run)


def test_longer_prompts_can_explain_a_slower_e2e():
    asked = {"random_input_len": 1000, "random_output_len": 100, "mean_ttft_ms": None, "median_ttft_ms": None}
    asked |= {"std_ttft_ms": None, "p99_ttft_ms": None}
    old = foreign.save("old.json", foreign.atom(**asked))
    new = foreign.save("new.json", foreign.atom(input_len=1500, mean_e2el_ms=3000.0, **asked))
    row = only(abreast.compare(old, new))
    assert row["metrics"]["e2e"]["verdict"] == "inconclusive"
    assert row["note_codes"] == ["unequal-lengths"]


@pytest.mark.parametrize("rule", ["metrics", "code", "tuning"])
def test_the_cache_serves_nothing_that_was_made_under_other_rules(unstreamed_run, monkeypatch, rule):
    save_history(unstreamed_run, e2e=0.06)
    with monkeypatch.context() as old_rules:
        if rule == "metrics":
            old_rules.setitem(METRICS, "e2e", METRICS["e2e"]._replace(rule=Rule.INFO))
        elif rule == "code":
            old_rules.setattr(index, "INDEX_VERSION", index.INDEX_VERSION - 1)
            old_rules.setattr("abreast.commands.history.figures.judged_metrics", lambda _: ["output_throughput"])
        else:
            old_rules.setattr(tuning, "MIN_LEVEL_RUNS", 7)
        assert steps(abreast.history("store")) == []
    assert steps(abreast.history("store")) == [("e2e", "worse")]
