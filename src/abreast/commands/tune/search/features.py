"""Configurations as vectors, in which those that should perform alike lie close together."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from abreast.worker.space import Config

_SIDE = 0.5  # the weight of what is derived from a value, against that of its order
_FEW, _MOST_CATEGORIES, _MOST_FACTORS = 5, 64, 6
Column = Callable[[list[Any]], Any]


class Features:
    def __init__(self, sample: Sequence[Config]) -> None:
        """The sample shows which values each knob takes."""
        columns = {name: [config[name] for config in sample] for name in sample[0]}
        self._columns = [(name, column) for name, values in columns.items() for column in _columns(values)]
        sizes = [name for name, values in columns.items() if _are_sizes(values) and len(set(values)) > 2]
        # Tiles and thread blocks act through their area.
        self._pairs = list(itertools.combinations(sizes, 2)) if len(sizes) <= _MOST_FACTORS else []
        self._spans = [np.ptp(_area(columns, pair)) or 1 for pair in self._pairs]
        self.names = list(columns)
        self.owners = [name for name, _ in self._columns]
        """The knob behind each of the first features. The rest are of two knobs."""

    def __call__(self, configs: Sequence[Config]) -> Any:
        columns = {name: [config[name] for config in configs] for name in self.names}
        found = [column(columns[name]) for name, column in self._columns]
        found += [_SIDE * _area(columns, pair) / span for pair, span in zip(self._pairs, self._spans, strict=True)]
        return np.array(found or [np.zeros(len(configs))], float).T


def _numbers(values: list[Any]) -> Any:
    return np.array([value if isinstance(value, (int, float)) else 0 for value in values], float)


def _area(columns: dict[str, list[Any]], pair: tuple[str, str]) -> Any:
    return sum(np.log(np.maximum(_numbers(columns[name]), 1)) for name in pair)


def _are_sizes(values: list[Any]) -> bool:
    return all(type(value) is int and 0 < value < 1 << 53 for value in values)


def _twos(values: list[Any]) -> Any:
    """The largest power of two that divides each."""
    whole = np.clip(_numbers(values), 1, 1 << 53).astype(np.int64)
    return whole & -whole


def _columns(values: list[Any]) -> Iterator[Column]:
    distinct = list({repr(value): value for value in values}.values())
    if len(distinct) < 2:
        return
    if all(isinstance(value, list) and len(value) == len(distinct[0]) for value in distinct):
        yield from _of_lists(distinct)
        return
    numbers = sorted({value for value in distinct if isinstance(value, (int, float))})
    if len(numbers) > 1:
        yield lambda own: np.interp(_numbers(own), numbers, np.linspace(0, 1, len(numbers)))
    sizes = [number for number in numbers if number]
    if len(sizes) > 2 and _are_sizes(sizes) and (_twos(sizes) != sizes).any():
        yield lambda own: _SIDE * (_twos(own) == _numbers(own))
        if len(sizes) >= _FEW and (span := np.ptp(np.log2(_twos(sizes)))):
            yield lambda own: _SIDE * np.log2(_twos(own)) / span
    # A few small numbers from 0 are usually the names of methods, and have no order.
    are_names = 2 < len(numbers) <= _FEW and numbers == list(range(len(numbers)))
    named = distinct if are_names else [value for value in distinct if not isinstance(value, (int, float))]
    for text in map(repr, named[:_MOST_CATEGORIES]):
        yield lambda own, text=text: [0.6 * (repr(value) == text) for value in own]  # type: ignore[misc]


def _of_lists(distinct: list[list[Any]]) -> Iterator[Column]:
    """An order is told by where each item stands, and any other list by its items."""
    items = distinct[0]
    if len(set(map(repr, items))) == len(items) and all(item in order for order in distinct for item in items):
        for item in items:
            yield lambda own, item=item: [  # type: ignore[misc]
                order.index(item) / (len(items) - 1) if item in (order or ()) else 0 for order in own
            ]
        return
    for place in range(len(items)):
        for column in _columns([value[place] for value in distinct]):
            yield lambda own, place=place, column=column: column(  # type: ignore[misc]
                [value[place] if isinstance(value, list) and place < len(value) else None for value in own]
            )
