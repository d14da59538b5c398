"""Puts back the arguments that a call overwrites."""

import array
import copy
import inspect
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from abreast.worker import inputs, tensors, trees
from abreast.worker.api import Work

Restore = Callable[[], object]


class Keeper:
    """Remembers what the named arguments hold now."""

    def __init__(self, work: Work, names: Iterable[str], modules: bool = False) -> None:
        """With `modules`, torch modules' weights are kept too, until `narrow`."""
        self._work = work
        self._in_place: dict[str, list[Restore]] = {}
        self._weights: list[Restore] = []
        self._originals: dict[str, Any] = {}  # JAX arrays cannot be written to, but a call can use them up
        arguments = inputs.named(work)
        for name in names:
            parts = [part for _, part in inputs.walk(arguments[name], private=True)]
            if any(map(tensors.is_jax, parts)):
                self._originals[name] = arguments[name]
            else:
                self._in_place[name] = list(filter(None, map(_keep, parts)))
            weights = [
                w for part in parts if modules and tensors.is_module(part) for w in tensors.weights(part).values()
            ]
            self._weights += filter(None, map(tensors.keep, weights))

    def __bool__(self) -> bool:
        return bool(self._in_place or self._originals)

    def narrow(self, names: Iterable[str]) -> None:
        self._weights = []
        self._in_place = {name: self._in_place[name] for name in names if name in self._in_place}
        self._originals = {name: self._originals[name] for name in names if name in self._originals}

    def work(self) -> Work:
        """With copies for arguments that cannot be put back in place."""
        if not self._originals:
            return self._work
        jax = sys.modules["jax"]
        fresh = {
            name: jax.block_until_ready(jax.tree_util.tree_map(_copy_leaf, value))
            for name, value in self._originals.items()
        }
        return inputs.replaced(self._work, fresh)

    def restore(self) -> Work:
        for restorers in (*self._in_place.values(), self._weights):
            for restore in restorers:
                restore()
        return self.work()


def _copy_leaf(leaf: Any) -> Any:
    return leaf.copy() if tensors.is_jax(leaf) or tensors.is_numpy(leaf) else leaf


def _keep(value: Any) -> Restore | None:
    if isinstance(value, (list, bytearray, array.array)):
        items: Any = value[:]
        return lambda: value.__setitem__(slice(None), items)
    if isinstance(value, (dict, set, deque)):
        saved: Any = dict(value) if isinstance(value, dict) else list(value)
        fill = value.extend if isinstance(value, deque) else value.update
        return lambda: (value.clear(), fill(saved))
    if record := trees.fields(value, private=True):
        return lambda: inputs.set_fields(value, record)
    if tensors.is_a(value, "pandas", "DataFrame") or tensors.is_a(value, "pandas", "Series"):
        table = value.copy()
        return lambda: value.__init__(table.copy())
    if trees.is_sparse(value):
        state = copy.deepcopy(vars(value))
        return lambda: (vars(value).clear(), vars(value).update(copy.deepcopy(state)))
    return tensors.keep(value)


def is_used_up(value: object) -> bool:
    """Whether this is an iterator that has nothing left, or one of which that cannot be ruled out."""
    if inspect.isgenerator(value):
        return value.gi_frame is None
    return isinstance(value, (map, zip, filter)) or (isinstance(value, Iterator) and not operator.length_hint(value, 1))
