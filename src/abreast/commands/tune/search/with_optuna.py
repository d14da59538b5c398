"""Optuna's default sampler as a strategy."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import optuna

from abreast.worker.knobs import Choice, Domain, Integer, Permutation
from abreast.worker.space import Config, Space


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(level)


class Optuna:
    def __init__(self, space: Space, seed: int, costs: object) -> None:
        self._domains = space.domains()
        self._pending: defaultdict[str, list[optuna.Trial]] = defaultdict(list)
        with _quiet():
            self._study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))

    def ask(self) -> Config:
        trial = self._study.ask()
        config = {name: _suggest(trial, name, domain) for name, domain in self._domains.items()}
        self._pending[repr(config)].append(trial)
        return config

    def tell(self, config: Config, cost: float | None) -> None:
        with _quiet():  # Optuna learns nothing from a trial that is marked as failed, so a failure costs infinity.
            self._study.tell(self._pending[repr(config)].pop(), math.inf if cost is None else cost)


def _suggest(trial: optuna.Trial, name: str, domain: Domain) -> Any:
    """Return Optuna's choice for one knob. For a permutation, it chooses a sort key for each item."""
    if isinstance(domain, Permutation):
        return sorted(domain.items.plain_values, key=lambda item: trial.suggest_float(f"{name}[{item}]", 0, 1))
    if isinstance(domain, Choice):
        if domain.is_ordered:
            return sorted(domain.plain_values)[trial.suggest_int(name, 0, domain.size - 1)]
        return domain.plain_values[trial.suggest_categorical(name, range(domain.size))]
    if isinstance(domain, Integer):
        return domain.low + domain.step * (trial.suggest_int(name, 1, domain.size, log=domain.log) - 1)
    return trial.suggest_float(name, domain.low, domain.high, log=domain.log)
