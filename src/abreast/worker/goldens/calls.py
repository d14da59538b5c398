"""Calls a work once, and leaves the caller's tensors and modules as they were."""

import contextlib
import copy
import dataclasses
import inspect
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from abreast.worker import capture, gradients, inputs, restoring, trees, waiting
from abreast.worker.api import Timed, Work
from abreast.worker.goldens import leaves
from abreast.worker.later_calls import SAME_OUTPUT, LaterCalls, Plan
from abreast.worker.protocol import Leaves, ReplayResult, Snapshot, StateFacts, Tensor


class CallResult(NamedTuple):
    results: Leaves
    gradient_error: str | None  # why the gradients could not be computed
    state: StateFacts
    gaps: tuple[str, ...]
    omits_state: bool  # the call changes state that the results do not hold

    def added_to(self, result: ReplayResult) -> ReplayResult:
        return result._replace(**self._asdict())


@contextlib.contextmanager
def preserving_inputs(work: Work) -> Iterator[restoring.SavedArguments]:
    """Restore the work's arguments, all other state that it can reach, and `.grad` attributes when the block ends."""
    keeper = restoring.SavedArguments(work, restoring.named_inputs(work), all_state=True)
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
    *,
    version: int = 2,
    follows_state: bool = True,
) -> CallResult:
    """Call the work's function or its reference, and return the outputs, the gradients and the state.

    Upstream gradients that `upstream` lacks are made and added to it. `context` surrounds the first call alone, and
    not the backward pass. Without `follows_state`, or in format version 1, the only state is that of modules' buffers.
    """

    def copy(parts: dict[str, Any]) -> Snapshot:
        return trees.snapshot(parts, consume=["output"] if version > 1 else (), copier=leaves.result_copier(version))

    with preserving_inputs(work) as keeper:
        current = keeper.work()
        first = capture.OutputCapture(current, function, upstream)
        used_inputs = restoring.UsedInputs(current)
        start = time.perf_counter()
        with contextlib.closing(first), context or contextlib.nullcontext():
            output = output_of(function, current)
        seconds = time.perf_counter() - start
        first.look()
        parts = first.results(output, keeper.work)
        buffers = first.changed_buffers()
        omits_state = False
        if follows_state and version > 1:
            snapshot = capture.with_state(copy(parts), 1, *first.state(), copy)
            caller = partial(_next_call, current, keeper, first.overwritten, used_inputs.names())
            snapshot = LaterCalls(first, snapshot, caller, Plan(copy, seconds, is_for_golden=True)).run()
        else:
            snapshot = copy(parts | buffers)
            omits_state = first.is_training or first.updates_in_place or bool(first.state()[1].keys() - buffers.keys())
        repeats = {name: part for name, part in snapshot.parts.items() if part is SAME_OUTPUT}
        others = {name: part for name, part in snapshot.parts.items() if name not in repeats}
        results = leaves.flatten(others, are_results=True, version=version) | repeats
        gradient_error = first.notes[0].text if first.notes else None
        return CallResult(results, gradient_error, snapshot.state, snapshot.gaps, omits_state)


def output_of(function: Callable[..., Any], work: Work) -> Any:
    output = function(*work.args, **work.kwargs)
    if inspect.isawaitable(output):
        output = waiting.run_awaitable(output)
    return output.output if isinstance(output, Timed) else output


@contextlib.contextmanager
def _next_call(
    work: Work,
    keeper: restoring.SavedArguments,
    overwritten: list[str],
    used_up: list[str],
    *,
    restores: bool,
    around: contextlib.AbstractContextManager[Any] | None = None,
) -> Iterator[Any]:
    """Make one more call, and yield its output. See `later_calls.Caller`."""
    if restores:
        work = keeper.restore(only=overwritten + used_up)
    with around or contextlib.nullcontext():
        output = output_of(work.fn, work)
    yield capture.output_and_overwritten(work, output, overwritten)["output"]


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
