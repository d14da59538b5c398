import itertools
import json
import logging
import math
import random
from pathlib import Path

import foreign
import pytest
from foreign import save
from helpers import cli, only, rows
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import abreast
from abreast.results import drift
from abreast.results.row import new_metric
from abreast.results.statistics import VerdictCriteria

SAVED = Path(__file__).parents[2] / "runs" / "version-1.json"


def compare(old, new, **options):
    return abreast.compare(save("old.json", old), save("new.json", new), **options)


def suite(**means):
    return foreign.pytest_benchmark(means)


def test_only_what_drift_cannot_explain_gets_a_verdict():
    run = compare(suite(a=1, b=1, c=1, d=1, gone=1), suite(a=1.5, b=0.5, c=1.05, d=1, new=1))
    verdicts = {case: row["verdict"] for case, row in rows(run).items()}
    assert verdicts == {"a": "worse", "b": "better", "c": "inconclusive", "d": "inconclusive", "new": None}
    assert (rows(run, "base")["new"]["status"], run.removed) == ("skipped", ["test_it.py::gone"])
    assert (rows(run)["a"]["metrics"]["time"]["ratio"], run.exit_status, run.side_by_side) == (1.5, 1, False)
    assert "Not measured side by side" in repr(run)
    assert only(compare(suite(a=1), suite(a=1.01), threshold="15%"))["verdict"] == "same"


def test_scattered_samples_need_a_larger_change():
    assert only(compare(suite(a=1), foreign.pytest_benchmark({"a": 1.5}, scatter=0.3)))["verdict"] == "inconclusive"


def test_units_are_normalised():
    run = compare(foreign.google_benchmark([2000], "ns"), foreign.google_benchmark([0.002], "ms"))
    assert only(run)["metrics"]["time"]["ratio"] == approx(1)


def test_a_single_figure_is_judged_only_by_a_known_drift():
    def time(latency, **options):
        run = compare(foreign.torchbench(10), foreign.torchbench(latency), select="net", **options)
        return only(run)["metrics"]["time"]

    assert time(20) | {"ratio": 2, "interval": None, "verdict": "inconclusive"} == time(20)
    assert [time(latency, drift="7%")["verdict"] for latency in (10.6, 10.8, 9)] == ["inconclusive", "worse", "better"]


def test_repeated_runs_show_their_own_drift():
    for side, latencies in {"old": [10, 10.1, 9.9], "steady": [13, 13.1, 12.9], "wild": [9, 13, 19]}.items():
        for repeat, latency in enumerate(latencies):
            save(f"{side}/{repeat}.json", foreign.torchbench(latency))
    steady, wild = (only(abreast.compare("old", new, select="net")) for new in ("steady", "wild"))
    assert (steady["verdict"], wild["verdict"], steady["metrics"]["time"]["runs"]) == ("worse", "inconclusive", 3)


def test_runs_of_different_commits_are_not_repeats():
    for commit in "ab":
        save(f"old/{commit}.json", foreign.asv() | {"commit_hash": commit})
    with pytest.raises(abreast.UsageError, match="differ in Commit"):
        abreast.compare("old", "old/a.json")


def test_other_hardware_is_listed_and_blames_no_code():
    run = compare(suite(a=1), foreign.pytest_benchmark({"a": 3}, cpu="Another", python="3.13.0"))
    assert [tuple(difference.values()) for difference in run.differences] == [
        ("CPU", "A CPU", "Another"),
        ("Python", "3.12.1", "3.13.0"),
    ]
    assert only(run)["verdict"] == "inconclusive"
    assert run.exit_status == 0
    assert run.note_codes == ["confounded"]
    assert "CPU differs: A CPU → Another" in repr(run)
    assert "3.00×" in repr(run)
    assert only(compare(suite(a=1), foreign.pytest_benchmark({"a": 3}, python="3.13.0")))["verdict"] == "worse"


def test_a_benchmark_that_was_rewritten_is_not_judged():
    verdicts = [compare(foreign.asv(), foreign.asv(0.004, code)).rows[1]["verdict"] for code in ("abc", "xyz")]
    assert verdicts == ["worse", "inconclusive"]


def test_only_a_new_failure_is_a_fault():
    assert compare(foreign.asv(), foreign.asv()).exit_status == 0
    broken = foreign.asv()
    broken["results"]["sorts.peakmem_sort"] = [None]
    assert [compare(*pair).exit_status for pair in [(foreign.asv(), broken), (broken, foreign.asv())]] == [3, 0]
    assert compare(suite(a=1), suite(b=1)).exit_status == 3


def test_less_throughput_is_worse():
    slow = foreign.atom(output_throughput=100.0)
    assert [
        only(compare(*pair, drift="5%"))["verdict"] for pair in [(foreign.atom(), slow), (slow, foreign.atom())]
    ] == ["worse", "better"]


def test_a_saved_ab_run_contributes_its_head_without_its_verdicts():
    run = abreast.compare(SAVED, SAVED)
    slow = rows(run)["work[kind=slow]"]
    assert (slow["metrics"]["time"]["mean"], slow["metrics"]["time"]["ratio"]) == (approx(0.0194), 1)
    assert not run.findings()["regression"]


@pytest.mark.full
def test_the_command():
    save("a/run.json", suite(a=1))
    save("b/run.json", suite(a=2))
    done = cli("compare", "a/run.json", "b/run.json", "--format", "json")
    assert (done.returncode, json.loads(done.stdout)) == (1, abreast.compare("a/run.json", "b/run.json").to_dict())
    assert cli("compare", "a", "b", "--fail-on", "none").returncode == 0
    assert "being read" in cli("compare", "a", "b", "-o", "a/run.json").stderr


def timing(mean, scatter):
    spread = {"stdev": mean * scatter, "p25": mean * (1 - 0.675 * scatter), "p75": mean * (1 + 0.675 * scatter)}
    return [new_metric("time", mean=mean, median=mean, calls=1000, **spread)]


@given(st.floats(1e-9, 1e3), st.floats(0.1, 10), st.floats(0, 0.5))
def test_swapping_the_sides_inverts_the_result(mean, ratio, scatter):
    question, sides = VerdictCriteria(-0.02, 0.02, 0.01), [timing(mean, scatter), timing(mean * ratio, scatter)]
    there, back = (drift.compare("time", *sides[::step], "mean", question, None) for step in (1, -1))
    assert there["interval"] == approx([1 / end for end in back["interval"][::-1]])
    assert {there["verdict"], back["verdict"]} in ({"worse", "better"}, {"inconclusive"})


@pytest.mark.parametrize("scatter", [0.02, 0.2])
def test_runs_that_drift_as_much_as_their_samples_raise_few_alarms(scatter):
    draw, question = random.Random(0), VerdictCriteria.for_ratios(0.02, 0.01)
    pairs = [[timing(math.exp(draw.gauss(0, scatter)), scatter) for _ in "ab"] for _ in range(2000)]
    assert (
        sum(drift.compare("time", *pair, "mean", question, None)["verdict"] != "inconclusive" for pair in pairs) <= 25
    )


def test_load_points_are_paired_by_their_server():
    for side, speeds in {"old": (4000, 1000), "new": (2000, 2000)}.items():
        for size, speed in zip((8, 70), speeds, strict=True):
            save(f"{side}/{size}.json", foreign.atom(model_id=f"m{size}", output_throughput=speed))
    verdicts = {
        case.split()[-1]: row["verdict"] for case, row in rows(abreast.compare("old", "new", drift="5%")).items()
    }
    assert verdicts == {"m8": "worse", "m70": "better"}
    assert only(abreast.compare("old/8.json", "old/70.json", drift="5%"))["verdict"] == "inconclusive"
    assert "give --drift" in " ".join(repr(abreast.compare("old", "new")).split())


def test_more_failures_are_a_regression_even_if_the_rest_is_faster():
    refusing = foreign.atom(completed=4, mean_ttft_ms=10.0)
    commands = foreign.hyperfine()["results"][:1]
    working, broken = (
        {"results": [commands[0] | {"mean": mean, "exit_codes": [code] * 2}]} for mean, code in [(1, 0), (0.01, 1)]
    )
    for pair in [(foreign.atom(), refusing), (working, broken)]:
        run = compare(*pair, drift="5%")
        assert run.exit_status == 1
        assert "more failures" in repr(run)
        assert "faster" not in repr(run)


def test_a_figure_of_unknown_direction_gets_only_a_ratio():
    run = compare(*({"environ": {}, "metrics": {"speedup": value}} for value in (1, 2)), drift="5%")
    assert (only(run)["metrics"]["figure"]["ratio"], run.exit_status) == (2, 0)


def single_figures(**metrics):
    return {"environ": {}, "metrics": {f"model=net, metric={name}": figure for name, figure in metrics.items()}}


def test_a_large_change_of_the_only_figure_is_never_folded():
    assert (
        only(compare(single_figures(throughputs=1000), single_figures(throughputs=300), drift="7%"))["verdict"]
        == "worse"
    )
    text = repr(compare(single_figures(odd=1), single_figures(odd=10), drift="7%"))
    assert "told apart" not in text
    assert "10.0×" in text


@pytest.mark.parametrize(("name", "before", "after"), [("latencies", 10, "OOM"), ("accuracy", "pass", "fail_to_run")])
def test_a_case_that_begins_to_fail_is_not_saved_by_its_other_figures(name, before, after):
    assert (
        compare(
            single_figures(cpu_peak_mem=1, **{name: before}), single_figures(cpu_peak_mem=1, **{name: after})
        ).exit_status
        == 3
    )


def test_servers_that_did_unequal_work_are_not_judged_by_it():
    asked = {"random_input_len": 1000, "random_output_len": 100}
    run = compare(foreign.atom(**asked), foreign.atom(output_len=10, burstiness=2, **asked), drift="5%")
    assert only(run)["verdict"] == "inconclusive"
    assert only(run)["notes"] == ["The head's replies were 0.10 times as long as the base's."]
    slow = foreign.atom(output_len=94, output_throughput=20, **asked)
    assert only(compare(foreign.atom(**asked), slow, drift="5%"))["verdict"] == "worse"
    assert "burstiness" in [difference["fact"] for difference in run.differences]


def test_a_point_joins_the_nearest_sweep_and_is_paired_by_its_label():
    points = [(64, 1000.3), (64, 1100.3), (1, 1090.3), (1, 3584.3), (2, 4096.3)]
    run = abreast.report([save(f"{place}.json", foreign.atom(*point)) for place, point in enumerate(points)])
    assert [row["params"]["input_len"] for row in run.rows] == [1000, 1100, 1100, 3584, 4096]
    for label in ("fp8", "bf16"):
        save(f"labelled/{label}.json", foreign.atom(label=label))
    assert len(rows(abreast.compare("labelled", "labelled"))) == 2
    for side, users in itertools.product(("before", "after"), (1, 4)):
        save(f"{side}/{users}.json", foreign.atom(users, label=f"{side}-{users}"))
    assert [row["status"] for row in abreast.compare("before", "after").rows] == ["ok"] * 4


def test_the_notes_of_both_sides_keep_their_codes():
    document = foreign.google_benchmark([1990.0, 2010.0])
    document["context"]["cpu_scaling_enabled"] = True
    for name in ("old/1.json", "old/2.json", "new/1.json"):
        save(name, document)
    assert abreast.compare("old", "new").note_codes == ["cpu-scaling", "pooled-repeats"]


def test_the_log_says_why_a_case_is_not_judged(caplog):
    with caplog.at_level(logging.INFO, "abreast"):
        compare(suite(a=1), foreign.pytest_benchmark({"a": 3}, cpu="Another"))
        compare(foreign.asv(), foreign.asv(0.004, "xyz"))
    assert "Every verdict is inconclusive, because the runs differ in CPU." in caplog.messages
    assert "sorts.time_sort[param1=10] is inconclusive, because the benchmark's own code changed." in caplog.messages


@pytest.mark.parametrize(
    ("function", "arguments", "wrong", "right"),
    [
        (abreast.compare, [SAVED, SAVED], "treshold", "threshold"),
        (abreast.report, [SAVED], "weight", "weights"),
        (abreast.open_run, [], "pth", "path"),
        (abreast.history, [], "selct", "select"),
    ],
)
def test_a_misspelled_keyword_gets_a_suggestion(function, arguments, wrong, right):
    with pytest.raises(abreast.UsageError, match=f"Did you mean '{right}'"):
        function(*arguments, **{wrong: None})
