"""Captures the output of each torch submodule, which shows where two versions of a model begin to differ."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

from abreast.worker import inputs, state, tensors
from abreast.worker.api import Work
from abreast.worker.protocol import Tensor

_MAX_VALUES = 4096
"""A larger output is sampled, so that a model's activations need not all be kept."""


def models(work: Work) -> dict[str, Any]:
    """Return the torch modules that the work is given or closes over, by path."""
    parts = [part for name, value in state.roots(work).items() for part in inputs.walk(value, name)]
    return {path: part for path, part in parts if tensors.is_module(part)}


class SubmoduleRecorder:
    def __init__(self) -> None:
        self.outputs: dict[str, Tensor] = {}
        """The first tensor that each submodule returns, in the order in which they finish."""

    @contextlib.contextmanager
    def recording(self, work: Work) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for path, model in models(work).items():
                for name, module in model.named_modules():
                    if "_orig_mod" in module._modules:  # Hooks would make torch compile the model again.
                        break
                    if name and not tensors.is_instance(module, "torch.jit", "ScriptModule"):
                        hook = partial(_record, self.outputs, f"{path}.{name} ({type(module).__name__})")
                        undo.enter_context(module.register_forward_hook(hook))
            yield


def _record(outputs: dict[str, Tensor], name: str, _module: Any, _arguments: Any, output: Any) -> None:
    tensor = next((part for _, part in inputs.walk(output) if tensors.is_torch(part)), None)
    if name in outputs or tensor is None:
        return
    with contextlib.suppress(RuntimeError, TypeError):  # The tensor is sparse, nested or only traced.
        flat = tensor.detach().reshape(-1)
        packed = tensors.pack(flat[:: (flat.numel() // _MAX_VALUES) | 1])
        if isinstance(packed, Tensor):
            outputs[name] = packed
