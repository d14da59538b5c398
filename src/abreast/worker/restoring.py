"""Puts back the arguments that a call overwrites."""

import array
import copy
import inspect
import operator
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import Any

from abreast.worker import inputs, tensors, trees
from abreast.worker.api import Work

Restore = Callable[[], object]


class SavedArguments:
    """Saves what the named arguments hold now, so that it can be put back after a call."""

    def __init__(self, work: Work, names: Iterable[str], modules: bool = False) -> None:
        """With `modules`, the weights of torch modules are saved too, until `keep_only` is called."""
        self._work = work
        self._restorers: dict[str, list[Restore]] = {}
        self._weight_restorers: list[Restore] = []
        # A JAX array cannot be written to, but a call can donate it. So calls get copies of these arguments.
        self._jax_arguments: dict[str, Any] = {}
        arguments = inputs.named_arguments(work)
        for name in names:
            parts = [part for _, part in inputs.walk(arguments[name], private=True)]
            if any(map(tensors.is_jax, parts)):
                self._jax_arguments[name] = arguments[name]
            else:
                self._restorers[name] = list(filter(None, map(_save, parts)))
            if modules:
                for module in filter(tensors.is_module, parts):
                    self._weight_restorers += filter(None, map(tensors.save_contents, tensors.weights(module).values()))

    @property
    def is_empty(self) -> bool:
        return not self._restorers and not self._jax_arguments

    def keep_only(self, names: Collection[str]) -> None:
        """Drop the saved weights, and the copies of all other arguments."""
        self._weight_restorers = []
        self._restorers = {name: self._restorers[name] for name in names if name in self._restorers}
        self._jax_arguments = {name: self._jax_arguments[name] for name in names if name in self._jax_arguments}

    def work(self) -> Work:
        """Return the work, with new copies of the arguments that cannot be restored in place."""
        if not self._jax_arguments:
            return self._work
        jax = sys.modules["jax"]
        copies = {
            name: jax.block_until_ready(jax.tree_util.tree_map(_copy_leaf, value))
            for name, value in self._jax_arguments.items()
        }
        return inputs.replace_arguments(self._work, copies)

    def restore(self) -> Work:
        """Put the saved contents back, and return the work for the next call."""
        for restorers in (*self._restorers.values(), self._weight_restorers):
            for restore in restorers:
                restore()
        return self.work()


def _copy_leaf(leaf: Any) -> Any:
    return leaf.copy() if tensors.is_jax(leaf) or tensors.is_numpy(leaf) else leaf


def _save(value: Any) -> Restore | None:
    """Return a function that puts the value's present contents back, or None if that cannot be done."""
    if isinstance(value, (list, bytearray, array.array)):
        return partial(value.__setitem__, slice(None), value[:])
    if isinstance(value, dict):
        return partial(_refill, value, dict(value))
    if isinstance(value, (set, deque)):
        return partial(_refill, value, list(value))
    if fields := trees.record_fields(value, private=True):
        return partial(inputs.set_fields, value, fields)
    if tensors.is_instance(value, "pandas", "DataFrame") or tensors.is_instance(value, "pandas", "Series"):
        table = value.copy()
        return lambda: value.__init__(table.copy())
    if trees.is_sparse(value):
        state = copy.deepcopy(vars(value))
        return lambda: _refill(vars(value), copy.deepcopy(state))
    return tensors.save_contents(value)


def _refill(container: dict[Any, Any] | set[Any] | deque[Any], contents: Any) -> None:
    container.clear()
    if isinstance(container, deque):
        container.extend(contents)
    else:
        container.update(contents)


def is_used_up(value: object) -> bool:
    """Return whether the value is an iterator that has nothing left, or may have nothing left."""
    if inspect.isgenerator(value):
        return value.gi_frame is None
    if isinstance(value, (map, zip, filter)):  # These cannot be asked without taking an item.
        return True
    return isinstance(value, Iterator) and operator.length_hint(value, 1) == 0
