"""State that calls leave, in this process: what counts as a difference, what as a gap, and what is put back."""

import argparse
import io
import json
import queue
import time
from collections import UserDict, deque
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pytest

from abreast import Work
from abreast.commands.golden import actions
from abreast.commands.golden.fixed_params import SourceFile
from abreast.commands.golden.storage.folder import GoldenFolder
from abreast.commands.golden.storage.manifest import Owner
from abreast.engine.output_diff import compare_outputs
from abreast.worker import seeds
from abreast.worker.case_runner import CaseRunner, Job
from abreast.worker.goldens.replay import replay
from abreast.worker.protocol import CaseInfo, OpenCase, TimeCalls

FOLDER = GoldenFolder(Path("goldens"), 10**7, 10**8)


def subject(work):
    return actions.GoldenCall("test_it.py::it", Owner("pytest", "test_it.py", "it"), partial(replay, work))


def record(work, reason=None):
    return actions.record(FOLDER, subject(work), reason, False, "--reason")


def by_ab(make, change, same_work=True):
    def capture(name):
        seeds.seed(0)
        request = OpenCase("", check=True, check_second_call=True)
        return CaseRunner(Job(make(name)), seeds.seed).open(request, None).captured.result

    result = compare_outputs(CaseInfo("", "", "", {}, ""), capture(""), capture(change), same_dtype=same_work)
    if result.differences:
        return "differ"
    return "match" if result.has_values and not result.gaps else "unchecked"


def by_golden(make, change):
    seeds.seed(0)
    assert record(make(""))[:2] == ("recorded", "")
    seeds.seed(0)
    outcome = actions.check(FOLDER, subject(make(change)))
    return "unchecked" if outcome.is_partial else {"matches": "match", "differs": "differ"}[outcome.state]


both_ways = pytest.mark.parametrize("judge", [by_ab, by_golden])


class Store:
    def __init__(self, change):
        self.change = change
        self.total = np.zeros(3)
        self.limit = np.ones(3)
        self.name = "_entries" if change == "renamed" else "_rows"
        setattr(self, self.name, {"deque": deque(), "dict": {}}.get(change, []))
        self._cache = {}

    @cached_property
    def width(self):
        return len(self.total)

    def add(self, x):
        rows = getattr(self, self.name)
        row = float(x[0]) + (self.change == "wrong private") + (self.change == "wrong later" and len(rows) == 6)
        if self.change == "dict":
            rows[len(rows)] = row
        else:
            rows.append(row)
        if self.change != "stops writing":
            self.total += -x if self.change == "wrong public" else x
        if self.change == "starts writing":
            self.limit[0] = 0
        if self.change == "overwrites argument":
            x[-1] = 0
        if self.change == "new caches":
            self._last = self.last_seen = self._cache[len(rows)] = self.width


def store_work(place, change):
    store = Store(change)
    function = {"argument": lambda x, store: store.add(x), "self": store.add, "closure": lambda x: store.add(x)}[place]
    return Work(function, (np.arange(1.0, 4), store) if place == "argument" else (np.arange(1.0, 4),))


@both_ways
@pytest.mark.parametrize("place", ["argument", "self", "closure"])
@pytest.mark.parametrize(
    ("change", "expected"),
    [
        *[(name, "differ") for name in ("wrong public", "wrong private", "wrong later")],
        *[(name, "differ") for name in ("stops writing", "starts writing", "overwrites argument")],
        *[(name, "match") for name in ("", "renamed", "deque", "new caches")],
        ("dict", "unchecked"),
    ],
)
def test_state_is_judged_wherever_it_is_kept(judge, place, change, expected):
    assert judge(partial(store_work, place), change) == expected


class Settings(dict):
    pass


HOLDERS = {
    "namespace": (argparse.Namespace, lambda holder, n: setattr(holder, "rate", n)),
    "queue": (queue.Queue, queue.Queue.put),
    "user dict": (UserDict, lambda holder, n: holder.update(rate=n)),
    "dict subclass": (Settings, lambda holder, n: setattr(holder, "rate", n)),
    "nested subclass": (lambda: [Settings()], lambda holder, n: setattr(holder[0], "rate", n)),
}


@both_ways
@pytest.mark.parametrize("kind", HOLDERS)
def test_state_in_the_standard_librarys_holders(judge, kind, monkeypatch):
    monkeypatch.setattr("threading.active_count", lambda: 1)
    create, write = HOLDERS[kind]
    assert (
        judge(lambda change: Work(lambda holder: write(holder[0], len(change)) or 1, ([create()],)), "wrong")
        == "differ"
    )


@pytest.mark.full
def test_a_changed_option_of_an_optimizer_differs():
    import torch

    def make(change):
        optimizer = torch.optim.AdamW([torch.ones(1, requires_grad=True)])
        return Work(lambda: optimizer.param_groups[0].update(weight_decay=len(change)))

    assert by_ab(make, "wrong") == "differ"


def test_variants_may_keep_different_state():
    assert by_ab(partial(store_work, "self"), "starts writing", same_work=False) == "match"
    assert by_ab(partial(store_work, "self"), "wrong public", same_work=False) == "differ"


@both_ways
def test_momentum_in_plain_arguments_is_followed(judge):
    def make(change):
        def step(weights, velocity, gradient):
            velocity[:] = (0 if change else 0.9) * velocity + gradient
            weights -= 0.1 * velocity

        return Work(step, (np.ones(3), np.zeros(3), np.arange(3.0)))

    assert judge(make, "no momentum") == "differ"


@both_ways
def test_an_output_buffer_of_zeros_is_cleared_before_each_call(judge):
    def make(change):
        def multiply(x, out):
            out[:] = 2 * x + (out if change else 0)

        return Work(multiply, (np.ones(3), np.zeros(3)))

    assert judge(make, "adds to the zeros") == "match"


def test_a_golden_leaves_the_callers_state_alone_and_omits_what_varies():
    class Clocked(Store):
        def add(self, x):
            self.stamp = time.time()
            super().add(x)

    store = Clocked("")
    assert "fn.stamp is not recorded" in record(Work(store.add, (np.ones(3),))).text
    assert (store.total.tolist(), store._rows, hasattr(store, "stamp")) == ([0, 0, 0], [], False)
    assert actions.check(FOLDER, subject(Work(store.add, (np.ones(3),)))).is_partial


def test_a_golden_of_version_1_says_that_it_lacks_state_and_is_updated_without_a_reason():
    def work(factor):
        store = Store("")
        return Work(lambda x: store.add(x) or factor * x, (np.ones(3),))

    record(Work(lambda x: 2 * x, (np.ones(3),)))
    [file] = Path("goldens").glob("*/*.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"version": 1}))
    assert "lacks the state" in actions.check(FOLDER, subject(work(2))).text
    assert record(work(3)).state == "differs"
    assert record(work(2)).state == "replaced"
    assert actions.check(FOLDER, subject(work(2)))[:2] == ("matches", "")


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize("kind", ["stream argument", "stream", "list", "queue", "array"])
def test_inputs_that_a_call_uses_up_are_put_back(kind, check):
    def make():
        stream, items, array = io.StringIO("a" * 20), list(range(20, 0, -1)), np.arange(20, 0, -1)
        return {
            "stream argument": Work(lambda file: seen.append(len(file.read())), (stream,)),
            "stream": Work(lambda: seen.append(len(stream.read()))),
            "list": Work(lambda: (seen.append(items[0]), items.sort())),
            "queue": Work(lambda: (seen.append(len(items)), items.clear())),
            "array": Work(lambda: (seen.append(array[0]), array.sort())),
        }[kind]

    seen = []
    runner = CaseRunner(Job(make()), seeds.seed)
    captured = runner.open(OpenCase("", check=True), None).captured
    if not check:
        runner = CaseRunner(Job(make()), seeds.seed)
        runner.open(OpenCase("", overwritten=captured.overwritten), None)
    runner.time(TimeCalls(3, 1))
    assert set(seen) == {20}


@pytest.mark.parametrize(
    ("source", "may_vary"),
    [
        ("@abreast.benchmark(params={'n': [1, 2**4], 't': [torch.half]})\ndef it(): ...", False),
        ("SIZES = range(3)\n@pytest.mark.slow\n@pytest.mark.parametrize('n', SIZES)\ndef it(): ...", False),
        ("def other(): ...", False),
        ("@pytest.mark.parametrize('d', ['cpu'] + ['cuda'] * torch.cuda.is_available())\ndef it(): ...", True),
        ("D = ['cpu']\nif gpu: D.append('cuda')\n@pytest.mark.parametrize('d', D)\ndef it(): ...", True),
        ("from helpers import D\n@abreast.benchmark(params={'d': D})\ndef it(): ...", True),
        ("@abreast.benchmark(params={'n': [1]}, constraint=lambda n: n < memory())\ndef it(): ...", True),
        ("@on_all_devices\ndef it(): ...", True),
        ("if gpu:\n    def it(): ...", True),
    ],
)
def test_cases_that_another_machine_may_have_are_told_from_removed_ones(source, may_vary):
    Path("it.py").write_text(source)
    assert SourceFile(Path("it.py")).may_vary("it") == may_vary


def training(change):
    """A step whose first bias, before a batch norm, has a gradient that is all rounding error."""
    import torch

    torch.manual_seed(0)  # `seeds.seed` cannot reach torch before it is imported.
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 2))
    options = {"beta2": {"betas": (0.9, 0.99)}, "decay": {"weight_decay": 0}, "ascent": {"maximize": True}}
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=change == "fused", **options.get(change, {}))

    def step(x):
        if change != "not cleared":
            optimizer.zero_grad()
        model(x.flip(0) if change == "reordered" else x).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()

    return Work(step, (torch.randn(16, 4),))


@pytest.mark.full
@both_ways
@pytest.mark.parametrize("change", ["fused", "beta2", "decay", "ascent", "not cleared"])
def test_training_is_followed_over_several_steps(judge, change):
    assert judge(training, change) == ("match" if change == "fused" else "differ")


@pytest.mark.full
def test_a_golden_keeps_the_codes_own_mask_and_names_the_submodule():
    import torch

    class Masked(torch.nn.Module):
        def __init__(self, diagonal):
            super().__init__()
            self.register_buffer("mask", torch.ones(4, 4).tril(diagonal))

        def forward(self, x):
            return x * self.mask

    def work(diagonal):
        layers = torch.nn.LazyLinear(4), Masked(diagonal), torch.nn.Linear(4, 4)
        return Work(torch.nn.Sequential(*layers), (torch.randn(4, 4),))

    assert record(work(0)).state == "recorded"
    assert actions.check(FOLDER, subject(work(0))).state == "matches"
    assert actions.check(FOLDER, subject(work(1))).text.endswith("submodule whose output differs is fn.1 (Masked).")
