"""One call of a work on stored inputs. The caller's tensors and modules are left as they were."""

import contextlib
import copy
import dataclasses
import inspect
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from abreast.common.errors import Skip
from abreast.worker import gradients, inputs, restoring, tensors, trees, waiting
from abreast.worker.api import Timed, Work
from abreast.worker.capture import OutputCapture
from abreast.worker.goldens import leaves
from abreast.worker.protocol import Leaves, Replay, ReplayResult, Tensor


class Outcome(NamedTuple):
    results: Leaves
    output: Any
    trouble: str | None  # with its gradients


def replay(work: Work, request: Replay) -> ReplayResult:
    while isinstance(own := work.fn, partial) and not work.reference:
        work = dataclasses.replace(
            work, fn=own.func, args=(*own.args, *work.args), kwargs=own.keywords | {**work.kwargs}
        )
    if not inputs.named(work) and not request.inputs:
        raise Skip("It has no arguments for a golden to hold. Return abreast.Work(fn, args=...).")
    if request.device:
        work = _moved(work, request.device)
    if work.grad is None and gradients.torch_leaves(work):
        work = dataclasses.replace(work, grad=True)  # those of a module's parameters too
    with kept(work) as keeper:
        work = keeper.work()
        tree = _tree(work)
        given = leaves.flatten(tree, False)
        mismatches = leaves.mismatches(request.inputs, given) if request.inputs else []
        if request.inputs and not mismatches and given != request.inputs:
            work = _adopted(work, tree, request.inputs)
            given = leaves.flatten(_tree(work), False)
            mismatches = [
                f"the stored values of {path} cannot be put into it, so it must be the same in every run"
                for path, leaf in given.items()
                if isinstance(leaf, Tensor) and leaf != request.inputs[path]
            ]
        upstream = {} if mismatches else dict(request.upstream)
        if mismatches and not request.studies:
            return ReplayResult(given, mismatches, {}, upstream, None)
        if request.studies or request.traces:
            from abreast.worker.goldens import study

            return study.study(work, request, ReplayResult(given, mismatches, {}, upstream, None))
        results, _, trouble = call(work, work.fn, upstream)
        return ReplayResult(given, [], results, upstream, trouble)


@contextlib.contextmanager
def kept(work: Work) -> Iterator[restoring.Keeper]:
    keeper, restore_gradients = restoring.Keeper(work, inputs.named(work), modules=True), gradients.keep(work)
    try:
        yield keeper
    finally:
        keeper.restore()
        restore_gradients()


def call(work: Work, function: Callable[..., Any], upstream: dict[str, Tensor], through: Any = None) -> Outcome:
    """Upstream gradients that are not given are made, and added. `through` is a context round the function alone."""
    with kept(work) as keeper:
        own = keeper.work()
        watch = OutputCapture(own, function, upstream)
        try:
            with through or contextlib.nullcontext():
                output = function(*own.args, **own.kwargs)
                output = waiting.finish(output) if inspect.isawaitable(output) else output
        except BaseException:
            watch.tap.close()
            raise
        output = output.output if isinstance(output, Timed) else output
        snapshot = watch.snapshot(output, watch.overwritten(), keeper.work)
        return Outcome(leaves.flatten(snapshot.parts, True), output, watch.notes[0].text if watch.notes else None)


def _tree(work: Work) -> dict[str, Any]:
    return {name: leaves.Describer(modules=True).copy(value) for name, value in inputs.named(work).items()}


def _adopted(work: Work, tree: dict[str, Any], stored: Leaves) -> Work:
    own = inputs.named(work)
    changes = {name: inputs.adopt(own[name], leaves.with_tensors(tree[name], name, stored), False) for name in own}
    return inputs.replaced(work, changes)


def _moved(work: Work, device: str) -> Work:
    for _, part in inputs.parts(work):
        if tensors.is_module(part):
            part.to(device)
    found = [part for _, part in inputs.parts(work) if tensors.is_torch(part)]
    return substituted(work, found, [part.detach().to(device).requires_grad_(part.requires_grad) for part in found])


def substituted(work: Work, old: Sequence[Any], new: Sequence[Any]) -> Work:
    """The work with other tensors among its arguments, whose containers are copied."""
    parts = [part for _, part in inputs.walk((work.args, work.kwargs), private=True)]
    memo = {
        id(part): part for part in parts if not isinstance(part, (list, tuple, dict, deque)) and not trees.fields(part)
    }
    args, kwargs = copy.deepcopy((list(work.args), dict(work.kwargs)), memo | dict(zip(map(id, old), new, strict=True)))
    return dataclasses.replace(work, args=args, kwargs=kwargs)
