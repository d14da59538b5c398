"""The gradients of a work's output with respect to its arguments, for torch and JAX."""

import sys
from collections.abc import Callable
from typing import Any

from abreast.worker import inputs, tensors
from abreast.worker.api import Timed, Work
from abreast.worker.errors import describe

PREFIX = "gradient of "


def gradients(work: Work, function: Callable[..., Any], output: Any) -> dict[str, Any]:
    """Named gradients, where `output` came from `function` on the work's arguments. None marks an absent one."""
    if work.grad is False:
        return {}
    parts = _parts(work)
    if work.grad and any(tensors.is_jax(part) for _, part in parts):
        leaves = {path: part for path, part in parts if _is_jax_float(part)}
        differentiate: Callable[[], list[Any]] = lambda: _jax(work, function, list(leaves.values()))  # noqa: E731
    else:
        leaves = _torch_leaves(parts)
        differentiate = lambda: _torch(output, list(leaves.values()))  # noqa: E731
        if not work.grad and all(path.startswith("fn") for path in leaves):
            return {}
    try:
        found = differentiate() if leaves else []
    except Exception as error:  # work without a backward pass is still worth timing
        if function is not work.fn:
            return {}
        found = [NoBackward(describe(error))] * len(leaves)
    if function is not work.fn and all(gradient is None for gradient in found):
        return {}  # a reference need not be differentiable
    return {PREFIX + path: gradient for path, gradient in zip(leaves, found, strict=True)}


def keep(work: Work) -> Callable[[], None]:
    """A function that puts `.grad` back as it is now, since work with its own backward pass adds to it."""
    leaves = [leaf for leaf in _torch_leaves(_parts(work)).values() if leaf.is_leaf]
    saved = [(leaf, None if leaf.grad is None else leaf.grad.clone()) for leaf in leaves]

    def restore() -> None:
        for leaf, gradient in saved:
            leaf.grad = None if gradient is None else gradient.clone()

    return restore


def _parts(work: Work) -> list[tuple[str, Any]]:
    return [found for name, value in inputs.named(work).items() for found in inputs.walk(value, name)]


class NoBackward:
    """Stands for the gradients of work whose backward pass raised."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


def _upstream(index: Any, salt: int) -> Any:
    """Scrambled values between -1 and 1 for an int64 range, the same in any version of any library.

    Ones would not do: the gradient of softmax under them is zero.
    """
    mixed = (index + 1 + 7919 * salt) * 48271 % 2147483647
    return (mixed * mixed % 2147483647 * 69621 % 2147483647 - 1073741823) / 1073741823


def _torch_leaves(parts: list[tuple[str, Any]]) -> dict[str, Any]:
    leaves: dict[str, Any] = {}
    for path, part in parts:
        if tensors.is_module(part):
            leaves |= {f"{path}.{name}": weight for name, weight in part.named_parameters()}
        elif tensors.is_torch(part):
            leaves[path] = part
    return {path: leaf for path, leaf in leaves.items() if leaf.requires_grad}


def _torch(output: Any, leaves: list[Any]) -> list[Any]:
    torch = sys.modules["torch"]
    accumulated = [leaf.grad if leaf.is_leaf else None for leaf in leaves]
    ends = [part for _, part in inputs.walk(output) if tensors.is_torch(part) and part.requires_grad]
    if not ends or any(gradient is not None for gradient in accumulated):
        return accumulated  # the work ran its own backward pass, or has none
    upstream = [
        _upstream(torch.arange(end.numel()), salt).reshape(end.shape).to(end.device, end.dtype)
        for salt, end in enumerate(ends)
    ]
    return list(torch.autograd.grad(ends, leaves, upstream, allow_unused=True))


def _is_jax_float(value: Any) -> bool:
    jax = sys.modules["jax"]
    return tensors.is_jax(value) and bool(jax.numpy.issubdtype(value.dtype, jax.numpy.inexact))


def _jax(work: Work, function: Callable[..., Any], leaves: list[Any]) -> list[Any]:
    jax, numpy = sys.modules["jax"], sys.modules["numpy"]

    def call(*traced: Any) -> list[Any]:
        swaps = dict(zip(map(id, leaves), traced, strict=True))
        given = (tuple(work.args), dict(work.kwargs))
        args, kwargs = jax.tree_util.tree_map(lambda leaf: swaps.get(id(leaf), leaf), given)
        result = function(*args, **kwargs)
        result = result.output if isinstance(result, Timed) else result
        return [leaf for leaf in jax.tree_util.tree_leaves(result) if _is_jax_float(leaf)]

    ends, pull_back = jax.vjp(call, *leaves)
    upstream = [
        jax.numpy.asarray(_upstream(numpy.arange(end.size), salt).reshape(end.shape), end.dtype)
        for salt, end in enumerate(ends)
    ]
    return list(pull_back(upstream)) if ends else [None] * len(leaves)
