"""What a golden must be sure of before it is recorded, and the torch operators that it runs."""

import contextlib
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from abreast.common.errors import require
from abreast.worker import gradients, inputs, seeds, tensors
from abreast.worker.api import Work
from abreast.worker.goldens import gradcheck
from abreast.worker.goldens.replay import Outcome, call, substituted
from abreast.worker.protocol import Leaves, Replay, ReplayResult, Tensor

_REPEATS = 3
_FORWARD, _BACKWARD = "abreast forward", "autograd::engine::evaluate_function"
_INEXACT = ("float", "bfloat", "complex")


def study(work: Work, request: Replay, found: ReplayResult) -> ReplayResult:
    upstream = found.upstream
    with seeds.RandomState(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of our own experiments
        seeds.seed(0)
        first, operators = _traced(work, upstream)
        found = found._replace(results=first.results, trouble=first.trouble, operators=operators)
        if not request.studies or first.trouble:
            return found
        repeats = [_repeated(work, seed, upstream) for seed in range(1, _REPEATS + 1)]
        seeds.seed(0)
        reference = call(work, work.reference, dict(upstream)).results if work.reference else None
        wide = wide_reference = contradiction = None
        with contextlib.suppress(Exception), _widened(work) as wider:  # not all work runs in float64
            outcome = call(wider, work.fn, dict(upstream))
            if not outcome.trouble:
                wide = outcome.results
                contradiction = (
                    gradcheck.contradiction(wider, wide, upstream, True) if request.checks_gradients else None
                )
                wide_reference = call(wider, work.reference, dict(upstream)).results if work.reference else None
        if wide is None and request.checks_gradients:
            with contextlib.suppress(Exception):
                contradiction = gradcheck.contradiction(work, first.results, upstream, False)
    found = found._replace(reference=reference, wide_reference=wide_reference)
    return found._replace(repeats=repeats, wide=wide, contradiction=contradiction)


def _repeated(work: Work, seed: int, upstream: dict[str, Tensor]) -> Leaves:
    """Under another seed and, once, with the memory that torch leaves uninitialised filled in."""
    seeds.seed(seed)
    torch = sys.modules.get("torch")
    if not torch or seed > 1 or torch.are_deterministic_algorithms_enabled():
        return call(work, work.fn, dict(upstream)).results
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        return call(work, work.fn, dict(upstream)).results
    finally:
        torch.use_deterministic_algorithms(False)


def _is_inexact(tensor: Any) -> bool:
    return str(tensor.dtype).removeprefix("torch.").startswith(_INEXACT)


def _wide(tensor: Any) -> Any:
    name = "complex128" if "complex" in str(tensor.dtype) else "float64"
    if tensors.is_torch(tensor):
        return tensor.detach().to(getattr(sys.modules["torch"], name), copy=True).requires_grad_(tensor.requires_grad)
    return tensor.astype(name)


@contextlib.contextmanager
def _widened(work: Work) -> Iterator[Work]:
    """A module's weights are widened in place, since the function may know the module by another way."""
    parts = [part for _, part in inputs.parts(work)]
    with contextlib.ExitStack() as undo:
        if any(map(tensors.is_jax, parts)):
            jax = sys.modules["jax"]
            undo.enter_context(jax.enable_x64() if hasattr(jax, "enable_x64") else jax.experimental.enable_x64())
        undo.callback(gradients.keep(work))
        weights = {id(own): own for part in filter(tensors.is_module, parts) for own in tensors.weights(part).values()}
        for weight in filter(_is_inexact, weights.values()):
            undo.callback(_put_back, weight, weight.data)
            weight.grad, weight.data = None, _wide(weight).data
        narrow = [part for part in parts if tensors.is_tensor(part) and _is_inexact(part) and id(part) not in weights]
        yield substituted(work, narrow, list(map(_wide, narrow)))


def _put_back(weight: Any, data: Any) -> None:
    weight.grad, weight.data = None, data


def _traced(work: Work, upstream: dict[str, Tensor]) -> tuple[Outcome, dict[str, list[str]]]:
    """The profiler sees operators at every level and of any namespace, where a dispatch mode misses composite ones."""
    if not (torch := sys.modules.get("torch")) or torch.autograd._profiler_enabled():
        return call(work, work.fn, upstream), {}
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # else it prints each start and stop
    with torch.autograd.profiler.profile() as profile:
        outcome = call(work, work.fn, upstream, torch.autograd.profiler.record_function(_FORWARD))
    found: dict[str, set[str]] = {"forward": set(), "backward": set()}
    is_operator = _operator_test(torch)
    for event in profile.function_events:
        parent = event.cpu_parent
        while parent and not parent.name.startswith((_FORWARD, _BACKWARD)):
            parent = parent.cpu_parent
        if parent and is_operator(event.name):
            found["forward" if parent.name == _FORWARD else "backward"].add(event.name)
    return outcome, {way: sorted(names) for way, names in found.items() if names}


def _operator_test(torch: Any) -> Callable[[str], bool]:
    def is_operator(name: str) -> bool:
        space, _, rest = name.partition("::")
        return rest.isidentifier() and space.isidentifier() and hasattr(getattr(torch.ops, space), rest)

    return is_operator


def all_operators(_: object) -> list[str]:
    """Those that torch and the imported benchmark files have registered."""
    require("torch")
    import torch

    return sorted({name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names()})
