"""Captures all that one call produces: its output, the state that it changes, and its gradients."""

from collections.abc import Callable, Iterable
from typing import Any

from abreast.common.notes import Note
from abreast.worker import gradients, inputs, state, tensors, trees
from abreast.worker.api import Work
from abreast.worker.protocol import Snapshot, StateFact, state_part
from abreast.worker.training import TrainingWatch


class OutputCapture:
    """Captures one call of a work's function, or of its reference. Create it before the call, and close it after."""

    def __init__(self, work: Work, function: Callable[..., Any], upstream: gradients.Upstream = None) -> None:
        self._work = work
        self._function = function
        self._upstream = upstream
        self.watch = state.StateWatch(work)
        self.training = TrainingWatch(work, self.watch.before)
        self.tap = gradients.GradientRecorder(work)
        self.notes: list[Note] = []
        self.is_training = False
        self.updates_in_place = False
        self.changes: dict[str, StateFact] = {}
        self._caught_gradients: dict[str, Any] = {}
        self._facts: dict[str, StateFact] = {}
        self._changed_values: dict[str, Any] = {}

    def close(self) -> None:
        """Remove the hooks from the work's tensors, which may be the caller's own."""
        self._caught_gradients = self.tap.close()
        self.training.close()

    def look(self) -> None:
        """Find out what the call has changed."""
        self._facts, self._changed_values = self.watch.look()
        self.changes = {path: self._facts[path] for path in self._changed_values}
        self.is_training = self.training.is_training(self.changes)
        self.updates_in_place = self._updates_several_tensors()

    @property
    def overwritten(self) -> list[str]:
        """The names of the arguments whose data the call changed. The state of an object is not data."""
        return _arguments_among(self._work, self.changes)

    def _updates_several_tensors(self) -> bool:
        """Return whether the call updates several tensors in its arguments, as an optimizer's kernel does.

        Work that writes its results into one tensor, or into tensors of zeros, needs them restored for each call.
        """
        paths = [path for path, fact in self.changes.items() if fact.scope == "data" and path in self.watch.before]
        before = [checksum for path in paths for checksum in self.watch.before[path].tensor_checksums]
        after = [checksum for path in paths for checksum in self.watch.latest[path].tensor_checksums]
        changed = [old for old, new in zip(before, after, strict=False) if old != new]
        return len(changed) > 1 and any(changed)

    def is_restored(self, work: Work) -> bool:
        """Return whether the data in the work's arguments is as it was before the call."""
        facts, changed = self.watch.look(work)
        return not _arguments_among(work, {path: facts[path] for path in changed})

    def results(self, output: Any, original_work: Callable[[], Work]) -> dict[str, Any]:
        """Return the output, the overwritten arguments and the gradients, by name.

        `original_work` returns the work with any donated JAX arrays replaced.
        """
        parts = output_and_overwritten(self._work, output, self.overwritten)
        if self._caught_gradients and self._function is self._work.fn:  # A reference need not have an optimizer.
            parts[gradients.WEIGHT_STEP] = self.tap.weight_step()
        try:
            parts |= self._caught_gradients or gradients.compute_gradients(
                original_work(), self._function, output, self._upstream
            )
        except gradients.NoGradients as error:
            self.notes.append(Note("no-gradients", error.reason))
            parts |= dict.fromkeys(error.names)
        return parts

    def changed_buffers(self) -> dict[str, Any]:
        """Return the changed buffers of the modules among the arguments, such as running statistics."""
        changed_ids = set(map(id, self._changed_values.values()))
        modules = [(path, part) for path, part in inputs.argument_parts(self._work) if tensors.is_module(part)]
        buffers = {f"{path}.{name}": buffer for path, module in modules for name, buffer in module.named_buffers()}
        return {path: buffer for path, buffer in buffers.items() if id(buffer) in changed_ids}

    def state(self) -> tuple[dict[str, StateFact], dict[str, Any]]:
        """Return the facts about the state after the call, and the changed values that `results` does not hold."""
        facts = self._facts
        if self.is_training:  # What depends on real gradients is compared after steps with made-up ones instead.
            kept = self.changed_buffers()
            left_out = self.training.holders | {
                path for path, fact in self.changes.items() if path not in kept and fact.scope != "data"
            }
            facts = {path: fact for path, fact in facts.items() if path not in left_out}
        changed = [path for path in self.changes if path in facts and facts[path].scope != "data"]
        return facts, {path: self._changed_values[path] for path in changed}

    def snapshot(self, output: Any, original_work: Callable[[], Work], abridge: bool, may_consume: bool) -> Snapshot:
        """Return all that the call produced. With `may_consume`, a returned iterator is used up to get its items."""
        result = trees.snapshot(self.results(output, original_work), abridge, consume=["output"] if may_consume else ())
        return with_state(result, 1, *self.state(), lambda parts: trees.snapshot(parts, abridge))


def _arguments_among(work: Work, changes: dict[str, StateFact]) -> list[str]:
    paths = [path for path, fact in changes.items() if fact.scope == "data"]
    return [name for name in inputs.named_arguments(work) if any(path.startswith(name) for path in paths)]


def merged(first: Snapshot, second: Snapshot) -> Snapshot:
    """Return the first snapshot with the parts of the second added."""
    return first._replace(
        parts=first.parts | second.parts,
        opaque=tuple(sorted({*first.opaque, *second.opaque})),
        has_checksums_only=first.has_checksums_only or second.has_checksums_only,
    )


def with_state(
    snapshot: Snapshot,
    call: int,
    facts: dict[str, StateFact],
    values: dict[str, Any],
    copy: Callable[[dict[str, Any]], Snapshot],
) -> Snapshot:
    """Return the snapshot with the state after a call added. `copy` turns named values into a snapshot."""
    parts = {state_part(path, call): value for path, value in values.items()}
    return merged(snapshot, copy(parts))._replace(state={**snapshot.state, call: snapshot.state.get(call, {}) | facts})


def input_checksums(work: Work) -> dict[str, int]:
    """Return a checksum for each argument, in which the weights of torch modules count too."""
    return {name: trees.checksum(value, modules=True) for name, value in inputs.named_arguments(work).items()}


def output_and_overwritten(work: Work, output: Any, overwritten: Iterable[str]) -> dict[str, Any]:
    """Return the output and the overwritten arguments by name. If there is no output, those arguments stand for it."""
    arguments = inputs.named_arguments(work)
    written = {name: arguments[name] for name in overwritten}
    if output is not None or not written:
        return {"output": output, **written}
    if len(written) == 1:
        return {"output": next(iter(written.values()))}
    return {"output": written}
