"""Turns results and arguments into `Tree`s, which can leave the process and be compared anywhere.

A tree holds all of a value: its classes, its order and its private state. It leaves out what differs between two
processes that computed the same value: addresses, the order of sets, which parts are shared, and each side's folders.
"""

import dataclasses
import enum
import io
import itertools
import math
import os
import pickle
import re
import time
import zlib
from collections.abc import AsyncIterator, Collection, Iterator, MappingView, Set
from types import SimpleNamespace
from typing import Any

from abreast.worker import arrays, objects, tables, tensors
from abreast.worker.arrays import is_sparse as is_sparse
from abreast.worker.nodes import UNREAD_ITEMS, VALUES, Attribute, Fields, Items, role_of
from abreast.worker.origins import without_side_folders
from abreast.worker.protocol import Opaque, Snapshot, Tensor, Tree

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
MAX_DEPTH = 100
"""Deeper containers are not copied, so that Python's recursion limit is never reached."""

_MAX_REPEATED_ITEMS = 2_000_000
"""A container that several paths reach is copied once for each. Without a limit, that can grow exponentially."""

_ITEMS_PER_CONTAINER = 20
"""Copying a container takes about as long as copying this many numbers."""

_ABRIDGE_BYTES = 32 << 20
"""An abridged snapshot holds only a checksum of a tensor this large, because sending it would be slow."""

_MAX_ITERATOR_ITEMS = 100_000
_MAX_ITERATOR_BYTES = 256 << 20
_MAX_ITERATOR_SECONDS = 5.0
"""An iterator may be endless, so it is read only until it reaches one of these limits."""

_ADDRESS_IN_REPR = re.compile(r"(?<= at )0x[0-9a-f]{8,16}(?=[>;,])")
_MIN_ADDRESS = 1 << 32
"""No smaller integer is taken for an object's `id()`, so that none is by chance."""


def record_fields(value: Any, private: bool = False) -> dict[str, Any] | None:
    """Return the fields of a dataclass, an attrs or pydantic object or a namespace, and None for anything else."""
    cls = type(value)
    if dataclasses.is_dataclass(cls):
        names = [field.name for field in dataclasses.fields(value) if field.compare or private]
    elif hasattr(cls, "__attrs_attrs__"):
        names = [field.name for field in cls.__attrs_attrs__]
    elif hasattr(cls, "__pydantic_validator__") or isinstance(value, SimpleNamespace):
        names = list(vars(value))
    else:
        return None
    return {name: getattr(value, name, None) for name in names if private or not name.startswith("_")}


def stable_key(value: Any) -> Any:
    """Return a dict key or a set member as a builtin value that is the same in every process."""
    if type(value) in SCALARS:
        return value
    if isinstance(value, tuple):
        return tuple(map(stable_key, value))
    if isinstance(value, frozenset):
        return tuple(sorted(map(stable_key, value), key=repr))
    if tensors.is_instance(value, "numpy", "number"):
        return value.item()
    text = str.__str__(value) if isinstance(value, str) else repr(value)
    return re.sub(r" at 0x[0-9a-f]+", "", text)


def _is_told_by_text(key: Any) -> bool:
    """Return whether `stable_key` says what the key is, as it does not for a tensor or an object without a `repr`."""
    if isinstance(key, (tuple, frozenset)):
        return all(map(_is_told_by_text, key))
    is_tensor = tensors.is_tensor(key) and not tensors.is_instance(key, "numpy", "generic")
    return not is_tensor and any("__repr__" in vars(base) for base in type(key).__mro__[:-1])


class TreeCopier:
    """Copies values into trees, and records whether any could be compared and which types could not."""

    def __init__(self, abridge_from: float = math.inf, modules: bool = False, whole_modules: bool = False) -> None:
        """A tensor of `abridge_from` bytes or more gets a checksum in place of its data.

        With `modules`, a torch module is copied as its weights, and with `whole_modules` as any other object.
        Otherwise it is opaque.
        """
        self.has_values = False
        self.is_abridged = False
        self.opaque: set[str] = set()
        self.consumes_iterators = False
        self._abridge_from = abridge_from
        self._copies_weights = modules
        self._copies_whole_modules = whole_modules
        self._depths: dict[int, int] = {}  # of the containers that are being copied, by id
        self._object_depth = 0  # how many of those are objects
        self._visited: dict[int, Any] = {}  # The values are kept alive so that no id is reused.
        self._tensors: dict[int, Tensor] = {}
        self._repeated_items = 0
        self._bytes_read = 0
        self._possible_ids: list[tuple[dict[Any, Tree], Any]] = []  # where large integers are, as values

    def copy(self, value: Any) -> Tree:
        if type(value) in SCALARS:
            self.has_values |= value is not None
            return self._copy_text(value) if type(value) is str else value
        identity = id(value)
        if identity in self._tensors:
            return self._tensors[identity]
        if identity in self._depths:
            return self._copy_cycle(value)
        if identity in self._visited and (cost := _cost_of_repeating(value)):
            self._repeated_items += cost
            if self._repeated_items > _MAX_REPEATED_ITEMS:
                return self._as_opaque(value)
        if len(self._depths) > MAX_DEPTH:
            return self._as_opaque(value)
        self._visited[identity] = value
        self._depths[identity] = len(self._depths)
        try:
            return self._copy_object(value)
        except Exception:  # An object's own code may raise anything, and pickle's protocol raises for a handle.
            return self._as_opaque(value)
        finally:
            del self._depths[identity]
            if not self._depths:
                self._finish()

    def _finish(self) -> None:
        """Hide the `id()`s that the copied value holds of its own parts, and forget those parts, which may change."""
        for fields, name in self._possible_ids:
            if fields[name] in self._visited:
                fields[name] = f"<id of a {type(self._visited[fields[name]]).__name__}>"
        self._possible_ids.clear()
        self._visited.clear()
        self._tensors.clear()

    def _copy_text(self, text: str) -> str:
        if " at 0x" in text:
            text = _ADDRESS_IN_REPR.sub("0x", text)
        return without_side_folders(text + os.sep).removesuffix(os.sep) if os.sep in text else text

    def _copy_cycle(self, value: Any) -> Tree:
        return Fields("cycle", {"levels up": len(self._depths) - self._depths[id(value)]}, "object")

    def _copy_object(self, value: Any) -> Tree:
        if type(value) is tuple:  # This saves time for the commonest container that needs a class.
            return Items("tuple", self._copy_items(value))
        if self._may_consume(value):
            return self._read_iterator(value)
        parts = value if type(value) in (list, dict, Items, Fields) else self._take_apart(value)
        if parts is None or isinstance(parts, (Tensor, Opaque)):
            return parts
        if isinstance(parts, list):
            items = self._copy_items(parts)
            if isinstance(parts, Items) and isinstance(value, Set) and not isinstance(value, MappingView):
                items.sort(key=repr)
            return Items(parts.kind, items) if isinstance(parts, Items) else items
        return self._copy_fields(parts) if isinstance(parts, dict) else self.copy(parts)

    def _take_apart(self, value: Any) -> Any:
        """Return a finished `Tensor` or `Opaque`, or else a simpler value whose parts are still to be copied."""
        if tensors.is_jax(value) and value.is_deleted():  # It was donated to the call.
            return None
        if tensors.is_instance(value, "concurrent.futures", "Future"):
            return value.result() if value.done() else self._as_opaque(value)
        if tensors.is_module(value):
            if self._copies_whole_modules:
                return arrays.module_parts(value)
            return tensors.persistent_weights(value) if self._copies_weights else self._as_opaque(value)
        if _is_lazy(value):
            return self._as_opaque(value)
        # What these are worth shows only when they are called or compared. Inside an object they are its settings.
        if not self._object_depth and (type(value) is object or objects.is_function(value)):
            return self._as_opaque(value)
        for take_apart in (tables.take_apart, arrays.take_apart):
            if (parts := take_apart(value)) is not None:
                return parts
        if tensors.is_tensor(value):
            return self._pack(value)
        if (text := objects.as_text(value)) is not None:
            return Fields(type(value).__name__, {VALUES: text})
        return objects.take_apart(value)

    def _pack(self, tensor: Any) -> Any:
        packed = tensors.pack(tensor, self._read)
        if isinstance(packed, Tensor):
            self.has_values = True
            self._tensors[id(tensor)] = packed
        return packed

    def _read(self, data: memoryview) -> bytes:
        self._bytes_read += data.nbytes
        if data.nbytes < self._abridge_from:
            return bytes(data)
        self.is_abridged = True
        return b"%d" % zlib.crc32(data)

    def _copy_items(self, items: Collection[Any]) -> list[Tree]:
        types = set(map(type, items))
        if types <= SCALARS:
            self.has_values |= types != {type(None)}
            if str not in types:
                return list(items)
            return [self._copy_text(item) if type(item) is str else item for item in items]
        if types == {tuple} and set(map(type, itertools.chain.from_iterable(items))) <= {bool, int, float}:
            self.has_values = True
            return [Items("tuple", item) for item in items]
        return [self.copy(item) for item in items]

    def _copy_fields(self, fields: dict[Any, Any]) -> Tree:
        is_object = role_of(fields) in ("object", "function")
        self.has_values |= is_object or not fields  # An empty mapping is a result too.
        self._object_depth += is_object
        try:
            copied = {key: self.copy(part) for key, part in self._with_stable_keys(fields).items()}
        finally:
            self._object_depth -= is_object
        if isinstance(fields, Fields):
            copied = Fields(fields.kind, copied, fields.role)
        self._possible_ids += [(copied, key) for key, part in copied.items() if _may_be_id(part)]
        return copied

    def _with_stable_keys(self, mapping: dict[Any, Any]) -> dict[Any, Any]:
        """Return the mapping under keys that are the same in every process. The last resort is their positions."""
        own_ids = set(map(id, mapping.values())) if any(map(_may_be_id, mapping)) else set()
        renamed = {}
        name: Any
        for position, (key, part) in enumerate(mapping.items()):
            if type(key) is str:
                name = self._copy_text(key)
            elif _may_be_id(key) and (key in own_ids or key in self._visited):
                name = f"<id {position}>"
            elif isinstance(key, Attribute) or _is_told_by_text(key):
                name = key if isinstance(key, Attribute) else stable_key(key)
            else:
                name = f"<{type(key).__name__} {position}>"
                if not tensors.is_torch(key):  # An optimizer uses its parameters as keys, and also lists them.
                    renamed[f"key {name}"] = key
            renamed[f"{name} ({position})" if name in renamed else name] = part
        return renamed

    def _may_consume(self, value: object) -> bool:
        """Return whether the value is an iterator to use up. A file, or one inside an object, may still be needed."""
        is_allowed = self.consumes_iterators and not self._object_depth
        return is_allowed and isinstance(value, Iterator) and not isinstance(value, io.IOBase)

    def _read_iterator(self, iterator: Iterator[Any]) -> Items:
        deadline = time.monotonic() + _MAX_ITERATOR_SECONDS
        byte_limit = self._bytes_read + _MAX_ITERATOR_BYTES
        items = Items("iterator")
        try:
            for item in iterator:
                if len(items) >= _MAX_ITERATOR_ITEMS or self._bytes_read > byte_limit or time.monotonic() > deadline:
                    self.opaque.add(UNREAD_ITEMS.kind)
                    items.append(UNREAD_ITEMS)
                    break
                items.append(self.copy(item))
                self._tensors.clear()  # An iterator may fill the same buffer again for its next item.
        except Exception as error:
            items.append(Fields("raised exception", {"type": type(error).__name__}, "object"))
        self.has_values = True
        return items

    def _as_opaque(self, value: object) -> Opaque:
        self.opaque.add(type(value).__name__)
        return Opaque(type(value).__name__)


def _cost_of_repeating(value: object) -> int:
    """Return what one more copy of a shared value counts for. A small one without containers counts for nothing."""
    if not isinstance(value, (list, tuple, dict, set, frozenset)):
        is_constant = isinstance(value, (enum.Enum, type)) or objects.as_text(value) is not None
        return 0 if is_constant else _ITEMS_PER_CONTAINER
    items = value.values() if isinstance(value, dict) else value
    if len(items) < _ITEMS_PER_CONTAINER and set(map(type, items)) <= SCALARS:
        return 0
    return _ITEMS_PER_CONTAINER + len(items)


def _is_lazy(value: object) -> bool:
    return isinstance(value, (Iterator, AsyncIterator)) and not isinstance(value, (io.BytesIO, io.StringIO))


def _may_be_id(value: object) -> bool:
    return type(value) is int and value >= _MIN_ADDRESS


def snapshot(
    parts: dict[str, Any], abridge: bool = False, *, consume: Collection[str] = (), copier: TreeCopier | None = None
) -> Snapshot:
    """Copy named values. With `abridge`, large tensors are replaced by checksums.

    The iterators in the parts that `consume` names are used up, so that their items can be compared.
    """
    copier = copier or TreeCopier(_ABRIDGE_BYTES if abridge else math.inf, whole_modules=True)
    trees = {}
    for name, value in parts.items():
        copier.consumes_iterators = name in consume
        trees[name] = copier.copy(value)
    return Snapshot(trees, copier.has_values, tuple(sorted(copier.opaque)), copier.is_abridged)


def checksum(value: Any, modules: bool = False) -> int:
    """Return a checksum of a value's contents, which shows whether a call has changed them."""
    total = 0

    def write(data: bytes) -> None:
        nonlocal total
        total = zlib.crc32(data, total)

    pickler = pickle.Pickler(SimpleNamespace(write=write), protocol=4)
    pickler.fast = True  # Without the memo, equal values give equal bytes even if some are the same object.
    pickler.dump(TreeCopier(abridge_from=0, modules=modules).copy(value))
    return total
