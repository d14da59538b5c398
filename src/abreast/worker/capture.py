"""Captures all that a call produces: its output, the arguments and buffers that it overwrites, and its gradients."""

from collections.abc import Callable
from typing import Any

from abreast.common.notes import Note
from abreast.worker import gradients, inputs, tensors, trees
from abreast.worker.api import Work
from abreast.worker.protocol import Snapshot


class OutputCapture:
    """Captures one call of a work's function, or of its reference. Create it before the call."""

    def __init__(self, work: Work, function: Callable[..., Any], upstream: gradients.Upstream = None) -> None:
        self._work = work
        self._function = function
        self._upstream = upstream
        self._argument_checksums = checksums(work)
        self._buffer_checksums = {name: trees.checksum(buffer) for name, buffer in _module_buffers(work).items()}
        self.tap = gradients.GradientRecorder(work)
        self.notes: list[Note] = []

    def overwritten(self) -> list[str]:
        """Return the names of the arguments that the call changed."""
        return [name for name, checksum in checksums(self._work).items() if checksum != self._argument_checksums[name]]

    def is_restored(self, work: Work) -> bool:
        """Return whether the work's arguments are as they were before the call."""
        return checksums(work) == self._argument_checksums

    def snapshot(
        self, output: Any, overwritten: list[str], original_work: Callable[[], Work], abridge: bool = False
    ) -> Snapshot:
        """Return what the call produced. `original_work` returns the work with any donated JAX arrays replaced."""
        caught_gradients = self.tap.close()
        parts = output_and_overwritten(self._work, output, overwritten)
        if caught_gradients and self._function is self._work.fn:  # A reference need not have an optimizer.
            parts[gradients.WEIGHT_STEP] = self.tap.weight_step()
        parts |= self._changed_buffers()
        try:
            parts |= caught_gradients or gradients.compute_gradients(
                original_work(), self._function, output, self._upstream
            )
        except gradients.NoGradients as error:
            self.notes.append(Note("no-gradients", error.reason))
            parts |= dict.fromkeys(error.names)
        return trees.snapshot(parts, abridge)

    def _changed_buffers(self) -> dict[str, Any]:
        buffers = _module_buffers(self._work)
        return {
            name: buffers[name]
            for name, checksum in self._buffer_checksums.items()
            if name in buffers and trees.checksum(buffers[name]) != checksum
        }


def checksums(work: Work, modules: bool = False) -> dict[str, int]:
    """Return a checksum for each argument. With `modules`, the weights of torch modules count too."""
    return {name: trees.checksum(value, modules) for name, value in inputs.named_arguments(work).items()}


def output_and_overwritten(work: Work, output: Any, overwritten: list[str]) -> dict[str, Any]:
    """Return the output and the overwritten arguments by name. If there is no output, those arguments stand for it."""
    arguments = inputs.named_arguments(work)
    written = {name: arguments[name] for name in overwritten}
    if output is not None or not written:
        return {"output": output, **written}
    if len(written) == 1:
        return {"output": written[overwritten[0]]}
    return {"output": written}


def _module_buffers(work: Work) -> dict[str, Any]:
    """Return the buffers of the torch modules among the arguments, such as running statistics and caches."""
    modules = [(path, part) for path, part in inputs.argument_parts(work) if tensors.is_module(part)]
    return {f"{path}.{name}": buffer for path, module in modules for name, buffer in module.named_buffers()}
