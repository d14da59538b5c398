"""The gradients of a work's output with respect to its arguments, for torch and JAX."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from abreast.common.errors import describe
from abreast.worker import inputs, tensors
from abreast.worker.api import Timed, Work
from abreast.worker.protocol import Tensor

PREFIX, STEP = "gradient of ", "step of the weights"
Upstream = dict[str, Tensor] | None
"""A golden's upstream gradients, by the number of their output. Those that it lacks are added."""


class NoGradients(Exception):
    def __init__(self, reason: str, names: Iterable[str] = ()) -> None:
        self.reason, self.names = reason, list(names)


class Tap:
    """Catches the gradients of a torch work's own backward pass, before its optimizer uses and clears them."""

    def __init__(self, work: Work) -> None:
        self.caught: dict[str, Any] = {}
        self._before: dict[str, Any] = {}
        self._leaves = {} if work.grad is False else torch_leaves(work)
        self._hooks = [leaf.register_hook(partial(self._catch, path)) for path, leaf in self._leaves.items()]

    def _catch(self, path: str, gradient: Any) -> None:
        if gradient is not None:
            if path not in self._before and self._leaves[path].is_leaf:
                self._before[path] = _on_cpu(self._leaves[path])
            copy = _on_cpu(gradient)
            self.caught[path] = self.caught[path] + copy if path in self.caught else copy

    def close(self) -> dict[str, Any]:
        for hook in self._hooks:
            hook.remove()
        return {PREFIX + path: self.caught.get(path) for path in self._leaves if self.caught}

    def step(self) -> float:
        """How far the call moved the leaves along their gradients.

        The new weights would raise false alarms: Adam makes a full step of a gradient that is rounding error.
        """
        torch, total = sys.modules["torch"], 0.0
        for path, was in self._before.items():
            with contextlib.suppress(RuntimeError):  # it has been resized, or its dtype has no arithmetic
                change = _on_cpu(self._leaves[path]).to_dense() - was.to_dense()
                wide = torch.promote_types(change.dtype, torch.float32)
                total += float((change.to(wide) * self.caught[path].to_dense().to(wide).conj()).real.nan_to_num().sum())
        return total


def _on_cpu(tensor: Any) -> Any:
    return tensor.detach().to("cpu", copy=True)


def leaves(work: Work) -> dict[str, Any]:
    """The arguments that have gradients, by their paths."""
    for_jax = {path: part for path, part in inputs.parts(work) if work.grad and _is_jax_float(part)}
    return {} if work.grad is False else for_jax or torch_leaves(work)


def gradients(work: Work, function: Callable[..., Any], output: Any, upstream: Upstream = None) -> dict[str, Any]:
    """Named gradients, where `output` came from `function` on the work's arguments. None marks an absent one."""
    own = leaves(work)
    if work.grad and not own:
        raise NoGradients("It asks for gradients, but no argument has any. Pass the model or tensors in args.")
    if not work.grad and all(path.startswith("fn") for path in own):
        return {}
    names, is_reference = [PREFIX + path for path in own], function is not work.fn
    try:
        parts = list(own.values())
        found = _jax(work, function, parts, upstream) if tensors.is_jax(parts[0]) else _torch(output, parts, upstream)
    except Exception as error:  # work without a backward pass is still worth timing
        raise NoGradients(f"Its backward pass raised {describe(error)}", () if is_reference else names) from None
    if is_reference and all(gradient is None for gradient in found):
        return {}  # a reference need not be differentiable
    return dict(zip(names, found, strict=True))


def keep(work: Work) -> Callable[[], None]:
    """A function that puts `.grad` back as it is now, since work with its own backward pass adds to it."""
    own = [leaf for leaf in torch_leaves(work).values() if leaf.is_leaf]
    saved = [(leaf, None if leaf.grad is None else leaf.grad.clone()) for leaf in own]

    def restore() -> None:
        for leaf, gradient in saved:
            leaf.grad = None if gradient is None else gradient.clone()

    return restore


def scramble(index: Any, salt: int) -> Any:
    """Scrambled values between -1 and 1 for an int64 range, the same in any version of any library.

    Ones would not do: the gradient of softmax under them is zero.
    """
    mixed = (index + 1 + 7919 * salt) * 48271 % 2147483647
    return (mixed * mixed % 2147483647 * 69621 % 2147483647 - 1073741823) / 1073741823


def weights(end: Any, salt: int, arange: Callable[[int], Any]) -> Any:
    """The upstream gradient of one of the `ends`, flat."""
    index = arange(math.prod(end.shape))
    return scramble(index, salt) + (1j * scramble(index + 104729, salt) if "complex" in str(end.dtype) else 0)


def torch_leaves(work: Work) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for path, part in inputs.parts(work):
        if tensors.is_module(part):
            found |= {f"{path}.{name}": weight for name, weight in part.named_parameters()}
        elif tensors.is_torch(part):
            found[path] = part
    return {path: leaf for path, leaf in found.items() if leaf.requires_grad}


def ends(output: Any, is_jax: bool) -> list[Any]:
    """The outputs that gradients flow back from."""
    if is_jax:
        return list(filter(_is_jax_float, sys.modules["jax"].tree_util.tree_leaves(output)))
    found = [(path, part) for path, part in inputs.walk(output) if tensors.is_torch(part) and part.requires_grad]
    return [part for _, part in sorted(found, key=lambda item: item[0])]  # whatever the order of a dict's keys


def _stored(made: list[Any], upstream: Upstream) -> list[Any]:
    if upstream is None:
        return made
    known = [upstream.setdefault(str(place), tensors.pack(tensor)) for place, tensor in enumerate(made)]  # type: ignore[arg-type]
    return list(map(tensors.refill, made, known))


def _torch(output: Any, parts: list[Any], upstream: Upstream) -> list[Any]:
    torch, own = sys.modules["torch"], ends(output, False)
    if not own:
        return [None] * len(parts)
    made = [
        weights(end, salt, torch.arange).reshape(end.shape).to(end.device, end.dtype) for salt, end in enumerate(own)
    ]
    return list(torch.autograd.grad(own, parts, _stored(made, upstream), allow_unused=True))


def _is_jax_float(value: Any) -> bool:
    numpy = sys.modules["jax"].numpy if tensors.is_jax(value) else None
    return numpy is not None and bool(numpy.issubdtype(value.dtype, numpy.inexact))


def _jax(work: Work, function: Callable[..., Any], parts: list[Any], upstream: Upstream) -> list[Any]:
    jax, numpy = sys.modules["jax"], sys.modules["numpy"]

    def call(*traced: Any) -> list[Any]:
        swaps = dict(zip(map(id, parts), traced, strict=True))
        given = (tuple(work.args), dict(work.kwargs))
        args, kwargs = jax.tree_util.tree_map(lambda leaf: swaps.get(id(leaf), leaf), given)
        result = function(*args, **kwargs)
        return ends(result.output if isinstance(result, Timed) else result, True)

    own, pull_back = jax.vjp(call, *parts)
    made = [
        jax.numpy.asarray(weights(end, salt, numpy.arange).reshape(end.shape), end.dtype)
        for salt, end in enumerate(own)
    ]
    return list(pull_back(_stored(made, upstream))) if own else [None] * len(parts)
