"""A torch module at a precision and on a device, and what the backends that run on torch share."""

import contextlib
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch

from abreast.common.errors import Unsupported
from abreast.worker import gpu, tensors, trees
from abreast.worker.models import int8, nested_tensors
from abreast.worker.models.nested_tensors import flatten
from abreast.worker.models.precisions import PRECISION_OF_DTYPE, shares_of_work
from abreast.worker.models.session import Session
from abreast.worker.models.sources import CallArguments, LoadedModel

HALF_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def _main_precision(values: Iterable[Any]) -> str | None:
    """Return the precision of most of the floats in these tensors, or None if they hold no floats."""
    sizes: Counter[str] = Counter()
    for tensor in values:
        if tensor.dtype in PRECISION_OF_DTYPE:
            sizes[PRECISION_OF_DTYPE[tensor.dtype]] += tensor.numel()
    return max(sizes, key=sizes.__getitem__, default=None)


def stored_precision(loaded: LoadedModel) -> str:
    """Return the precision of the model's weights or, if it has none, of its example."""
    weights = tensors.weights(loaded.module).values()
    return _main_precision(weights) or _main_precision(flatten(loaded.example)) or "fp32"


def to_arrays(value: Any) -> list[Any]:
    """Return copies of the tensors in a value as numpy arrays, with floats in fp32."""
    on_cpu = [tensor.detach().cpu() for tensor in flatten(value)]
    return [tensor.numpy().copy() for tensor in _cast(on_cpu, torch.float32)]


def to_tensors(arrays: Sequence[Any], device: str, precision: str) -> tuple[Any, ...]:
    dtype = HALF_DTYPES.get(precision, torch.float32)
    return tuple(_cast([torch.tensor(array, device=device) for array in arrays], dtype))


def _cast(values: Sequence[Any], dtype: Any) -> list[Any]:
    return [value.to(dtype) if value.is_floating_point() and value.dtype != dtype else value for value in values]


def configure(device: str, precision: str, threads: int) -> None:
    """Set up torch for inference in this process. Raise Unsupported if it lacks the device or the precision."""
    device_type = torch.device(device).type
    index = torch.device(device).index or 0
    if device_type != "cpu":
        accelerator = getattr(torch, device_type)
        if not accelerator.is_available() or index >= accelerator.device_count():
            raise Unsupported(f"torch finds no device {device}.")
    if precision == "tf32" and (device_type != "cuda" or not gpu.has_tf32(device)):
        raise Unsupported("tf32 needs a GPU that computes in it, such as NVIDIA's from Ampere on.")
    if device_type == "cuda":
        torch.cuda.set_device(index)
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    gpu.set_tf32(precision == "tf32")  # cuDNN uses TF32 unless it is told not to.


def checksum(module: Any) -> str:
    """Return a checksum of the module's weights, and of its layers' settings, such as an epsilon."""
    settings = [
        {name: value for name, value in vars(layer).items() if type(value) in trees.SCALARS and name[0] != "_"}
        for layer in module.modules()
    ]
    return f"{trees.checksum(tensors.weights(module)):x}-{zlib.crc32(repr(settings).encode()):x}"


class Network:
    """A torch module on a device and at a precision. It changes the module in place, so each row loads its own."""

    def __init__(
        self,
        loaded: LoadedModel,
        keywords: Sequence[str] | None,
        device: str,
        precision: str,
        should_cast: bool = True,
        for_tracing: bool = False,
        recipe: str = "",
    ) -> None:
        self.device = device
        self.precision = precision
        self.dtype = HALF_DTYPES.get(precision, torch.float32)
        self._keywords = keywords
        self._example = loaded.example
        with contextlib.suppress(NotImplementedError):  # An exported program stays in the mode it was exported in.
            loaded.module.eval()
        self.module = loaded.module.to(device)
        if should_cast:
            # `module.to(dtype)` would drop the imaginary part of a complex weight.
            for weight in tensors.weights(self.module).values():
                if weight.is_floating_point():
                    weight.data = weight.data.to(self.dtype)
        if precision == "int8":
            int8.quantise(self.module, device, for_tracing, weights_only=recipe == "weights")

    def arguments(self, inputs: Sequence[Any]) -> CallArguments:
        """Return the arguments that pass these tensors to the module."""
        if self._keywords is None:
            replaced: CallArguments = nested_tensors.replace_tensors(self._example, inputs)
            return replaced
        pairs = list(zip(self._keywords, inputs, strict=True))
        args = tuple(tensor for keyword, tensor in pairs if not keyword)
        return args, {keyword: tensor for keyword, tensor in pairs if keyword}

    def flat_module(self, fp32_outputs: bool = False) -> Any:
        """Return a module that takes only tensors and returns a tuple of tensors, as exporters need."""
        network = self

        class Flat(torch.nn.Module):  # type: ignore[misc]
            def __init__(self) -> None:
                super().__init__()
                self.model = network.module

            def forward(self, *inputs: Any) -> tuple[Any, ...]:
                args, kwargs = network.arguments(_cast(inputs, network.dtype))
                outputs = flatten(self.model(*args, **kwargs))
                return tuple(_cast(outputs, torch.float32) if fp32_outputs else outputs)

        flat = Flat()
        flat.training = False
        return flat

    def tensors(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        return to_tensors(arrays, self.device, self.precision)

    def bind(self, function: Callable[..., Any], inputs: Sequence[Any]) -> Callable[[], Any]:
        """Return a call of the function, which is the module or a compiled form of it, on these tensors."""
        args, kwargs = self.arguments(inputs)
        call = partial(function, *args, **kwargs)
        return torch.autocast(torch.device(self.device).type)(call) if self.precision == "autocast" else call

    def shares_of_work(self, arrays: Sequence[Any]) -> dict[str, float]:
        """Call the module, and return each precision's share of its work, the largest first."""
        return shares_of_work(self.bind(self.module, self.tensors(arrays)))

    def session(self, function: Callable[..., Any], provider: str) -> Session:
        read_back = partial(_read_back, provider, self.module, self.precision)
        return _session(partial(self.bind, function), read_back, self.device, self.precision, self.takes_objects)

    @property
    def takes_objects(self) -> bool:
        """Whether an argument is an object that holds tensors. A call may change it, as it extends a KV cache."""
        return self._keywords is None and nested_tensors.has_tensors_in_objects(self._example)


def flat_session(function: Any, provider: str, device: str, precision: str) -> Session:
    """Return the session of a function that was built from `Network.flat_module`."""
    module = function if isinstance(function, torch.jit.ScriptModule) else None
    read_back = partial(_read_back, provider, module, precision)
    return _session(lambda inputs: partial(function, *inputs), read_back, device, precision, takes_objects=False)


def _session(
    bind_tensors: Callable[[Sequence[Any]], Callable[[], Any]],
    read_back: Callable[[Any], dict[str, Any]],
    device: str,
    precision: str,
    takes_objects: bool,
) -> Session:
    bound_inputs: list[tuple[Any, Any]] = []  # each tensor, with the array that it was made from
    call: Callable[[], Any]

    def bind(arrays: Sequence[Any]) -> Callable[[], Any]:
        nonlocal call
        inputs = to_tensors(arrays, device, precision)
        bound_inputs[:] = zip(inputs, arrays, strict=True)
        call = bind_tensors(inputs)
        return (lambda: call()) if takes_objects else call

    def restore() -> None:
        nonlocal call
        for tensor, array in bound_inputs:
            original = torch.from_numpy(array)
            tensor.as_strided_(original.shape, original.stride()).copy_(original)
        if takes_objects:
            call = bind_tensors([tensor for tensor, _ in bound_inputs])

    return Session(bind, to_arrays, read_back, restore)


def _read_back(provider: str, module: Any, requested_precision: str, result: Any) -> dict[str, Any]:
    """Return what a call ran on, as its result shows it, and as the weights do if there is a module."""
    outputs = flatten(result)
    weights = [] if module is None else list(tensors.weights(module).values())
    precision = _main_precision(weights or outputs) or requested_precision
    device = outputs[0].device
    runtime = {"device": str(device), "provider": provider, "threads": torch.get_num_threads()}
    if module is not None and (quantiser := int8.quantiser_of(module)):
        precision = "int8"
        runtime["quantiser"] = quantiser
    elif precision == "fp32" and requested_precision == "autocast":
        precision = "autocast"
        runtime["autocast"] = PRECISION_OF_DTYPE[torch.get_autocast_dtype(device.type)]
    elif precision == "fp32" and device.type == "cuda" and gpu.uses_tf32():
        precision = "tf32"
    return runtime | {"precision": precision}
