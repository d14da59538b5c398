"""Takes apart the arrays that are more than one dense block of numbers, and torch modules."""

import sys
from typing import Any

from abreast.worker import objects, tensors
from abreast.worker.nodes import VALUES, Attribute, Fields, Items


def is_sparse(value: object) -> bool:
    return type(value).__module__.startswith("scipy.sparse") and hasattr(value, "tocoo")


def sparse_parts(sparse: Any) -> list[Any]:
    """Return a SciPy matrix's shape, rows, columns and values, which do not depend on how it is stored."""
    matrix = sparse.tocsr().tocoo(copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return [matrix.shape, matrix.row.astype("int64"), matrix.col.astype("int64"), matrix.data]


def take_apart(value: Any) -> Any:
    """Return the parts of an array that `tensors.pack` would not keep whole, and None for any other value."""
    if tensors.is_numpy(value) or tensors.is_instance(value, "numpy", "generic"):
        return _numpy_parts(value)
    if tensors.is_tensor(value):
        return None
    if tensors.is_instance(value, "numpy", "dtype"):
        return Fields("dtype", {"name": str(value)}, "object")
    if is_sparse(value):
        return Items(type(value).__name__, sparse_parts(value))
    if not hasattr(type(value), "__array__"):
        return None
    library = type(value).__module__.partition(".")[0]
    if library == "cupy":
        return value.get()
    # The attributes of these arrays say how they are stored or computed, and not what they hold.
    if library in ("dask", "h5py", "zarr") or hasattr(type(value), "__dlpack__"):
        return value.__array__()
    return None


def _numpy_parts(array: Any) -> Any:
    numpy = sys.modules["numpy"]
    if tensors.is_instance(array, "numpy.ma", "MaskedArray"):
        return Fields("MaskedArray", {"missing": numpy.ma.getmaskarray(array), "present": array.filled(0)})
    if not isinstance(array, numpy.memmap) and (state := objects.attributes(array)):  # A unit is such an attribute.
        attributes = {Attribute(name): part for name, part in state.items()}
        return Fields(type(array).__name__, {VALUES: numpy.asarray(array), **attributes})
    if array.dtype.names:
        return Fields("structured array", {name: array[name] for name in array.dtype.names}, "ordered")
    if array.dtype.kind in "mM":
        return Fields(f"{array.dtype.name} array", {"ticks": array.astype("int64")})
    if array.dtype.kind in "OSTU" and array.shape:
        kind = "object array" if array.dtype.kind == "O" else "text array"
        return Fields(kind, {"shape": list(array.shape), VALUES: array.tolist()})
    return None


def module_parts(module: Any) -> Fields:
    """Return a torch module's own weights, layers, attributes and hooks."""
    bookkeeping = vars(sys.modules["torch"].nn.Module()).keys() - {"training"}
    parts = {name: part for name, part in vars(module).items() if name not in bookkeeping}
    for name, buffer in module.named_buffers(recurse=False):
        # A buffer that is not persistent is the module's own business, like a private attribute.
        parts[f"_{name}" if name in getattr(module, "_non_persistent_buffers_set", ()) else name] = buffer
    parts.update(module.named_parameters(recurse=False))
    parts.update(module._modules.items())
    parameters = module.named_parameters(recurse=False)
    if frozen := [name for name, parameter in parameters if not parameter.requires_grad]:
        parts["frozen parameters"] = frozen
    for name in bookkeeping:
        # A table of hooks has keys from a counter for the whole process.
        if name.endswith("_hooks") and (hooks := vars(module).get(name)):
            parts[name] = list(hooks.values())
    return Fields(type(module).__name__, parts, "object")
