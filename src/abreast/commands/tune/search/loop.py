"""One search: spends a budget of trials as a strategy says. What is forbidden or already known costs nothing."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from abreast.commands.tune.details import Trial
from abreast.commands.tune.search.log import Log
from abreast.commands.tune.search.strategies import Driver, Shuffled, Strategy, built_in
from abreast.common.errors import UsageError
from abreast.results.metrics import SIGNS, Direction
from abreast.worker.space import Config, Space

_PATIENCE = 25  # fruitless proposals in a row, after which one is drawn at random
_MOST_FRUITLESS = 100_000  # for a tuner with a loop of its own


class _Over(BaseException):
    """Leaves an outside tuner's loop, past its own handlers."""


class Search:
    def __init__(
        self, space: Space, evaluate: Callable[[Sequence[Config]], Iterable[Trial]], better: Direction, log: Log | None
    ) -> None:
        self.space, self._evaluate, self._log, self._sign = space, evaluate, log, SIGNS[better]
        self.trials: list[Trial] = []
        self.known: dict[str, tuple[Config, float]] = {}
        self.most, self.deadline, self.batch = math.inf, math.inf, 1
        self.observe: Callable[[], None] = lambda: None
        self._proposed: set[str] = set()
        self._fruitless = 0

    def resume(self, default: Config | None) -> int:
        """Take over the log's trials, and say how many."""
        for trial in self._log.earlier if self._log else ():
            if repr(trial["knobs"]) not in self.known and (
                trial["knobs"] == default or self.space.allowed(trial["knobs"])
            ):
                self._learn(trial)
        return len(self.trials)

    def ranking(self) -> list[Trial]:
        """The successful trials, best first."""
        return sorted((own for own in self.trials if own["value"] is not None), key=self._cost)

    def _cost(self, trial: Trial) -> float:
        return math.inf if trial["value"] is None else self._sign * trial["value"]

    def _learn(self, trial: Trial) -> None:
        self.trials.append(trial)
        self.known[repr(trial["knobs"])] = trial["knobs"], self._cost(trial)

    @property
    def _room(self) -> int:
        is_late = self.trials and time.monotonic() > self.deadline
        return 0 if is_late else int(max(0, min(self.batch, self.most - len(self.trials))))

    def attempt(self, configs: Iterable[Config]) -> None:
        """As many of the new ones as the budget allows."""
        new = list({key: config for config in configs if (key := repr(config)) not in self.known}.values())
        while batch := new[: self._room]:
            del new[: len(batch)]
            for trial in self._evaluate(batch):
                self._learn(trial)
                if self._log:
                    self._log.add(trial)
                self.observe()

    def run(self, strategy: str | Strategy | Driver, seed: int) -> None:
        spare = Shuffled(self.space, seed)
        if not self.known and Shuffled(self.space, seed).ask() is None:
            raise UsageError("No configuration was found that the constraint allows.")
        if isinstance(strategy, str):
            strategy = built_in(strategy)(self.space, seed, self.known)
        if not isinstance(strategy, Strategy):
            with contextlib.suppress(_Over):
                strategy(self.space, self._measure)
            return
        while self._room:
            batch = list(self._asked(strategy))
            if not batch and self._fruitless < _PATIENCE:
                return
            self.attempt(config for _, config in batch)
            for proposal, config in batch:
                self._tell(strategy, proposal, config)
            if not batch:
                self._fruitless = 0
                if (drawn := next((c for c in iter(spare.ask, None) if repr(c) not in self.known), None)) is None:
                    return
                self.attempt([drawn])

    def _asked(self, strategy: Strategy) -> Iterator[tuple[Config, Config]]:
        """A batch of proposals, each as it was made and in its plain form."""
        wanted = self._room
        while wanted and self._fruitless < _PATIENCE and (proposal := strategy.ask()) is not None:
            config = self._allowed(proposal)
            if config is None or repr(config) in self.known:
                self._tell(strategy, proposal, config)
            else:
                wanted -= 1
                yield proposal, config

    def _allowed(self, proposal: Mapping[str, Any]) -> Config | None:
        plain = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in proposal.items()}
        if (config := self.space.allowed(plain)) is None and plain.keys() != set(names := self.space.names()):
            raise UsageError(f"The strategy proposed {', '.join(plain)}, but the knobs are {', '.join(names)}.")
        self._fruitless = self._fruitless + 1 if config is None or repr(config) in self._proposed else 0
        self._proposed.add(repr(config))
        return config

    def _found(self, config: Config | None) -> float:
        return self.known.get(repr(config), ({}, math.inf))[1]

    def _tell(self, strategy: Strategy, proposal: Config, config: Config | None) -> None:
        strategy.tell(proposal, cost if (cost := self._found(config)) < math.inf else None)

    def _measure(self, proposal: Config) -> float:
        if not self._room or self._fruitless > _MOST_FRUITLESS:
            raise _Over
        if (config := self._allowed(proposal)) is not None:
            self.attempt([config])
        return self._found(config)
