"""One search, which spends a budget of trials as a strategy says. A forbidden or repeated proposal costs no trial."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from abreast.commands.shared.resume import ResumeLog
from abreast.commands.tune.details import Trial
from abreast.commands.tune.search.strategies import Driver, RandomSearch, Strategy, TrialCost, built_in
from abreast.common.errors import UsageError
from abreast.common.progress import Progress, ProgressCallback
from abreast.results.metrics import SIGNS, Direction
from abreast.worker.space import Config, Space

logger = logging.getLogger(__name__)

# A proposal is wasted if it is forbidden or repeated. After so many in a row, the strategy is taken to be stuck.
_WASTED_BEFORE_RANDOM_TRIAL = 25
_WASTED_BEFORE_STOPPING_DRIVER = 100_000  # A driver cannot be told of a random trial, so it gets far longer.


class _BudgetSpent(BaseException):
    """Leaves a driver's loop. It is no `Exception`, so that it passes the driver's own handlers."""


class Search:
    def __init__(
        self,
        name: str,
        space: Space,
        evaluate: Callable[[Sequence[Config]], Iterable[Trial]],
        better: Direction,
        max_trials: float,
        log: ResumeLog[Trial] | None,
        observe: ProgressCallback,
    ) -> None:
        """`evaluate` runs a batch of trials. Set `deadline` and `batch_size` afterwards, where they apply."""
        self.better = better
        self.deadline = math.inf
        self.batch_size = 1
        self.trials: list[Trial] = []
        self.resumed_count = 0
        self.costs: dict[str, TrialCost] = {}  # by the configuration's `repr`
        self._name = name
        self._space = space
        self._evaluate = evaluate
        self._max_trials = max_trials
        self._log = log
        self._observe = observe
        self._proposed: set[str] = set()
        self._wasted_in_a_row = 0

    def resume(self, trials: Iterable[Trial], default: Config | None = None) -> None:
        """Take over those of an earlier run's trials that are still allowed. The default may lie outside the space."""
        for trial in trials:
            config = trial["knobs"]
            if not self._was_tried(config) and (config == default or self._space.allowed(config)):
                self._add(trial)
        self.resumed_count = len(self.trials)

    def ranking(self) -> list[Trial]:
        """Return the successful trials, the best first."""
        return sorted((trial for trial in self.trials if trial["value"] is not None), key=self._cost_of_trial)

    def try_configs(self, configs: Iterable[Config]) -> None:
        """Run trials of as many of the new configurations as the budget allows."""
        waiting = list({repr(config): config for config in configs if not self._was_tried(config)}.values())
        while batch := waiting[: self._next_batch_size()]:
            del waiting[: len(batch)]
            for trial in self._evaluate(batch):
                self._add(trial)
                if self._log:
                    self._log.add(trial)
                self._announce(trial)

    def run(self, strategy: str | Strategy | Driver, seed: int) -> None:
        """Search until the budget is spent, or the strategy has nothing more to propose."""
        if not self.costs and RandomSearch(self._space, seed).ask() is None:
            raise UsageError("No configuration was found that the constraint allows.")
        if isinstance(strategy, str):
            strategy = built_in(strategy)(self._space, seed, self.costs)
        if isinstance(strategy, Strategy):
            self._ask_and_tell(strategy, RandomSearch(self._space, seed))
        else:
            with contextlib.suppress(_BudgetSpent):
                strategy(self._space, self._measure_for_driver)
        logger.info(
            "The search of %s ends after %d trials, because %s.", self._name, len(self.trials), self._why_over()
        )

    def _ask_and_tell(self, strategy: Strategy, fallback: Strategy) -> None:
        while self._next_batch_size():
            if batch := list(self._new_proposals(strategy)):
                self.try_configs(config for _, config in batch)
                for proposal, config in batch:
                    self._tell(strategy, proposal, config)
                continue
            if self._wasted_in_a_row < _WASTED_BEFORE_RANDOM_TRIAL:  # The strategy has ended the search.
                return
            self._wasted_in_a_row = 0
            untried = next((config for config in iter(fallback.ask, None) if not self._was_tried(config)), None)
            if untried is None:
                return
            logger.info("The next trial is random, because the strategy proposes only forbidden or repeated ones.")
            self.try_configs([untried])

    def _new_proposals(self, strategy: Strategy) -> Iterator[tuple[Config, Config]]:
        """Yield a batch of proposals, each as it was made and in its plain form. Others are answered at once."""
        missing = self._next_batch_size()
        while missing and self._wasted_in_a_row < _WASTED_BEFORE_RANDOM_TRIAL:
            proposal = strategy.ask()
            if proposal is None:
                return
            config = self._accept(proposal)
            if config is None or self._was_tried(config):
                self._tell(strategy, proposal, config)
            else:
                missing -= 1
                yield proposal, config

    def _measure_for_driver(self, proposal: Config) -> float:
        if not self._next_batch_size() or self._wasted_in_a_row > _WASTED_BEFORE_STOPPING_DRIVER:
            raise _BudgetSpent
        config = self._accept(proposal)
        if config is not None:
            self.try_configs([config])
        return self._cost_of_config(config)

    def _accept(self, proposal: Mapping[str, Any]) -> Config | None:
        """Return a proposal in its plain form, or None if it is forbidden. Count it if it is wasted."""
        knobs = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in proposal.items()}
        config = self._space.allowed(knobs)
        if config is None and knobs.keys() != set(names := self._space.names()):
            raise UsageError(f"The strategy proposed {', '.join(knobs)}, but the knobs are {', '.join(names)}.")
        if config is None or repr(config) in self._proposed:
            self._wasted_in_a_row += 1
        else:
            self._wasted_in_a_row = 0
            self._proposed.add(repr(config))
        return config

    def _tell(self, strategy: Strategy, proposal: Config, config: Config | None) -> None:
        cost = self._cost_of_config(config)
        strategy.tell(proposal, cost if cost < math.inf else None)

    def _next_batch_size(self) -> int:
        """Return zero once the budget is spent. The first trial is run even after the deadline."""
        if self.trials and time.monotonic() > self.deadline:
            return 0
        return int(max(0, min(self.batch_size, self._max_trials - len(self.trials))))

    def _why_over(self) -> str:
        if len(self.trials) >= self._max_trials:
            return "that is the limit on trials"
        if time.monotonic() > self.deadline:
            return "its share of --max-time is spent"
        return "the strategy has nothing new to propose"

    def _was_tried(self, config: Config) -> bool:
        return repr(config) in self.costs

    def _add(self, trial: Trial) -> None:
        self.trials.append(trial)
        self.costs[repr(trial["knobs"])] = TrialCost(trial["knobs"], self._cost_of_trial(trial))

    def _announce(self, trial: Trial) -> None:
        number = len(self.trials)
        if trial["reason"]:
            logger.info("Trial %d, %s: %s. %s", number, trial["knobs"], trial["outcome"], trial["reason"])
        else:
            logger.debug("Trial %d, %s: %s, at %g.", number, trial["knobs"], trial["outcome"], trial["value"])
        total = int(self._max_trials) if self._max_trials < math.inf else 0
        self._observe(Progress(self._name, number, total, None, "trials"))

    def _cost_of_trial(self, trial: Trial) -> float:
        return math.inf if trial["value"] is None else SIGNS[self.better] * trial["value"]

    def _cost_of_config(self, config: Config | None) -> float:
        """Return infinity for a configuration that failed, is forbidden or was not tried."""
        known = self.costs.get(repr(config))
        return known.cost if known else math.inf
