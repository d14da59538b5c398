"""Inputs, outputs and gradients, through real workers."""

import pytest
from helpers import only, rows, write

import abreast


def outputs(run, variant="head"):
    return {name: row["outputs"] for name, row in rows(run, variant).items()}


@pytest.mark.full
def test_inputs_are_the_same_and_are_restored(repo):
    benchmark = """
        import abreast, lib, os, random
        import numpy as np

        def untimed(function, *args, **options):
            return abreast.Work(lambda *given: abreast.Timed(1.0, function(*given)), args=args, **options)

        @abreast.benchmark
        def seeded():
            x = [random.random(), np.random.rand()]
            return untimed(lambda: x)

        @abreast.benchmark
        def unseeded():
            return untimed(lambda *x: x, np.random.default_rng().random(5), os.urandom(4), {"n": os.urandom(4)})

        @abreast.benchmark
        def made_by_the_project():
            return untimed(np.sum, lib.data())

        @abreast.benchmark
        def encoded_by_each_side():
            return untimed(lib.decode, lib.encode(np.arange(20)))

        @abreast.benchmark
        def a_setting_is_not_an_input():
            return abreast.Work(abreast.Timed, args=(lib.BLOCK,))

        @abreast.benchmark
        def overwritten():
            def sort(array, items):
                assert array[0] == items["list"][0] == 3
                array.sort(), items["list"].sort()
            return untimed(sort, np.array([3, 1, 2]), {"list": [3, 1, 2]})

        @abreast.benchmark
        def wrong_in_place():
            return untimed(lib.scale, np.ones(3))

        @abreast.benchmark
        def wrong_from_the_second_call():
            return untimed(lib.cached)

        @abreast.benchmark
        def stateful():
            return untimed(iter(range(10**9)).__next__)

        @abreast.benchmark
        def mended():
            return untimed(lambda: lib.BLOCK, reference=lambda: 2)

        @abreast.benchmark
        def nothing():
            return untimed(lambda: None)
    """
    library = """
        import numpy as np
        BLOCK = {0}
        calls = []
        def data(): return np.arange(20) * BLOCK
        def encode(x): return x + BLOCK
        def decode(x): return x - BLOCK
        def scale(x): x *= BLOCK
        def cached():
            calls.append(1)
            return BLOCK if len(calls) > 1 else 1
    """
    repo.change(benchmark, library.format(1), library.format(2))
    run = abreast.ab()
    agreements = outputs(run)
    assert [name for name in agreements if agreements[name] != "match"] == [
        "a_setting_is_not_an_input",
        "wrong_in_place",
        "wrong_from_the_second_call",
        "nothing",
    ]
    assert agreements["wrong_in_place"] == "differ"
    assert agreements["wrong_from_the_second_call"] == "differ"
    assert agreements["nothing"] == "unchecked"
    assert rows(run)["a_setting_is_not_an_input"]["verdict"] == "worse"
    assert outputs(run, "base")["mended"] == "differ"
    assert {row["status"] for row in run.rows} == {"ok"}


@pytest.mark.full
def test_torch_outputs_and_gradients(repo):
    benchmark = """
        import abreast, lib, torch

        @abreast.benchmark(params={"name": ["right", "wrong_backward", "detached", "wrong_forward"]})
        def function(name):
            x = torch.randn(8, 8, requires_grad=True)
            return abreast.Work(getattr(lib, name), args=(x,))

        @abreast.benchmark
        def module():
            return abreast.Work(lib.model(), args=(torch.randn(2, 5, 8, requires_grad=True),))

        @abreast.benchmark
        def own_backward():
            def step(x): lib.wrong_backward(x).mul(x).sum().backward()
            return abreast.Work(step, args=(torch.randn(4, 4, requires_grad=True),))

        @abreast.benchmark
        def in_place():
            return abreast.Work(lambda x: x.mul_(2).t_(), args=(torch.ones(2, 3),), reference=lambda x: 2 * x.T)
    """
    before = """
        import torch
        right = wrong_backward = detached = wrong_forward = lambda x: x.softmax(1)
        def model(): return torch.nn.TransformerEncoderLayer(8, 2, 8, dropout=0)
    """
    after = """
        import torch
        def right(x): return x.exp() / x.exp().sum(1, keepdim=True)
        def wrong_backward(x): return x.exp() / x.exp().sum(1, keepdim=True).detach()
        def detached(x): return right(x).detach()
        def wrong_forward(x): return x.softmax(0)
        def model():
            torch.randn(3)  # other weights, from the same seed
            return torch.nn.TransformerEncoderLayer(8, 2, 8, dropout=0)
    """
    repo.change(benchmark, before, after)
    run = abreast.ab(smoke=True)
    assert [name for name, agreement in outputs(run).items() if agreement != "differ"] == [
        "function[name=right]",
        "module",
        "in_place",
    ]
    assert set(outputs(run).values()) == {"match", "differ"}
    assert rows(run)["function[name=wrong_backward]"]["outputs_reason"].startswith("gradient of args[0]: max error")
    assert run.exit_status == 1


@pytest.mark.full
def test_jax_gradients():
    benchmark = """
        import abreast, jax, jax.numpy as jnp

        WAYS = {
            "builtin": jax.nn.softmax,
            "formula": lambda x: jnp.exp(x) / jnp.exp(x).sum(),
            "stopped": lambda x: jnp.exp(x) / jax.lax.stop_gradient(jnp.exp(x).sum()),
        }

        @abreast.benchmark(variants={"way": list(WAYS)})
        def softmax(way):
            return abreast.Work(lambda p, n: WAYS[way](p["x"] * n), args=({"x": jnp.linspace(0, 1, 8)}, 2), grad=True)
    """
    write(".", {"benchmarks/bench_it.py": benchmark})
    run = abreast.run(smoke=True)
    assert [row["outputs"] for row in run.rows] == ["match", "match", "differ"]
    assert "gradient of args[0]['x']" in only(run, "stopped")["outputs_reason"]


def test_variants_keep_their_own_data_and_meet_the_reference():
    benchmark = """
        import abreast, numpy as np

        @abreast.benchmark(variants={"order": ["up", "down"]})
        def total(order):
            data = np.arange(1, 21)[:: 1 if order == "up" else -1]
            return abreast.Work(lambda x: abreast.Timed(x[0], x.sum()), args=(data,), reference=sum)

        @abreast.benchmark(rtol=0.01, params={"error": [0.001, 0.1]})
        def rough(error):
            return abreast.Work(lambda: abreast.Timed(1, 1 + error), reference=lambda: 1.0)
    """
    write(".", {"benchmarks/bench_it.py": benchmark})
    run = abreast.run()
    assert only(run, "down")["metrics"]["time"]["ratio"] == pytest.approx(20)
    assert [row["outputs"] for row in run.rows] == ["match", "match", "match", "differ"]
    assert (run.rows[-1]["outputs_reason"], run.exit_status) == ("against the reference, 1.1, expected 1", 1)


@pytest.mark.full
def test_awkward_arguments_and_state(repo):
    benchmark = """
        import abreast, dataclasses, lib, tempfile
        import numpy as np, pandas as pd

        def untimed(function, *args):
            return abreast.Work(lambda *given: abreast.Timed(1.0, function(*given)), args=args)

        @abreast.benchmark(params={"file": [lib.__file__]})
        def own_path(file):
            return abreast.Work(lambda path: abreast.Timed(int(open(path).read()[-1])), args=(file,))

        @abreast.benchmark
        def temporary_file():
            with tempfile.TemporaryDirectory() as folder:
                np.save(path := folder + "/x.npy", np.arange(3))
                yield untimed(np.load, path)

        @abreast.benchmark
        def frame():
            def sort(table):
                assert table.a.iloc[0] == 3
                table.sort_values("a", inplace=True)
            return untimed(sort, pd.DataFrame({"a": [3, 1, 2]}))

        @dataclasses.dataclass
        class Cache:
            keys: list
            _used: int = 0

        @abreast.benchmark
        def private_fields():
            def add(cache):
                cache.keys.append(1)
                cache._used += 1
                return cache.keys[cache._used - 1]
            return untimed(add, Cache([]))

        @abreast.benchmark
        def tangled():
            deep = shared = [1]
            for level in range(2000):
                deep, shared = [deep], [shared, shared] if level < 40 else shared
            return untimed(lambda *given: 1, deep, shared)

        @abreast.benchmark
        def wrong_state():
            cache = [0]
            return untimed(lambda: cache.append(lib.N) or cache[-2])

        @abreast.benchmark
        def random_but_not_a_number():
            return untimed(lambda: np.random.rand(5) * (1 if lib.N == 1 else np.nan))

        @abreast.benchmark
        def wrong_beside_random():
            return untimed(lambda: (lib.N / 10, np.random.rand()))

        @abreast.benchmark
        def iterator():
            return untimed(sum, iter([1, 2]))
    """
    repo.change(benchmark, "N = 1", "N = 5")
    by_name = rows(abreast.ab())
    assert by_name["own_path[file=lib.py]"]["metrics"]["time"]["ratio"] == pytest.approx(5)
    assert "uses up the iterator" in by_name.pop("iterator")["reason"]
    assert {row["status"] for row in by_name.values()} == {"ok"}
    assert [row["outputs"] for row in by_name.values()] == ["unchecked", *["match"] * 4, *["differ"] * 3]


@pytest.mark.full
def test_training_steps(repo):
    benchmark = """
        import abreast, lib, torch

        def trainer(model, forward):
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

            def step(model, x):
                loss = forward(model(x)).sum()
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                return loss.item()

            return step

        @abreast.benchmark(params={"forward": ["right", "wrong_backward"]})
        def train(forward):
            step = trainer(model := torch.nn.Linear(4, 4), getattr(lib, forward))
            return abreast.Work(step, args=(model, torch.randn(2, 4)), reference=step)

        @abreast.benchmark
        def running_statistics():
            return abreast.Work(torch.nn.BatchNorm1d(4, momentum=lib.SLOPE / 10), args=(torch.randn(8, 4),))

        @abreast.benchmark
        def stale_gradient():
            x = torch.randn(3, requires_grad=True)
            x.grad = torch.zeros(3)
            return abreast.Work(lib.wrong_backward, args=(x,))

        @abreast.benchmark
        def mask():
            model = torch.nn.Linear(4, 4)
            model.register_buffer("mask", torch.ones(4, 4).tril(lib.SLOPE - 1))
            return abreast.Work(lambda model, x: model(x) * model.mask, args=(model, torch.randn(4, 4)))

        @abreast.benchmark
        def drawn_otherwise():
            torch.randn(lib.SLOPE - 1)
            model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
            model(x := torch.randn(4, 4))
            return abreast.Work(model.eval(), args=(x,))

        @abreast.benchmark
        def ascent():
            def step(model, x):
                model(x).square().sum().backward()
                torch.optim.SGD(model.parameters(), 0.01, maximize=bool(lib.SLOPE - 1)).step()
            return abreast.Work(step, args=(torch.nn.Linear(4, 4), torch.randn(2, 4)))
    """
    library = (
        "SLOPE = {}\ndef right(y): return y * y\ndef wrong_backward(y): return y.detach() + SLOPE * (y - y.detach())"
    )
    repo.change(benchmark, library.format(1), library.format(3))
    agreements = outputs(abreast.ab(smoke=True))
    assert [name for name, agreement in agreements.items() if agreement != "differ"] == [
        "train[forward=right]",
        "drawn_otherwise",
    ]
    assert list(agreements.values()).count("match") == 2


@pytest.mark.full
def test_large_outputs_are_judged_like_small_ones(repo):
    benchmark = """
        import abreast, lib, numpy as np

        @abreast.benchmark(params={"name": ["same", "rounded", "wrong", "wrong_at_first", "drawn", "given"]})
        def large(name):
            x = np.random.default_rng(None if name == "given" else 0).random(5 << 20)
            return abreast.Work(lambda x: abreast.Timed(1.0, getattr(lib, name)(x)), args=(x,))
    """
    library = """
        import numpy as np
        ERROR, calls = {}, []
        def same(x): return x.reshape(5, -1).T
        def rounded(x): return x * (1 + 1e-12 * ERROR)
        def wrong(x): return np.where(np.arange(x.size) == 7, x + ERROR, x)
        def wrong_at_first(x): return calls.append(0) or x + ERROR * (len(calls) == 1)
        def drawn(x): return x * np.random.rand()
        given = same
    """
    repo.change(benchmark, library.format(0), library.format(1))
    by_name = {row["params"]["name"]: row for row in rows(abreast.ab(smoke=True)).values()}
    assert {name: row["outputs"] for name, row in by_name.items()} == {
        **dict.fromkeys(["same", "rounded", "given", "drawn"], "match"),
        **dict.fromkeys(["wrong", "wrong_at_first"], "differ"),
    }
    assert "max error 1 at [7]" in by_name["wrong"]["outputs_reason"]
    assert only(abreast.ab(select="drawn"))["outputs"] == "unchecked"


def test_a_smoke_test_leaves_random_outputs_unchecked(repo):
    repo.change("import abreast, lib, os\n@abreast.benchmark\ndef it(): return lambda: os.urandom(8)", "", "# Hm")
    run = abreast.ab(smoke=True)
    assert outputs(run) == {"it": "unchecked"}
    assert run.exit_status == 0


@pytest.mark.parametrize(
    ("name", "cases"),
    [
        ("bench_it.py", "@abreast.benchmark\ndef old(): return f\n@abreast.benchmark\ndef new(): return lambda: g(h)"),
        ("test_it.py", "def test_old(benchmark): benchmark(f)\ndef test_new(benchmark): benchmark(g, h)"),
    ],
)
@pytest.mark.full
def test_a_new_import_does_not_hide_a_files_older_cases(repo, name, cases):
    repo.commit({"lib.py": "def f(): return 1"})
    files = {"lib.py": "def f(): return 2\ndef g(x): return x", "more.py": "h = 3"}
    repo.write(files | {f"benchmarks/{name}": f"import abreast\nfrom lib import f, g\nfrom more import h\n{cases}"})
    run = abreast.ab(smoke=True)
    assert [(row["status"], row["outputs"]) for row in run.rows[1:3]] == [("ok", "differ"), ("skipped", "unchecked")]
    assert "cannot import name 'g' from 'lib'" in run.rows[2]["reason"]


@pytest.mark.full
def test_memory_that_cases_share_is_charged_to_each(repo):
    benchmark = """
        import abreast, functools, lib
        table = functools.cache(lambda: b"x" * (lib.MIB << 20))

        @abreast.benchmark(params={"n": [0, 1]})
        def cached(n):
            table()
            return lambda: abreast.Timed(1.0)
    """
    repo.change(benchmark, "MIB = 10", "MIB = 100")
    memories = [row["metrics"]["peak_memory"] for row in rows(abreast.ab()).values()]
    assert [(memory["verdict"], round(memory["value"] / 2**20)) for memory in memories].count(("worse", 100)) >= 1


@pytest.mark.full
def test_work_that_returns_nothing_is_judged_by_what_the_project_gave_it(repo):
    benchmark = """
        import abreast, lib

        @abreast.benchmark(params={"name": ["Refactored", "Wrong", "items", "third_call", "idle"]})
        def call(name):
            def work():
                result = getattr(lib, name)()
                if name == "items":
                    list(result)
                return result if name == "third_call" else None
            return work
    """
    library = """
        HEAD, calls = {}, []
        class Refactored:
            def __init__(self): setattr(self, "_rows" if HEAD else "_data", [1, 2])
        class Wrong:
            def __init__(self): self._rows = [1, 2 + HEAD]
        def items(): yield from (1, 2 + HEAD)
        def third_call(): return calls.append(1) or bool(HEAD and len(calls) % 10 == 3)
        def idle(): pass
    """
    repo.change(benchmark, library.format(0), library.format(1))
    assert list(outputs(abreast.ab(smoke=True)).values()) == ["match", "differ", "differ", "differ", "unchecked"]
