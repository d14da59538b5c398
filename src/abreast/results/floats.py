"""Reads tensors' values, and says how far two tensors' elements may be apart.

An element passes when `|actual - expected| <= rtol * |expected| + atol`. Unless they are given, `rtol` follows
from the coarser dtype, and `atol` is `rtol` times the expected tensor's root mean square. Two rules keep large values
from hiding errors: see `find_outliers` and `rtol_beside_offset`.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from abreast.worker.protocol import Tensor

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

_OUTLIER_FACTOR = 1e3
"""A value this many times larger than both 1 and a tensor's small values is left out of the tensor's scale."""

_SMALL_VALUE_QUANTILE = 0.1
"""The small values are taken from this low, because fill values can make up most of a masked tensor."""

_WEAKEST_NEGATIVE_FILL = -9e3
_WEAKEST_POSITIVE_FILL = 1e8
_MAX_FILL_VALUES = 4
"""A mask holds zeros and a few fill values, such as -1e4, -1e9 and their sums."""

_OUTLIER_SLICE_FACTOR = 8
_ORDINARY_SLICE_QUANTILE = 0.75
"""A row or a channel is an outlier if it is this many times as large as three quarters of them."""

_MAX_OUTLIERS = 32
"""Language models have a handful of outlier channels. With many more, the values only have a long tail."""

_SPILLED_RTOL = {False: 8e-6, True: 1e-12}
"""This share of a tensor's scale may spill from its outliers into every element, by whether it is in float64.

The first is 64 rounding steps of float32, in which narrower dtypes are summed too. float64 can afford more steps.
"""

_MIN_ACTIVATION = 0.01
"""In 16 bits, an outlier's rounding step can exceed its neighbours. Neighbours this large are still taken for data."""

_OFFSET_RTOL = 1e-10
_SINGLE_FLOAT_RTOL = 1e-9
"""The least `rtol` for float64 values that lie close together, and that of a single one, as in `math.isclose`."""

_MEDIAN_FACTOR = 4
_MIN_VALUES_FOR_MEDIAN = 64
"""Two random draws of this many values do not have medians that differ by `_MEDIAN_FACTOR`."""

_ROUND_FLOAT_BITS = 12
_ROUND_INTEGER_LIMIT = 2**20
"""A float with no more bits than this, or a whole one below the limit, fits float32 without having come from it."""

_CHUNK_SIZE = 1 << 20
"""Large tensors are compared or sampled this many elements at a time, to limit memory and time."""


class Outliers(NamedTuple):
    """The few slices of a tensor that are far larger than the rest, such as one channel of a hidden state."""

    axis: int
    indices: tuple[int, ...]

    def mask(self, shape: tuple[int, ...]) -> NDArray[np.bool_]:
        """Return whether each element of the flattened tensor lies in one of these slices."""
        mask = np.zeros(shape, bool)
        mask.swapaxes(0, self.axis)[list(self.indices)] = True
        return mask.ravel()


def find_outliers(values: NDArray[Any], shape: tuple[int, ...]) -> Outliers | None:
    """Return the outliers along the axis where leaving them out lowers the tensor's scale most."""
    if values.size < 2 or not (unit := scale(values)):
        return None
    with np.errstate(all="ignore"):
        squares = np.abs(values).astype(np.result_type(values.real.dtype, np.float32), copy=False).reshape(shape)
        squares[~np.isfinite(squares)] = 0
        squares /= unit
        squares *= squares
        by_axis = [squares.mean(tuple(set(range(len(shape))) - {axis})) for axis in range(len(shape))]
    candidates = []
    for axis, slices in enumerate(by_axis):
        if not (slices > 0).any():
            continue
        ordinary = float(np.quantile(slices[slices > 0], _ORDINARY_SLICE_QUANTILE, method="lower"))
        large = np.flatnonzero(slices / _OUTLIER_SLICE_FACTOR**2 > ordinary)
        if large.size:
            large = np.sort(large[np.argsort(slices[large])[-_MAX_OUTLIERS:]])
            candidates.append((float(np.delete(slices, large).mean()), Outliers(axis, tuple(large.tolist()))))
    return min(candidates)[1] if candidates else None


def ordinary_scale(ordinary: NDArray[Any], whole_scale: float, rtol: float) -> float:
    """Return the scale for the values beside a tensor's outliers, which is at most the whole tensor's.

    Values that may be only the outliers' rounding errors, as beside the peak of a spectrum, keep the whole scale.
    """
    own_scale = scale(ordinary)
    is_activation = rtol >= RTOL["float16"] and own_scale >= _MIN_ACTIVATION
    if own_scale <= rtol * whole_scale and not is_activation:
        return whole_scale
    spilled_scale = _SPILLED_RTOL[rtol <= RTOL["float64"]] / rtol * whole_scale
    return min(whole_scale, max(own_scale, spilled_scale))


def rtol_beside_offset(values: NDArray[Any], rtol: float) -> float:
    """Return a smaller `rtol` for float64 values that share a large offset, as timestamps do.

    The tolerance then follows their spread, because the offset says nothing about how precise they are.
    """
    if values.size == 1:
        return min(rtol, _SINGLE_FLOAT_RTOL)
    sample = _sample(values)
    sample = sample[np.isfinite(sample) & (sample != 0)]
    if not sample.size:
        return rtol
    with np.errstate(all="ignore"):
        sample = sample / np.abs(sample).max()
        relative_spread = float(sample.std() / np.sqrt(np.mean(np.abs(sample) ** 2)))
    return min(rtol, max(rtol * relative_spread, _OFFSET_RTOL))


def _sample(values: NDArray[Any]) -> NDArray[Any]:
    if values.size <= _CHUNK_SIZE:
        return values
    return values[np.random.default_rng(0).integers(values.size, size=_CHUNK_SIZE)]


def fits_float32(values: NDArray[Any]) -> bool:
    """Return whether these are float64 values that float32 holds exactly.

    That is what `.item()` and `.tolist()` give for a float32 tensor, and such values are no more precise than float32.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        return bool(values.dtype == float and np.array_equal(values.astype("float32"), values, equal_nan=True))


def are_round_figures(values: NDArray[Any]) -> bool:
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
    with np.errstate(invalid="ignore"):
        values = _to_float64(_sample(values))
    values = values[np.isfinite(values)]
    if not values.any():
        return 0.0
    if _is_mask(values):
        return 1.0  # Its zeros are added to scores of about this size.
    sizes = np.abs(values)
    sizes = _without_fill_values(sizes)
    largest = sizes.max()  # Dividing by it keeps the squares from overflowing.
    return float(largest * np.sqrt(np.mean((sizes / largest) ** 2)))


def _is_mask(values: NDArray[Any]) -> bool:
    fills = values.real[values != 0]
    are_large = (fills <= _WEAKEST_NEGATIVE_FILL) | (fills >= _WEAKEST_POSITIVE_FILL)
    return fills.size < values.size and bool(are_large.all()) and np.unique(fills).size <= _MAX_FILL_VALUES


def _without_fill_values(sizes: NDArray[Any]) -> NDArray[Any]:
    """Drop a large maximum that repeats, and then whatever is far above the small values."""
    largest = sizes.max()
    if largest > _OUTLIER_FACTOR and (sizes == largest).sum() > 1 and sizes[sizes < largest].any():
        sizes = sizes[sizes < largest]
    small = float(np.quantile(sizes[sizes > 0], _SMALL_VALUE_QUANTILE, method="lower"))
    is_ordinary: NDArray[np.bool_] = sizes / _OUTLIER_FACTOR <= max(1.0, small)
    return sizes[is_ordinary]


def differ_in_distribution(expected: NDArray[Any], actual: NDArray[Any]) -> bool:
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


def failing_elements(expected: NDArray[Any], actual: NDArray[Any], rtol: float, atol: float) -> tuple[int, float, int]:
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
