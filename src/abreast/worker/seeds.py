"""Seeds the global random generators, so that every side sets up the same inputs."""

import importlib.util
import random
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

_SEED_FUNCTIONS = {"numpy.random": "seed", "torch": "manual_seed"}
_current_seed = 0


def seed(value: int) -> None:
    """Seed the global generators of Python, numpy and torch, those imported later included."""
    global _current_seed
    _current_seed = value
    random.seed(value)
    for name, function in _SEED_FUNCTIONS.items():
        if module := sys.modules.get(name):
            getattr(module, function)(value)


class SeedOnImport:
    """An import hook that seeds numpy and torch, for benchmarks that import them only in their set-up."""

    def __init__(self) -> None:
        self._is_finding = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _SEED_FUNCTIONS or self._is_finding:
            return None
        self._is_finding = True  # The search below comes through this hook again.
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_seed(module: ModuleType) -> None:
                execute(module)
                getattr(module, _SEED_FUNCTIONS[name])(_current_seed)

            spec.loader.exec_module = execute_and_seed  # type: ignore[method-assign]
        return spec


class RandomState:
    """A context that puts the global random generators back as they were before it."""

    def __enter__(self) -> None:
        numpy = sys.modules.get("numpy.random")
        torch = sys.modules.get("torch")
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
