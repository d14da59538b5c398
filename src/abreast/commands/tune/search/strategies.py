"""The interface of a strategy, the random and grid strategies, and the table of all the built-in ones."""

import pkgutil
from collections.abc import Callable, Iterator, Mapping
from random import Random
from typing import NamedTuple, Protocol, runtime_checkable

from abreast.common.errors import Unsupported, UsageError, require, suggest
from abreast.worker.seeds import RandomState
from abreast.worker.space import Config, Space

# Each strategy's class within this package, and the packages that it needs.
_BUILT_IN = {
    "surrogate": ("surrogate:Surrogate", ()),
    "random": ("strategies:RandomSearch", ()),
    "grid": ("strategies:GridSearch", ()),
    "optuna": ("with_optuna:Optuna", ("optuna",)),
    "opentuner": ("with_opentuner:OpenTuner", ("opentuner",)),
}
_CONFIGS_PER_QUERY = 256  # The space may be in a worker, so configurations are fetched many at a time.


@runtime_checkable
class Strategy(Protocol):
    def ask(self) -> Config | None:
        """Return the next configuration, or None to end the search."""

    def tell(self, config: Config, cost: float | None) -> None:
        """Learn a configuration's cost. Lower is better, and None means that it failed or is forbidden."""


Driver = Callable[[Space, Callable[[Config], float]], object]
"""An outside tuner with a loop of its own: it is given the space, and a function that measures."""


class TrialCost(NamedTuple):
    config: Config
    cost: float  # infinite for a failure


type TrialCosts = Mapping[str, TrialCost]
"""Every trial so far, by its configuration's `repr`."""

type StrategyFactory = Callable[[Space, int, TrialCosts], Strategy]
"""Makes a strategy from the space, a seed, and the search's costs, which grow as it goes on."""


def built_in(name: str) -> StrategyFactory:
    if name not in _BUILT_IN:
        raise UsageError(f"There is no strategy {name!r}. {suggest(name, _BUILT_IN)}")
    location, packages = _BUILT_IN[name]
    require_packages(*packages)
    with RandomState():  # Some imports draw random numbers.
        factory: StrategyFactory = pkgutil.resolve_name(f"abreast.commands.tune.search.{location}")
    return factory


def require_packages(*packages: str) -> None:
    """Raise a UsageError unless these packages are installed, and scikit-learn, which every search needs."""
    try:
        require("scikit-learn", *packages)
    except Unsupported as error:
        extra = "opentuner" if "opentuner" in packages else "tune"
        raise UsageError(f"Tuning cannot start without abreast's extra `{extra}`. {error}") from None


class _FixedOrder:
    """A strategy that proposes configurations in an order that their costs do not affect."""

    def __init__(self, configs: Iterator[Config]) -> None:
        self._configs = configs

    def ask(self) -> Config | None:
        return next(self._configs, None)

    def tell(self, config: Config, cost: float | None) -> None:
        pass


class RandomSearch(_FixedOrder):
    def __init__(self, space: Space, seed: int, costs: TrialCosts | None = None) -> None:
        super().__init__(_random_configs(space, Random(seed)))


class GridSearch(_FixedOrder):
    def __init__(self, space: Space, seed: int, costs: TrialCosts) -> None:
        super().__init__(_grid_configs(space))


def _random_configs(space: Space, rng: Random) -> Iterator[Config]:
    """Yield configurations without repeats, until there are no more or a whole sample holds nothing new."""
    if (configs := space.all_configs()) is not None:
        yield from rng.sample(configs, len(configs))
        return
    yielded: set[str] = set()
    while True:
        sample = {repr(config): config for config in space.sample(_CONFIGS_PER_QUERY, rng.getrandbits(32))}
        new_configs = [config for key, config in sample.items() if key not in yielded]
        if not new_configs:
            return
        yielded.update(sample)
        yield from new_configs


def _grid_configs(space: Space) -> Iterator[Config]:
    """Yield the grid in order. Each query walks it from the start, so each asks for twice as much as the last."""
    done = 0
    while new_configs := space.grid(2 * done + _CONFIGS_PER_QUERY)[done:]:
        done += len(new_configs)
        yield from new_configs
