"""The extra calls that show how far a result can be trusted, and the torch operators that a work runs."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from abreast.common.errors import require
from abreast.worker import gradients, inputs, seeds, tensors
from abreast.worker.api import Work
from abreast.worker.goldens import constants, gradcheck
from abreast.worker.goldens.calls import CallResult, call, replace_tensors
from abreast.worker.protocol import Leaves, Replay, ReplayResult, Tensor

# In torch's profile, each operator is nested in an event whose name starts with one of these.
_FORWARD_EVENT = "abreast forward"
_BACKWARD_EVENT = "autograd::engine::evaluate_function"


def study(work: Work, request: Replay, result: ReplayResult) -> ReplayResult:
    """Fill in the work's results and operators. For a recording, add repeats, the reference and a float64 run."""
    upstream = result.upstream
    with seeds.RandomState(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # These calls are abreast's experiments, so their warnings would confuse.
        seeds.seed(0)
        first, operators = _call_with_profiler(work, upstream, request.version)
        result = first.added_to(result)._replace(operators=operators)
        if not request.is_recording or first.gradient_error:
            return result

        repeats = [_repeat(work, seed, upstream) for seed in range(1, constants.REPEAT_CALLS + 1)]
        seeds.seed(0)
        result = result._replace(repeats=repeats, reference=_call_reference(work, upstream))
        result = _add_float64_results(work, result, request.check_gradients)
        if result.float64_results is None and request.check_gradients:
            with contextlib.suppress(Exception):  # The work may reject inputs that were moved by a small step.
                contradiction = gradcheck.find_contradiction(work, first.results, upstream, gradcheck.NATIVE)
                result = result._replace(gradcheck_error=contradiction)
        return result


def _call_reference(work: Work, upstream: dict[str, Tensor]) -> Leaves | None:
    return call(work, work.reference, dict(upstream), follows_state=False).results if work.reference else None


def _repeat(work: Work, seed: int, upstream: dict[str, Tensor]) -> Leaves:
    """Return the results under another seed.

    The first repeat uses torch's deterministic mode, which fills uninitialised memory and so exposes reads of it.
    """
    seeds.seed(seed)
    torch = sys.modules.get("torch")
    if not torch or seed > 1 or torch.are_deterministic_algorithms_enabled():
        return call(work, work.fn, dict(upstream)).results
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        return call(work, work.fn, dict(upstream)).results
    finally:
        torch.use_deterministic_algorithms(False)


def _add_float64_results(work: Work, result: ReplayResult, checks_gradients: bool) -> ReplayResult:
    """Run the work, its gradient check and its reference in float64. Not all work can, so keep what succeeds."""
    upstream = result.upstream
    with contextlib.suppress(Exception), _in_float64(work) as float64_work:
        results, gradient_error, *_ = call(float64_work, work.fn, dict(upstream))
        if gradient_error:
            return result
        result = result._replace(float64_results=results)
        if checks_gradients:
            contradiction = gradcheck.find_contradiction(float64_work, results, upstream, gradcheck.FLOAT64)
            result = result._replace(gradcheck_error=contradiction)
        result = result._replace(float64_reference=_call_reference(float64_work, upstream))
    return result


@contextlib.contextmanager
def _in_float64(work: Work) -> Iterator[Work]:
    """Yield the work with float64 arguments.

    A module's weights are converted in place, because the function may also reach the module through a closure.
    """
    parts = [part for _, part in inputs.argument_parts(work)]
    with contextlib.ExitStack() as undo:
        if any(map(tensors.is_jax, parts)):
            jax = sys.modules["jax"]
            undo.enter_context(jax.enable_x64() if hasattr(jax, "enable_x64") else jax.experimental.enable_x64())
        undo.callback(gradients.save_gradients(work))
        modules = filter(tensors.is_module, parts)
        weights = {id(weight): weight for module in modules for weight in tensors.weights(module).values()}
        for weight in filter(_is_floating, weights.values()):
            undo.callback(_set_data, weight, weight.data)
            _set_data(weight, _to_float64(weight).data)
        floats = [part for part in parts if tensors.is_tensor(part) and _is_floating(part) and id(part) not in weights]
        yield replace_tensors(work, floats, list(map(_to_float64, floats)))


def _is_floating(tensor: Any) -> bool:
    return str(tensor.dtype).removeprefix("torch.").startswith(("float", "bfloat", "complex"))


def _to_float64(tensor: Any) -> Any:
    dtype = "complex128" if "complex" in str(tensor.dtype) else "float64"
    if tensors.is_torch(tensor):
        return tensor.detach().to(getattr(sys.modules["torch"], dtype), copy=True).requires_grad_(tensor.requires_grad)
    return tensor.astype(dtype)


def _set_data(weight: Any, data: Any) -> None:
    weight.grad = None  # A gradient must have its weight's dtype.
    weight.data = data


def _call_with_profiler(
    work: Work, upstream: dict[str, Tensor], version: int
) -> tuple[CallResult, dict[str, list[str]]]:
    """Return a call's result, and the torch operators that it ran under the keys `forward` and `backward`.

    The profiler sees operators at every level and in any namespace. A dispatch mode would miss composite ones.
    """
    torch = sys.modules.get("torch")
    if not torch or torch.autograd._profiler_enabled():
        return call(work, work.fn, upstream, version=version), {}
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Otherwise the profiler prints each start and stop.
    with _custom_operators_visible(), torch.autograd.profiler.profile() as profile:
        result = call(work, work.fn, upstream, torch.autograd.profiler.record_function(_FORWARD_EVENT), version=version)
    operators: dict[str, set[str]] = {"forward": set(), "backward": set()}
    for event in profile.function_events:
        parent = event.cpu_parent
        while parent and not parent.name.startswith((_FORWARD_EVENT, _BACKWARD_EVENT)):
            parent = parent.cpu_parent
        if parent and _is_operator(torch, event.name):
            operators["forward" if parent.name == _FORWARD_EVENT else "backward"].add(event.name)
    return result, {direction: sorted(names) for direction, names in operators.items() if names}


@contextlib.contextmanager
def _custom_operators_visible() -> Iterator[None]:
    """Send `torch.library.custom_op` operators through torch's C++ dispatcher for the block.

    torch 2.16 calls them through a faster dispatcher, which the profiler does not see.
    """
    definitions = getattr(sys.modules.get("torch._library.custom_ops"), "OPDEFS", {})
    with contextlib.ExitStack() as undo:
        for definition in list(definitions.values()):
            operator = definition._opoverload
            if getattr(operator, "_pyobj_dispatcher", None) is not None:
                operator._enable_pyobj_dispatch(False)
                undo.callback(operator._enable_pyobj_dispatch, True)
        yield


def _is_operator(torch: Any, event_name: str) -> bool:
    namespace, _, name = event_name.partition("::")
    return name.isidentifier() and namespace.isidentifier() and hasattr(getattr(torch.ops, namespace), name)


def all_operators(_: object) -> list[str]:
    """Return the names of the operators that torch and the imported benchmark files have registered."""
    require("torch")
    import torch

    return sorted({name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names()})
