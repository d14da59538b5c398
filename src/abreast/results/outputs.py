"""Compares results, for every command. Structure, shape and dtype come first; then values, by dtype and scale.

An element passes when `|actual - expected| <= rtol * |expected| + atol`. Unless they are given, `rtol` follows
from the coarser dtype, and `atol` is `rtol` times the expected tensor's root mean square.
"""

import math
import reprlib
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from abreast.common.redaction import redact
from abreast.worker import gradients
from abreast.worker.protocol import Opaque, Snapshot, Tensor, Tree

RTOL = {
    "float64": 1e-7,
    "complex128": 1e-7,
    "float32": 5e-5,
    "complex64": 5e-5,
    "float16": 4e-3,
    "complex32": 4e-3,
    "bfloat16": 3e-2,
    "float8_e4m3fn": 0.125,
    "float8_e4m3fnuz": 0.125,
    "float8_e5m2": 0.25,
    "float8_e5m2fnuz": 0.25,
}
"""The default `rtol` of each floating dtype. Every other dtype is compared exactly."""

_MIN_TENSOR_LIST_LENGTH = 16
"""A list of this many numbers is compared as one tensor. A shorter one tends to hold unrelated figures."""

_LIST_SCALE_SHARE = 1e-3
"""A float in a list has at least this share of the list's scale, because it may be the others' rounding error."""

_GRADIENT_SCALE_SHARE = 0.02
"""A gradient has at least this share of the largest gradient's scale.

Some should be exactly zero, such as that of a bias before a softmax, and hold only the others' rounding errors.
"""

_OUTLIER_FACTOR = 1e3
"""A value this many times larger than both 1 and a tensor's small values is left out of the tensor's scale."""

_SMALL_VALUE_QUANTILE = 0.1
"""The small values are taken from this low, because fill values can make up most of a masked tensor."""

_MEDIAN_FACTOR = 4
_MIN_VALUES_FOR_MEDIAN = 64
"""Two random draws of this many values do not have medians that differ by `_MEDIAN_FACTOR`."""

_ROUND_FLOAT_BITS = 12
_ROUND_INTEGER_LIMIT = 2**20
"""A float with no more bits than this, or a whole one below the limit, fits float32 without having come from it."""

_CHUNK_SIZE = 1 << 20
"""Large tensors are compared or sampled this many elements at a time, to limit memory and time."""

_QUOTED_LENGTH = 30
_CREDENTIAL_SEARCH_LENGTH = 10_000
"""A message quotes a little of two texts that differ. Credentials are looked for this far on either side."""

_NUMBER_TYPES = {bool, int, float, complex}


class Tolerance(NamedTuple):
    """How far results may differ. None leaves `rtol` or `atol` to the dtype and the scale."""

    rtol: float | None = None
    atol: float | None = None
    same_dtype: bool = True  # False also lets a list match a tensor, and an opaque object match anything


STEP_TOLERANCE = Tolerance(0.05, 0.0)
"""An optimizer's step gets a wide tolerance, because it is rounded to the weights' own precision."""


class Difference(NamedTuple):
    path: str
    text: str
    structural: bool = False  # no other draw of random values would explain it

    def __str__(self) -> str:
        return self.text if self.path == "output" else f"{self.path}: {self.text}"


def differences(expected: Snapshot, actual: Snapshot, tolerance: Tolerance) -> Iterator[Difference]:
    """Yield every way in which two snapshots disagree, over the parts that both have."""
    gradient_floor = None  # It is slow to compute, and most gradients are identical.
    for name, part in expected.parts.items():
        if name not in actual.parts or _identical(part, actual.parts[name]):
            continue
        if name == gradients.WEIGHT_STEP:
            comparer = _TreeComparer(STEP_TOLERANCE)
        elif name.startswith(gradients.GRADIENT_PREFIX):
            if gradient_floor is None:
                gradient_floor = _GRADIENT_SCALE_SHARE * _largest_gradient_scale(expected)
            comparer = _TreeComparer(tolerance, gradient_floor)
        else:
            comparer = _TreeComparer(tolerance)
        yield from comparer.compare(part, actual.parts[name], name)


def _largest_gradient_scale(snapshot: Snapshot) -> float:
    scales = [
        scale(decode(part))
        for name, part in snapshot.parts.items()
        if name.startswith(gradients.GRADIENT_PREFIX) and isinstance(part, Tensor)
    ]
    return max(scales, default=0.0)


def _identical(expected: Tree, actual: Tree) -> bool:
    return type(expected) is type(actual) and bool(expected == actual)


class _TreeComparer(NamedTuple):
    tolerance: Tolerance
    min_scale: float = 0.0

    def compare(self, expected: Tree, actual: Tree, path: str) -> Iterator[Difference]:
        if _identical(expected, actual) or (isinstance(expected, Opaque) and isinstance(actual, Opaque)):
            return
        is_lenient = not self.tolerance.same_dtype
        if is_lenient and (isinstance(expected, Opaque) or isinstance(actual, Opaque)):
            return
        if numbers := _both_as_numbers(expected, actual, is_lenient):
            yield from self._compare_numbers(*numbers, path)
        elif type(expected) is not type(actual):
            yield Difference(path, f"{_type_name(actual)}, expected {_type_name(expected)}", structural=True)
        elif isinstance(expected, list):
            yield from self._compare_lists(expected, actual, path)
        elif isinstance(expected, dict):
            yield from self._compare_dicts(expected, actual, path)
        elif isinstance(expected, (str, bytes)):
            yield Difference(path, _describe_texts(expected, actual))
        else:
            yield Difference(path, _describe_values(expected, actual))

    def _compare_lists(self, expected: list[Tree], actual: list[Tree], path: str) -> Iterator[Difference]:
        if len(expected) != len(actual):
            yield Difference(path, f"{len(actual)} items, expected {len(expected)}", structural=True)
            return
        comparer = self
        if floats := [item for item in expected if type(item) is float]:
            comparer = self._replace(min_scale=_LIST_SCALE_SHARE * scale(np.array(floats)))
        for index, (expected_item, actual_item) in enumerate(zip(expected, actual, strict=True)):
            yield from comparer.compare(expected_item, actual_item, f"{path}[{index}]")

    def _compare_dicts(self, expected: dict[Any, Tree], actual: dict[Any, Tree], path: str) -> Iterator[Difference]:
        if missing := expected.keys() - actual:
            yield Difference(path, f"lacks key {min(map(reprlib.repr, missing))}", structural=True)
        elif extra := actual.keys() - expected:
            yield Difference(path, f"has the extra key {min(map(reprlib.repr, extra))}", structural=True)
        else:
            for key, value in expected.items():
                yield from self.compare(value, actual[key], f"{path}[{key!r}]")

    def _compare_numbers(self, expected: _Numbers, actual: _Numbers, path: str) -> Iterator[Difference]:
        if expected.shape != actual.shape:
            yield Difference(path, f"shape {list(actual.shape)}, expected {list(expected.shape)}", structural=True)
            return
        if self.tolerance.same_dtype and expected.is_tensor and actual.is_tensor and expected.dtype != actual.dtype:
            yield Difference(path, f"dtype {actual.dtype}, expected {expected.dtype}", structural=True)
            return
        count, error, index = _failing_elements(expected.values, actual.values, *self._rtol_and_atol(expected, actual))
        if not count:
            return
        text = f"{_format_number(actual.values[index])}, expected {_format_number(expected.values[index])}"
        if expected.shape:
            position = [int(coordinate) for coordinate in np.unravel_index(index, expected.shape)]
            worst = f"max error {error:.3g}" if math.isfinite(error) else "worst"
            text = f"{worst} at {position} ({text}); {count:,} of {expected.values.size:,} differ"
        yield Difference(path, text, _differ_in_distribution(expected.values, actual.values))

    def _rtol_and_atol(self, expected: _Numbers, actual: _Numbers) -> tuple[float, float]:
        rtol, atol = self.tolerance.rtol, self.tolerance.atol
        if expected.dtype not in RTOL and actual.dtype not in RTOL:
            rtol = 0.0  # Whole numbers are indices and counts, to which a tolerance for floats does not apply.
        elif rtol is None:
            rtol = max(RTOL.get(expected.dtype, 0.0), RTOL.get(actual.dtype, 0.0))
        if atol is None:
            atol = rtol * max(scale(expected.values), self.min_scale) if rtol else 0.0
        return rtol, atol


class _Numbers(NamedTuple):
    values: NDArray[Any]  # flat
    shape: tuple[int, ...]
    dtype: str  # only a guess, for Python's own numbers
    is_tensor: bool


def _both_as_numbers(expected: Tree, actual: Tree, is_lenient: bool) -> tuple[_Numbers, _Numbers] | None:
    """Return two trees as arrays, or None if they are not to be compared as arrays."""
    has_tensor = isinstance(expected, Tensor) or isinstance(actual, Tensor)
    has_list = isinstance(expected, list) or isinstance(actual, list)
    if has_list and has_tensor and not is_lenient:
        return None
    if has_list and not has_tensor and not _are_tensor_like_lists(expected, actual):
        return None
    expected_numbers, actual_numbers = _as_numbers(expected), _as_numbers(actual)
    if expected_numbers and actual_numbers:
        return expected_numbers, actual_numbers
    return None


def _are_tensor_like_lists(expected: Tree, actual: Tree) -> bool:
    if not (isinstance(expected, list) and isinstance(actual, list)):
        return False
    if len(expected) != len(actual) or len(expected) < _MIN_TENSOR_LIST_LENGTH:
        return False
    # A list of mixed types is compared item by item, so that whole numbers among floats must be exact.
    return set(map(type, expected)) in ({float}, {int}, {complex})


def _as_numbers(tree: Tree) -> _Numbers | None:
    if isinstance(tree, Tensor):
        return _Numbers(decode(tree), tree.shape, tree.dtype, is_tensor=True)
    if not _is_numeric(tree):
        return None
    try:
        array = np.array(tree)
    except ValueError, OverflowError:  # The lists are ragged.
        return None
    is_list_of_ints = isinstance(tree, list) and set(map(type, tree)) == {int}
    if array.dtype == object or (is_list_of_ints and array.dtype.kind == "f"):  # The integers need over 64 bits.
        return None
    dtype = array.dtype.name
    if fits_float32(array) and not _are_round_figures(array):
        dtype = "float32"
    return _Numbers(array.ravel(), array.shape, dtype, is_tensor=False)


def _is_numeric(tree: Tree) -> bool:
    if isinstance(tree, list):
        return set(map(type, tree)) <= _NUMBER_TYPES or all(map(_is_numeric, tree))
    return type(tree) in _NUMBER_TYPES


def fits_float32(values: NDArray[Any]) -> bool:
    """Return whether these are float64 values that float32 holds exactly.

    That is what `.item()` and `.tolist()` give for a float32 tensor, and such values are no more precise than float32.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        return bool(values.dtype == float and np.array_equal(values.astype("float32"), values, equal_nan=True))


def _are_round_figures(values: NDArray[Any]) -> bool:
    """Return whether all the values are counts or short fractions, such as 3.0 or 0.25."""
    with np.errstate(over="ignore", invalid="ignore"):
        mantissas = np.frexp(values)[0] * 2**_ROUND_FLOAT_BITS
        is_short = mantissas == np.round(mantissas)
        is_count = (values == np.round(values)) & (np.abs(values) < _ROUND_INTEGER_LIMIT)
        return bool((is_short | is_count | ~np.isfinite(values)).all())


def decode(tensor: Tensor) -> NDArray[Any]:
    """Return a tensor's values as a flat array.

    Floats that numpy lacks are widened. An unknown dtype is read as unsigned integers, and so compared exactly.
    """
    if tensor.dtype == "bfloat16":  # It is the upper half of a float32.
        return (np.frombuffer(tensor.data, np.uint16).astype(np.uint32) << 16).view(np.float32)
    if tensor.dtype == "complex32":
        return np.frombuffer(tensor.data, np.float16).astype(np.float32).view(np.complex64)
    if tensor.dtype.startswith("float8") and tensor.dtype in RTOL:
        return _float8_values(tensor.dtype)[np.frombuffer(tensor.data, np.uint8)]
    if tensor.dtype in np.sctypeDict and "_e" not in tensor.dtype:  # JAX adds dtypes such as float4_e2m1fn to numpy.
        return np.frombuffer(tensor.data, tensor.dtype)
    item_size = len(tensor.data) // max(1, math.prod(tensor.shape))
    return np.frombuffer(tensor.data, f"u{item_size or 1}")


@cache
def _float8_values(dtype: str) -> NDArray[np.float32]:
    """Return the value of each of the 256 bytes. The upper 128 are the negatives of the lower 128."""
    mantissa_bits = int(dtype[len("float8_e4m")])
    has_unsigned_zero = dtype.endswith("uz")
    codes = np.arange(128)
    exponents = codes >> mantissa_bits
    fractions = codes % (1 << mantissa_bits) / (1 << mantissa_bits)
    bias = 64 >> mantissa_bits
    if not has_unsigned_zero:
        bias -= 1
    magnitudes = np.where(exponents, 1 + fractions, 2 * fractions) * 2.0 ** (exponents - bias)
    if dtype == "float8_e5m2":
        magnitudes[124:] = [np.inf, np.nan, np.nan, np.nan]
    elif not has_unsigned_zero:
        magnitudes[127] = np.nan
    values = np.concatenate([magnitudes, -magnitudes]).astype(np.float32)
    if has_unsigned_zero:
        values[128] = np.nan  # NaN takes the place of negative zero.
    return values


def _to_float64(values: NDArray[Any]) -> NDArray[Any]:
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def scale(values: NDArray[Any]) -> float:
    """Return the root mean square, without infinities or fill values such as an attention mask's -1e9."""
    if values.size > _CHUNK_SIZE:
        values = values[np.random.default_rng(0).integers(values.size, size=_CHUNK_SIZE)]
    with np.errstate(invalid="ignore"):
        sizes = np.abs(_to_float64(values))
    sizes = sizes[np.isfinite(sizes)]
    if not sizes.any():
        return 0.0
    sizes = _without_fill_values(sizes)
    largest = sizes.max()  # Dividing by it keeps the squares from overflowing.
    return float(largest * np.sqrt(np.mean((sizes / largest) ** 2)))


def _without_fill_values(sizes: NDArray[Any]) -> NDArray[Any]:
    """Drop a large maximum that repeats, and then whatever is far above the small values."""
    largest = sizes.max()
    if largest > _OUTLIER_FACTOR and (sizes == largest).sum() > 1 and sizes[sizes < largest].any():
        sizes = sizes[sizes < largest]
    small = float(np.quantile(sizes[sizes > 0], _SMALL_VALUE_QUANTILE, method="lower"))
    is_ordinary: NDArray[np.bool_] = sizes / _OUTLIER_FACTOR <= max(1.0, small)
    return sizes[is_ordinary]


def _differ_in_distribution(expected: NDArray[Any], actual: NDArray[Any]) -> bool:
    """Return whether randomness cannot explain the difference: there are new NaNs, or the magnitude has changed."""
    stride = max(1, expected.size // _CHUNK_SIZE)
    with np.errstate(invalid="ignore"):
        expected_sizes = np.abs(_to_float64(expected[::stride]))
        actual_sizes = np.abs(_to_float64(actual[::stride]))
    if np.isfinite(expected_sizes).all() and not np.isfinite(actual_sizes).all():
        return True
    expected_sizes = expected_sizes[expected_sizes > 0]
    actual_sizes = actual_sizes[actual_sizes > 0]
    if expected_sizes.size < _MIN_VALUES_FOR_MEDIAN:
        return False
    if not actual_sizes.size:
        return True
    median = np.median(expected_sizes)
    return not (median / _MEDIAN_FACTOR < np.median(actual_sizes) < median * _MEDIAN_FACTOR)


def _failing_elements(expected: NDArray[Any], actual: NDArray[Any], rtol: float, atol: float) -> tuple[int, float, int]:
    """Return how many elements are outside the tolerance, the largest error among them, and its index."""
    count = 0
    worst_error, worst_index = -1.0, 0
    for start in range(0, expected.size, _CHUNK_SIZE):
        expected_chunk = expected[start : start + _CHUNK_SIZE]
        actual_chunk = actual[start : start + _CHUNK_SIZE]
        with np.errstate(invalid="ignore", over="ignore"):
            both_nan = (expected_chunk != expected_chunk) & (actual_chunk != actual_chunk)
            failing = (expected_chunk != actual_chunk) & ~both_nan
            if not failing.any():
                continue
            errors = np.abs(_to_float64(actual_chunk) - _to_float64(expected_chunk))
            if rtol or atol:
                failing &= ~(np.isfinite(errors) & (errors <= rtol * np.abs(_to_float64(expected_chunk)) + atol))
        count += int(failing.sum())
        errors[np.isnan(errors)] = np.inf
        errors[~failing] = -1.0
        if errors.max() > worst_error:
            worst_error = float(errors.max())
            worst_index = start + int(errors.argmax())
    return count, worst_error, worst_index


def _format_number(value: Any) -> str:
    return f"{value.item():.8g}" if value.dtype.kind in "fc" else str(value.item())


def _type_name(tree: Tree) -> str:
    if isinstance(tree, Tensor):
        return f"{tree.dtype} tensor {list(tree.shape)}"
    if isinstance(tree, Opaque):
        return tree.kind
    return "None" if tree is None else type(tree).__name__


def _describe_values(expected: object, actual: object) -> str:
    return f"{reprlib.repr(actual)}, expected {reprlib.repr(expected)}"


def _describe_texts(expected: str | bytes, actual: str | bytes) -> str:
    """Quote two texts from where they differ.

    Credentials are masked first, because they can no longer be recognised in a short excerpt.
    """
    position = _first_difference(expected, actual)
    nearby = slice(max(0, position - _CREDENTIAL_SEARCH_LENGTH), position + _CREDENTIAL_SEARCH_LENGTH)
    expected, actual = _mask(expected[nearby]), _mask(actual[nearby])
    if expected == actual:
        return f"from position {position}: a credential differs"
    if max(len(expected), len(actual)) <= _QUOTED_LENGTH:
        return _describe_values(expected, actual)
    start = _first_difference(expected, actual)
    quoted = slice(start, start + _QUOTED_LENGTH)
    return f"from position {position}: {actual[quoted]!r}, expected {expected[quoted]!r}"


def _first_difference(expected: str | bytes, actual: str | bytes) -> int:
    length = min(len(expected), len(actual))
    return next((index for index in range(length) if expected[index] != actual[index]), length)


def _mask(text: str | bytes) -> str | bytes:
    if isinstance(text, bytes):
        return redact(text.decode("latin-1")).encode("latin-1")
    return redact(text)
