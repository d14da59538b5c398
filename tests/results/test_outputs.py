import dataclasses
import decimal
import enum
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

from abreast.results.outputs import Tolerance, differences
from abreast.worker import trees

X = np.random.default_rng(0).standard_normal((64, 64)).astype("float32")
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | st.complex_numbers()
nested = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=15)


def compare(expected, actual, **tolerance):
    snapshots = [trees.snapshot({"output": value}) for value in (expected, actual)]
    return [str(difference) for difference in differences(*snapshots, Tolerance(**tolerance))]


def changed(array, index, value):
    copy = array.copy()
    copy[index] = value
    return copy


@dataclasses.dataclass
class Record:
    value: object
    _cache: object = None


@given(nested, st.booleans())
def test_a_value_matches_a_copy_of_itself(value, same_dtype):
    assert compare(value, pickle.loads(pickle.dumps(value)), same_dtype=same_dtype) == []


@given(nested, nested, st.booleans())
def test_any_two_values_can_be_compared(first, second, same_dtype):
    assert compare([first, "a"], [second, "b"], same_dtype=same_dtype)[-1] == "output[1]: 'b', expected 'a'"


@given(st.integers(-25, 25), st.integers(0, X.size - 1))
def test_tolerance_follows_the_scale(exponent, index):
    scaled = X.ravel() * np.float32(10.0**exponent)
    assert compare(scaled, np.nextafter(scaled, np.float32("inf"))) == []
    assert compare(scaled, scaled * 0)
    assert compare(scaled, scaled * np.float32(1.001))
    assert f"at [{index}]" in compare(scaled, changed(scaled, index, scaled[index] + 10.0**exponent / 100))[0]


@pytest.mark.parametrize(
    ("expected", "actual", "message"),
    [
        (X, changed(X, (0, 17), X[0, 17] + 0.31), "max error 0.31 at [0, 17]"),
        (X, X[:1], "shape [1, 64], expected [64, 64]"),
        (X, X.astype("float16"), "dtype float16, expected float32"),
        (X, changed(X, (1, 1), np.nan), "worst at [1, 1] (nan"),
        (changed(X, (1, 1), np.inf), changed(X, (1, 1), -np.inf), "(-inf, expected inf)"),
        (np.triu(np.full_like(X, -1e9)) + X, np.triu(np.full_like(X, -1e9)) + X * 1.01, "max error"),
        (np.where(X > 2, X, -1e9), np.where(X > 2, -X, -1e9), "max error"),
        (np.array([2**62]), np.array([2**62 + 1]), "1 of 1 differ"),
        (10**30, 10**30 + 1, "expected"),
        ([2**63, -1], [2**63 + 1, -1], "expected"),
        (1000001.0, 1000002.0, "1000002, expected 1000001"),
        (0.1, 0.1001, "0.1001, expected 0.1"),
        ([10**9, 0.5], [10**9 + 1, 0.5], "output[0]"),
        (X, None, "None, expected float32 tensor [64, 64]"),
        ((X, X), (X,), "1 items, expected 2"),
        ({"a": 1, "b": 2}, {"a": 1}, "lacks key 'b'"),
        ({"a": [1, {"b": "x"}]}, {"a": [1, {"b": "y"}]}, "output['a'][1]['b']: 'y', expected 'x'"),
        ("a" * 100 + "b", "a" * 100 + "c", "from position 100"),
        ({1, 2}, {1, 3}, "3, expected 2"),
        (Record(1), Record(2), "output['value']"),
        (decimal.Decimal("1.5"), decimal.Decimal("1.6"), "'1.6'"),
        (np.array(["a", "b"]), np.array(["a", "c"]), "output.values[1]"),
        (np.array([1 + 1j]), np.array([1 - 1j]), "max error 2"),
        (pd.DataFrame({"a": [1.0]}), pd.DataFrame({"a": [2.0]}), "max error 1"),
        (scipy.sparse.eye(3), 2 * scipy.sparse.eye(3), "max error 1"),
        (object(), None, "None, expected object"),
    ],
)
def test_differences(expected, actual, message):
    assert message in compare(expected, actual)[0]


@pytest.mark.parametrize(
    ("expected", "actual"),
    [
        (X, np.asfortranarray(X)),
        (X, X.astype(">f4")),
        (changed(X, (0, 0), np.nan), changed(X, (0, 0), -np.nan)),
        (0.1 + 0.2, 0.3),
        ((3000849.0, 0.1), (3000846.25, 0.1)),
        ([1.0, 1e-17], [1.0, -2e-17]),
        (float(X.sum()), float(X.T.copy()[::-1].sum())),
        (np.float64(1.5), 1.5),
        (enum.Enum("Colour", "red").red, enum.Enum("Colour", "red").red),
    ],
)
def test_matches(expected, actual):
    assert compare(expected, actual) == []


def test_variants_may_differ_in_dtype_and_container():
    assert compare(X.astype("float64"), X.astype("float16"), same_dtype=False) == []
    assert compare(X.tolist(), X, same_dtype=False) == []
    assert compare(X.tolist(), X.T, same_dtype=False)


def test_given_tolerances_replace_the_defaults():
    assert compare(X, X * 1.01, rtol=0.02) == []
    assert compare(X, X + 0.01, atol=0.02) == []
    assert compare(X, np.nextafter(X, 9), rtol=0, atol=0)


def test_opaque_objects_are_named_and_do_not_count_as_values():
    assert trees.snapshot({"output": [None, object(), iter([1])]})[1:3] == (False, ("list_iterator", "object"))


@pytest.mark.parametrize("convert", [str, str.encode])
@pytest.mark.parametrize(
    ("actual", "message"),
    [("https://me:hunter3@example.org/a", "a credential differs"), ("https://you:hunter2@example.org/b", "b'")],
)
def test_an_excerpt_of_a_text_holds_no_password(convert, actual, message):
    [difference] = compare(convert("https://me:hunter2@example.org/a"), convert(actual))
    assert message in difference
    assert "hunter" not in difference
    assert "2@" not in difference


@pytest.mark.parametrize("shape", [(64,), (1, 1, 64), (2, 16, 64)])
def test_a_large_channel_hides_no_error(shape):
    residual, branch = np.random.default_rng(0).standard_normal((2, *shape))
    residual[..., 7] += 800
    residual[..., 9] -= 60
    expected = (residual + 0.05 * branch).astype("float16")
    assert compare(expected, np.nextafter(expected, np.float16(1e4))) == []
    assert compare(expected, residual.astype("float16"))
    assert "7] (0, expected" in compare(expected, changed(expected, (..., 7), 0))[0]


def test_the_rounding_errors_beside_a_peak_keep_its_tolerance():
    wave = np.sin(np.arange(256) * np.pi / 8).astype("float32")
    assert compare(np.fft.fft(wave), np.fft.fft(wave.astype(float)).astype("complex64")) == []
    q = np.linalg.qr(X)[0]
    assert compare(q @ q.T, q.T @ q) == []


@pytest.mark.parametrize(
    "layout",
    [
        lambda time: time,
        lambda time: time + 0.5,
        lambda time: time + np.arange(10.0),
        lambda time: (time + np.arange(20.0)).tolist(),
        lambda time: time + np.linspace(0, 3e7, 100),
        lambda time: np.stack([time + np.arange(64.0), X[0], X[1]], axis=1),
    ],
)
def test_a_timestamp_is_not_judged_by_its_size(layout):
    assert compare(layout(1.8e9), layout(1.8e9 + 1e-6)) == []
    assert compare(layout(1.8e9), layout(1.8e9 + 120))


def test_a_gradient_that_is_only_rounding_error_matches_another_but_not_a_real_one():
    def compare_biases(expected, actual):
        sides = [{"gradient of weight": X, "gradient of bias": bias} for bias in (expected, actual)]
        return list(differences(*map(trees.snapshot, sides), Tolerance()))

    assert compare_biases(X[0] * 2e-6, X[1] * 2e-6) == []
    assert compare_biases(X[0] * 1e-4, X[1] * 2e-6)


@pytest.mark.parametrize("fill", [-1e4, -1e9, 1e9, np.finfo("float32").min])
def test_the_zeros_of_a_mask_are_not_judged_by_its_fill_value(fill):
    mask = np.triu(np.full((8, 8), fill, "float32"), 1)
    assert compare(mask, changed(mask, (3, 0), 1e-7)) == []
    assert compare(mask, changed(mask, (3, 0), -0.1))


def test_a_message_has_enough_digits_to_show_the_difference():
    assert compare(1800000000.5, 1800000010.5) == ["1800000010.5, expected 1800000000.5"]
