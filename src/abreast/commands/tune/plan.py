"""What the user asks of a search, and the summary of it that a run keeps."""

from pathlib import Path
from typing import NamedTuple

from abreast.commands.tune.details import SearchSummary
from abreast.commands.tune.search.loop import Search
from abreast.commands.tune.search.strategies import Driver, Strategy
from abreast.worker.labels import label
from abreast.worker.space import Config


class SearchPlan(NamedTuple):
    max_trials: float  # infinite where only time limits the search
    seed: int
    strategy: str | Strategy | Driver
    metric: str | None
    jobs: int | None
    setup_timeout: float | None
    fresh: bool
    export: Path | None = None  # the file that gets the winners

    @property
    def strategy_name(self) -> str:
        if isinstance(self.strategy, str):
            return self.strategy
        return getattr(self.strategy, "__name__", type(self.strategy).__name__)

    def summarise(self, case: str, search: Search, metric: str, unit: str) -> SearchSummary:
        from abreast.commands.tune.search.surrogate import importance  # It needs the extra `tune`.

        return SearchSummary(
            case=case,
            strategy=self.strategy_name,
            seed=self.seed,
            metric=metric,
            unit=unit,
            better=search.better,
            resumed=search.resumed_count,
            importance=importance(search.costs),
            trials=list(search.trials),
        )


def config_label(config: Config) -> str:
    """Return a configuration's name as a variant, such as `tile=16,unroll=4`."""
    return ",".join(f"{name}={label(value)}" for name, value in config.items())
