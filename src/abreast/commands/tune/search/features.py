"""Turns configurations into vectors, in which those that should perform alike lie close together."""

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from abreast.worker.space import Config

# A knob's values are spread from 0 to 1 by their order. The other features are scaled against that.
_DERIVED_WEIGHT = 0.5  # for powers of two and areas, which matter less often than the order
_CATEGORY_WEIGHT = 0.6  # Two categories differ in two features, so this sets them a little under 1 apart.
_FEW_VALUES = 5
_MAX_CATEGORIES = 64  # for one knob, which bounds the length of a vector
_MAX_SIZE_KNOBS = 6  # With more, their pairs would outnumber the other features.
_MAX_EXACT_INTEGER = 1 << 53  # in a float

type Encoder = Callable[[list[Any]], ArrayLike]
"""Computes one feature from a knob's value in each configuration."""


class Features:
    def __init__(self, sample: Sequence[Config]) -> None:
        """Choose the features. The sample shows which values each knob takes."""
        self.knob_names = list(sample[0])
        columns = self._columns(sample)
        self._encoders = [(name, encoder) for name, values in columns.items() for encoder in _encoders(values)]
        self.knob_of_feature = [name for name, _ in self._encoders]
        """The knob behind each of the first features. Each later feature is the area of two knobs."""

        # Tiles and thread blocks act through their area.
        sizes = [name for name, values in columns.items() if _are_sizes(values) and len(set(values)) > 2]
        pairs = itertools.combinations(sizes, 2) if len(sizes) <= _MAX_SIZE_KNOBS else ()
        self._area_ranges = {pair: np.ptp(_log_area(columns, pair)) or 1 for pair in pairs}

    def encode(self, configs: Sequence[Config]) -> NDArray[np.float64]:
        """Return a matrix with one row for each configuration."""
        columns = self._columns(configs)
        features = [encoder(columns[name]) for name, encoder in self._encoders]
        for pair, area_range in self._area_ranges.items():
            features.append(_DERIVED_WEIGHT * _log_area(columns, pair) / area_range)
        return np.array(features or [np.zeros(len(configs))], float).T

    def _columns(self, configs: Sequence[Config]) -> dict[str, list[Any]]:
        return {name: [config[name] for config in configs] for name in self.knob_names}


def _encoders(values: list[Any]) -> Iterator[Encoder]:
    """Yield the features of a knob that takes these values."""
    distinct = list({repr(value): value for value in values}.values())
    if len(distinct) < 2:
        return
    if all(isinstance(value, list) and len(value) == len(distinct[0]) for value in distinct):
        yield from _list_encoders(distinct)
        return
    numbers = sorted({value for value in distinct if _is_number(value)})
    if len(numbers) > 1:
        yield lambda column: np.interp(_as_numbers(column), numbers, np.linspace(0, 1, len(numbers)))
    yield from _power_of_two_encoders([number for number in numbers if number])

    # A few small numbers from 0 are usually the names of methods, and have no order.
    if 2 < len(numbers) <= _FEW_VALUES and numbers == list(range(len(numbers))):
        categories = distinct
    else:
        categories = [value for value in distinct if not _is_number(value)]
    for category in categories[:_MAX_CATEGORIES]:
        yield partial(_is_category, repr(category))


def _power_of_two_encoders(sizes: list[Any]) -> Iterator[Encoder]:
    """Where only some sizes are powers of two, yield which are, and how many factors of two each has."""
    if len(sizes) <= 2 or not _are_sizes(sizes) or (_power_of_two_factors(sizes) == sizes).all():
        return
    yield lambda column: _DERIVED_WEIGHT * (_power_of_two_factors(column) == _as_numbers(column))
    exponent_range = np.ptp(np.log2(_power_of_two_factors(sizes)))
    if len(sizes) >= _FEW_VALUES and exponent_range:
        yield lambda column: _DERIVED_WEIGHT * np.log2(_power_of_two_factors(column)) / exponent_range


def _list_encoders(distinct: list[list[Any]]) -> Iterator[Encoder]:
    """Describe a permutation by the position of each item, and any other list by the item at each position."""
    items = distinct[0]
    has_distinct_items = len(set(map(repr, items))) == len(items)
    if has_distinct_items and all(item in order for order in distinct for item in items):
        for item in items:
            yield partial(_position_of, item, len(items))
        return
    for index in range(len(items)):
        for encoder in _encoders([value[index] for value in distinct]):
            yield partial(_encode_item, encoder, index)


def _is_category(category: str, column: list[Any]) -> list[float]:
    return [_CATEGORY_WEIGHT if repr(value) == category else 0.0 for value in column]


def _position_of(item: Any, length: int, column: list[Any]) -> list[float]:
    return [order.index(item) / (length - 1) if order and item in order else 0.0 for order in column]


def _encode_item(encoder: Encoder, index: int, column: list[Any]) -> ArrayLike:
    return encoder([value[index] if isinstance(value, list) and index < len(value) else None for value in column])


def _is_number(value: Any) -> bool:
    """Return whether a value fits a float. A larger integer counts as a category."""
    return isinstance(value, int | float) and abs(value) <= sys.float_info.max


def _as_numbers(values: list[Any]) -> NDArray[np.float64]:
    return np.array([value if _is_number(value) else 0 for value in values], float)


def _log_area(columns: dict[str, list[Any]], pair: tuple[str, str]) -> NDArray[np.float64]:
    first, second = (np.log(np.maximum(_as_numbers(columns[name]), 1)) for name in pair)
    return np.asarray(first + second)


def _are_sizes(values: list[Any]) -> bool:
    return all(type(value) is int and 0 < value < _MAX_EXACT_INTEGER for value in values)


def _power_of_two_factors(values: list[Any]) -> NDArray[np.int64]:
    """Return the largest power of two that divides each value."""
    integers = np.clip(_as_numbers(values), 1, _MAX_EXACT_INTEGER).astype(np.int64)
    return integers & -integers
