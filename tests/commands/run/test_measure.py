import asyncio
import random
import time

import numpy as np
import pytest

import abreast

QUICK = {"threshold": "50%"}


def test_functions_are_compared_in_this_process():
    functions = {
        "old": lambda x: abreast.Timed(2, x),
        "new": lambda x: abreast.Timed(1, x),
        "bad": lambda x: abreast.Timed(0.1, -x),
    }
    run = abreast.measure(functions, args=(np.ones(3),), items=6)
    assert [(row["variant"], row["verdict"], row["outputs"]) for row in run.rows] == [
        ("old", None, "match"),
        ("new", "better", "match"),
        ("bad", "better", "differ"),
    ]
    assert run.rows[1]["metrics"]["items_per_s"]["value"] == pytest.approx(6)
    assert "new is 2 times as fast as old. 1 wrong output." in repr(run)


@pytest.mark.full
def test_generators_arguments_and_files_are_left_as_they_were(tmp_path):
    import torch

    def work(array, tensor):
        array += random.random() + np.random.rand() + torch.rand(1).item()
        tensor.sum().backward()

    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    array = np.zeros(3)
    tensor = torch.ones(3, requires_grad=True)
    before = states()
    assert abreast.measure({"a": work, "b": work}, args=(array, tensor), **QUICK).exit_status == 0
    assert states() == before
    assert array.tolist() == [0, 0, 0]
    assert tensor.grad is None
    assert list(tmp_path.iterdir()) == []


def test_a_call_of_nanoseconds_is_timed_in_batches():
    run = abreast.measure(int, **QUICK)
    assert run.rows[0]["metrics"]["time"]["mean"] < 2e-6
    assert max(run.samples[0]["calls"]) >= 10


def test_a_function_that_raises_is_a_row():
    run = abreast.measure({"bad": lambda: 1 / 0, "good": lambda: abreast.Timed(1)})
    assert [row["status"] for row in run.rows] == ["failed", "ok"]


def test_coroutines_inside_a_running_loop():
    async def notebook():
        return abreast.measure(asyncio.sleep, args=(0.005,), **QUICK)

    assert asyncio.run(notebook()).rows[0]["metrics"]["time"]["min"] > 0.0049


@pytest.mark.full
@pytest.mark.parametrize("wrap", [lambda y: y, lambda y: {"y": [y]}, lambda y, kept=[None]: kept.__setitem__(0, y)])
def test_jax_is_waited_for(wrap):
    import jax

    x = jax.numpy.ones((700, 700))
    work = jax.jit(lambda x: x @ x @ x)
    times = []
    for _ in range(5):
        start = time.perf_counter()
        work(x).block_until_ready()
        times.append(time.perf_counter() - start)
    run = abreast.measure(lambda: wrap(work(x)), **QUICK)
    assert run.rows[0]["metrics"]["time"]["min"] > min(times) / 5


@pytest.mark.full
def test_cuda_is_waited_for():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    torch.ones(1, device="cuda")
    run = abreast.measure(torch.cuda._sleep, args=(20_000_000,), **QUICK)  # clock cycles: 5 ms at 4 GHz
    assert run.rows[0]["metrics"]["time"]["min"] > 0.005


@pytest.mark.full
def test_buffers_that_jax_donates_are_replaced():
    import jax

    x = jax.numpy.ones(8)
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    functions = {"donating": lambda x: abreast.Timed(1, step(x)), "plain": lambda x: abreast.Timed(1, x + 1)}
    assert [(row["status"], row["outputs"]) for row in abreast.measure(functions, args=(x,)).rows] == [
        ("ok", "match")
    ] * 2
    assert x.tolist() == [1] * 8


def test_the_others_are_compared_when_the_first_fails():
    run = abreast.measure({"a": lambda: 1 / 0, "b": lambda: abreast.Timed(1, 1), "c": lambda: abreast.Timed(2, 2)})
    assert [(row["baseline"], row["verdict"], row["outputs"]) for row in run.rows[1:]] == [
        (True, None, "unchecked"),
        (False, "worse", "differ"),
    ]


def test_the_fields_of_work_apply_to_plain_functions_only():
    functions = {"plain": lambda x: abreast.Timed(1, x), "work": abreast.Work(abreast.Timed, args=(1, 5), bytes=4e9)}
    plain, work = abreast.measure(functions, args=(5,), flops=3e9, bytes=2e9, reference=abs).rows
    assert plain["outputs"] == "match"
    assert plain["metrics"]["gflop_per_s"]["value"] == pytest.approx(3)
    assert plain["metrics"]["gb_per_s"]["value"] == pytest.approx(2)
    assert work["metrics"]["gb_per_s"]["value"] == pytest.approx(4)


def test_an_unknown_keyword_gets_a_suggestion():
    with pytest.raises(abreast.UsageError, match="Did you mean 'flops'"):
        abreast.measure(int, flop=1)
