"""A torch module at a precision and on a device, and what the backends that run on torch share."""

import contextlib
import dataclasses
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils import _pytree as pytree

from abreast.worker import tensors, trees
from abreast.worker.backends import Session
from abreast.worker.errors import Unsupported
from abreast.worker.models.sources import Example, Loaded

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_NAMES = {torch.float32: "fp32", torch.float64: "fp64", torch.float16: "fp16", torch.bfloat16: "bf16"}


def flatten(value: Any) -> list[Any]:
    """The tensors in a result, in order. It is simple enough for torch to trace."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    return [tensor for item in value for tensor in flatten(item)] if isinstance(value, (list, tuple)) else []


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
    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    torch.backends.cudnn.allow_tf32 = precision == "tf32"


def checksum(module: Any) -> str:
    """Of its weights and its settings."""
    plain = [
        {k: v for k, v in vars(part).items() if type(v) in trees.SCALARS and k[0] != "_"} for part in module.modules()
    ]
    return f"{trees.checksum(module, modules=True):x}-{zlib.crc32(repr(plain).encode()):x}"


class Network:
    """A module of this variant's own, so that no cast reaches another."""

    def __init__(self, loaded: Loaded, keywords: Sequence[str] | None, device: str, precision: str) -> None:
        self.device, self.precision, self.dtype = device, precision, DTYPES.get(precision, torch.float32)
        self._keywords, self._example = keywords, loaded.example
        self.module = loaded.module
        with contextlib.suppress(NotImplementedError):  # an exported program stays as it was exported
            self.module.eval()
        self.module = self.module.to(device)
        for weight in tensors.weights(self.module).values():  # `to(dtype)` would drop a complex weight's half
            weight.data = weight.data.to(self.dtype) if weight.is_floating_point() else weight.data
        if precision == "int8":
            self.module = _quantised(self.module, device)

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
        return _session(lambda arrays: self.bind(function, self.tensors(arrays)), provider, self.module, self.precision)


def _cast(values: Sequence[Any], dtype: Any) -> list[Any]:
    return [value.to(dtype) if value.is_floating_point() and value.dtype != dtype else value for value in values]


def to_tensors(arrays: Sequence[Any], device: str, precision: str) -> tuple[Any, ...]:
    return tuple(_cast([torch.tensor(array, device=device) for array in arrays], DTYPES.get(precision, torch.float32)))


def _quantised(module: Any, device: str) -> Any:
    linear = sum(part.weight.numel() for part in module.modules() if type(part) is torch.nn.Linear)
    others = sum(part.weight.numel() for part in module.modules() if isinstance(part, torch.nn.modules.conv._ConvNd))
    if device != "cpu" or linear <= others:
        raise Unsupported("torch's int8 covers only Linear layers on the CPU, and those do not do this model's work.")
    return torch.ao.quantization.quantize_dynamic(module, {torch.nn.Linear}, torch.qint8, inplace=True)


def flat_session(function: Any, provider: str, device: str, precision: str) -> Session:
    """For what was made from `Network.flat`."""
    module = function if isinstance(function, torch.jit.ScriptModule) else None
    return _session(
        lambda arrays: partial(function, *to_tensors(arrays, device, precision)), provider, module, precision
    )


def _session(bind: Callable[[Sequence[Any]], Callable[[], Any]], provider: str, module: Any, precision: str) -> Session:
    """What ran is read from the result, and from the module's weights if there is a module."""

    def read_back(result: Any) -> dict[str, Any]:
        outputs = flatten(result)
        sizes: Counter[Any] = Counter()
        for tensor in (list(tensors.weights(module).values()) if module is not None else []) or outputs:
            sizes[tensor.dtype] += tensor.numel() * tensor.is_floating_point()
        found = _NAMES.get(max(sizes, key=sizes.__getitem__), precision)
        device = outputs[0].device
        facts = {"device": str(device), "provider": provider, "threads": torch.get_num_threads()}
        uses_tf32 = torch.backends.cudnn.allow_tf32 or torch.backends.cuda.matmul.allow_tf32
        if module is not None and _is_quantised(module):
            found = "int8"
        elif found == "fp32" and precision == "autocast":
            found, facts["autocast"] = precision, _NAMES[torch.get_autocast_dtype(device.type)]
        elif found == "fp32" and device.type == "cuda" and uses_tf32:
            found = "tf32"
        return facts | {"precision": found}

    return Session(bind, to_arrays, read_back)


def _is_quantised(module: Any) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return "quantized::" in str(module.inlined_graph)
    return any(".quantized." in type(part).__module__ for part in module.modules())
