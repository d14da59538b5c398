"""What a strategy is, the plain ones, and all by name."""

import pkgutil
from collections.abc import Callable, Iterator
from random import Random
from typing import Any, Protocol, runtime_checkable

from abreast.common.errors import Unsupported, UsageError, require, suggest
from abreast.worker.seeds import RandomState
from abreast.worker.space import Config, Space

_BUILT_IN = {
    "surrogate": ("surrogate:Surrogate", ()),
    "random": ("strategies:Shuffled", ()),
    "grid": ("strategies:Grid", ()),
    "optuna": ("with_optuna:Optuna", ("optuna",)),
    "opentuner": ("with_opentuner:OpenTuner", ("opentuner",)),
}


@runtime_checkable
class Strategy(Protocol):
    def ask(self) -> Config | None:
        """The next configuration, or None to end the search."""

    def tell(self, config: Config, cost: float | None) -> None:
        """Lower is better. None is for a configuration that failed or is forbidden."""


Driver = Callable[[Space, Callable[[Config], float]], object]
"""An outside tuner with a loop of its own: it is given the space, and a function that measures."""


def built_in(name: str) -> Callable[[Space, int, Any], Strategy]:
    if name not in _BUILT_IN:
        raise UsageError(f"There is no strategy {name!r}. {suggest(name, _BUILT_IN)}")
    place, packages = _BUILT_IN[name]
    need(*packages)
    with RandomState():  # some imports draw numbers
        return pkgutil.resolve_name(f"abreast.commands.tune.search.{place}")  # type: ignore[no-any-return]


def need(*packages: str) -> None:
    try:
        require("scikit-learn", *packages)
    except Unsupported as error:
        extra = "opentuner" if "opentuner" in packages else "tune"
        raise UsageError(f"Tuning cannot start without abreast's extra `{extra}`. {error}") from None


class _Blind:
    _configs: Iterator[Config]

    def ask(self) -> Config | None:
        return next(self._configs, None)

    def tell(self, config: Config, cost: float | None) -> None:
        pass


class Shuffled(_Blind):
    def __init__(self, space: Space, seed: int, _: object = None) -> None:
        self._configs = self._draws(space, Random(seed))

    @staticmethod
    def _draws(space: Space, draw: Random) -> Iterator[Config]:
        if (listing := space.listing()) is not None:
            yield from draw.sample(listing, len(listing))
            return
        seen: set[str] = set()
        while new := {key: one for one in space.sample(256, draw.getrandbits(32)) if (key := repr(one)) not in seen}:
            seen |= new.keys()
            yield from new.values()


class Grid(_Blind):
    def __init__(self, space: Space, *_: object) -> None:
        self._configs = self._walk(space)

    @staticmethod
    def _walk(space: Space) -> Iterator[Config]:
        done = 0
        while more := space.grid(2 * done + 256)[done:]:
            done += len(more)
            yield from more
