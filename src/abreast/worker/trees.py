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
_VALUE_MODULES = {"datetime", "decimal", "fractions", "ipaddress", "pathlib", "uuid"}
MAX_DEPTH = 100
_LARGE = 32 << 20  # bytes
_MAX_REPEATS = 10_000  # of containers that are reached by several paths, whose copies can grow exponentially


def fields(value: Any, private: bool = False) -> dict[str, Any] | None:
    """The public contents of a record: a dataclass, an attrs or pydantic object, or a namespace."""
    kind = type(value)
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(value) if field.compare or private]
    elif hasattr(kind, "__attrs_attrs__"):
        names = [field.name for field in kind.__attrs_attrs__]
    elif hasattr(kind, "__pydantic_validator__") or isinstance(value, SimpleNamespace):
        names = list(vars(value))
    else:
        return None
    return {name: getattr(value, name, None) for name in names if private or not name.startswith("_")}


def is_sparse(value: object) -> bool:
    return type(value).__module__.startswith("scipy.sparse") and hasattr(value, "tocoo")


def key(value: Any) -> Any:
    """A dict key or set member, as a builtin."""
    if type(value) in SCALARS:
        return value
    if isinstance(value, tuple):
        return tuple(map(key, value))
    if isinstance(value, frozenset):
        return tuple(sorted(map(key, value), key=repr))
    if tensors.is_a(value, "numpy", "number"):
        return value.item()
    return re.sub(r" at 0x[0-9a-f]+", "", str.__str__(value) if isinstance(value, str) else repr(value))


class Copier:
    """Copies values into trees, and remembers what it met."""

    def __init__(self, abridge_from: float = math.inf, modules: bool = False) -> None:
        """A tensor of `abridge_from` bytes or more gets a checksum in place of its data."""
        self.has_values = self.is_abridged = False
        self.opaque: set[str] = set()
        self._abridge_from, self._modules = abridge_from, modules
        self._inside: set[int] = set()
        self._parents: list[Any] = []
        self._branches: dict[int, Any] = {}  # containers of containers, held so that their ids stay theirs
        self._repeats = 0

    def copy(self, value: Any) -> Tree:
        if type(value) in SCALARS:
            self.has_values |= value is not None
            return value
        if id(value) in self._inside or len(self._inside) > MAX_DEPTH:
            return self._give_up(value)
        self._repeats += id(value) in self._branches
        if self._repeats > _MAX_REPEATS and id(value) in self._branches:
            return self._give_up(value)
        if self._parents:
            self._branches[id(self._parents[-1])] = self._parents[-1]
        self._inside.add(id(value))
        self._parents.append(value)
        try:
            return self._copy_object(value)
        except (TypeError, ValueError, RuntimeError, AttributeError):  # an exotic kind of tensor or container
            return self._give_up(value)
        finally:
            self._inside.remove(id(self._parents.pop()))

    def _copy_object(self, value: Any) -> Tree:
        if isinstance(value, (list, tuple, deque, range, array.array, ValuesView)):
            if set(map(type, value)) <= SCALARS - {type(None)}:
                self.has_values = True
                return list(value)
            return [self.copy(item) for item in value]
        if isinstance(value, Mapping):
            self.has_values |= not value
            copied = {key(name): self.copy(item) for name, item in value.items()}
            return copied if len(copied) == len(value) else self._give_up(value)
        if tensors.is_jax(value) and value.is_deleted():  # donated to the call
            return None
        if tensors.is_a(value, "concurrent.futures", "Future") and value.done():
            return self.copy(value.result())
        if tensors.is_tensor(value):
            packed = tensors.pack(value, self._take)
            if not isinstance(packed, Tensor):
                return self.copy(packed)
            self.has_values = True
            return packed
        simpler = self._simplify(value)
        return self._give_up(value) if simpler is None else self.copy(simpler)

    def _take(self, data: memoryview) -> bytes:
        if data.nbytes < self._abridge_from:
            return bytes(data)
        self.is_abridged = True
        return b"%d" % zlib.crc32(data)

    def _simplify(self, value: Any) -> Any:
        library = type(value).__module__.partition(".")[0]
        if isinstance(value, enum.Enum):
            return value.name
        if isinstance(value, Set):
            return sorted(map(key, value), key=repr)
        if isinstance(value, (bytes, bytearray, memoryview)):
            return bytes(memoryview(value))
        if builtin := next((kind for kind in type(value).__mro__ if kind in (int, float, complex)), None):
            return builtin(value)
        if isinstance(value, str):
            return "".join(value)
        if tensors.is_module(value):
            return tensors.state(value) if self._modules else None
        if library in _VALUE_MODULES:
            return str(value)
        if tensors.is_a(value, "pandas", "DataFrame"):
            return {"index": value.index, "columns": [[name, own.__array__()] for name, own in value.items()]}
        if tensors.is_a(value, "pandas", "Series") and not tensors.is_a(value.index, "pandas", "RangeIndex"):
            return {"index": value.index, "values": value.__array__()}
        if is_sparse(value):
            matrix = value.tocsr().tocoo(copy=True)
            matrix.sum_duplicates()
            matrix.eliminate_zeros()
            return [matrix.shape, matrix.row.astype("int64"), matrix.col.astype("int64"), matrix.data]
        if library == "cupy":
            return value.get()
        return value.__array__() if hasattr(type(value), "__array__") else fields(value)

    def _give_up(self, value: object) -> Opaque:
        self.opaque.add(type(value).__name__)
        return Opaque(type(value).__name__)


def snapshot(parts: dict[str, Any], abridge: bool = False) -> Snapshot:
    copier = Copier(_LARGE if abridge else math.inf)
    trees = {name: copier.copy(value) for name, value in parts.items()}
    return Snapshot(trees, copier.has_values, tuple(sorted(copier.opaque)), copier.is_abridged)


def checksum(value: Any, modules: bool = False) -> int:
    total = 0

    def write(data: bytes) -> None:
        nonlocal total
        total = zlib.crc32(data, total)

    pickler = pickle.Pickler(SimpleNamespace(write=write), protocol=4)
    pickler.fast = True  # no memo, so equal values give equal bytes whichever of them are one object
    pickler.dump(Copier(abridge_from=0, modules=modules).copy(value))
    return total
