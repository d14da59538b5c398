"""The comparison of outputs, for tensors that need an ML runtime."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from abreast.results.outputs import Tolerance, decode, differences, undecided
from abreast.worker import trees

pytestmark = pytest.mark.full

X = np.random.default_rng(0).standard_normal((64, 64)).astype("float32")


def compare(expected, actual, **tolerance):
    snapshots = [trees.snapshot({"output": value}) for value in (expected, actual)]
    return [str(difference) for difference in differences(*snapshots, Tolerance(**tolerance))]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_another_correct_formula_passes_and_a_wrong_one_does_not(dtype):
    x = torch.from_numpy(X).to(dtype)
    assert compare(x.softmax(1), x.exp() / x.exp().sum(1, keepdim=True)) == []
    assert compare(x @ x, x[:, :32] @ x[:32] + x[:, 32:] @ x[32:]) == []
    assert compare(x.softmax(1), x.softmax(0))


@pytest.mark.parametrize(
    ("expected", "actual"),
    [
        (torch.eye(3).to_sparse(), 2 * torch.eye(3).to_sparse()),
        (jnp.ones(3, jnp.bfloat16), 2 * jnp.ones(3, jnp.bfloat16)),
    ],
)
def test_differences(expected, actual):
    assert "max error 1" in compare(expected, actual)[0]


@pytest.mark.parametrize(
    ("expected", "actual"),
    [
        (X, torch.from_numpy(X.T.copy()).T.requires_grad_()),
        (X, jnp.asarray(X)),
        (np.zeros((0, 3)), torch.zeros(0, 3, dtype=torch.float64)),
        (torch.tensor([1 + 1j]).conj(), torch.tensor([1 - 1j])),
    ],
)
def test_matches(expected, actual):
    assert compare(expected, actual) == []


def test_variants_may_differ_in_dtype():
    assert compare(X.astype("float64"), torch.from_numpy(X).bfloat16(), same_dtype=False) == []


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "bfloat16"])
def test_narrow_floats_are_decoded_as_torch_does(dtype):
    tensor = torch.arange(256).byte().view(getattr(torch, dtype))
    np.testing.assert_array_equal(decode(trees.snapshot({"": tensor}).parts[""]), tensor.float().numpy())


def test_a_returned_module_is_compared_in_its_frozen_weights_and_hooks():
    def module(is_frozen=False, factor=None):
        layer = torch.nn.LayerNorm(2).requires_grad_(not is_frozen)
        if factor:
            layer.register_forward_hook(lambda _, __, output: output * factor)
        return layer

    assert compare(module(factor=2), module(factor=2)) == []
    assert compare(module(factor=2), module(factor=3))
    assert compare(module(), module(is_frozen=True)) == ["has the extra key 'frozen parameters'"]
    hooked, plain = (trees.snapshot({"output": module(factor=factor)}) for factor in (2, None))
    assert "_forward_hooks" in next(undecided(hooked, plain)).text
