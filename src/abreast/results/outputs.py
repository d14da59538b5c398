"""The one comparison of results. Structure, shape and dtype come first; then values, by dtype and scale.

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

from abreast.worker.gradients import PREFIX as GRADIENT
from abreast.worker.gradients import STEP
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
_RECORD = 16  # a list this short holds unlike things, each compared by itself
_NEIGHBOURS = 1e-3  # of their scale, within which an item may be their rounding error
_CHUNK = 1 << 20
_NUMBERS = {bool, int, float, complex}


class Tolerance(NamedTuple):
    rtol: float | None = None
    atol: float | None = None
    same_dtype: bool = True


STEP_TOLERANCE = Tolerance(0.05, 0.0)
"""For an optimizer's step, which is rounded to the weights' own precision."""


class Difference(NamedTuple):
    path: str
    text: str
    structural: bool = False  # no other draw of random values would explain it

    def __str__(self) -> str:
        return self.text if self.path == "output" else f"{self.path}: {self.text}"


def differences(expected: Snapshot, actual: Snapshot, tolerance: Tolerance) -> Iterator[Difference]:
    """Every way in which two snapshots disagree, over the parts that both have."""
    floor = None
    for name, part in expected.parts.items():
        if name not in actual.parts or _identical(part, actual.parts[name]):
            continue
        if name.startswith(GRADIENT) and floor is None:
            # A gradient that is zero on paper, as a softmax's bias has, holds the others' rounding errors.
            tensors = [t for n, t in expected.parts.items() if n.startswith(GRADIENT) and isinstance(t, Tensor)]
            floor = 0.02 * max((scale(decode(tensor)) for tensor in tensors), default=0.0)
        least_scale = floor if floor and name.startswith(GRADIENT) else 0.0
        yield from _Walk(STEP_TOLERANCE if name == STEP else tolerance, least_scale).compare(
            part, actual.parts[name], name
        )


def _identical(expected: Tree, actual: Tree) -> bool:
    return type(expected) is type(actual) and bool(expected == actual)


class _Walk(NamedTuple):
    tolerance: Tolerance
    least_scale: float

    def compare(self, expected: Tree, actual: Tree, path: str) -> Iterator[Difference]:
        if _identical(expected, actual) or (isinstance(expected, Opaque) and isinstance(actual, Opaque)):
            return
        lenient = not self.tolerance.same_dtype
        if lenient and (isinstance(expected, Opaque) or isinstance(actual, Opaque)):
            return
        if numbers := _as_numbers(expected, actual, lenient):
            yield from self._compare_numbers(*numbers, path)
        elif type(expected) is not type(actual):
            yield Difference(path, f"{_kind(actual)}, expected {_kind(expected)}", True)
        elif isinstance(expected, list):
            if len(expected) != len(actual):
                yield Difference(path, f"{len(actual)} items, expected {len(expected)}", True)
                return
            floats = [item for item in expected if type(item) is float]
            inner = self._replace(least_scale=_NEIGHBOURS * scale(np.array(floats))) if floats else self
            for place, pair in enumerate(zip(expected, actual, strict=True)):
                yield from inner.compare(pair[0], pair[1], f"{path}[{place}]")
        elif isinstance(expected, dict):
            for word, keys in (("lacks", expected.keys() - actual), ("has the extra", actual.keys() - expected)):
                if keys:
                    yield Difference(path, f"{word} key {min(map(reprlib.repr, keys))}", True)
                    return
            for key, value in expected.items():
                yield from self.compare(value, actual[key], f"{path}[{key!r}]")
        else:
            yield Difference(path, _contrast(expected, actual))

    def _compare_numbers(self, expected: _Numbers, actual: _Numbers, path: str) -> Iterator[Difference]:
        if expected.shape != actual.shape:
            yield Difference(path, f"shape {list(actual.shape)}, expected {list(expected.shape)}", True)
            return
        if self.tolerance.same_dtype and expected.declared and actual.declared and expected.dtype != actual.dtype:
            yield Difference(path, f"dtype {actual.dtype}, expected {expected.dtype}", True)
            return
        rtol, atol = self.tolerance.rtol, self.tolerance.atol
        if rtol is None:
            rtol = max(RTOL.get(expected.dtype, 0.0), RTOL.get(actual.dtype, 0.0))
        if expected.dtype not in RTOL and actual.dtype not in RTOL:
            rtol = 0.0  # whole numbers are indices and counts: a tolerance for floats says nothing of them
        if atol is None:
            atol = rtol * max(scale(expected.values), self.least_scale) if rtol else 0.0
        count, error, place = _mismatches(expected.values, actual.values, rtol, atol)
        if count:
            values = f"{_number(actual.values[place])}, expected {_number(expected.values[place])}"
            if expected.shape:
                where = [int(index) for index in np.unravel_index(place, expected.shape)]
                lead = f"max error {error:.3g}" if math.isfinite(error) else "worst"
                values = f"{lead} at {where} ({values}); {count:,} of {expected.values.size:,} differ"
            yield Difference(path, values, _is_unlike(expected.values, actual.values))


class _Numbers(NamedTuple):
    values: NDArray[Any]  # flat
    shape: tuple[int, ...]
    dtype: str
    declared: bool  # a tensor has a dtype; Python's numbers only suggest one


def _as_numbers(expected: Tree, actual: Tree, lenient: bool) -> tuple[_Numbers, _Numbers] | None:
    pair = (expected, actual)
    tensors = [tree for tree in pair if isinstance(tree, Tensor)]
    lists = [tree for tree in pair if isinstance(tree, list)]
    if tensors and lists and not lenient:
        return None
    if not tensors and (len(lists) == 1 or (lists and len(expected) != len(actual))):
        return None
    # Whole numbers among floats are compared one by one, and so exactly.
    if (
        not tensors
        and lists
        and (len(expected) < _RECORD or set(map(type, expected)) not in ({float}, {int}, {complex}))
    ):
        return None
    first, second = _numbers(expected), _numbers(actual)
    return (first, second) if first and second else None


def _numbers(tree: Tree) -> _Numbers | None:
    if isinstance(tree, Tensor):
        return _Numbers(decode(tree), tree.shape, tree.dtype, True)
    if not _is_numeric(tree):
        return None
    try:
        array = np.array(tree)
    except ValueError, OverflowError:  # ragged
        return None
    kinds = set(map(type, tree)) if isinstance(tree, list) else set()
    if array.dtype == object or (kinds == {int} and array.dtype.kind == "f"):  # past 64 bits
        return None
    dtype = array.dtype.name
    if dtype == "float64":
        with np.errstate(over="ignore", invalid="ignore"):
            # What `.item()` and `.tolist()` give for float32 is no more precise than float32.
            narrow = np.array_equal(array.astype("float32"), array, equal_nan=True)
            fraction = np.frexp(array)[0] * 2**12
            exact = (fraction == np.round(fraction)) | ((array == np.round(array)) & (np.abs(array) < 2**20))
            short = (exact | ~np.isfinite(array)).all()  # counts and round figures
        dtype = "float32" if narrow and not short else dtype
    return _Numbers(array.ravel(), array.shape, dtype, False)


def _is_numeric(tree: Tree) -> bool:
    if isinstance(tree, list):
        return set(map(type, tree)) <= _NUMBERS or all(map(_is_numeric, tree))
    return type(tree) in _NUMBERS


def decode(tensor: Tensor) -> NDArray[Any]:
    """A tensor's values, flat. Formats that numpy lacks are widened; unknown ones stay bytes, compared exactly."""
    if tensor.dtype == "bfloat16":
        return (np.frombuffer(tensor.data, np.uint16).astype(np.uint32) << 16).view(np.float32)
    if tensor.dtype == "complex32":
        return np.frombuffer(tensor.data, np.float16).astype(np.float32).view(np.complex64)
    if tensor.dtype.startswith("float8") and tensor.dtype in RTOL:
        return _float8_values(tensor.dtype)[np.frombuffer(tensor.data, np.uint8)]
    if tensor.dtype in np.sctypeDict and "_e" not in tensor.dtype:
        return np.frombuffer(tensor.data, tensor.dtype)
    return np.frombuffer(tensor.data, f"u{len(tensor.data) // max(1, math.prod(tensor.shape)) or 1}")


@cache
def _float8_values(dtype: str) -> NDArray[np.float32]:
    width, unsigned_zero = int(dtype[len("float8_e4m")]), dtype.endswith("uz")
    code = np.arange(128)
    exponent, fraction = code >> width, code % (1 << width) / (1 << width)
    bias = (64 >> width) - 1 + unsigned_zero
    size = np.where(exponent, 1 + fraction, 2 * fraction) * 2.0 ** (exponent - bias)
    if dtype == "float8_e5m2":
        size[124:] = [np.inf, np.nan, np.nan, np.nan]
    elif not unsigned_zero:
        size[127] = np.nan
    values = np.concatenate([size, -size]).astype(np.float32)
    if unsigned_zero:
        values[128] = np.nan
    return values


def _wide(values: NDArray[Any]) -> NDArray[Any]:
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def scale(values: NDArray[Any]) -> float:
    """The root mean square, without infinities or fill values such as an attention mask's -1e9."""
    if values.size > _CHUNK:
        values = values[np.random.default_rng(0).integers(values.size, size=_CHUNK)]
    with np.errstate(invalid="ignore"):
        sizes = np.abs(_wide(values))
    sizes = sizes[np.isfinite(sizes)]
    if not sizes.any():
        return 0.0
    if (largest := sizes.max()) > 1e3 and (sizes == largest).sum() > 1 and sizes[sizes < largest].any():
        sizes = sizes[sizes < largest]
    sizes = sizes[sizes / 1e3 <= max(1.0, np.quantile(sizes[sizes > 0], 0.1, method="lower"))]
    return float(sizes.max() * np.sqrt(np.mean((sizes / sizes.max()) ** 2)))


def _is_unlike(expected: NDArray[Any], actual: NDArray[Any]) -> bool:
    """Whether two tensors are not even draws of one kind: NaNs where there were none, or another magnitude."""
    with np.errstate(invalid="ignore"):
        samples = [np.abs(_wide(values[:: max(1, values.size // _CHUNK)])) for values in (expected, actual)]
    if np.isfinite(samples[0]).all() and not np.isfinite(samples[1]).all():
        return True
    wanted, got = (sample[sample > 0] for sample in samples)
    return wanted.size >= 64 and not (got.size and np.median(wanted) / 4 < np.median(got) < np.median(wanted) * 4)


def _mismatches(expected: NDArray[Any], actual: NDArray[Any], rtol: float, atol: float) -> tuple[int, float, int]:
    """How many elements fail, the largest error among them, and its place."""
    count, worst, worst_place = 0, -1.0, 0
    for start in range(0, expected.size, _CHUNK):
        wanted, got = expected[start : start + _CHUNK], actual[start : start + _CHUNK]
        with np.errstate(invalid="ignore", over="ignore"):
            failing = (wanted != got) & ((wanted == wanted) | (got == got))  # NaN matches NaN
            if not failing.any():
                continue
            error = np.abs(_wide(got) - _wide(wanted))
            if rtol or atol:
                failing &= ~(np.isfinite(error) & (error <= rtol * np.abs(_wide(wanted)) + atol))
        count += int(failing.sum())
        error = np.where(failing, np.where(np.isnan(error), np.inf, error), -1.0)
        if error.max() > worst:
            worst, worst_place = float(error.max()), start + int(error.argmax())
    return count, worst, worst_place


def _number(value: Any) -> str:
    return f"{value.item():.8g}" if value.dtype.kind in "fc" else str(value.item())


def _kind(tree: Tree) -> str:
    if isinstance(tree, Tensor):
        return f"{tree.dtype} tensor {list(tree.shape)}"
    return tree.kind if isinstance(tree, Opaque) else "None" if tree is None else type(tree).__name__


def _contrast(expected: Any, actual: Any) -> str:
    if not isinstance(expected, (str, bytes)) or max(len(expected), len(actual)) <= 30:
        return f"{reprlib.repr(actual)}, expected {reprlib.repr(expected)}"
    shorter = min(len(expected), len(actual))
    place = next((i for i in range(shorter) if expected[i] != actual[i]), shorter)
    return f"from position {place}: {actual[place : place + 30]!r}, expected {expected[place : place + 30]!r}"
