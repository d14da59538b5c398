"""The configurations that a set of knobs allows, however many they are."""

import itertools
import math
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from random import Random
from typing import Any

from abreast.common.errors import Skip, UsageError, describe, suggest
from abreast.worker.knobs import Choice, Domain, Float, Permutation, Uncountable, domain
from abreast.worker.signatures import signature_of

Config = dict[str, Any]
"""Each knob's plain value, in the knobs' order, so that `repr` tells configurations apart."""

_MOST_LISTED = 100_000
_MOST_DRAWS = 200_000


def by_name(function: Callable[..., Any], known: Sequence[str], role: str) -> Callable[[Mapping[str, Any]], Any]:
    """Calls the function with those of the values that it names, or with all if it takes `**kwargs`."""
    parameters = signature_of(function).parameters.values()
    takes_all = any(own.kind is own.VAR_KEYWORD for own in parameters)
    for own in () if takes_all else parameters:
        if own.name not in known and own.default is own.empty:
            raise UsageError(f"{role} takes {own.name!r}, which is not known to it. {suggest(own.name, known)}")
    names = list(known) if takes_all else [own.name for own in parameters if own.name in known]

    def call(values: Mapping[str, Any]) -> Any:
        given = {name: values[name] for name in names}
        try:
            return function(**given)
        except Skip:
            raise
        except Exception as error:
            raise UsageError(f"{role} fails for {reprlib.repr(given)}: {describe(error)}") from None

    return call


class Space:
    def __init__(
        self, knobs: Mapping[str, Any], constraint: Callable[..., object] | None, given: Mapping[str, Any]
    ) -> None:
        """`given` holds the params, and any knob's default. A knob may be a function of params and earlier knobs."""
        self._given = dict(given)
        self._knobs: dict[str, Domain | Callable[[Mapping[str, Any]], Any]] = {}
        known = [name for name in given if name not in knobs]
        for name, knob in knobs.items():
            is_dependent = callable(knob) and not isinstance(knob, type)
            own = self._knobs[name] = by_name(knob, known, f"The knob {name}") if is_dependent else domain(knob, name)
            if isinstance(own, Choice) and not own.size:
                raise UsageError(f"The knob {name} is empty. Give it at least one value.")
            known.append(name)
        self._constraint = by_name(constraint, known, "The constraint") if constraint else lambda _: True

    def names(self) -> list[str]:
        return list(self._knobs)

    def _domain(self, name: str, values: Mapping[str, Any]) -> Domain:
        knob = self._knobs[name]
        return domain(knob(values), name) if callable(knob) else knob

    def _build(self, choose: Callable[[str, Domain], Any]) -> tuple[Config, dict[str, Any]] | None:
        config, values = {}, dict(self._given)
        for name in self._knobs:
            own = self._domain(name, values)
            if not own.size or not (found := own.find(choose(name, own))):
                return None
            config[name], values[name] = found
        return (config, values) if self._constraint(values) else None

    def allowed(self, config: Mapping[str, Any]) -> Config | None:
        """The configuration in its one plain form, unless it is forbidden."""
        built = self._build(lambda name, _: config[name]) if config.keys() == self._knobs.keys() else None
        return built and built[0]

    def values(self, config: Config) -> dict[str, Any]:
        """What the function is called with."""
        built = self._build(lambda name, _: config[name])
        assert built, config
        return {name: built[1][name] for name in config}

    def defaults(self) -> dict[str, Any]:
        """The function's own default for each knob, listed or not, or else the knob's first value."""
        values = dict(self._given)
        for name in self._knobs:
            if name not in values:
                own = self._domain(name, values)
                values[name] = found[1] if own.size and (found := own.find(own.first())) else None
        return {name: values[name] for name in self._knobs}

    def allows_defaults(self) -> bool:
        return bool(self._constraint(self._given | self.defaults()))

    def default(self) -> Config | None:
        """In plain form, unless the constraint forbids it."""
        return self._plain(self.defaults()) if self.allows_defaults() else None

    def _plain(self, values: dict[str, Any]) -> Config:
        return self.allowed(values) or {name: Choice([value]).first() for name, value in values.items()}

    def _walk(self, config: Config, values: dict[str, Any]) -> Iterator[Config | None]:
        """None stands for each one that is forbidden."""
        if len(config) == len(self._knobs):
            yield config if self._constraint(values) else None
            return
        name = list(self._knobs)[len(config)]
        own = self._domain(name, values)
        for plain, real in filter(None, map(own.find, own.each())):
            yield from self._walk(config | {name: plain}, values | {name: real})

    def grid(self, count: int) -> list[Config]:
        """The first so many, with the last knob changing fastest."""
        return list(itertools.islice((one for one in self._walk({}, self._given) if one is not None), count))

    def listing(self) -> list[Config] | None:
        """All of them, where they are few enough."""
        if math.prod(knob.size for knob in self._knobs.values() if not callable(knob)) > _MOST_LISTED:
            return None
        try:
            every = list(itertools.islice(self._walk({}, self._given), _MOST_LISTED + 1))
        except Uncountable:
            return None
        return [one for one in every if one is not None] if len(every) <= _MOST_LISTED else None

    def sample(self, count: int, seed: int) -> list[Config]:
        draw = Random(seed)
        built = (self._build(lambda _, own: own.draw(draw)) for _ in range(_MOST_DRAWS))
        return [config for config, _ in itertools.islice(filter(None, built), count)]

    def neighbours(self, config: Config, tries: int, seed: int) -> list[Config]:
        """Those that differ from it in a knob or two, and in whatever depends on them."""
        draw, names = Random(seed), list(self._knobs)
        moved: list[str] = []

        def choose(name: str, own: Domain) -> Any:
            if not own.find(config[name]):
                return own.draw(draw)
            return own.near(config[name], draw) if name in moved else config[name]

        found = []
        for _ in range(tries):
            moved = draw.choices(names, k=draw.choice((1, 2, 2, 3)))
            found += [built[0]] if (built := self._build(choose)) else []
        return found

    def domains(self) -> dict[str, Domain]:
        """Of plain values, for tuners that know no dependent knobs. Those get all that a sample shows."""
        seen = (self.listing() or self.sample(2000, 0)) if any(map(callable, self._knobs.values())) else []
        found: dict[str, Domain] = {}
        for name, knob in self._knobs.items():
            if isinstance(knob, Permutation):
                found[name] = Permutation(knob.items.plains)
            elif isinstance(knob, Float):
                found[name] = knob
            else:
                found[name] = Choice([config[name] for config in seen] if callable(knob) else knob.plains)
        return found
