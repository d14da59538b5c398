"""A work's explicit arguments: naming them, restoring them, and taking over the baseline's."""

import array
import dataclasses
import os
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from abreast.worker import tensors, trees
from abreast.worker.api import Work
from abreast.worker.protocol import Opaque, Sharing, Tensor, Tree, receive, send

# Shorter sequences, and scalars, are settings rather than data. A change in one may be the change under test.
_DATA_LENGTH = 16


def named(work: Work) -> dict[str, Any]:
    """The arguments by name, and the torch module that is called, if one is."""
    arguments = {f"args[{place}]": value for place, value in enumerate(work.args)}
    arguments |= {f"kwargs[{name!r}]": value for name, value in work.kwargs.items()}
    if tensors.is_module(owner := getattr(work.fn, "__self__", work.fn)):
        arguments["fn"] = owner
    return arguments


def children(value: Any) -> dict[Any, Any]:
    if isinstance(value, (list, tuple, deque)):
        return {} if set(map(type, value)) <= trees.SCALARS else dict(enumerate(value))
    return value if isinstance(value, dict) else trees.fields(value) or {}


def walk(value: Any, path: str = "", seen: set[int] | None = None) -> Iterator[tuple[str, Any]]:
    """The value and each container, tensor or object inside it, once, with its path."""
    seen = set() if seen is None else seen
    if type(value) not in trees.SCALARS and id(value) not in seen:
        seen.add(id(value))
        yield path, value
        for name, child in children(value).items():
            if type(child) not in trees.SCALARS:
                yield from walk(child, f"{path}[{trees.key(name)!r}]", seen)


def keep(value: Any) -> list[Callable[[], object]]:
    """Functions that put back, in place, what the value holds now."""
    return [restore for _, part in walk(value) if (restore := _keep_one(part))]


def _keep_one(value: Any) -> Callable[[], object] | None:
    if isinstance(value, (list, bytearray, array.array)):
        items: Any = value[:]
        return lambda: value.__setitem__(slice(None), items)
    if isinstance(value, (dict, set, deque)):
        saved: Any = dict(value) if isinstance(value, dict) else list(value)
        fill = value.extend if isinstance(value, deque) else value.update
        return lambda: (value.clear(), fill(saved))
    if record := trees.fields(value):
        return lambda: _set_fields(value, record)
    return tensors.keep(value)


def _set_fields(record: object, values: dict[str, Any]) -> None:
    for name, value in values.items():
        object.__setattr__(record, name, value)  # a frozen record too


def share(work: Work, sharing: Sharing) -> Work:
    """The work on the baseline's inputs."""
    own = named(work)
    if not os.path.exists(sharing.path):
        with open(sharing.path, "wb") as file:
            send(file, trees.Copier(modules=True).copy(own))
        return work
    with open(sharing.path, "rb") as file:
        theirs = receive(file)
    values = [
        _adopt(value, theirs[name], name in sharing.random) if name in theirs else value for name, value in own.items()
    ]
    kwargs = dict(zip(work.kwargs, values[len(work.args) :], strict=False))
    return dataclasses.replace(work, args=values[: len(work.args)], kwargs=kwargs)


def _adopt(own: Any, theirs: Tree, settings_too: bool) -> Any:
    if tensors.is_tensor(own):
        return tensors.refill(own, theirs) if isinstance(theirs, Tensor) else own
    if isinstance(theirs, (Tensor, Opaque)):
        return own
    if tensors.is_module(own) and isinstance(theirs, dict):
        _adopt(tensors.weights(own), theirs, settings_too)
        return own
    is_data = settings_too or (isinstance(theirs, (str, bytes, list, dict)) and len(theirs) >= _DATA_LENGTH)
    if type(own) in trees.SCALARS:
        return theirs if is_data else own
    if is_data and type(own) is bytearray:
        return bytearray(theirs)
    if isinstance(own, (list, tuple)) and isinstance(theirs, list):
        if is_data and set(map(type, own)) | set(map(type, theirs)) <= trees.SCALARS:
            items = theirs
        elif len(own) == len(theirs):
            items = [_adopt(mine, other, is_data) for mine, other in zip(own, theirs, strict=True)]
        else:
            return own
        return type(own)(*items) if hasattr(own, "_fields") else type(own)(items)
    if isinstance(own, dict) and isinstance(theirs, dict):
        if settings_too and set(map(type, [*own, *own.values()])) <= trees.SCALARS:
            own.clear()
            own.update(theirs)
        for name in own.keys() & theirs.keys():
            own[name] = _adopt(own[name], theirs[name], settings_too)
    elif (record := trees.fields(own)) and isinstance(theirs, dict):
        _set_fields(own, _adopt(record, theirs, settings_too))
    return own
