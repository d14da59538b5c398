"""Copies values as goldens of format version 1 hold them: without classes, order or private state.

Stored goldens depend on every choice here.
"""

import array
import enum
from collections import deque
from collections.abc import Mapping, Set, ValuesView
from typing import Any

from abreast.worker import arrays, objects, tensors, trees
from abreast.worker.protocol import Tensor, Tree


class Format1Copier(trees.TreeCopier):
    def _copy_text(self, text: str) -> str:
        return text

    def _copy_cycle(self, value: Any) -> Tree:
        return self._as_opaque(value)

    def _copy_object(self, value: Any) -> Tree:
        if isinstance(value, (list, tuple, deque, range, array.array, ValuesView)):
            if set(map(type, value)) <= trees.SCALARS - {type(None)}:
                return self._copy_items(value)
            return [self.copy(item) for item in value]
        if isinstance(value, Mapping):
            self.has_values |= not value
            copied = {trees.stable_key(name): self.copy(item) for name, item in value.items()}
            return copied if len(copied) == len(value) else self._as_opaque(value)
        is_donated = tensors.is_jax(value) and value.is_deleted()
        if is_donated or tensors.is_module(value) or tensors.is_instance(value, "concurrent.futures", "Future"):
            return super()._copy_object(value)
        if tensors.is_tensor(value):
            packed = self._pack(value)
            return packed if isinstance(packed, Tensor) else self.copy(packed)
        simpler = _simplify(value)
        return self._as_opaque(value) if simpler is None else self.copy(simpler)


def _simplify(value: Any) -> Any:
    """Return the value in types that can be copied, or None if its contents cannot be read."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, Set):
        return sorted(map(trees.stable_key, value), key=repr)
    if isinstance(value, (bytes, bytearray, memoryview, str, int, float, complex)):
        return objects.builtin_contents(value)
    if objects.as_text(value) is not None:
        return str(value)
    if tensors.is_instance(value, "pandas", "DataFrame"):
        return {"index": value.index, "columns": [[name, column.__array__()] for name, column in value.items()]}
    if tensors.is_instance(value, "pandas", "Series") and not tensors.is_instance(value.index, "pandas", "RangeIndex"):
        return {"index": value.index, "values": value.__array__()}
    if arrays.is_sparse(value):
        return arrays.sparse_parts(value)
    if type(value).__module__.partition(".")[0] == "cupy":
        return value.get()
    return value.__array__() if hasattr(type(value), "__array__") else trees.record_fields(value)
