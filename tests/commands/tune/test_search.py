"""Spaces and strategies, on plain objectives."""

import logging
import math
import random
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import threadpoolctl
from helpers import cli
from hypothesis import given
from hypothesis import strategies as st

import abreast
from abreast import Float, Integer, Permutation, UsageError
from abreast.worker.space import Space

STRATEGIES = [
    "surrogate",
    "random",
    "grid",
    *(pytest.param(name, marks=pytest.mark.full) for name in ("optuna", "opentuner")),
]
EXAMPLE = Path(__file__).parents[3] / "examples/tuners/strategies.py"
RELEASED_LOG = Path(__file__).with_name("trials-version-1.jsonl")
DOMAINS = st.one_of(
    st.lists(st.one_of(st.integers(), st.text(max_size=80), st.none(), st.tuples(st.integers(0, 9))), min_size=1),
    st.builds(
        lambda a, b, log, step: Integer(a, a + b, log, step),
        *[st.integers(1, 10**12)] * 2,
        st.booleans(),
        st.integers(1, 9),
    ),
    st.builds(lambda a, b, log: Float(a, a + b, log), st.floats(1e-9, 1e9), st.floats(0, 1e9), st.booleans()),
    st.builds(Permutation, st.sets(st.integers(0, 30), min_size=1).map(sorted)),
)


def best_value(run):
    return run.rows[0]["metrics"]["value"]["value"]


@pytest.mark.full
@given(st.lists(DOMAINS, min_size=1, max_size=3), st.integers(0, 99))
def test_a_space_allows_every_configuration_that_it_offers(domains, seed):
    space = Space({f"k{n}": domain for n, domain in enumerate(domains)}, None, {})
    drawn = space.sample(5, seed)
    for config in [space.default(), *drawn, *space.neighbours(drawn[0], 5, seed)]:
        assert space.allowed(config) == config == space.allowed(space.values(config))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_forbidden_and_repeated_configurations_are_never_tried(strategy):
    tried = []
    space = {"a": range(1, 7), "b": lambda a: range(a), "c": ["x", None]}
    for trials, count in ((10, 10), (1000, 24)):
        tried.clear()
        objective = lambda **knobs: tried.append(tuple(knobs.values())) or knobs["a"]  # noqa: E731
        abreast.tune(objective, space, constraint=lambda a: a % 2 == 0, trials=trials, strategy=strategy)
        assert len(tried) == len(set(tried)) == count
        assert all(a % 2 == 0 and b < a for a, b, _ in tried)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_search_is_repeatable_and_leaves_no_trace(strategy, capfd):
    def state():
        threads = {pool["filepath"]: pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
        return (
            random.getstate(),
            str(np.random.get_state()),
            list(logging.root.handlers),
            logging.root.manager.disable,
            threads,
        )

    def trials():
        space = {"a": range(50), "b": Permutation("xyz")}
        return abreast.tune(lambda a, b: a, space, trials=15, strategy=strategy).searches[0]["trials"]

    first, before = trials(), state()
    assert trials() == first
    assert state() == before
    assert list(Path().iterdir()) == []
    assert tuple(capfd.readouterr()) == ("", "")


@pytest.mark.full
def test_the_surrogate_beats_random_search_in_a_space_too_large_to_list():
    def cost(rate, size, order, **rest):
        if size > 10**8:
            raise MemoryError
        return abs(math.log10(rate) + 3) + abs(math.log10(size) - 4) + order.index(5) / 3 + sum(rest.values()) / 20

    space = {"rate": Float(1e-8, 1, log=True), "size": Integer(1, 10**12, log=True), "order": Permutation(range(8))}
    space |= {f"k{n}": range(10) for n in range(4)}
    surrogate, at_random = (
        np.mean([best_value(abreast.tune(cost, space, trials=60, strategy=name, seed=seed)) for seed in range(3)])
        for name in ("surrogate", "random")
    )
    assert surrogate < 0.6 * at_random


def test_the_search_learns_to_avoid_failures():
    run = abreast.tune(lambda a, b: b if a < 30 else math.nan, {"a": range(100), "b": range(100)}, trials=50)
    assert sum(trial["value"] is None for trial in run.searches[0]["trials"][10:]) < 16  # of 28 at random


def test_a_named_metric_is_maximised_and_a_log_resumes():
    calls = []

    def objective(a):
        calls.append(a)
        return {"speed": a, "size": -a}

    for trials in (3, 9):
        run = abreast.tune(objective, {"a": range(5)}, trials=trials, metric="speed", maximize=True, log="t.jsonl")
    assert run.best == {"objective": {"a": 4}}
    assert sorted(calls) == [0, 1, 2, 3, 4]


def test_max_time_alone_lifts_the_limit_on_trials():
    run = abreast.tune(lambda a: a, {"a": Float(0, 1)}, max_time=0.3, strategy="random")
    assert len(run.searches[0]["trials"]) > 50


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        ({"a": []}, {}, "empty"),
        ({"a": 3}, {}, "Give a list"),
        ({"b": [1]}, {}, "cannot be called"),
        ({"a": [1]}, {"constraint": lambda aa: True}, "Did you mean 'a'"),
        ({"a": [1]}, {"constraint": lambda a: False}, "constraint allows"),
        ({"a": [1]}, {"strategy": "optun"}, "Did you mean 'optuna'"),
        ({"a": [1]}, {"trials": 0}, "trials"),
        ({"a": [1]}, {"trails": 3}, "Did you mean 'trials'"),
        ({"a": [0]}, {"constraint": lambda a: 4 % a}, "fails for {.a.: 0}"),
        ({"a": [1]}, {"strategy": lambda _, measure: measure({"b": 1})}, "proposed b"),
        ({"a": Float(0, 1)}, {"strategy": "grid"}, "cannot cover"),
        ({"a": [1]}, {"log": __file__}, "not a log"),
    ],
)
def test_bad_input(space, options, message):
    with pytest.raises(UsageError, match=message):
        abreast.tune(lambda a: a, space, **options)


@pytest.mark.full
def test_the_examples(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()][-2:] == ["Climber", "evolution"]
    assert "The best for cost is tile=32, unroll=4" in cli("tune", f"{EXAMPLE}:cost", "--strategy", "optuna").stdout


def test_a_log_of_another_metric_is_refused():
    def search(metric):
        return abreast.tune(lambda a: {"x": a, "y": -a}, {"a": [1, 2]}, metric=metric, log="t.jsonl")

    search("x")
    with pytest.raises(UsageError, match="another objective or metric"):
        search("y")


def test_a_log_of_another_closure_is_refused():
    def objective(goal):
        return lambda a: abs(a - goal)

    abreast.tune(objective(3), {"a": range(5)}, log="log.jsonl")
    with pytest.raises(UsageError):
        abreast.tune(objective(4), {"a": range(5)}, log="log.jsonl")


@pytest.mark.full
def test_the_first_search_leaves_the_global_random_state_alone():
    code = "import abreast, random; was = random.getstate(); abreast.tune(lambda a: a, {'a': range(50)}, trials=12)"
    subprocess.run([sys.executable, "-c", f"{code}; assert random.getstate() == was"], check=True)


def inverse(a):
    return 1 / a


def test_a_log_written_by_an_earlier_release_resumes():
    """That release wrote the log for three trials of `inverse`, so the source of `inverse` must not change."""
    shutil.copy(RELEASED_LOG, "log.jsonl")
    [search] = abreast.tune(inverse, {"a": range(5)}, strategy="grid", log="log.jsonl").searches
    assert search["resumed"] == 3
    assert [trial["value"] for trial in search["trials"]] == [None, 1, 1 / 2, 1 / 3, 1 / 4]


def test_ctrl_c_keeps_the_trials_so_far():
    def objective(a):
        if a == 3:
            raise KeyboardInterrupt
        return -a

    with pytest.raises(abreast.Interrupted) as caught:
        abreast.tune(objective, {"a": range(5)}, strategy="grid")
    assert caught.value.run.ending == "interrupted"
    assert caught.value.run.best == {"objective": {"a": 2}}


def test_the_log_says_why_a_search_ended(caplog):
    caplog.set_level(logging.INFO, "abreast")
    abreast.tune(inverse, {"a": range(5)}, strategy="grid", trials=2)
    assert "The search of inverse ends after 2 trials, because that is the limit on trials." in caplog.messages
