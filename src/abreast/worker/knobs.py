"""The values that one knob can take. Outside the worker, each value is known by its plain form, as JSON holds it."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from abreast.common.errors import UsageError
from abreast.worker.api import listed

_SCALARS = frozenset({bool, int, float, str, type(None)})


class Uncountable(UsageError):
    pass


def _is_plain(value: Any) -> bool:
    is_table = type(value) is dict and all(type(key) is str and type(own) in _SCALARS for key, own in value.items())
    return is_table or type(value) is str


def _shift(draw: Random) -> float:
    """A step, as a share of a range: mostly small, at times large."""
    return draw.gauss(0, 10 ** draw.uniform(-2.5, -0.5))


@dataclass(frozen=True)
class Float:
    """Any number from `low` to `high`. With `log`, each factor of ten gets the same attention."""

    low: float
    high: float
    log: bool = False

    def __post_init__(self) -> None:
        if not (0 if self.log else -math.inf) < self.low <= self.high < math.inf:
            raise UsageError(f"{self} needs finite ends, low at most high, and low above 0 where log is set.")

    @property
    def size(self) -> float:
        return math.inf

    def each(self) -> Iterator[Any]:
        raise Uncountable(f"A grid cannot cover {self}. List its values, or choose another strategy.")

    def first(self) -> Any:
        return self.at(0.0)

    def at(self, share: float) -> Any:
        value = self.low * (self.high / self.low) ** share if self.log else self.low + share * (self.high - self.low)
        return float(min(max(value, self.low), self.high))

    def draw(self, draw: Random) -> Any:
        return self.at(draw.random())

    def near(self, plain: Any, draw: Random) -> Any:
        if self.low == self.high:
            return plain
        scale = math.log if self.log else float
        return self.at((scale(plain) - scale(self.low)) / (scale(self.high) - scale(self.low)) + _shift(draw))

    def find(self, value: Any) -> tuple[Any, Any] | None:
        """The plain and the real form of a value given in either, if it is one of these."""
        return (float(value),) * 2 if isinstance(value, (int, float)) and self.low <= value <= self.high else None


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
        return self.low + self.step * min(round((super().at(share) - self.low) / self.step), self.size - 1)

    def draw(self, draw: Random) -> Any:
        return super().draw(draw) if self.log else self.low + self.step * draw.randrange(self.size)

    def near(self, plain: Any, draw: Random) -> Any:
        other = super().near(plain, draw)
        return other if other != plain else plain + draw.choice((-1, 1)) * self.step

    def find(self, value: Any) -> tuple[Any, Any] | None:
        return (int(value),) * 2 if super().find(value) and (value - self.low) % self.step == 0 else None


class Choice:
    def __init__(self, values: Iterable[Any]) -> None:
        from abreast.worker.suites.case import choices

        real = listed(values, "A knob that is no range")
        if _SCALARS.issuperset(map(type, real)):
            self.plains = real
        else:
            self.plains = [own.value if _is_plain(own.value) else own.plain for own in choices(real)]
        self._pairs = {repr(plain): (plain, value) for plain, value in zip(self.plains, real, strict=True)}
        self.plains = [plain for plain, _ in self._pairs.values()]
        self.size = len(self.plains)

    @property
    def is_ordered(self) -> bool:
        return all(type(value) in (int, float) for value in self.plains)

    def each(self) -> Iterator[Any]:
        return iter(self.plains)

    def first(self) -> Any:
        return self.plains[0]

    def draw(self, draw: Random) -> Any:
        return draw.choice(self.plains)

    def near(self, plain: Any, draw: Random) -> Any:
        return self.draw(draw)

    def find(self, value: Any) -> tuple[Any, Any] | None:
        if found := self._pairs.get(repr(value)):
            return found
        equal = (pair for pair in self._pairs.values() if pair[1] is value or (pair[1] == value) is True)
        return next(equal, None)


class Permutation:
    """Any order of the items, which is passed as a tuple."""

    def __init__(self, items: Iterable[Any]) -> None:
        self.items = Choice(given := listed(items, "A Permutation"))
        if not given or self.items.size != len(given):
            raise UsageError(f"A Permutation needs items that differ from each other, not {given!r}.")
        self.size = math.factorial(self.items.size)

    def each(self) -> Iterator[Any]:
        return map(list, itertools.permutations(self.items.plains))

    def first(self) -> Any:
        return list(self.items.plains)

    def draw(self, draw: Random) -> Any:
        return draw.sample(self.items.plains, self.items.size)

    def near(self, plain: Any, draw: Random) -> Any:
        order, one, other = list(plain), draw.randrange(len(plain)), draw.randrange(len(plain))
        if draw.random() < 0.5:
            order.insert(one, order.pop(other))
        else:
            order[one], order[other] = order[other], order[one]
        return order

    def find(self, value: Any) -> tuple[Any, Any] | None:
        pairs = list(filter(None, map(self.items.find, value))) if isinstance(value, Sequence) else []
        if not len({repr(plain) for plain, _ in pairs}) == self.items.size == len(pairs and value):
            return None
        return [plain for plain, _ in pairs], tuple(real for _, real in pairs)


Domain = Float | Choice | Permutation


def domain(given: Any, name: str) -> Domain:
    if isinstance(given, (Float, Choice, Permutation)):
        return given
    if isinstance(given, range) and given and (given.step > 0 or len(given) > 10_000):
        return Integer(min(given[0], given[-1]), max(given[0], given[-1]), step=abs(given.step))
    if isinstance(given, (str, bytes, Mapping)) or not isinstance(given, Iterable):
        raise UsageError(f"The knob {name} is {given!r}. Give a list, a range, an Integer, a Float or a Permutation.")
    return Choice(given.tolist() if hasattr(given, "tolist") else given)
