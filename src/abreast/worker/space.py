"""The configurations that a set of knobs allows, however many they are."""

import itertools
import math
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from random import Random
from typing import Any, NamedTuple

from abreast.common.errors import Skip, UsageError, describe_error, suggest
from abreast.worker.knobs import Choice, Domain, Float, Permutation, Uncountable, as_domain, plain_form
from abreast.worker.signatures import signature_of

Config = dict[str, Any]
"""Each knob's plain value, in the knobs' order, so that `repr` tells configurations apart."""

_MAX_LISTED = 100_000  # A larger space is sampled, because listing it would take seconds.
_MAX_DRAWS = 200_000  # for one sample, so that a constraint that forbids nearly everything cannot hang it
_DOMAIN_SAMPLE_SIZE = 2000  # to find the values of a dependent knob in a space that is too large to list
_MOVED_KNOB_COUNTS = (1, 2, 2, 3)  # A neighbour most often differs in two knobs, since knobs tend to interact.


class _AllowedConfig(NamedTuple):
    config: Config
    values: dict[str, Any]  # the real values of the knobs, and the params


def _caller_by_name(
    function: Callable[..., Any], available: Sequence[str], subject: str
) -> Callable[[Mapping[str, Any]], Any]:
    """Return a function that calls `function` with the values that it names, or with all if it takes `**kwargs`."""
    parameters = signature_of(function).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        names = list(available)
    else:
        names = [parameter.name for parameter in parameters if parameter.name in available]
        for parameter in parameters:
            if parameter.name not in available and parameter.default is parameter.empty:
                hint = suggest(parameter.name, available)
                raise UsageError(f"{subject} takes {parameter.name!r}, which is not known to it. {hint}")

    def call(values: Mapping[str, Any]) -> Any:
        arguments = {name: values[name] for name in names}
        try:
            return function(**arguments)
        except Skip:
            raise
        except Exception as error:
            raise UsageError(f"{subject} fails for {reprlib.repr(arguments)}: {describe_error(error)}") from None

    return call


class Space:
    def __init__(
        self, knobs: Mapping[str, Any], constraint: Callable[..., object] | None, given: Mapping[str, Any]
    ) -> None:
        """`given` holds the params, and any knob's default. A knob may be a function of params and earlier knobs."""
        self._given = dict(given)
        self._knobs: dict[str, Domain | Callable[[Mapping[str, Any]], Any]] = {}
        available = [name for name in given if name not in knobs]
        for name, knob in knobs.items():
            if callable(knob) and not isinstance(knob, type):
                self._knobs[name] = _caller_by_name(knob, available, f"The knob {name}")
            else:
                domain = as_domain(knob, name)
                if not domain.size:
                    raise UsageError(f"The knob {name} is empty. Give it at least one value.")
                self._knobs[name] = domain
            available.append(name)
        self._constraint = _caller_by_name(constraint, available, "The constraint") if constraint else lambda _: True

    def names(self) -> list[str]:
        return list(self._knobs)

    def allowed(self, config: Mapping[str, Any]) -> Config | None:
        """Return the configuration in its one plain form, or None if it is forbidden."""
        if config.keys() != self._knobs.keys():
            return None
        allowed = self._build(lambda name, _: config[name])
        return allowed.config if allowed else None

    def values(self, config: Config) -> dict[str, Any]:
        """Return the real values of an allowed configuration, with which the function is called."""
        allowed = self._build(lambda name, _: config[name])
        assert allowed, config
        return {name: allowed.values[name] for name in config}

    def defaults(self) -> dict[str, Any]:
        """Return each knob's real default: the function's own, listed or not, or else the knob's first value."""
        values = dict(self._given)
        for name in self._knobs:
            if name not in values:
                domain = self._domain(name, values)
                forms = domain.find(domain.first()) if domain.size else None
                values[name] = forms[1] if forms else None
        return {name: values[name] for name in self._knobs}

    def allows_defaults(self) -> bool:
        return bool(self._constraint(self._given | self.defaults()))

    def default(self) -> Config | None:
        """Return the defaults in plain form, or None if the constraint forbids them."""
        if not self.allows_defaults():
            return None
        values = self.defaults()
        return self.allowed(values) or {name: plain_form(value) for name, value in values.items()}

    def grid(self, count: int) -> list[Config]:
        """Return the first `count` configurations, with the last knob changing fastest."""
        allowed = (config for config in self._walk({}, self._given) if config is not None)
        return list(itertools.islice(allowed, count))

    def all_configs(self) -> list[Config] | None:
        """Return every allowed configuration, or None if there are too many to list."""
        if math.prod(knob.size for knob in self._knobs.values() if not callable(knob)) > _MAX_LISTED:
            return None
        try:
            combinations = list(itertools.islice(self._walk({}, self._given), _MAX_LISTED + 1))
        except Uncountable:
            return None
        if len(combinations) > _MAX_LISTED:
            return None
        return [config for config in combinations if config is not None]

    def sample(self, count: int, seed: int) -> list[Config]:
        """Return up to `count` random configurations, which may repeat."""
        rng = Random(seed)
        draws = (self._build(lambda _, domain: domain.draw(rng)) for _ in range(_MAX_DRAWS))
        return [allowed.config for allowed in itertools.islice(filter(None, draws), count)]

    def neighbours(self, config: Config, tries: int, seed: int) -> list[Config]:
        """Return random configurations that differ from this one in a few knobs, and in what depends on those."""
        rng = Random(seed)
        names = self.names()
        moved: list[str] = []

        def choose(name: str, domain: Domain) -> Any:
            if not domain.find(config[name]):
                return domain.draw(rng)
            return domain.near(config[name], rng) if name in moved else config[name]

        neighbours = []
        for _ in range(tries):
            moved = rng.choices(names, k=rng.choice(_MOVED_KNOB_COUNTS))
            if allowed := self._build(choose):
                neighbours.append(allowed.config)
        return neighbours

    def domains(self) -> dict[str, Domain]:
        """Return each knob's plain values, for outside tuners. A dependent knob gets all that a sample shows."""
        sample: list[Config] = []
        if any(map(callable, self._knobs.values())):
            sample = self.all_configs() or self.sample(_DOMAIN_SAMPLE_SIZE, 0)
        domains: dict[str, Domain] = {}
        for name, knob in self._knobs.items():
            if isinstance(knob, Permutation):
                domains[name] = Permutation(knob.items.plain_values)
            elif isinstance(knob, Float):
                domains[name] = knob
            elif isinstance(knob, Choice):
                domains[name] = Choice(knob.plain_values)
            else:
                domains[name] = Choice([config[name] for config in sample])
        return domains

    def _domain(self, name: str, values: Mapping[str, Any]) -> Domain:
        knob = self._knobs[name]
        return as_domain(knob(values), name) if callable(knob) else knob

    def _build(self, choose: Callable[[str, Domain], Any]) -> _AllowedConfig | None:
        """Let `choose` pick each knob's value in turn. Return None if a value or the whole is not allowed."""
        config: Config = {}
        values = dict(self._given)
        for name in self._knobs:
            domain = self._domain(name, values)
            forms = domain.find(choose(name, domain)) if domain.size else None
            if forms is None:
                return None
            config[name], values[name] = forms
        return _AllowedConfig(config, values) if self._constraint(values) else None

    def _walk(self, config: Config, values: dict[str, Any]) -> Iterator[Config | None]:
        """Yield every way to complete a configuration, with None for each that is forbidden."""
        if len(config) == len(self._knobs):
            yield config if self._constraint(values) else None
            return
        name = self.names()[len(config)]
        domain = self._domain(name, values)
        for plain, real in filter(None, map(domain.find, domain.each())):
            yield from self._walk(config | {name: plain}, values | {name: real})
