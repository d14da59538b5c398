"""What is asked of a search, and what is told of it afterwards."""

from typing import NamedTuple

from abreast.commands.tune.details import SearchSummary
from abreast.commands.tune.search.loop import Search
from abreast.commands.tune.search.strategies import Driver, Strategy
from abreast.results.metrics import Direction
from abreast.worker.space import Config
from abreast.worker.suites.case import label


class SearchPlan(NamedTuple):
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

    def account(
        self, case: str, search: Search, metric: str, unit: str, better: Direction, resumed: int
    ) -> SearchSummary:
        from abreast.commands.tune.search.surrogate import importance

        return SearchSummary(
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


def config_label(config: Config) -> str:
    return ",".join(f"{name}={label(value)}" for name, value in config.items())
