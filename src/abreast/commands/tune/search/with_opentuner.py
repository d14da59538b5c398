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

_MOST_EMPTY = 1000  # rounds in which it proposes only what it has tried


class OpenTuner:
    def __init__(self, space: Space, seed: int, _: object) -> None:
        self._domains, self._draw = space.domains(), random.Random(seed)
        self._waiting: defaultdict[str, list[Any]] = defaultdict(list)
        knobs = manipulator.ConfigurationManipulator([_parameter(*item) for item in self._domains.items()])
        flags = opentuner.default_argparser().parse_args(["--database", "sqlite://", "--no-dups", "--quiet"])
        tuningrunmain.init_logging = lambda: None  # it would take over the root logger and write opentuner.log
        with self._contained():
            self._manager = TuningRunManager(DefaultMeasurementInterface(args=flags, manipulator=knobs), flags)

    @contextlib.contextmanager
    def _contained(self) -> Iterator[None]:
        """It draws from the global generators, and logs and warns a great deal."""
        with RandomState(), warnings.catch_warnings(), contextlib.ExitStack() as undo:
            warnings.simplefilter("ignore")
            undo.callback(logging.disable, logging.root.manager.disable)
            logging.disable(logging.WARNING)
            random.seed(seed := self._draw.getrandbits(32))
            np.random.seed(seed)
            yield

    def ask(self) -> Config | None:
        with self._contained():
            wanted = next(filter(None, (self._manager.get_next_desired_result() for _ in range(_MOST_EMPTY))), None)
        if wanted is None:
            return None
        config = {name: _value(domain, wanted.configuration.data[name]) for name, domain in self._domains.items()}
        self._waiting[repr(config)].append(wanted)
        return config

    def tell(self, config: Config, cost: float | None) -> None:
        result = opentuner.Result(state="ERROR", time=math.inf) if cost is None else opentuner.Result(time=cost)
        with self._contained():
            self._manager.report_result(self._waiting[repr(config)].pop(), result)


def _parameter(name: str, domain: Domain) -> Any:
    if isinstance(domain, Permutation):
        return manipulator.PermutationParameter(name, list(range(domain.items.size)))
    if isinstance(domain, Choice) and not domain.is_ordered:
        return manipulator.EnumParameter(name, list(range(domain.size)))
    if isinstance(domain, Choice) or (isinstance(domain, Integer) and not domain.log):
        return manipulator.IntegerParameter(name, 0, domain.size - 1)
    return manipulator.FloatParameter(name, 0.0, 1.0)


def _value(domain: Domain, chosen: Any) -> Any:
    if isinstance(domain, Permutation):
        return [domain.items.plains[place] for place in chosen]
    if isinstance(domain, Choice):
        return (sorted(domain.plains) if domain.is_ordered else domain.plains)[chosen]
    return domain.low + domain.step * chosen if isinstance(domain, Integer) and not domain.log else domain.at(chosen)
