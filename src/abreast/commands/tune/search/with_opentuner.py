"""OpenTuner's default ensemble as a strategy."""

import contextlib
import logging
import math
import random
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import opentuner
from opentuner import tuningrunmain
from opentuner.api import TuningRunManager
from opentuner.measurement.interface import DefaultMeasurementInterface
from opentuner.search import manipulator

from abreast.worker.knobs import Choice, Domain, Integer, Permutation
from abreast.worker.seeds import RandomState
from abreast.worker.space import Config, Space

_MAX_EMPTY_ROUNDS = 1000  # OpenTuner gives nothing in a round in which it proposes only what it has tried.


class OpenTuner:
    def __init__(self, space: Space, seed: int, costs: object) -> None:
        self._domains = space.domains()
        self._rng = random.Random(seed)
        self._pending: defaultdict[str, list[Any]] = defaultdict(list)
        knobs = manipulator.ConfigurationManipulator([_parameter(*item) for item in self._domains.items()])
        flags = opentuner.default_argparser().parse_args(["--database", "sqlite://", "--no-dups", "--quiet"])
        tuningrunmain.init_logging = lambda: None  # It would take over the root logger and write opentuner.log.
        with self._isolated():
            self._manager = TuningRunManager(DefaultMeasurementInterface(args=flags, manipulator=knobs), flags)

    @contextlib.contextmanager
    def _isolated(self) -> Iterator[None]:
        """Seed the global generators, which OpenTuner draws from, and silence it. Restore both afterwards."""
        with RandomState(), warnings.catch_warnings(), contextlib.ExitStack() as undo:
            warnings.simplefilter("ignore")
            undo.callback(logging.disable, logging.root.manager.disable)
            logging.disable(logging.WARNING)
            seed = self._rng.getrandbits(32)
            random.seed(seed)
            np.random.seed(seed)
            yield

    def ask(self) -> Config | None:
        with self._isolated():
            rounds = (self._manager.get_next_desired_result() for _ in range(_MAX_EMPTY_ROUNDS))
            request = next(filter(None, rounds), None)
        if request is None:
            return None
        config = {name: _value(domain, request.configuration.data[name]) for name, domain in self._domains.items()}
        self._pending[repr(config)].append(request)
        return config

    def tell(self, config: Config, cost: float | None) -> None:
        result = opentuner.Result(state="ERROR", time=math.inf) if cost is None else opentuner.Result(time=cost)
        with self._isolated():
            self._manager.report_result(self._pending[repr(config)].pop(), result)


def _parameter(name: str, domain: Domain) -> Any:
    """Return OpenTuner's parameter for a knob. It chooses indices or a share of the range, not the values."""
    if isinstance(domain, Permutation):
        return manipulator.PermutationParameter(name, list(range(domain.items.size)))
    if isinstance(domain, Choice) and not domain.is_ordered:
        return manipulator.EnumParameter(name, list(range(domain.size)))
    if isinstance(domain, Choice) or (isinstance(domain, Integer) and not domain.log):
        return manipulator.IntegerParameter(name, 0, domain.size - 1)
    return manipulator.FloatParameter(name, 0.0, 1.0)


def _value(domain: Domain, chosen: Any) -> Any:
    """Return the knob's value for what OpenTuner chose."""
    if isinstance(domain, Permutation):
        return [domain.items.plain_values[index] for index in chosen]
    if isinstance(domain, Choice):
        values = sorted(domain.plain_values) if domain.is_ordered else domain.plain_values
        return values[chosen]
    if isinstance(domain, Integer) and not domain.log:
        return domain.low + domain.step * chosen
    return domain.at(chosen)
