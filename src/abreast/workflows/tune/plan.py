"""What is asked of a search, and what is told of it afterwards."""

from typing import NamedTuple

from abreast.results.extras import Searched
from abreast.results.row import Direction
from abreast.tuning.search import Search
from abreast.tuning.strategies import Driver, Strategy
from abreast.worker.space import Config
from abreast.worker.suites.case import label


class Plan(NamedTuple):
    trials: float
    seed: int
    strategy: str | Strategy | Driver
    metric: str | None
    jobs: int | None
    setup_timeout: float | None
    fresh: bool

    @property
    def strategy_name(self) -> str:
        own = self.strategy
        return own if isinstance(own, str) else getattr(own, "__name__", type(own).__name__)

    def account(self, case: str, search: Search, metric: str, unit: str, better: Direction, resumed: int) -> Searched:
        from abreast.tuning.surrogate import importance

        return Searched(
            case=case,
            strategy=self.strategy_name,
            seed=self.seed,
            metric=metric,
            unit=unit,
            better=better,
            resumed=resumed,
            importance=importance(search.known),
            trials=list(search.trials),
        )


def variant(config: Config) -> str:
    return ",".join(f"{name}={label(value)}" for name, value in config.items())
