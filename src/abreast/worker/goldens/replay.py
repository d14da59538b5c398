"""Runs a work on a golden's stored inputs."""

import contextlib
import dataclasses
import functools
from typing import Any

from abreast.common.errors import Skip
from abreast.worker import gradients, inputs, seeds, submodules, tensors
from abreast.worker.api import Work
from abreast.worker.goldens import leaves
from abreast.worker.goldens.calls import call, output_of, preserving_inputs, replace_tensors
from abreast.worker.protocol import Leaves, Replay, ReplayResult, Tensor, Tree

_PLACEHOLDER = getattr(functools, "Placeholder", object())  # Python 3.14 and later have it.


def replay(work: Work, request: Replay) -> ReplayResult:
    """Call the work on the request's inputs, or on its own if the request has none."""
    work = _prepare(work, request)
    with preserving_inputs(work) as keeper:
        work, arguments, mismatches = _load_inputs(keeper.work(), request.inputs)
        upstream = {} if mismatches else dict(request.upstream)
        result = ReplayResult(arguments, mismatches, {}, upstream, None)
        if mismatches and not request.is_recording:
            return result
        if request.is_recording or request.trace_submodules:
            result = result._replace(submodules=_submodule_outputs(work))
        if request.trace_submodules:
            return result
        if request.is_recording or request.trace_operators:
            from abreast.worker.goldens.study import study  # It imports numpy, which a plain check does not need.

            return study(work, request, result)
        return call(work, work.fn, upstream, version=request.version).added_to(result)


def _submodule_outputs(work: Work) -> dict[str, Tensor]:
    recorder = submodules.SubmoduleRecorder()
    if submodules.models(work):
        # This call only adds detail to a difference, so it must not fail the case.
        with (
            contextlib.suppress(Exception),
            seeds.RandomState(),
            preserving_inputs(work) as keeper,
            recorder.recording(work),
        ):
            output_of(work.fn, keeper.work())
    return recorder.outputs


def _prepare(work: Work, request: Replay) -> Work:
    work = _unwrap_partials(work)
    if not inputs.named_arguments(work) and not request.inputs:
        raise Skip("The call has no arguments for a golden to hold. Return abreast.Work(fn, args=...).")
    modules = [part for _, part in inputs.argument_parts(work) if tensors.is_module(part)]
    if any(tensors.is_uninitialised(weight) for module in modules for weight in tensors.weights(module).values()):
        with preserving_inputs(work) as keeper:  # A lazy module gets its weights in its first call.
            output_of(work.fn, keeper.work())
    if request.device:
        work = _move_to_device(work, request.device)
    if work.grad is None and gradients.torch_leaves(work):
        work = dataclasses.replace(work, grad=True)  # This also asks for the gradients of a module's parameters.
    return work


def _unwrap_partials(work: Work) -> Work:
    """Turn what a `functools.partial` has bound into arguments of the work, so that the golden stores it."""
    while isinstance(partial := work.fn, functools.partial) and not work.reference:
        remaining = iter(work.args)
        bound = [next(remaining, value) if value is _PLACEHOLDER else value for value in partial.args]
        kwargs = {**partial.keywords, **work.kwargs}
        work = dataclasses.replace(work, fn=partial.func, args=(*bound, *remaining), kwargs=kwargs)
    return work


def _move_to_device(work: Work, device: str) -> Work:
    for _, part in inputs.argument_parts(work):
        if tensors.is_module(part):
            part.to(device)
    originals = [part for _, part in inputs.argument_parts(work) if tensors.is_torch(part)]
    moved = [tensor.detach().to(device).requires_grad_(tensor.requires_grad) for tensor in originals]
    return replace_tensors(work, originals, moved)


def _load_inputs(work: Work, stored: Leaves) -> tuple[Work, Leaves, list[str]]:
    """Put the stored values into the work's tensors.

    Return the work, its arguments as leaves, and the ways in which these are not the stored ones.
    """
    argument_trees = _argument_trees(work)
    arguments = leaves.flatten(argument_trees, are_results=False)
    if not stored or arguments == stored:
        return work, arguments, []
    if mismatches := leaves.mismatches(stored, arguments):
        return work, arguments, mismatches

    # Weights that are equal although they were drawn at random show that the set-up is seeded.
    modules = [part for _, part in inputs.argument_parts(work) if tensors.is_module(part)]
    with inputs.keeping_computed_buffers(modules, is_seeded=_has_random_weights):
        refilled = {
            name: inputs.adopt(value, leaves.with_stored_tensors(argument_trees[name], name, stored), False)
            for name, value in inputs.named_arguments(work).items()
        }
        work = inputs.replace_arguments(work, refilled)
        arguments = leaves.flatten(_argument_trees(work), are_results=False)
    mismatches = [
        f"the stored values of {path} cannot be put into it, so it must be the same in every run"
        for path, leaf in arguments.items()
        if isinstance(leaf, Tensor) and leaf != stored[path]
    ]
    if modules:
        arguments = leaves.flatten(_argument_trees(work), are_results=False)
    return work, arguments, mismatches


def _has_random_weights(module: Any) -> bool:
    weights = [weight.detach().flatten() for weight in module.parameters() if not tensors.is_uninitialised(weight)]
    return any(bool((weight != weight[:1]).any()) for weight in weights)


def _argument_trees(work: Work) -> dict[str, Tree]:
    return {
        name: leaves.ArgumentCopier(modules=True).copy(value) for name, value in inputs.named_arguments(work).items()
    }
