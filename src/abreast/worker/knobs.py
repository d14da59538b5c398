"""The values that one knob can take, which are called its domain.

Each value has a real form, with which the benchmark is called, and a plain form, as JSON holds it. For a dtype they
are `torch.float16` and `"torch.float16"`. Outside the worker, only the plain form is known. Every domain has:

    size              the number of its values
    each()            all its values
    first()           its first value, which is the default of a function that has none
    draw(rng)         a random value
    near(value, rng)  a random value that is close to the given one
    find(value)       both forms of a value that is given in either, or None if the domain lacks it

All but `find` give plain forms.
"""

import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from abreast.common.errors import UsageError
from abreast.worker.api import bounded_list
from abreast.worker.labels import labelled_values

_SCALARS = frozenset({bool, int, float, str, type(None)})
_MAX_DESCENDING_RANGE = 10_000  # A shorter one stays a list, so that its order and its first value are kept.
_STEP_EXPONENTS = (-2.5, -0.5)  # A step to a nearby number is about 0.3% to 30% of the range.
NON_FINITE_NAMES = ("NaN", "Infinity", "-Infinity")
"""The plain forms of the floats that JSON has no number for."""

Forms = tuple[Any, Any]
"""A value's plain form and its real form."""


class Uncountable(UsageError):
    """The values of a `Float` cannot be listed."""


def _is_text_or_flat_dict(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and type(item) in _SCALARS for key, item in value.items())
    return type(value) is str


def _is_non_finite(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def _random_step(rng: Random) -> float:
    """Return a step as a share of a range. It is mostly small, and at times large."""
    return rng.gauss(0, 10 ** rng.uniform(*_STEP_EXPONENTS))


@dataclass(frozen=True)
class Float:
    """Any number from `low` to `high`. With `log`, each factor of ten gets the same attention."""

    low: float
    high: float
    log: bool = False

    def __post_init__(self) -> None:
        lower_bound = 0 if self.log else -math.inf
        if not lower_bound < self.low <= self.high < math.inf:
            raise UsageError(f"{self} needs finite ends, low at most high, and low above 0 where log is set.")

    @property
    def size(self) -> float:
        return math.inf

    def each(self) -> Iterator[Any]:
        raise Uncountable(f"A grid cannot cover {self}. List its values, or choose another strategy.")

    def first(self) -> Any:
        return self.at(0.0)

    def at(self, share: float) -> Any:
        """Return the value that lies this share of the way from `low` to `high`."""
        value = self.low * (self.high / self.low) ** share if self.log else self.low + share * (self.high - self.low)
        return float(min(max(value, self.low), self.high))

    def draw(self, rng: Random) -> Any:
        return self.at(rng.random())

    def near(self, plain: Any, rng: Random) -> Any:
        if self.low == self.high:
            return plain
        scale = math.log if self.log else float
        share = (scale(plain) - scale(self.low)) / (scale(self.high) - scale(self.low))
        return self.at(share + _random_step(rng))

    def find(self, value: Any) -> Forms | None:
        if isinstance(value, (int, float)) and self.low <= value <= self.high:
            return float(value), float(value)
        return None


@dataclass(frozen=True)
class Integer(Float):
    """The whole numbers from `low` to `high`, both included."""

    low: int
    high: int
    step: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(isinstance(number, int) for number in (self.low, self.high, self.step)) or self.step < 1:
            raise UsageError(f"{self} needs whole numbers, and a step of 1 or more.")

    @property
    def size(self) -> int:
        return (self.high - self.low) // self.step + 1

    def each(self) -> Iterator[int]:
        return iter(range(self.low, self.high + 1, self.step))

    def at(self, share: float) -> int:
        steps = round((super().at(share) - self.low) / self.step)
        return self.low + self.step * min(steps, self.size - 1)

    def draw(self, rng: Random) -> Any:
        return super().draw(rng) if self.log else self.low + self.step * rng.randrange(self.size)

    def near(self, plain: Any, rng: Random) -> Any:
        other = super().near(plain, rng)
        return other if other != plain else plain + rng.choice((-1, 1)) * self.step

    def find(self, value: Any) -> Forms | None:
        if super().find(value) and (value - self.low) % self.step == 0:
            return int(value), int(value)
        return None


class Choice:
    """Any one of a list of values."""

    def __init__(self, values: Iterable[Any]) -> None:
        real_values = bounded_list(values, "A knob that is not a range")
        if _SCALARS.issuperset(map(type, real_values)):
            plain_values = real_values
        else:
            plain_values = [
                choice.value if _is_text_or_flat_dict(choice.value) else choice.for_json
                for choice in labelled_values(real_values)
            ]
        plain_values = [
            json.dumps(real) if _is_non_finite(real) else plain
            for plain, real in zip(plain_values, real_values, strict=True)
        ]
        self._forms = {repr(plain): (plain, real) for plain, real in zip(plain_values, real_values, strict=True)}
        self.plain_values = [plain for plain, _ in self._forms.values()]
        self.size = len(self.plain_values)

    @property
    def is_ordered(self) -> bool:
        return all(type(value) in (int, float) for value in self.plain_values)

    def each(self) -> Iterator[Any]:
        return iter(self.plain_values)

    def first(self) -> Any:
        return self.plain_values[0]

    def draw(self, rng: Random) -> Any:
        return rng.choice(self.plain_values)

    def near(self, plain: Any, rng: Random) -> Any:
        return self.draw(rng)

    def find(self, value: Any) -> Forms | None:
        if forms := self._forms.get(repr(value)):
            return forms
        for plain, real in self._forms.values():  # `==` gives an array for arrays, and NaN equals nothing.
            if real is value or (real == value) is True or (_is_non_finite(value) and json.dumps(value) == plain):
                return plain, real
        return None


class Permutation:
    """Any order of the items, which is passed as a tuple."""

    def __init__(self, items: Iterable[Any]) -> None:
        given = bounded_list(items, "A Permutation")
        self.items = Choice(given)
        if not given or self.items.size != len(given):
            raise UsageError(f"A Permutation needs items that differ from each other, not {given!r}.")
        self.size = math.factorial(self.items.size)

    def each(self) -> Iterator[Any]:
        return map(list, itertools.permutations(self.items.plain_values))

    def first(self) -> Any:
        return list(self.items.plain_values)

    def draw(self, rng: Random) -> Any:
        return rng.sample(self.items.plain_values, self.items.size)

    def near(self, plain: Any, rng: Random) -> Any:
        """Return the order with one item moved, or with two swapped."""
        order = list(plain)
        first = rng.randrange(len(order))
        second = rng.randrange(len(order))
        if rng.random() < 0.5:
            order.insert(first, order.pop(second))
        else:
            order[first], order[second] = order[second], order[first]
        return order

    def find(self, value: Any) -> Forms | None:
        if not isinstance(value, Sequence) or len(value) != self.items.size:
            return None
        item_forms = list(filter(None, map(self.items.find, value)))
        if len({repr(plain) for plain, _ in item_forms}) != self.items.size:
            return None
        return [plain for plain, _ in item_forms], tuple(real for _, real in item_forms)


Domain = Float | Choice | Permutation


def plain_form(value: Any) -> Any:
    return Choice([value]).first()


def as_domain(given: Any, name: str) -> Domain:
    """Return the domain of the knob `name`, from what the user gave for it."""
    if isinstance(given, (Float, Choice, Permutation)):
        return given
    if isinstance(given, range) and given and (given.step > 0 or len(given) > _MAX_DESCENDING_RANGE):
        return Integer(min(given[0], given[-1]), max(given[0], given[-1]), step=abs(given.step))
    if isinstance(given, (str, bytes, Mapping)) or not isinstance(given, Iterable):
        raise UsageError(f"The knob {name} is {given!r}. Give a list, a range, an Integer, a Float or a Permutation.")
    return Choice(given.tolist() if hasattr(given, "tolist") else given)
