"""A torch module at a precision and on a device, and what the backends that run on torch share."""

import contextlib
import dataclasses
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from types import MemberDescriptorType, ModuleType
from typing import Any

import torch
from torch.utils import _pytree as pytree

from abreast.common.errors import Unsupported
from abreast.worker import gpu, tensors, trees
from abreast.worker.backends import Session
from abreast.worker.models import int8
from abreast.worker.models.sources import Example, Loaded

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_NAMES = {torch.float32: "fp32", torch.float64: "fp64", torch.float16: "fp16", torch.bfloat16: "bf16"}


def _is_count(value: Any) -> bool:
    """Tracing turns a size, such as a cache's length, into a tensor, which would be one output too many."""
    return isinstance(value, torch.Tensor) and not value.ndim and value.dtype == torch.int64


def _fields(value: Any) -> Mapping[Any, Any]:
    """What a mapping or an object holds."""
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        keys = [field.name for field in dataclasses.fields(value)]
    elif callable(value) or isinstance(value, (ModuleType, torch.Tensor)):
        keys = []
    else:
        slots = [key for key in dir(type(value)) if isinstance(getattr(type(value), key, None), MemberDescriptorType)]
        keys = [key for key in [*getattr(value, "__dict__", ()), *slots] if not _is_count(getattr(value, key, None))]
        keys += getattr(value, "_fields", ()) if isinstance(value, tuple) else ()
    return {key: getattr(value, key, None) for key in keys}


def flatten(value: Any, within: tuple[int, ...] = ()) -> list[Any]:
    """The tensors in a result, in order, with those inside objects: an export would skip the work of any other."""
    if isinstance(value, torch.Tensor):
        return [value]
    if type(value) in trees.SCALARS or id(value) in within:
        return []
    items = value if isinstance(value, (list, tuple, deque)) else _fields(value).values()
    return [tensor for item in items for tensor in flatten(item, (*within, id(value)))]


def names(result: Any) -> tuple[str, ...]:
    """Of the tensors in a result, if it names them."""
    return tuple(str(key) for key, item in _fields(result).items() for _ in flatten(item))


def _precision(values: Iterable[Any]) -> str | None:
    """That of most of the floats."""
    sizes: Counter[str] = Counter()
    for tensor in values:
        if tensor.dtype in _NAMES:
            sizes[_NAMES[tensor.dtype]] += tensor.numel()
    return max(sizes, key=sizes.__getitem__, default=None)


def own_precision(loaded: Loaded) -> str:
    return _precision(tensors.weights(loaded.module).values()) or _precision(flatten(loaded.example)) or "fp32"


def to_arrays(value: Any) -> list[Any]:
    found = [tensor.detach().cpu() for tensor in flatten(value)]
    return [(tensor.float() if tensor.is_floating_point() else tensor).numpy().copy() for tensor in found]


def configure(device: str, precision: str, threads: int) -> None:
    """cuDNN uses TF32 unless it is told not to."""
    kind = torch.device(device).type
    if kind != "cpu" and not (
        getattr(torch, kind).is_available() and (torch.device(device).index or 0) < getattr(torch, kind).device_count()
    ):
        raise Unsupported(f"torch finds no device {device}.")
    if precision == "tf32" and (kind != "cuda" or torch.cuda.get_device_capability(device) < (8, 0)):
        raise Unsupported("tf32 needs an NVIDIA GPU, Ampere or later.")
    if kind == "cuda":
        torch.cuda.set_device(torch.device(device).index or 0)
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    gpu.set_tf32(precision == "tf32")


def checksum(module: Any) -> str:
    """Of its weights and its settings."""
    plain = [
        {k: v for k, v in vars(part).items() if type(v) in trees.SCALARS and k[0] != "_"} for part in module.modules()
    ]
    return f"{trees.checksum(tensors.weights(module)):x}-{zlib.crc32(repr(plain).encode()):x}"


class Network:
    """A module of this variant's own, so that no cast reaches another."""

    def __init__(
        self,
        loaded: Loaded,
        keywords: Sequence[str] | None,
        device: str,
        precision: str,
        cast: bool = True,
        for_tracing: bool = False,
    ) -> None:
        self.device, self.precision, self.dtype = device, precision, DTYPES.get(precision, torch.float32)
        self._keywords, self._example = keywords, loaded.example
        self.module = loaded.module
        with contextlib.suppress(NotImplementedError):  # an exported program stays as it was exported
            self.module.eval()
        self.module = self.module.to(device)
        for weight in tensors.weights(self.module).values():  # `to(dtype)` would drop a complex weight's half
            weight.data = weight.data.to(self.dtype) if cast and weight.is_floating_point() else weight.data
        if precision == "int8":
            int8.quantise(self.module, device, for_tracing)

    def arrange(self, inputs: Sequence[Any]) -> Example:
        if self._keywords is None:
            rest = iter(inputs)
            return pytree.tree_map_only(torch.Tensor, lambda _: next(rest), self._example)  # type: ignore[no-any-return]
        pairs = list(zip(self._keywords, inputs, strict=True))
        return tuple(given for name, given in pairs if not name), {name: given for name, given in pairs if name}

    def flat(self, in_fp32: bool = False) -> Any:
        """A module from tensors to a tuple of tensors, as exporters want. `in_fp32` casts them on the way."""
        network = self

        class Flat(torch.nn.Module):  # type: ignore[misc]
            def __init__(self) -> None:
                super().__init__()
                self.model = network.module

            def forward(self, *inputs: Any) -> tuple[Any, ...]:
                args, kwargs = network.arrange(_cast(inputs, network.dtype))
                outputs = flatten(self.model(*args, **kwargs))
                return tuple(_cast(outputs, torch.float32) if in_fp32 else outputs)

        flat = Flat()
        flat.training = False
        return flat

    def tensors(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        return to_tensors(arrays, self.device, self.precision)

    def bind(self, function: Callable[..., Any], inputs: Sequence[Any]) -> Callable[[], Any]:
        args, kwargs = self.arrange(inputs)
        call = partial(function, *args, **kwargs)
        return torch.autocast(torch.device(self.device).type)(call) if self.precision == "autocast" else call

    def session(self, function: Callable[..., Any], provider: str) -> Session:
        return _session(partial(self.bind, function), provider, self.module, self.device, self.precision)


def _cast(values: Sequence[Any], dtype: Any) -> list[Any]:
    return [value.to(dtype) if value.is_floating_point() and value.dtype != dtype else value for value in values]


def to_tensors(arrays: Sequence[Any], device: str, precision: str) -> tuple[Any, ...]:
    return tuple(_cast([torch.tensor(array, device=device) for array in arrays], DTYPES.get(precision, torch.float32)))


def flat_session(function: Any, provider: str, device: str, precision: str) -> Session:
    """For what was made from `Network.flat`."""
    module = function if isinstance(function, torch.jit.ScriptModule) else None
    return _session(lambda inputs: partial(function, *inputs), provider, module, device, precision)


def _session(
    call_on: Callable[[Sequence[Any]], Callable[[], Any]], provider: str, module: Any, place: str, precision: str
) -> Session:
    """What ran is read from the result, and from the module's weights if there is a module."""
    bound: list[tuple[Any, Any]] = []

    def bind(arrays: Sequence[Any]) -> Callable[[], Any]:
        bound[:] = zip(inputs := to_tensors(arrays, place, precision), arrays, strict=True)
        return call_on(inputs)

    def restore() -> None:
        for tensor, array in bound:
            fresh = torch.from_numpy(array)
            tensor.as_strided_(fresh.shape, fresh.stride()).copy_(fresh)

    def read_back(result: Any) -> dict[str, Any]:
        outputs = flatten(result)
        weights = list(tensors.weights(module).values()) if module is not None else []
        found = _precision(weights or outputs) or precision
        device = outputs[0].device
        facts = {"device": str(device), "provider": provider, "threads": torch.get_num_threads()}
        if module is not None and (quantiser := int8.quantiser_of(module)):
            found, facts["quantiser"] = "int8", quantiser
        elif found == "fp32" and precision == "autocast":
            found, facts["autocast"] = precision, _NAMES[torch.get_autocast_dtype(device.type)]
        elif found == "fp32" and device.type == "cuda" and gpu.uses_tf32():
            found = "tf32"
        return facts | {"precision": found}

    return Session(bind, to_arrays, read_back, restore)
