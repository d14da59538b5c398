"""Goldens on disk, without an ML runtime."""

from functools import Placeholder, partial
from pathlib import Path

import numpy as np
import pytest
from formats import golden_calls
from hypothesis import given, settings
from hypothesis import strategies as st

from abreast import Work
from abreast.commands.golden import actions
from abreast.commands.golden.calibration import calibrate
from abreast.commands.golden.storage import entries, manifest
from abreast.commands.golden.storage.folder import GoldenFolder
from abreast.commands.golden.storage.manifest import Owner
from abreast.common.errors import UsageError
from abreast.results.outputs import Tolerance
from abreast.results.tensor_store import tensor_bytes
from abreast.worker import tensors
from abreast.worker.goldens.replay import replay
from abreast.worker.protocol import Tensor

FORMAT_1 = Path(__file__).parents[2] / "formats" / "goldens-1"


def subject(work, name="it"):
    return actions.GoldenCall(f"test_it.py::{name}", Owner("pytest", "test_it.py", name), partial(replay, work))


def recorded(work):
    """Record a golden, and return a function that gives the state of its check against another work."""
    folder = GoldenFolder(Path("goldens"), 10**6, 10**6)
    outcome = actions.record(folder, subject(work), None, False, "--reason")
    assert outcome.state == "recorded", outcome.text
    return lambda other: actions.check(folder, subject(other)).state


@pytest.mark.parametrize("function", golden_calls.CALLS)
def test_a_golden_of_format_1_is_checked_in_what_it_holds(function):
    folder = GoldenFolder(FORMAT_1.with_name("goldens-1-values"), 0, 0)
    for factor, state in ((1, "matches"), (2, "differs")):
        work = Work(lambda x, factor=factor: function(x * factor), (golden_calls.INPUT.copy(),))
        assert actions.check(folder, subject(work, f"test_{function.__name__}")).state == state


@pytest.mark.parametrize("function", golden_calls.CALLS)
def test_a_new_golden_holds_the_same_values(function):
    check = recorded(Work(function, (golden_calls.INPUT.copy(),)))
    assert check(Work(function, (np.zeros(3, "float32"),))) == "matches"
    assert check(Work(lambda x: function(x * 2), (golden_calls.INPUT.copy(),))) == "differs"


def test_a_new_golden_holds_classes_and_private_fields():
    check = recorded(Work(lambda x: (golden_calls.Record(x, 1),), (np.ones(3),)))
    assert check(Work(lambda x: (golden_calls.Record(x, 2),), (np.ones(3),))) == "differs"
    assert check(Work(lambda x: [golden_calls.Record(x, 1)], (np.ones(3),))) == "differs"


@pytest.mark.full
def test_a_jax_key_is_stored():
    import jax

    check = recorded(Work(jax.random.normal, (jax.random.key(0),)))
    assert check(Work(jax.random.normal, (jax.random.key(1),))) == "matches"
    assert check(Work(jax.random.uniform, (jax.random.key(0),))) == "differs"


@pytest.mark.full
def test_a_lazy_module_is_stored_with_its_weights():
    import torch

    check = recorded(Work(torch.nn.LazyLinear(2), (torch.randn(4, 3),)))
    assert check(Work(torch.nn.LazyLinear(2), (torch.randn(4, 3),))) == "matches"


def test_a_manifest_of_format_1_is_read_whole():
    [(file, golden)] = GoldenFolder(FORMAT_1, 0, 0).manifests().items()
    assert manifest.encode(golden).replace(b'  "given": {},\n', b"") == file.read_bytes()


@given(st.text(min_size=1, max_size=300), st.text(min_size=1, max_size=300))
def test_each_name_has_a_safe_file_of_its_own(first_name, second_name):
    folder = GoldenFolder(Path("goldens"), 0, 0)
    first, second = (folder.manifest_path(f"a.py::{name}") for name in (first_name, second_name))
    assert (str(first).lower() == str(second).lower()) == (first_name == second_name)
    assert len(first.parts) == 3
    assert len(first.name) < 100


def test_a_partial_with_a_placeholder_stores_its_arguments_in_order():
    folder = GoldenFolder(Path("goldens"), 10**6, 10**6)
    work = Work(partial(np.subtract, Placeholder, 2), (np.arange(3.0),))
    assert actions.record(folder, subject(work), None, False, "--reason").state == "recorded"
    assert actions.check(folder, subject(Work(np.subtract, (np.ones(3), 2)))).state == "matches"


def bfloat16(values):
    bits = np.asarray(values, "float32").view("uint32")
    return Tensor("bfloat16", bits.shape, ((bits + 0x8000) >> 16).astype("uint16").tobytes())


def store(result, exact=None, inputs=None):
    """Return a result's manifest, and a function that says how another result differs from it."""
    float64_results = None if exact is None else {"output": tensors.pack(exact)}
    tolerances = calibrate(inputs or {}, {"output": result}, float64_results, Tolerance())
    results = entries.to_entries({"output": result}, tolerances, files := {})
    text = manifest.encode(manifest.Manifest(id="a", owner=Owner("pytest", "", ""), inputs={}, results=results))
    stored = manifest.decode(text, "a.json").results
    return text, lambda actual: entries.compare_results(
        stored, lambda name: tensor_bytes(files[name]), {"output": actual}
    )


@given(st.integers(0, 2**32), st.integers(0, 39_999), st.sampled_from([np.nan, np.inf, 0.0]), st.floats(1e-10, 1e10))
@settings(max_examples=20)
def test_a_fingerprint_allows_rounding_and_catches_one_wrong_element(seed, index, wrong, scale):
    rng = np.random.default_rng(seed)
    values = (scale * rng.uniform(1, 2, 40_000) * rng.choice([-1, 1], 40_000)).astype("float32")
    _, check = store(tensors.pack(values))
    values *= (1 + rng.normal(0, 1e-6, 40_000)).astype("float32")
    assert check(tensors.pack(values)) == []
    values[index] = wrong
    assert "fingerprint" in check(tensors.pack(values))[0]


def test_a_fingerprint_catches_one_wrong_row_in_16_bits():
    rng = np.random.default_rng(0)
    values = rng.standard_normal((1 << 15, 32))
    _, check = store(bfloat16(values), values)
    assert check(bfloat16(values + rng.normal(0, 4e-3, values.shape))) == []
    for row in (0, 12_345):
        wrong = values.copy()
        wrong[row] = 0
        assert "fingerprint" in check(bfloat16(wrong))[0]


@pytest.mark.parametrize("tokens", [1, 16, 2048])
def test_a_large_channel_hides_no_error_in_a_golden(tokens):
    rng = np.random.default_rng(0)
    residual, branch = rng.standard_normal((2, tokens, 64))
    residual[:, 7] += 800
    exact = residual + 0.1 * branch
    _, check = store(bfloat16(exact), exact)
    assert check(bfloat16(exact * rng.normal(1, 3e-3, exact.shape))) == []
    assert check(bfloat16(residual))


@pytest.mark.parametrize("times", [np.arange(10.0) + 1.8e9, np.array(1.8e9 + 0.5)])
def test_timestamps_stay_precise_beside_float32_inputs(times):
    _, check = store(tensors.pack(times), times, {"args[0]": tensors.pack(np.float32([1]))})
    assert check(tensors.pack(times + 1e-6)) == []
    assert check(tensors.pack(times + 120))


@pytest.mark.parametrize("damage", [b'"outliers": [2, [7]]', b'"outliers": [1, [64]]', b'"buckets": 0'])
def test_an_impossible_entry_is_an_error(damage):
    values = np.ones((4, 64), "float32")
    values[:, 7] = 800
    text, _ = store(tensors.pack(values))
    with pytest.raises(UsageError, match=r"a\.json cannot be read"):
        manifest.decode(text.replace(b'"outliers": [1, [7]]', damage), "a.json")


def test_a_golden_of_a_mask_keeps_its_zeros():
    mask = np.triu(np.full((8, 8), -1e9, "float32"), 1)
    _, check = store(tensors.pack(mask), mask.astype(float))
    assert check(tensors.pack(mask - np.tri(8, dtype="float32")))


def test_a_clock_is_seen_to_move_and_rounding_is_not():
    def moves(first, second):
        return entries.moving_numbers(*({"time": tensors.pack(np.float64(value))} for value in (first, second)))

    assert moves(1800000000.5, 1800000000.501)
    assert moves(0.3, 0.1 + 0.2) == []
