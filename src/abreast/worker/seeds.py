"""Seeds the global random generators, so that every side sets up the same inputs."""

import importlib.util
import random
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

_SEEDERS = {"numpy.random": "seed", "torch": "manual_seed"}
_current = 0


def seed(value: int) -> None:
    """Seed the global generators of Python, numpy and torch, those imported later included."""
    global _current
    _current = value
    random.seed(value)
    for name, function in _SEEDERS.items():
        if module := sys.modules.get(name):
            getattr(module, function)(value)


class SeedOnImport:
    """An import hook, for libraries that a benchmark imports only in its set-up."""

    def __init__(self) -> None:
        self._finding = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _SEEDERS or self._finding:
            return None
        self._finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_seed(module: ModuleType) -> None:
                execute(module)
                getattr(module, _SEEDERS[name])(_current)

            spec.loader.exec_module = execute_and_seed  # type: ignore[method-assign]
        return spec


class RandomState:
    """Puts the global random generators back as they were."""

    def __enter__(self) -> None:
        numpy, torch = sys.modules.get("numpy.random"), sys.modules.get("torch")
        self._states = [(random.setstate, random.getstate())]
        if numpy:
            self._states.append((numpy.set_state, numpy.get_state()))
        if torch:
            self._states.append((torch.set_rng_state, torch.get_rng_state()))
            if torch.cuda.is_initialized():
                self._states.append((torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all()))

    def __exit__(self, *_: object) -> None:
        for restore, state in self._states:
            restore(state)
