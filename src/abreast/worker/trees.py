"""Turns results and arguments into `Tree`s, which can leave the process and be compared anywhere."""

import array
import dataclasses
import enum
import math
import pickle
import re
import zlib
from collections import deque
from collections.abc import Mapping, Set, ValuesView
from types import SimpleNamespace
from typing import Any

from abreast.worker import tensors
from abreast.worker.protocol import Opaque, Snapshot, Tensor, Tree

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
MAX_DEPTH = 100
"""Deeper containers are not copied, so that Python's recursion limit is never reached."""

_MAX_REVISITS = 10_000
"""A container that several paths reach is copied once for each. Without a limit, that can grow exponentially."""

_ABRIDGE_BYTES = 32 << 20
"""An abridged snapshot holds only a checksum of a tensor this large, because sending it would be slow."""

_MODULES_COMPARED_AS_TEXT = {"datetime", "decimal", "fractions", "ipaddress", "pathlib", "uuid"}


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


def is_sparse(value: object) -> bool:
    return type(value).__module__.startswith("scipy.sparse") and hasattr(value, "tocoo")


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


class TreeCopier:
    """Copies values into trees, and records whether any could be compared and which types could not."""

    def __init__(self, abridge_from: float = math.inf, modules: bool = False) -> None:
        """A tensor of `abridge_from` bytes or more gets a checksum in place of its data.

        With `modules`, a torch module is copied as its weights. Otherwise it is opaque.
        """
        self.has_values = False
        self.is_abridged = False
        self.opaque: set[str] = set()
        self._abridge_from = abridge_from
        self._copies_modules = modules
        self._parent_ids: set[int] = set()
        self._parents: list[Any] = []
        # The containers seen so far that hold other containers. They are kept alive so that no id is reused.
        self._visited: dict[int, Any] = {}
        self._revisits = 0

    def copy(self, value: Any) -> Tree:
        if type(value) in SCALARS:
            self.has_values |= value is not None
            return value
        if id(value) in self._parent_ids or len(self._parent_ids) > MAX_DEPTH:
            return self._as_opaque(value)
        if id(value) in self._visited:
            self._revisits += 1
            if self._revisits > _MAX_REVISITS:
                return self._as_opaque(value)
        if self._parents:
            self._visited[id(self._parents[-1])] = self._parents[-1]
        self._parent_ids.add(id(value))
        self._parents.append(value)
        try:
            return self._copy_object(value)
        except (TypeError, ValueError, RuntimeError, AttributeError):  # It is an unusual tensor or container.
            return self._as_opaque(value)
        finally:
            self._parent_ids.remove(id(self._parents.pop()))

    def _copy_object(self, value: Any) -> Tree:
        if isinstance(value, (list, tuple, deque, range, array.array, ValuesView)):
            if set(map(type, value)) <= SCALARS - {type(None)}:
                self.has_values = True
                return list(value)
            return [self.copy(item) for item in value]
        if isinstance(value, Mapping):
            self.has_values |= not value  # An empty mapping is a result too.
            copied = {stable_key(name): self.copy(item) for name, item in value.items()}
            # Keys that differ only in their address have become one.
            return copied if len(copied) == len(value) else self._as_opaque(value)
        if tensors.is_jax(value) and value.is_deleted():  # It was donated to the call.
            return None
        if tensors.is_instance(value, "concurrent.futures", "Future") and value.done():
            return self.copy(value.result())
        if tensors.is_tensor(value):
            packed = tensors.pack(value, self._read)
            if not isinstance(packed, Tensor):
                return self.copy(packed)
            self.has_values = True
            return packed
        simpler = self._simplify(value)
        return self._as_opaque(value) if simpler is None else self.copy(simpler)

    def _read(self, data: memoryview) -> bytes:
        if data.nbytes < self._abridge_from:
            return bytes(data)
        self.is_abridged = True
        return b"%d" % zlib.crc32(data)

    def _simplify(self, value: Any) -> Any:
        """Return the value in types that can be copied, or None if its contents cannot be read."""
        library = type(value).__module__.partition(".")[0]
        if isinstance(value, enum.Enum):
            return value.name
        if isinstance(value, Set):
            return sorted(map(stable_key, value), key=repr)
        if isinstance(value, (bytes, bytearray, memoryview)):
            return bytes(memoryview(value))
        if builtin := next((cls for cls in type(value).__mro__ if cls in (int, float, complex)), None):
            return builtin(value)
        if isinstance(value, str):
            return "".join(value)  # `str()` would call a subclass's own `__str__`.
        if tensors.is_module(value):
            return tensors.persistent_weights(value) if self._copies_modules else None
        if library in _MODULES_COMPARED_AS_TEXT:
            return str(value)
        if tensors.is_instance(value, "pandas", "DataFrame"):
            columns = [[name, column.__array__()] for name, column in value.items()]
            return {"index": value.index, "columns": columns}
        if tensors.is_instance(value, "pandas", "Series") and not tensors.is_instance(
            value.index, "pandas", "RangeIndex"
        ):
            return {"index": value.index, "values": value.__array__()}
        if is_sparse(value):
            matrix = value.tocsr().tocoo(copy=True)
            matrix.sum_duplicates()
            matrix.eliminate_zeros()
            return [matrix.shape, matrix.row.astype("int64"), matrix.col.astype("int64"), matrix.data]
        if library == "cupy":
            return value.get()
        return value.__array__() if hasattr(type(value), "__array__") else record_fields(value)

    def _as_opaque(self, value: object) -> Opaque:
        self.opaque.add(type(value).__name__)
        return Opaque(type(value).__name__)


def snapshot(parts: dict[str, Any], abridge: bool = False) -> Snapshot:
    """Copy named values. With `abridge`, large tensors are replaced by checksums."""
    copier = TreeCopier(_ABRIDGE_BYTES if abridge else math.inf)
    trees = {name: copier.copy(value) for name, value in parts.items()}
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
