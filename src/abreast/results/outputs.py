"""Compares results, for every command. Classes, structure, shape and dtype come first; then values.

`floats.py` says how far floats may be apart.
"""

import itertools
import math
import reprlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from abreast.common.redaction import redact
from abreast.results import floats, texts
from abreast.results.floats import RTOL as RTOL
from abreast.results.floats import decode as decode
from abreast.results.floats import scale
from abreast.worker import gradients
from abreast.worker.nodes import (
    ORDER_PREFIX,
    UNREAD_ITEMS,
    VALUES,
    Attribute,
    Fields,
    child_path,
    is_private,
    kind_of,
    layout_of,
    role_of,
)
from abreast.worker.protocol import Opaque, Snapshot, Tensor, Tree

_MIN_TENSOR_LIST_LENGTH = 16
"""A list of this many numbers is compared as one tensor. A shorter one tends to hold unrelated figures."""

_LIST_SCALE_SHARE = 1e-3
"""A float in a list has at least this share of the list's scale, because it may be the others' rounding error."""

_SAMPLED_ROWS = 1000
"""This many rows are enough to tell the scale of a long list's floats."""

_GRADIENT_SCALE_SHARE = 0.02
"""A gradient has at least this share of the largest gradient's scale.

Some should be exactly zero, such as that of a bias before a softmax, and hold only the others' rounding errors.
"""

_NUMBER_TYPES = {bool, int, float, complex}


class Tolerance(NamedTuple):
    """How far results may differ. None leaves `rtol` or `atol` to the dtype and the scale."""

    rtol: float | None = None
    atol: float | None = None
    same_dtype: bool = True  # False also lets containers differ in class, and an opaque object match anything
    # A golden that has outliers keeps `atol` for them, and gives the other elements `ordinary_atol`.
    outliers: floats.Outliers | None = None
    ordinary_atol: float = 0.0


STEP_TOLERANCE = Tolerance(0.05, 0.0)
"""An optimizer's step gets a wide tolerance, because it is rounded to the weights' own precision."""


class Difference(NamedTuple):
    path: str
    text: str
    structural: bool = False  # no other draw of random values would explain it
    is_undecided: bool = False  # the two are built differently, and may still hold the same value

    def __str__(self) -> str:
        return self.text if self.path == "output" else f"{self.path}: {self.text}"


def differences(expected: Snapshot, actual: Snapshot, tolerance: Tolerance) -> Iterator[Difference]:
    """Yield every way in which two snapshots disagree, over the parts that both have."""
    largest_gradient = None  # It is slow to compute, and most gradients are identical.
    for name, part in expected.parts.items():
        if name not in actual.parts or _are_identical_leaves(part, actual.parts[name]):
            continue
        if name == gradients.WEIGHT_STEP:
            comparer = _TreeComparer(STEP_TOLERANCE)
        elif name.startswith(gradients.GRADIENT_PREFIX):
            if largest_gradient is None:
                largest_gradient = _largest_gradient_scale(expected)
            is_noise = all(_is_rounding_error(side, largest_gradient) for side in (part, actual.parts[name]))
            comparer = _TreeComparer(tolerance, (1.0 if is_noise else _GRADIENT_SCALE_SHARE) * largest_gradient)
        else:
            comparer = _TreeComparer(tolerance)
        findings = comparer.compare(part, actual.parts[name], name)
        yield from (finding for finding in findings if not finding.is_undecided)


def undecided(expected: Snapshot, actual: Snapshot) -> Iterator[Difference]:
    """Yield the places where two snapshots can be called neither equal nor different."""
    comparer = _TreeComparer(Tolerance(same_dtype=False), compares_leaves=False)
    for name, part in expected.parts.items():
        if name in actual.parts:
            yield from (finding for finding in comparer.compare(part, actual.parts[name], name) if finding.is_undecided)


def _largest_gradient_scale(snapshot: Snapshot) -> float:
    scales = [
        scale(decode(part))
        for name, part in snapshot.parts.items()
        if name.startswith(gradients.GRADIENT_PREFIX) and isinstance(part, Tensor)
    ]
    return max(scales, default=0.0)


def _is_rounding_error(gradient: Tree, largest_scale: float) -> bool:
    """Return whether all of a gradient is below what the sums that made the largest one can resolve."""
    if not isinstance(gradient, Tensor) or gradient.dtype not in RTOL:
        return False
    limit = min(RTOL[gradient.dtype], RTOL["float32"]) * largest_scale / 2  # Two such values are within `rtol`.
    return bool(np.abs(decode(gradient)).max(initial=0) < limit)


def _are_identical_leaves(expected: Tree, actual: Tree) -> bool:
    """Containers do not count, because Python finds `[1]` equal to `[True]`, and ignores the order of a dict."""
    return type(expected) is type(actual) and not isinstance(expected, (list, dict)) and bool(expected == actual)


class _Column(NamedTuple):
    """The values at the same place in some of a list's items, such as the second field of each row."""

    expected: Sequence[Tree]
    actual: Sequence[Tree]
    positions: Sequence[int]  # in the list
    list_path: str
    place: str = ""  # the path within an item

    def path(self, position: object) -> str:
        return f"{self.list_path}[{position}]{self.place}"


class _TreeComparer(NamedTuple):
    tolerance: Tolerance
    min_scale: float = 0.0
    compares_leaves: bool = True

    @property
    def is_lenient(self) -> bool:
        return not self.tolerance.same_dtype

    def compare(self, expected: Tree, actual: Tree, path: str) -> Iterator[Difference]:
        if _are_identical_leaves(expected, actual):
            return
        opaque_count = isinstance(expected, Opaque) + isinstance(actual, Opaque)
        if opaque_count == 2 or (opaque_count and self.is_lenient):
            return
        if kind_of(actual) == "iterator" and isinstance(expected, (list, Tensor)) and kind_of(expected) != "iterator":
            # Its work is done after the call and is not timed, so it would win against the finished result.
            yield _class_difference(expected, actual, path)
            return
        if self.is_lenient and kind_of(expected) != kind_of(actual):
            expected, actual = _unwrap(expected), _unwrap(actual)
        are_lists = isinstance(expected, list) and isinstance(actual, list)
        are_dicts = isinstance(expected, dict) and isinstance(actual, dict)
        if not (are_lists or are_dicts):
            if self.compares_leaves:
                yield from self._compare_leaves(expected, actual, path)
        elif not self._classes_agree(expected, actual):
            yield _class_difference(expected, actual, path)
        elif are_lists:
            yield from self._compare_lists(expected, actual, path)
        else:
            yield from self._compare_dicts(expected, actual, path)

    def _classes_agree(self, expected: Tree, actual: Tree) -> bool:
        """Variants may use different containers, but not different objects or different fields of one named tuple."""
        expected_kind, actual_kind = kind_of(expected), kind_of(actual)
        if expected_kind == actual_kind or not self.is_lenient:
            return expected_kind == actual_kind
        are_objects = role_of(expected) == role_of(actual) == "object"
        return not are_objects and expected_kind.partition("(")[0] != actual_kind.partition("(")[0]

    def _compare_leaves(self, expected: Tree, actual: Tree, path: str) -> Iterator[Difference]:
        has_list = isinstance(expected, list) or isinstance(actual, list)
        numbers = _both_as_numbers(expected, actual) if self.is_lenient or not has_list else None
        if numbers and (self.is_lenient or numbers[0].kind == numbers[1].kind):
            yield from self._compare_numbers(*numbers, path)
        elif numbers and isinstance(expected, Tensor) and isinstance(actual, Tensor):
            yield Difference(path, f"dtype {actual.dtype}, expected {expected.dtype}", structural=True)
        elif type(expected) is not type(actual):
            yield _class_difference(expected, actual, path)
        elif isinstance(expected, (str, bytes)):
            yield Difference(path, texts.describe_texts(expected, actual, path))
        else:
            yield Difference(path, texts.describe_values(expected, actual))

    def _compare_lists(self, expected: list[Tree], actual: list[Tree], path: str) -> Iterator[Difference]:
        if unfinished := [len(items) - 1 for items in (expected, actual) if _is_unfinished(items)]:
            expected, actual = expected[: min(unfinished)], actual[: min(unfinished)]
        if len(expected) != len(actual):
            yield Difference(path, f"{len(actual)} items, expected {len(expected)}", structural=True)
        elif len(expected) >= _MIN_TENSOR_LIST_LENGTH:
            yield from self._compare_column(_Column(expected, actual, range(len(expected)), path))
        elif not all(map(_are_identical_leaves, expected, actual, strict=True)):
            comparer = self._beside(expected)
            for index, (expected_item, actual_item) in enumerate(zip(expected, actual, strict=True)):
                yield from comparer.compare(expected_item, actual_item, f"{path}[{index}]")

    def _beside(self, items: Sequence[Tree]) -> _TreeComparer:
        """Return the comparer for a list's items, whose floats may be each other's rounding errors."""
        numbers = [item for item in items if type(item) is float] if self.compares_leaves else []
        return self._replace(min_scale=_LIST_SCALE_SHARE * scale(np.array(numbers))) if len(numbers) > 1 else self

    def _compare_column(self, column: _Column) -> Iterator[Difference]:
        """Compare the items that have the same layout together, which is far faster than one by one."""
        for group in _split_by_layout(column):
            expected, actual = group.expected[0], group.actual[0]
            if len(group.positions) >= _MIN_TENSOR_LIST_LENGTH:
                if self._are_rows(expected, actual):
                    yield from self._compare_rows(group)
                    continue
                if type(expected) is type(actual) and not isinstance(expected, (list, dict)):
                    if not self.compares_leaves or group.expected == group.actual:
                        continue
                    if numbers := _both_as_numbers(list(group.expected), list(group.actual)):
                        is_whole_list = len(group.positions) == len(column.positions) and not group.place
                        path = group.list_path if is_whole_list else group.path("*")
                        yield from self._compare_numbers(*numbers, path, group.positions)
                        continue
            comparer = self._beside(group.expected)
            for position, expected, actual in zip(group.positions, group.expected, group.actual, strict=True):
                if not _are_identical_leaves(expected, actual):
                    yield from comparer.compare(expected, actual, group.path(position))

    def _are_rows(self, expected: Tree, actual: Tree) -> bool:
        """Return whether these are containers that can differ only in their items. A long list is no row."""
        if isinstance(expected, list) and isinstance(actual, list):
            return len(expected) == len(actual) < _MIN_TENSOR_LIST_LENGTH and self._classes_agree(expected, actual)
        if isinstance(expected, dict) and isinstance(actual, dict) and role_of(expected) != "function":
            return list(expected) == list(actual) and self._classes_agree(expected, actual)
        return False

    def _compare_rows(self, rows: _Column) -> Iterator[Difference]:
        first = rows.expected[0]
        comparer = self
        if isinstance(first, list):
            keys: Sequence[Any] = range(len(first))
            comparer = self._beside(list(itertools.chain.from_iterable(rows.expected[:_SAMPLED_ROWS])))
        else:
            keys = list(first)
        for key in keys:
            expected, actual = [row[key] for row in rows.expected], [row[key] for row in rows.actual]
            place = child_path(rows.place, key)
            yield from comparer._compare_column(rows._replace(expected=expected, actual=actual, place=place))

    def _compare_dicts(self, expected: dict[Any, Tree], actual: dict[Any, Tree], path: str) -> Iterator[Difference]:
        if role_of(expected) == role_of(actual) == "function" and expected["name"] != actual["name"]:
            text = f"the function {actual['name']} has replaced {expected['name']}"
            yield Difference(path, text, is_undecided=True)
            return
        if expected.keys() != actual.keys():
            difference = self._key_difference(expected, actual, path)
            if difference:
                yield difference
                if not difference.is_undecided:
                    return
        elif self._order_matters(expected, actual):
            for expected_key, actual_key in zip(expected, actual, strict=True):
                if expected_key != actual_key and not isinstance(expected_key, Attribute):
                    yield Difference(ORDER_PREFIX + path, f"{_quote(actual_key)} comes before {_quote(expected_key)}")
                    break
        for key, value in expected.items():
            if key in actual and not _are_identical_leaves(value, actual[key]):
                yield from self.compare(value, actual[key], child_path(path, key))

    def _key_difference(self, expected: dict[Any, Tree], actual: dict[Any, Tree], path: str) -> Difference | None:
        missing, extra = expected.keys() - actual, actual.keys() - expected
        if self.is_lenient and kind_of(expected) != kind_of(actual):  # Each class of container has its own attributes.
            missing = {key for key in missing if not isinstance(key, Attribute)}
            extra = {key for key in extra if not isinstance(key, Attribute)}
        if public := [key for key in missing if not is_private(expected, key)]:
            return Difference(path, f"lacks key {min(map(_quote, public))}", structural=True)
        if public := [key for key in extra if not is_private(actual, key)]:
            return Difference(path, f"has the extra key {min(map(_quote, public))}", structural=True)
        if missing or extra:  # It may be a new cache, or the same data under another name.
            text = f"only one side has the private attribute {min(map(_quote, missing | extra))}"
            return Difference(path, text, is_undecided=True)
        return None

    def _order_matters(self, expected: dict[Any, Tree], actual: dict[Any, Tree]) -> bool:
        if role_of(expected) == role_of(actual) == "ordered":
            return True
        return not self.is_lenient and role_of(expected) == "container"

    def _compare_numbers(
        self, expected: _Numbers, actual: _Numbers, path: str, positions: Sequence[int] | None = None
    ) -> Iterator[Difference]:
        """`positions` say where in a list the numbers stand, if they are only some of its items."""
        if expected.shape != actual.shape:
            yield Difference(path, f"shape {list(actual.shape)}, expected {list(expected.shape)}", structural=True)
            return
        if self.tolerance.same_dtype and expected.is_tensor and actual.is_tensor and expected.dtype != actual.dtype:
            yield Difference(path, f"dtype {actual.dtype}, expected {expected.dtype}", structural=True)
            return
        count, error, index = 0, -1.0, 0
        for places, rtol, atol in self._regions(expected, actual):
            failures = floats.failing_elements(expected.values[places], actual.values[places], rtol, atol)
            count += failures[0]
            if failures[1] > error:
                error = failures[1]
                index = failures[2] if isinstance(places, slice) else int(np.flatnonzero(places)[failures[2]])
        if not count:
            return
        text = _describe_numbers(expected.values[index].item(), actual.values[index].item())
        if expected.shape:
            position = [int(coordinate) for coordinate in np.unravel_index(index, expected.shape)]
            if positions:
                position = [positions[index]]
            worst = f"max error {error:.3g}" if math.isfinite(error) else "worst"
            text = f"{worst} at {position} ({text}); {count:,} of {expected.values.size:,} differ"
        yield Difference(path, text, floats.differ_in_distribution(expected.values, actual.values))

    def _regions(self, expected: _Numbers, actual: _Numbers) -> list[_Region]:
        """Return the tolerance of the whole tensor, or that of its outliers and that of the rest."""
        given = self.tolerance
        everywhere = slice(None)
        rtol = given.rtol
        if expected.dtype not in RTOL and actual.dtype not in RTOL:
            rtol = 0.0  # Whole numbers are indices and counts, to which a tolerance for floats does not apply.
        elif rtol is None:
            rtol = _default_rtol(expected, actual)
        if given.outliers:
            mask = given.outliers.mask(expected.shape)
            return [_Region(mask, rtol, given.atol or 0.0), _Region(~mask, rtol, given.ordinary_atol)]
        if not rtol or (given.atol is not None and given.rtol is not None):
            return [_Region(everywhere, rtol, given.atol or 0.0)]

        def region(places: slice | NDArray[np.bool_], own_scale: float) -> _Region:
            own_rtol = rtol
            if given.rtol is None and rtol == RTOL["float64"]:
                own_rtol = floats.rtol_beside_offset(expected.values[places], rtol)
            atol = max(own_rtol * own_scale, rtol * self.min_scale) if given.atol is None else given.atol
            return _Region(places, own_rtol, atol)

        whole_scale = scale(expected.values)
        outliers = floats.find_outliers(expected.values, expected.shape)
        if not outliers:
            return [region(everywhere, whole_scale)]
        mask = outliers.mask(expected.shape)
        ordinary_scale = floats.ordinary_scale(expected.values[~mask], whole_scale, rtol)
        return [region(mask, whole_scale), region(~mask, ordinary_scale)]


class _Region(NamedTuple):
    places: slice | NDArray[np.bool_]  # in the flattened tensor
    rtol: float
    atol: float


def _default_rtol(*sides: _Numbers) -> float:
    """Return the `rtol` of the coarser dtype.

    A large whole number, such as a timestamp, may fit float32 by chance. It counts only if the other side fits too.
    """
    rtols = [RTOL.get(side.dtype, 0.0) for side in sides]
    is_by_chance = [not side.is_tensor and np.array_equal(side.values, side.values.real.round()) for side in sides]
    certain = [rtol for rtol, by_chance in zip(rtols, is_by_chance, strict=True) if not by_chance]
    return max([min(rtols), *certain]) or max(rtols)


class _Numbers(NamedTuple):
    values: NDArray[Any]  # flat
    shape: tuple[int, ...]
    dtype: str  # only a guess, for Python's own numbers
    is_tensor: bool

    @property
    def kind(self) -> str:
        """Whether these are booleans, integers, floats or complex numbers, in numpy's letters."""
        return self.values.dtype.kind.replace("u", "i")


def _split_by_layout(column: _Column) -> list[_Column]:
    """Group a column's items by their classes, lengths and keys, on both sides."""
    layouts = [_layouts(column.expected), _layouts(column.actual)]
    if all(len(set(side)) == 1 for side in layouts):
        return [column]
    groups: defaultdict[object, list[int]] = defaultdict(list)
    for index, layout in enumerate(zip(*layouts, strict=True)):
        groups[layout].append(index)
    return [
        column._replace(
            expected=[column.expected[index] for index in indices],
            actual=[column.actual[index] for index in indices],
            positions=[column.positions[index] for index in indices],
        )
        for indices in groups.values()
    ]


def _layouts(items: Sequence[Tree]) -> Sequence[object]:
    types = list(map(type, items))
    if not any(issubclass(cls, (list, dict)) for cls in set(types)):
        return types
    return list(map(layout_of, items))


def _is_unfinished(items: list[Tree]) -> bool:
    return bool(items) and isinstance(items[-1], Opaque) and items[-1] == UNREAD_ITEMS


def _unwrap(tree: Tree) -> Tree:
    """Return what a wrapper holds, such as the array in a Series."""
    while isinstance(tree, Fields) and VALUES in tree:
        tree = tree[VALUES]
    return tree


def _both_as_numbers(expected: Tree, actual: Tree) -> tuple[_Numbers, _Numbers] | None:
    """Return two trees as arrays, or None if either is not made of numbers."""
    expected_numbers = _as_numbers(expected)
    actual_numbers = expected_numbers and _as_numbers(actual)
    return (expected_numbers, actual_numbers) if expected_numbers and actual_numbers else None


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
    if floats.fits_float32(array) and not floats.are_round_figures(array):
        dtype = "float32"
    return _Numbers(array.ravel(), array.shape, dtype, is_tensor=False)


def _is_numeric(tree: Tree) -> bool:
    if isinstance(tree, list):
        return set(map(type, tree)) <= _NUMBER_TYPES or all(map(_is_numeric, tree))
    return type(tree) in _NUMBER_TYPES


def _describe_numbers(expected: complex, actual: complex) -> str:
    """Quote two numbers, with all their digits if the usual number would not tell them apart."""
    short = [str(number) if isinstance(number, int) else f"{number:.8g}" for number in (actual, expected)]
    return ", expected ".join(short) if short[0] != short[1] else f"{actual}, expected {expected}"


def _quote(key: object) -> str:
    text = key.name if isinstance(key, Attribute) else key
    return reprlib.repr(redact(text) if isinstance(text, str) else text)


def _class_difference(expected: Tree, actual: Tree, path: str) -> Difference:
    return Difference(path, f"{_type_name(actual)}, expected {_type_name(expected)}", structural=True)


def _type_name(tree: Tree) -> str:
    if isinstance(tree, Tensor):
        return f"{tree.dtype} tensor {list(tree.shape)}"
    if isinstance(tree, Opaque):
        return tree.kind
    return "None" if tree is None else kind_of(tree)
