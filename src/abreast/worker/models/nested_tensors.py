"""Finds and replaces the tensors in a model's arguments and results, also inside objects such as a KV cache."""

import copy
import dataclasses
from collections import deque
from collections.abc import Mapping, Sequence
from types import MemberDescriptorType, ModuleType
from typing import Any

import torch
from torch.utils import _pytree as pytree

from abreast.worker import trees


def _is_traced_size(value: Any) -> bool:
    """Return whether the value may be a size, such as a cache's length, which tracing turns into a tensor."""
    return isinstance(value, torch.Tensor) and not value.ndim and value.dtype == torch.int64


def _fields(value: Any) -> Mapping[Any, Any]:
    """Return what a mapping or an object holds, by name."""
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
    elif callable(value) or isinstance(value, (ModuleType, torch.Tensor)):
        names = []
    else:
        slots = [
            name for name in dir(type(value)) if isinstance(getattr(type(value), name, None), MemberDescriptorType)
        ]
        attributes = [*getattr(value, "__dict__", ()), *slots]
        names = [name for name in attributes if not _is_traced_size(getattr(value, name, None))]
        if isinstance(value, tuple):
            names += getattr(value, "_fields", ())
    return {name: getattr(value, name, None) for name in names}


def flatten(value: Any, ancestor_ids: tuple[int, ...] = ()) -> list[Any]:
    """Return the tensors in a result, in order. Those inside objects count too, or an export would skip their work."""
    if isinstance(value, torch.Tensor):
        return [value]
    if type(value) in trees.SCALARS or id(value) in ancestor_ids:
        return []
    items = value if isinstance(value, (list, tuple, deque)) else _fields(value).values()
    return [tensor for item in items for tensor in flatten(item, (*ancestor_ids, id(value)))]


def output_names(result: Any) -> tuple[str, ...]:
    """Return a name for each tensor in a result, or none if the result does not name them."""
    return tuple(str(name) for name, item in _fields(result).items() for _ in flatten(item))


def has_tensors_in_objects(value: Any) -> bool:
    """Return whether a tensor is held by something other than a tuple, a list, a dict or the like."""
    return any(flatten(leaf) for leaf in pytree.tree_leaves(value) if not isinstance(leaf, torch.Tensor))


def replace_tensors(value: Any, tensors: Sequence[Any]) -> Any:
    """Return a copy of the value that holds these tensors in place of its own.

    An object is copied too, so that an export takes its tensors as inputs, and a call cannot change the original.
    """
    remaining = iter(tensors)

    def replace(leaf: Any) -> Any:
        replacements = {id(tensor): next(remaining) for tensor in flatten(leaf)}
        return copy.deepcopy(leaf, replacements) if replacements else leaf

    return pytree.tree_map(replace, value)
