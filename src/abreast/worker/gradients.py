"""The gradients of a work's output with respect to its arguments, for torch and JAX."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, cast

from abreast.common.errors import describe_error
from abreast.worker import inputs, tensors
from abreast.worker.api import Timed, Work
from abreast.worker.protocol import Tensor

# Goldens store these two texts as the names of results.
GRADIENT_PREFIX = "gradient of "
WEIGHT_STEP = "step of the weights"

Upstream = dict[str, Tensor] | None
"""A golden's upstream gradients, by the index of their output. Those that it lacks are made and added."""

# Stored fingerprints depend on these numbers, so they must never change.
_MODULUS = 2**31 - 1
_MULTIPLIERS = (48271, 69621)  # Both are Park and Miller's, for the "minimal standard" random generator.
_SALT_STRIDE = 7919  # This prime and the next only keep sequences apart.
_IMAGINARY_OFFSET = 104729


class NoGradients(Exception):
    """The gradients could not be computed. `names` are those to report as absent."""

    def __init__(self, reason: str, names: Iterable[str] = ()) -> None:
        self.reason = reason
        self.names = list(names)


class GradientRecorder:
    """Records the gradients of a torch work's own backward pass, before its optimizer uses and clears them."""

    def __init__(self, work: Work) -> None:
        self.gradients: dict[str, Any] = {}
        self._weights_before: dict[str, Any] = {}
        self._arguments = {} if work.grad is False else torch_leaves(work)
        self._hooks = [tensor.register_hook(partial(self._record, path)) for path, tensor in self._arguments.items()]

    def _record(self, path: str, gradient: Any) -> None:
        if gradient is None:
            return
        if path not in self._weights_before and self._arguments[path].is_leaf:
            self._weights_before[path] = _copy_to_cpu(self._arguments[path])
        copy = _copy_to_cpu(gradient)
        self.gradients[path] = self.gradients[path] + copy if path in self.gradients else copy

    def close(self) -> dict[str, Any]:
        """Stop recording, and return the gradients by name. There are none if the work ran no backward pass."""
        for hook in self._hooks:
            hook.remove()
        if not self.gradients:
            return {}
        return {GRADIENT_PREFIX + path: self.gradients.get(path) for path in self._arguments}

    def weight_step(self) -> float:
        """Return how far the call moved the weights along their gradients.

        Comparing the new weights would raise false alarms, because Adam takes a full step even where the gradient is
        only rounding error.
        """
        torch = sys.modules["torch"]
        total = 0.0
        for path, before in self._weights_before.items():
            with contextlib.suppress(RuntimeError):  # The tensor was resized, or its dtype has no arithmetic.
                change = _copy_to_cpu(self._arguments[path]).to_dense() - before.to_dense()
                dtype = torch.promote_types(change.dtype, torch.float32)
                gradient = self.gradients[path].to_dense().to(dtype)
                total += float((change.to(dtype) * gradient.conj()).real.nan_to_num().sum())
        return total


def _copy_to_cpu(tensor: Any) -> Any:
    return tensor.detach().to("cpu", copy=True)


def differentiable_arguments(work: Work) -> dict[str, Any]:
    """Return the arguments that get gradients, by their paths. JAX arrays get them only with `grad=True`."""
    if work.grad is False:
        return {}
    if work.grad and (arrays := {path: part for path, part in inputs.argument_parts(work) if _is_jax_float(part)}):
        return arrays
    return torch_leaves(work)


def torch_leaves(work: Work) -> dict[str, Any]:
    """Return the torch arguments and module parameters that require gradients, by their paths."""
    by_path: dict[str, Any] = {}
    for path, part in inputs.argument_parts(work):
        if tensors.is_module(part):
            by_path |= {f"{path}.{name}": weight for name, weight in part.named_parameters()}
        elif tensors.is_torch(part):
            by_path[path] = part
    return {path: tensor for path, tensor in by_path.items() if tensor.requires_grad}


def differentiable_outputs(output: Any, is_jax: bool) -> list[Any]:
    """Return the tensors in an output that gradients flow back from."""
    if is_jax:
        return list(filter(_is_jax_float, sys.modules["jax"].tree_util.tree_leaves(output)))
    outputs = [(path, part) for path, part in inputs.walk(output) if tensors.is_torch(part) and part.requires_grad]
    outputs.sort(key=lambda item: item[0])  # The order of a dict's keys must not matter.
    return [part for _, part in outputs]


def compute_gradients(
    work: Work, function: Callable[..., Any], output: Any, upstream: Upstream = None
) -> dict[str, Any]:
    """Return the gradients by name, with None for an absent one. `output` is what `function` gave for the work."""
    by_path = differentiable_arguments(work)
    if work.grad and not by_path:
        raise NoGradients("The work asks for gradients, but no argument has any. Pass the model or tensors in args.")
    if not work.grad and all(path.startswith("fn") for path in by_path):
        return {}  # A module's parameters require gradients by default, which does not mean that they are wanted.
    names = [GRADIENT_PREFIX + path for path in by_path]
    arguments = list(by_path.values())
    is_reference = function is not work.fn
    try:
        if tensors.is_jax(arguments[0]):
            values = _jax_gradients(work, function, arguments, upstream)
        else:
            values = _torch_gradients(output, arguments, upstream)
    except Exception as error:  # Work without a backward pass is still worth timing.
        raise NoGradients(f"The backward pass raised {describe_error(error)}", () if is_reference else names) from None
    if is_reference and all(gradient is None for gradient in values):
        return {}  # A reference need not be differentiable.
    return dict(zip(names, values, strict=True))


def save_gradients(work: Work) -> Callable[[], None]:
    """Return a function that restores each `.grad`, which work with its own backward pass adds to."""
    return save_gradients_of(torch_leaves(work).values())


def save_gradients_of(weights: Iterable[Any]) -> Callable[[], None]:
    saved = [(tensor, _clone(tensor.grad)) for tensor in weights if tensor.is_leaf]

    def restore() -> None:
        for tensor, gradient in saved:
            tensor.grad = _clone(gradient)

    return restore


def _clone(gradient: Any) -> Any:
    return None if gradient is None else gradient.clone()


def scramble(indices: Any, salt: int) -> Any:
    """Return a pseudo-random value between -1 and 1 for each int64 index, the same in any version of any library."""
    half = _MODULUS // 2
    mixed = (indices + 1 + _SALT_STRIDE * salt) * _MULTIPLIERS[0] % _MODULUS
    mixed = mixed * mixed % _MODULUS * _MULTIPLIERS[1] % _MODULUS
    return (mixed - half) / half


def upstream_values(output: Any, salt: int, arange: Callable[[int], Any]) -> Any:
    """Return a flat upstream gradient for an output, in the library that `arange` is from.

    The values are scrambled. All ones would hide faults: the gradient of softmax, for one, would be zero.
    """
    indices = arange(math.prod(output.shape))
    if "complex" in str(output.dtype):
        return scramble(indices, salt) + 1j * scramble(indices + _IMAGINARY_OFFSET, salt)
    return scramble(indices, salt)


def _apply_stored_upstream(generated: list[Any], upstream: Upstream) -> list[Any]:
    """Return the generated upstream gradients, refilled with the stored values where a golden has them."""
    if upstream is None:
        return generated
    return [
        tensors.refill(tensor, upstream.setdefault(str(index), cast(Tensor, tensors.pack(tensor))))
        for index, tensor in enumerate(generated)
    ]


def _torch_gradients(result: Any, arguments: list[Any], upstream: Upstream) -> list[Any]:
    torch = sys.modules["torch"]
    outputs = differentiable_outputs(result, is_jax=False)
    if not outputs:
        return [None] * len(arguments)
    generated = [
        upstream_values(output, index, torch.arange).reshape(output.shape).to(output.device, output.dtype)
        for index, output in enumerate(outputs)
    ]
    return list(torch.autograd.grad(outputs, arguments, _apply_stored_upstream(generated, upstream), allow_unused=True))


def _is_jax_float(value: Any) -> bool:
    if not tensors.is_jax(value):
        return False
    jax_numpy = sys.modules["jax"].numpy
    return bool(jax_numpy.issubdtype(value.dtype, jax_numpy.inexact))


def _jax_gradients(work: Work, function: Callable[..., Any], arguments: list[Any], upstream: Upstream) -> list[Any]:
    jax, numpy = sys.modules["jax"], sys.modules["numpy"]

    def call(*tracers: Any) -> list[Any]:
        tracer_by_id = dict(zip(map(id, arguments), tracers, strict=True))
        originals = (tuple(work.args), dict(work.kwargs))
        args, kwargs = jax.tree_util.tree_map(lambda leaf: tracer_by_id.get(id(leaf), leaf), originals)
        result = function(*args, **kwargs)
        return differentiable_outputs(result.output if isinstance(result, Timed) else result, is_jax=True)

    outputs, pull_back = jax.vjp(call, *arguments)
    if not outputs:
        return [None] * len(arguments)
    generated = [
        jax.numpy.asarray(upstream_values(output, index, numpy.arange).reshape(output.shape), output.dtype)
        for index, output in enumerate(outputs)
    ]
    return list(pull_back(_apply_stored_upstream(generated, upstream)))
