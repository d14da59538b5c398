"""Gathers the evidence that a case's outputs are judged by, around its first call."""

from collections.abc import Callable
from typing import Any

from abreast.common.notes import Note
from abreast.worker import gradients, inputs, tensors, trees
from abreast.worker.api import Work
from abreast.worker.protocol import Snapshot


class OutputCapture:
    """Watches one call of a work's function, or of its reference."""

    def __init__(self, work: Work, function: Callable[..., Any], upstream: gradients.Upstream = None) -> None:
        self._work, self._function, self._upstream = work, function, upstream
        self._before = checksums(work)
        self._buffers = {name: trees.checksum(buffer) for name, buffer in _buffers(work).items()}
        self.tap = gradients.Tap(work)
        self.notes: list[Note] = []

    def overwritten(self) -> list[str]:
        return [name for name, now in checksums(self._work).items() if now != self._before[name]]

    def is_restored(self, work: Work) -> bool:
        return checksums(work) == self._before

    def snapshot(
        self, output: Any, overwritten: list[str], intact: Callable[[], Work], abridge: bool = False
    ) -> Snapshot:
        """`intact` gives the work with its JAX arguments as they were."""
        tapped = self.tap.close()
        parts = results(self._work, output, overwritten)
        if tapped and self._function is self._work.fn:  # a reference need not have an optimizer
            parts[gradients.STEP] = self.tap.step()
        now = _buffers(self._work)
        parts |= {
            name: now[name] for name, was in self._buffers.items() if name in now and trees.checksum(now[name]) != was
        }
        try:
            parts |= tapped or gradients.gradients(intact(), self._function, output, self._upstream)
        except gradients.NoGradients as absent:
            self.notes.append(Note("no-gradients", absent.reason))
            parts |= dict.fromkeys(absent.names)
        return trees.snapshot(parts, abridge)


def checksums(work: Work, modules: bool = False) -> dict[str, int]:
    return {name: trees.checksum(value, modules) for name, value in inputs.named(work).items()}


def results(work: Work, output: Any, overwritten: list[str]) -> dict[str, Any]:
    arguments = inputs.named(work)
    written = {name: arguments[name] for name in overwritten}
    if output is None and written:  # in-place work: what it wrote is its result
        return {"output": written if len(written) > 1 else next(iter(written.values()))}
    return {"output": output, **written}


def _buffers(work: Work) -> dict[str, Any]:
    """Of torch modules: running statistics and caches."""
    modules = [(path, part) for path, part in inputs.parts(work) if tensors.is_module(part)]
    return {f"{path}.{name}": buffer for path, module in modules for name, buffer in module.named_buffers()}
