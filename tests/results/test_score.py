import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import abreast
from abreast.commands.ab.result import AbRun
from abreast.results.row import new_metric, new_row

SAVED = Path(__file__).parents[1] / "runs" / "version-1.json"
SUITE = """
    import abreast, lib

    @abreast.benchmark(params={"n": [1, 2]}, group="vision")
    def conv(n):
        return lambda: abreast.Timed(lib.COST**n)

    @abreast.benchmark(group="text", weight=3)
    def attention():
        return lambda: abreast.Timed(1 / lib.COST)
"""


@pytest.mark.full
def test_groups_and_weights(repo):
    repo.change(SUITE, "COST = 1.0", "COST = 2.0")
    run = abreast.ab()
    [score] = run.to_dict()["scores"]
    assert score["ratio"] == approx((2 * 4 / 2**3) ** (1 / 5))
    assert score["cases"] == 3
    assert {name: group["ratio"] for name, group in score["groups"].items()} == approx({"vision": 8**0.5, "text": 0.5})
    run.save("run.json")
    [score] = abreast.report("run.json", weights={"conv": 2, "conv[n=2]": 0}).to_dict()["scores"]
    assert score["ratio"] == approx(0.5 ** (1 / 5))
    assert score["missing"] == {"bench_it.py::conv[n=2]": "weight 0"}
    with pytest.raises(abreast.UsageError, match="'cnov', which no case"):
        abreast.ab(weights={"cnov": 2})


def test_the_score_says_which_cases_are_missing():
    [score] = abreast.open_run(SAVED).to_dict()["scores"]
    assert score["ratio"] == approx((19.4 / 18.2 / 3) ** (1 / 3))
    assert {case.partition("=")[2][:-1]: cause for case, cause in score["missing"].items()} == {
        "wrong": "wrong output",
        "broken": "failed",
        "skipped": "skipped",
        "added": "its baseline did not run",
        "gone": "removed",
    }


@given(st.lists(st.tuples(st.floats(0.01, 100), st.floats(0, 0.5), st.floats(0.1, 10)), min_size=1, max_size=20))
def test_the_interval_holds_even_if_every_case_errs_alike(cases):
    run = AbRun(started="")
    for place, (ratio, margin, weight) in enumerate(cases):
        judged = {"ratio": ratio, "interval": [ratio * math.exp(-margin), ratio * math.exp(margin)]}
        run.rows.append(new_row(str(place), {"time": new_metric("time", mean=1.0)}))
        run.rows.append(new_row(str(place), {"time": new_metric("time", mean=ratio) | judged}, weight=weight))
    [score] = run.to_dict()["scores"]
    shift = sum(margin * weight for _, margin, weight in cases) / sum(weight for *_, weight in cases)
    assert min(cases)[0] * 0.999 <= score["ratio"] <= max(cases)[0] * 1.001
    assert score["interval"] == approx([score["ratio"] * math.exp(-shift), score["ratio"] * math.exp(shift)])
