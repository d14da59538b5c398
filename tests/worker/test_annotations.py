"""Users' functions whose annotations use names that are imported only for type checkers."""

from functools import partial
from typing import TYPE_CHECKING

import pytest
from helpers import write
from models import outcomes

import abreast
from abreast.worker.signatures import signature_of

if TYPE_CHECKING:
    import numbers
    from numbers import Integral


def annotated(size: Integral, scale: numbers.Real | None = None, *, sizes: list[Integral] = ()) -> Integral:
    return size


@pytest.mark.parametrize("function", [annotated, partial(annotated, sizes=[1])])
def test_the_parameters_are_read(function):
    assert list(signature_of(function).parameters) == ["size", "scale", "sizes"]


def test_a_benchmark_with_a_knob_and_a_constraint():
    code = """
        from typing import TYPE_CHECKING
        import abreast

        if TYPE_CHECKING:
            from numbers import Integral

        def tiles(size: Integral):
            return [1, size]

        def is_even(size: Integral):
            return size % 2 == 0

        @abreast.benchmark(params={"size": [2, 3]}, knobs={"tile": tiles}, constraint=is_even)
        def work(size: Integral, tile: Integral = 1):
            return lambda: size * tile
    """
    write(".", {"bench_it.py": code})
    assert [(row["params"]["size"], row["status"]) for row in abreast.run(smoke=True).rows] == [(2, "ok")]


def test_a_missing_parameter_is_reported_with_the_signature():
    with pytest.raises(abreast.UsageError, match=r"annotated\(size: Integral, .*Add it as a parameter"):
        abreast.benchmark(params={"width": [1]})(annotated)


def test_an_asv_setup():
    code = """
        from typing import TYPE_CHECKING

        if TYPE_CHECKING:
            from numbers import Integral

        def setup(size: Integral):
            pass

        class Suite:
            params = [1]

            def setup_cache(self):
                pass

            def time_it(self, size: Integral):
                pass
    """
    write(".", {"asv.conf.json": "{}", "benchmarks/__init__.py": "", "benchmarks/suite.py": code})
    assert [row["status"] for row in abreast.run(smoke=True).rows] == ["ok"]


@pytest.mark.full
def test_an_objective():
    def cost(tile: Integral) -> numbers.Real:
        return abs(tile - 2)

    assert abreast.tune(cost, space={"tile": [1, 2, 3]}).best == {"cost": {"tile": 2}}


@pytest.mark.full
def test_a_models_factory_and_forward():
    code = """
        from typing import TYPE_CHECKING
        import torch

        if TYPE_CHECKING:
            from numbers import Integral
            from torch import Tensor

        class Net(torch.nn.Linear):
            def forward(self, x: Tensor) -> Tensor:
                return super().forward(x)

        def make(batch_size: Integral):
            return Net(4, 4), {"x": torch.ones(batch_size, 4)}
    """
    write(".", {"net.py": code})
    run = abreast.model("net.py:make", backend="eager,onnxruntime", batch_size=2, device="cpu", smoke=True)
    assert outcomes(run) == {"eager/fp32": "match", "onnxruntime/fp32": "match"}, run
