"""Calls a work once, and leaves the caller's tensors and modules as they were."""

import contextlib
import copy
import dataclasses
import inspect
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from abreast.worker import gradients, inputs, restoring, trees, waiting
from abreast.worker.api import Timed, Work
from abreast.worker.capture import OutputCapture
from abreast.worker.goldens import leaves
from abreast.worker.protocol import Leaves, Tensor


class CallResult(NamedTuple):
    results: Leaves
    gradient_error: str | None  # why the gradients could not be computed


@contextlib.contextmanager
def preserving_inputs(work: Work) -> Iterator[restoring.SavedArguments]:
    """Restore the work's arguments, module weights and `.grad` attributes when the block ends."""
    keeper = restoring.SavedArguments(work, inputs.named_arguments(work), modules=True)
    restore_gradients = gradients.save_gradients(work)
    try:
        yield keeper
    finally:
        keeper.restore()
        restore_gradients()


def call(
    work: Work,
    function: Callable[..., Any],
    upstream: dict[str, Tensor],
    context: contextlib.AbstractContextManager[Any] | None = None,
) -> CallResult:
    """Call the work's function or its reference, and return the outputs and gradients.

    Upstream gradients that `upstream` lacks are made and added to it. `context` surrounds the function alone, and
    not the backward pass.
    """
    with preserving_inputs(work) as keeper:
        current = keeper.work()
        capture = OutputCapture(current, function, upstream)
        try:
            with context or contextlib.nullcontext():
                output = function(*current.args, **current.kwargs)
                if inspect.isawaitable(output):
                    output = waiting.run_awaitable(output)
        except BaseException:
            capture.tap.close()
            raise
        if isinstance(output, Timed):
            output = output.output
        snapshot = capture.snapshot(output, capture.overwritten(), keeper.work)
        gradient_error = capture.notes[0].text if capture.notes else None
        return CallResult(leaves.flatten(snapshot.parts, are_results=True), gradient_error)


def replace_tensors(work: Work, old: Sequence[Any], new: Sequence[Any]) -> Work:
    """Return the work with other tensors among its arguments. Containers are copied, and all else is shared."""
    # `deepcopy` takes whatever is in its memo as already copied.
    memo = {
        id(part): part
        for _, part in inputs.walk((work.args, work.kwargs), private=True)
        if not isinstance(part, (list, tuple, dict, deque)) and not trees.record_fields(part)
    }
    memo.update(zip(map(id, old), new, strict=True))
    args, kwargs = copy.deepcopy((list(work.args), dict(work.kwargs)), memo)
    return dataclasses.replace(work, args=args, kwargs=kwargs)
