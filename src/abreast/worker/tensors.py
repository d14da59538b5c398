"""numpy, torch and JAX tensors, through whichever of those libraries the benchmark has imported."""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

from abreast.worker.protocol import Tensor


def is_a(value: object, library: str, kind: str) -> bool:
    found = getattr(sys.modules.get(library), kind, None)
    return found is not None and isinstance(value, found)


def is_torch(value: object) -> bool:
    return is_a(value, "torch", "Tensor")


def is_module(value: object) -> bool:
    return is_a(value, "torch.nn", "Module")


def is_numpy(value: object) -> bool:
    return is_a(value, "numpy", "ndarray")


def is_jax(value: object) -> bool:
    return is_a(value, "jax", "Array")


def is_tensor(value: object) -> bool:
    return is_numpy(value) or is_torch(value) or is_jax(value) or is_a(value, "numpy", "generic")


def weights(module: Any) -> dict[str, Any]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def state(module: Any) -> dict[str, Any]:
    """Its weights, less the buffers that its code computes and that no checkpoint holds."""
    computed = {
        f"{prefix}.{name}".lstrip(".")
        for prefix, part in module.named_modules()
        for name in getattr(part, "_non_persistent_buffers_set", ())
    }
    return {name: weight for name, weight in weights(module).items() if name not in computed}


def pack(value: Any, take: Callable[[memoryview], bytes] = bytes) -> Tensor | list[Any] | Any:
    """What `take` makes of a tensor's raw bytes in row-major order, or its items where they are not numbers."""
    if is_torch(value):
        return _pack_torch(value, take)
    if is_jax(value) and str(value.dtype).startswith("key<"):
        value = sys.modules["jax"].random.key_data(value)
    numpy = sys.modules["numpy"]
    if is_a(value, "numpy.ma", "MaskedArray"):
        return [value.filled(0), numpy.ma.getmaskarray(value)]
    array = numpy.asarray(value)
    if array.dtype.kind not in "biufc" and not array.dtype.name.startswith(("bfloat", "float")):
        return array.tolist()
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder())
    if array.dtype.name in ("float128", "complex256"):  # their padding bytes are arbitrary
        array = array.astype(float if array.dtype.kind == "f" else complex)
    return Tensor(array.dtype.name, tuple(array.shape), take(array.ravel().view("uint8").data))


def _pack_torch(tensor: Any, take: Callable[[memoryview], bytes]) -> Tensor | list[Any]:
    if tensor.is_nested:
        return list(tensor.unbind())
    if tensor.is_meta:
        return [str(tensor.dtype), *tensor.shape]
    tensor = tensor.detach().clone() if tensor._is_zerotensor() else tensor.detach()  # a gradient may have no storage
    if tensor.layout is sys.modules["torch"].sparse_coo or "sparse" in str(tensor.layout):
        tensor = tensor.to_sparse_coo().coalesce()
        return [list(tensor.shape), tensor.indices(), tensor.values()]
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    tensor = tensor.cpu().resolve_conj().resolve_neg().contiguous()
    size = tensor.numel() * tensor.element_size()
    if size and not tensor.data_ptr():
        raise TypeError("a tensor subclass without storage")
    data = take(memoryview((ctypes.c_char * size).from_address(tensor.data_ptr()) if size else b""))
    return Tensor(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), data)


def _once(tensor: Any) -> tuple[Any, ...]:
    """Indexes each element of an expanded view once, which is the only way to write to it."""
    return (*(slice(None if stride else 1) for stride in tensor.stride()), ...)


def refill(value: Any, source: Tensor) -> Any:
    """`value` with the contents of `source`: in place where it can be, which keeps its strides and device."""
    dtype = str(value.dtype).removeprefix("torch.")
    if (dtype, tuple(value.shape)) != (source.dtype, source.shape) or not source.data:
        return value
    if is_torch(value):
        fresh = sys.modules["torch"].frombuffer(bytearray(source.data), dtype=value.dtype)
        once = _once(value)
        with sys.modules["torch"].inference_mode(value.is_inference()):
            value.data[once].copy_(fresh.reshape(source.shape)[once])
        return value
    array = sys.modules["numpy"].frombuffer(source.data, value.dtype).reshape(source.shape)
    if is_jax(value):
        return sys.modules["jax"].device_put(array, value.sharding)
    if not is_numpy(value) or not value.flags.writeable:
        return array[()]
    value[...] = array
    return value


def keep(value: Any) -> Callable[[], object] | None:
    """A function that puts the tensor's present contents back, if it can be overwritten at all."""
    if is_numpy(value) and value.flags.writeable:
        saved = value.copy()
        return lambda: value.__setitem__(Ellipsis, saved)
    if is_torch(value) and value.layout is sys.modules["torch"].strided and not value.is_nested:
        return _keep_torch(value)
    return None


def _keep_torch(tensor: Any) -> Callable[[], object]:
    original = tensor.data
    written = original[_once(tensor)]
    saved = written.clone()
    inference_mode = sys.modules["torch"].inference_mode

    def restore() -> None:
        with inference_mode(tensor.is_inference()):
            written.copy_(saved)
            tensor.data = original  # undoes t_(), unsqueeze_() and resize_()

    return restore
