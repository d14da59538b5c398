"""Puts back what a call overwrites or uses up."""

import array
import contextlib
import copy
import inspect
import io
import operator
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from types import CellType
from typing import Any

from abreast.worker import inputs, objects, state, tensors, trees
from abreast.worker.api import Work

Restore = Callable[[], object]

_MIN_INPUT_ITEMS = 16
"""A shorter list in a closure is taken for the work's own state, such as a counter or a history."""


class SavedArguments:
    """Saves what the named inputs hold now, so that it can be put back after a call. See `named_inputs`."""

    def __init__(self, work: Work, names: Iterable[str], all_state: bool = False) -> None:
        """With `all_state`, every object that the work can reach is saved too, until `keep_only` is called."""
        self._work = work
        self._restorers: dict[str, list[Restore]] = {}
        saved_ids: set[int] = set()
        # A JAX array cannot be written to, but a call can donate it. So calls get copies of these arguments.
        self._jax_arguments: dict[str, Any] = {}
        arguments = inputs.named_arguments(work)
        values = named_inputs(work) if names else {}
        for name in values.keys() & names:
            if name not in arguments:
                self._restorers[name] = list(filter(None, [_save(values[name])]))
                continue
            parts = [part for _, part in inputs.walk(arguments[name], private=True)]
            if any(map(tensors.is_jax, parts)):
                self._jax_arguments[name] = arguments[name]
            else:
                self._restorers[name] = list(filter(None, map(_save, parts)))
                saved_ids.update(map(id, filter(tensors.is_tensor, parts)))
        others = [part for part in reachable(work) if id(part) not in saved_ids] if all_state else []
        self._restore_state = save_all(others) if others else None

    @property
    def is_empty(self) -> bool:
        return not self._restorers and not self._jax_arguments

    def keep_only(self, names: Collection[str]) -> None:
        """Drop the saved objects, and the copies of all other inputs."""
        self._restore_state = None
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

    def restore(self, only: Collection[str] | None = None) -> Work:
        """Put back all that is saved, or `only` these inputs, and return the work for the next call."""
        if self._restore_state and only is None:
            self._restore_state()
        for name, restorers in self._restorers.items():
            if only is None or name in only:
                for restore in restorers:
                    restore()
        return self.work()


def named_inputs(work: Work) -> dict[str, Any]:
    """Return the arguments, and what the function is bound to that a call could use up: streams, lists and arrays."""
    bound = {name: value for name, value in state.roots(work).items() if _is_consumable(value)}
    return bound | inputs.named_arguments(work)


def _is_consumable(value: Any) -> bool:
    if isinstance(value, (list, deque, set, dict)):
        return len(value) >= _MIN_INPUT_ITEMS
    is_vector = tensors.is_numpy(value) and value.ndim == 1 and value.dtype.kind in "iuf"
    return len(value) >= _MIN_INPUT_ITEMS if is_vector else _position(value) is not None


class UsedInputs:
    """Finds the inputs that a call uses up, which leaves later calls less to do. Create it before the call."""

    def __init__(self, work: Work) -> None:
        arguments = inputs.named_arguments(work)
        self._inputs = named_inputs(work)
        self._positions = [
            (name, part, position)
            for name, value in self._inputs.items()
            for part in ([part for _, part in inputs.walk(value)] if name in arguments else [value])
            if (position := _position(part)) is not None
        ]
        bound = {name: value for name, value in self._inputs.items() if name not in arguments}
        self._items = {name: list(value) for name, value in bound.items() if isinstance(value, state.CONTAINERS)}
        self._unsorted = [name for name, value in bound.items() if tensors.is_numpy(value) and not _is_sorted(value)]

    def names(self) -> list[str]:
        """Return the names of the streams that were read, and of the closure's data that was emptied or reordered."""
        moved = [name for name, stream, position in self._positions if _position(stream) != position]
        used = [name for name, items in self._items.items() if _is_emptied_or_reordered(items, self._inputs[name])]
        return [*dict.fromkeys(moved), *used, *(name for name in self._unsorted if _is_sorted(self._inputs[name]))]


def _is_emptied_or_reordered(before: list[Any], container: Collection[Any]) -> bool:
    if len(container) != len(before):
        return len(container) < len(before)
    return any(map(operator.is_not, before, container)) and sorted(map(id, before)) == sorted(map(id, container))


def _is_sorted(vector: Any) -> bool:
    return bool((vector[1:] >= vector[:-1]).all())


def _position(value: Any) -> int | None:
    """Return where a stream is, or None for anything that cannot be rewound and read again."""
    with contextlib.suppress(OSError, ValueError):  # The stream is closed, or is being iterated over.
        if state.is_stream(value) and value.readable() and value.seekable():
            return int(value.tell())
    return None


def reachable(work: Work) -> list[Any]:
    """Return each container, tensor, object and closure cell that belongs to the work's state."""
    by_id: dict[int, Any] = {}
    pending = [*state.roots(work).values(), *state.cells(work.fn)]
    while pending:
        value = pending.pop()
        if id(value) not in by_id:
            by_id[id(value)] = value
            pending += [part for part in _contents(value) if type(part) not in trees.SCALARS]
    return list(by_id.values())


def _contents(value: Any) -> Iterable[Any]:
    if isinstance(value, state.CONTAINERS):
        attributes = objects.attributes(value) if state.is_custom_container(value) else {}
        return [*(value.values() if isinstance(value, dict) else value), *attributes.values()]
    if not state.has_attributes(value):
        return ()
    # Hooks are not state, and abreast's own come and go.
    return [part for name, part in objects.attributes(value).items() if not str(name).endswith("_hooks")]


def save_all(parts: list[Any]) -> Restore:
    """Return a function that puts back the present contents of all these values."""
    if any(map(tensors.is_uninitialised, parts)):  # A lazy module's first call cannot be undone.
        return lambda: None
    restorers = list(filter(None, map(_save_state, parts)))
    subclassed = filter(state.is_custom_container, parts)
    restorers += [partial(_set_attributes, part, objects.attributes(part)) for part in subclassed]
    jax_arrays = list(filter(tensors.is_jax, parts))

    def restore() -> None:
        if not any(array.is_deleted() for array in jax_arrays):  # What has been donated cannot be brought back.
            for restore_part in restorers:
                restore_part()

    return restore


def _save_state(value: Any) -> Restore | None:
    if isinstance(value, CellType):
        return next((partial(setattr, value, "cell_contents", item) for item in state.cell_contents(value)), None)
    if state.has_attributes(value):
        return partial(_set_attributes, value, objects.attributes(value))
    return _save(value)


def _set_attributes(value: Any, saved: dict[str, Any]) -> None:
    present = objects.attributes(value)
    own = getattr(value, "__dict__", {})
    for name in present.keys() - saved.keys():
        if name in own:
            del own[name]
        else:
            object.__delattr__(value, name)
    for name, part in saved.items():
        if name not in present or present[name] is not part:
            if inspect.ismemberdescriptor(getattr(type(value), name, None)):
                object.__setattr__(value, name, part)
            else:
                own[name] = part


def _copy_leaf(leaf: Any) -> Any:
    return leaf.copy() if tensors.is_jax(leaf) or tensors.is_numpy(leaf) else leaf


def _save(value: Any) -> Restore | None:
    """Return a function that puts the value's present contents back, or None if that cannot be done."""
    if (position := _position(value)) is not None:
        contents = value.getvalue() if isinstance(value, (io.BytesIO, io.StringIO)) else None
        return partial(_rewind, value, position, contents)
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
        saved = copy.deepcopy(vars(value))
        return lambda: _refill(vars(value), copy.deepcopy(saved))
    return tensors.save_contents(value)


def _rewind(stream: Any, position: int, contents: str | bytes | None) -> None:
    if stream.closed:
        return
    if contents is not None and stream.getvalue() != contents:
        stream.seek(0)
        stream.truncate()
        stream.write(contents)
    stream.seek(position)


def _refill(container: dict[Any, Any] | set[Any] | deque[Any], contents: Any) -> None:
    if isinstance(container, dict) and _has_same_items(container, contents):
        return  # Some mappings, such as the outputs of Hugging Face's models, refuse to be updated.
    container.clear()
    if isinstance(container, deque):
        container.extend(contents)
    else:
        container.update(contents)


def _has_same_items(first: dict[Any, Any], second: dict[Any, Any]) -> bool:
    pairs = zip([*first, *first.values()], [*second, *second.values()], strict=False)
    return len(first) == len(second) and all(one is other for one, other in pairs)


def is_used_up(value: object) -> bool:
    """Return whether the value is an iterator that has nothing left, or may have nothing left."""
    if inspect.isgenerator(value):
        return value.gi_frame is None
    if isinstance(value, (map, zip, filter)):  # These cannot be asked without taking an item.
        return True
    return isinstance(value, Iterator) and operator.length_hint(value, 1) == 0
