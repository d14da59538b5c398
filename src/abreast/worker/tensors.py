"""Reads and writes numpy, torch and JAX tensors. It uses only the libraries that the benchmark has imported."""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

from abreast.worker.protocol import Tensor


def is_instance(value: object, library: str, class_name: str) -> bool:
    """Return whether the value is an instance of a library's class, without importing that library."""
    cls = getattr(sys.modules.get(library), class_name, None)
    return cls is not None and isinstance(value, cls)


def is_torch(value: object) -> bool:
    return is_instance(value, "torch", "Tensor")


def is_module(value: object) -> bool:
    return is_instance(value, "torch.nn", "Module")


def is_numpy(value: object) -> bool:
    return is_instance(value, "numpy", "ndarray")


def is_jax(value: object) -> bool:
    return is_instance(value, "jax", "Array")


def is_tensor(value: object) -> bool:
    return is_numpy(value) or is_torch(value) or is_jax(value) or is_instance(value, "numpy", "generic")


def is_uninitialised(value: object) -> bool:
    """Return whether the value is a weight of a lazy torch module that has not been called yet."""
    return is_instance(value, "torch.nn.parameter", "UninitializedTensorMixin")


def _is_jax_key(value: Any) -> bool:
    return is_jax(value) and str(value.dtype).startswith("key<")


def weights(module: Any) -> dict[str, Any]:
    """Return a torch module's parameters and buffers, by name."""
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def persistent_weights(module: Any) -> dict[str, Any]:
    """Return a module's weights without its non-persistent buffers, which its code computes."""
    non_persistent = {
        f"{prefix}.{name}".lstrip(".")
        for prefix, submodule in module.named_modules()
        for name in getattr(submodule, "_non_persistent_buffers_set", ())
    }
    return {name: weight for name, weight in weights(module).items() if name not in non_persistent}


def pack(value: Any, read: Callable[[memoryview], bytes] = bytes) -> Tensor | list[Any] | Any:
    """Return a tensor as a `Tensor`, whose data is what `read` returns for its raw bytes in row-major order.

    A tensor that is not one dense block of numbers, such as a sparse one, is returned as a list of its parts or items.
    """
    if is_torch(value):
        return _pack_torch(value, read)
    if _is_jax_key(value):
        value = sys.modules["jax"].random.key_data(value)
    numpy = sys.modules["numpy"]
    if is_instance(value, "numpy.ma", "MaskedArray"):
        return [value.filled(0), numpy.ma.getmaskarray(value)]
    array = numpy.asarray(value)
    is_numeric = array.dtype.kind in "biufc" or array.dtype.name.startswith(("bfloat", "float"))
    if not is_numeric:
        return array.tolist()
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder())
    if array.dtype.name in ("float128", "complex256"):  # Their padding bytes are arbitrary.
        array = array.astype(float if array.dtype.kind == "f" else complex)
    return Tensor(array.dtype.name, tuple(array.shape), read(array.ravel().view("uint8").data))


def _pack_torch(tensor: Any, read: Callable[[memoryview], bytes]) -> Tensor | list[Any]:
    if is_uninitialised(tensor):
        return [str(tensor.dtype), "uninitialised"]
    if tensor.is_nested:
        return list(tensor.unbind())
    if tensor.is_meta:
        return [str(tensor.dtype), *tensor.shape]
    # A gradient that is all zeros may have no storage until it is cloned.
    tensor = tensor.detach().clone() if tensor._is_zerotensor() else tensor.detach()
    if tensor.layout is sys.modules["torch"].sparse_coo or "sparse" in str(tensor.layout):
        tensor = tensor.to_sparse_coo().coalesce()
        return [list(tensor.shape), tensor.indices(), tensor.values()]
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    tensor = tensor.cpu().resolve_conj().resolve_neg().contiguous()
    size = tensor.numel() * tensor.element_size()
    if size and not tensor.data_ptr():
        raise TypeError("a tensor subclass without storage")
    memory = (ctypes.c_char * size).from_address(tensor.data_ptr()) if size else b""
    data = read(memoryview(memory))
    return Tensor(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), data)


def _unexpanded_index(tensor: Any) -> tuple[Any, ...]:
    """Return an index that selects each stored element once. An expanded view cannot be written to otherwise."""
    return (*(slice(None if stride else 1) for stride in tensor.stride()), ...)


def refill(value: Any, source: Tensor) -> Any:
    """Return `value` with the contents of `source`. It is changed in place if possible, to keep its strides."""
    if _is_jax_key(value):
        random = sys.modules["jax"].random
        return random.wrap_key_data(refill(random.key_data(value), source), impl=random.key_impl(value))
    if is_uninitialised(value):
        return value
    dtype = str(value.dtype).removeprefix("torch.")
    if (dtype, tuple(value.shape)) != (source.dtype, source.shape) or not source.data:
        return value
    if is_torch(value):
        contents = sys.modules["torch"].frombuffer(bytearray(source.data), dtype=value.dtype)
        index = _unexpanded_index(value)
        with sys.modules["torch"].inference_mode(value.is_inference()):
            value.data[index].copy_(contents.reshape(source.shape)[index])
        return value
    array = sys.modules["numpy"].frombuffer(source.data, value.dtype).reshape(source.shape)
    if is_jax(value):
        return sys.modules["jax"].device_put(array, value.sharding)
    if not is_numpy(value) or not value.flags.writeable:
        return array[()]
    value[...] = array
    return value


def save_contents(value: Any) -> Callable[[], object] | None:
    """Return a function that restores the tensor's present contents, or None if they cannot be overwritten."""
    if is_uninitialised(value):
        return None
    if is_numpy(value) and value.flags.writeable:
        saved = value.copy()
        return lambda: value.__setitem__(Ellipsis, saved)
    if is_torch(value) and value.layout is sys.modules["torch"].strided and not value.is_nested:
        return _keep_torch(value)
    return None


def _keep_torch(tensor: Any) -> Callable[[], object]:
    original = tensor.data
    writable = original[_unexpanded_index(tensor)]
    saved = writable.clone()
    inference_mode = sys.modules["torch"].inference_mode

    def restore() -> None:
        with inference_mode(tensor.is_inference()):
            writable.copy_(saved)
            tensor.data = original  # This undoes t_(), unsqueeze_() and resize_().

    return restore
