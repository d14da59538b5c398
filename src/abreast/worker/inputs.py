"""A work's explicit arguments: naming them, looking inside them, and taking over the baseline's."""

import dataclasses
import os
from collections import deque
from collections.abc import Iterator
from typing import Any

from abreast.worker import tensors, trees
from abreast.worker.api import Work
from abreast.worker.protocol import Opaque, SharedInputs, Tensor, Tree, receive, send

# Anything shorter is a setting rather than data. A change in a setting may be the change under test.
_DATA_ITEMS, _DATA_CHARACTERS = 16, 256


def named(work: Work) -> dict[str, Any]:
    """The arguments by name, and the torch module that is called, if one is."""
    arguments = {f"args[{place}]": value for place, value in enumerate(work.args)}
    arguments |= {f"kwargs[{name!r}]": value for name, value in work.kwargs.items()}
    if tensors.is_module(owner := getattr(work.fn, "__self__", work.fn)):
        arguments["fn"] = owner
    return arguments


def replaced(work: Work, changes: dict[str, Any]) -> Work:
    values = list((named(work) | changes).values())
    kwargs = dict(zip(work.kwargs, values[len(work.args) :], strict=False))
    return dataclasses.replace(work, args=values[: len(work.args)], kwargs=kwargs)


def parts(work: Work) -> list[tuple[str, Any]]:
    return [found for name, value in named(work).items() for found in walk(value, name)]


def walk(value: Any, path: str = "", private: bool = False) -> Iterator[tuple[str, Any]]:
    """The value and each container, tensor or object inside it, once, with its path."""
    seen, waiting = set(), [(path, value, 0)]
    while waiting:
        path, value, depth = waiting.pop()
        if type(value) in trees.SCALARS or id(value) in seen or depth > trees.MAX_DEPTH:
            continue
        seen.add(id(value))
        yield path, value
        if isinstance(value, (list, tuple, deque)):
            children: dict[Any, Any] = {} if set(map(type, value)) <= trees.SCALARS else dict(enumerate(value))
        else:
            children = value if isinstance(value, dict) else trees.fields(value, private) or {}
        inner = [(name, child) for name, child in children.items() if type(child) not in trees.SCALARS]
        waiting += [(f"{path}[{trees.key(name)!r}]", child, depth + 1) for name, child in reversed(inner)]


def set_fields(record: object, values: dict[str, Any]) -> None:
    for name, value in values.items():
        object.__setattr__(record, name, value)  # a frozen record too


def share(work: Work, sharing: SharedInputs) -> Work:
    """The work on the baseline's inputs."""
    own = named(work)
    if not os.path.exists(sharing.path):
        with open(sharing.path, "wb") as file:
            send(file, trees.Copier(modules=True).copy(own))
        return work
    with open(sharing.path, "rb") as file:
        theirs = receive(file)
    steady = [value for name, value in own.items() if name not in sharing.random]
    modules = [part for _, part in walk(steady) if tensors.is_module(part)]
    before = [(trees.checksum([*one.parameters()]), [*map(tensors.keep, one.buffers())]) for one in modules]
    shared = {name: adopt(own[name], theirs[name], name in sharing.random) for name in own.keys() & theirs}
    # Where the parameters were alike, other buffers are the doing of the code under test: a mask or a table.
    for module, (checksum, restorers) in zip(modules, before, strict=True):
        for restore in filter(None, restorers) if checksum == trees.checksum([*module.parameters()]) else ():
            restore()
    return replaced(work, shared)


def _is_address(value: object) -> bool:
    """A path leads to a side's own files, or to a folder that lasts for one set-up."""
    if not isinstance(value, str) or len(value) > 4096:
        return False
    return (os.path.isabs(value) or "://" in value or os.path.exists(value)) and "\n" not in value


def adopt(own: Any, theirs: Tree, random: bool) -> Any:
    """`own` with the data of `theirs`, in place where it can be."""
    if tensors.is_tensor(own):
        return tensors.refill(own, theirs) if isinstance(theirs, Tensor) else own
    if isinstance(theirs, (Tensor, Opaque)):
        return own
    if tensors.is_module(own) and isinstance(theirs, dict):
        adopt(tensors.weights(own), theirs, random)
        return own
    if isinstance(own, (str, bytes, bytearray)):
        is_data = isinstance(theirs, str if isinstance(own, str) else bytes) and (
            random or len(theirs) >= _DATA_CHARACTERS
        )
        return type(own)(theirs) if is_data and not _is_address(own) else own
    if type(own) in trees.SCALARS:  # a random integer is more likely a port or a handle than data
        return theirs if random and type(own) is type(theirs) is float else own
    if isinstance(own, (list, tuple)) and isinstance(theirs, list):
        return _adopt_items(own, theirs, random)
    if isinstance(own, dict) and isinstance(theirs, dict):
        for name in own.keys() & theirs.keys():
            own[name] = adopt(own[name], theirs[name], random)
    elif (record := trees.fields(own)) and isinstance(theirs, dict):
        set_fields(own, adopt(record, theirs, random))
    return own


def _adopt_items(own: list[Any] | tuple[Any, ...], theirs: list[Tree], random: bool) -> Any:
    kinds, is_long = set(map(type, own)) | set(map(type, theirs)), len(theirs) >= _DATA_ITEMS
    if kinds <= trees.SCALARS and (is_long or (random and len(kinds) == 1)) and not any(map(_is_address, own[:1])):
        items = theirs
    elif len(own) == len(theirs):
        items = [adopt(mine, other, random or is_long) for mine, other in zip(own, theirs, strict=True)]
    else:
        return own
    return type(own)(*items) if hasattr(own, "_fields") else type(own)(items)
