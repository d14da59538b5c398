"""Eager PyTorch, captured once in a CUDA graph and replayed."""

from collections.abc import Callable, Sequence
from typing import Any

from abreast.common.errors import Unsupported
from abreast.worker import gpu
from abreast.worker.models.model import Model
from abreast.worker.models.session import Session

PACKAGES = ("torch",)
PRECISIONS = ("fp32", "tf32", "fp16", "bf16", "autocast")
DEVICES = ("cuda",)


def load(model: Model) -> Session:
    network = model.network()
    if network.takes_objects:
        raise Unsupported("A CUDA graph cannot put back an object, such as a KV cache, that the model may change.")
    eager = model.checked_session(network, network.module, "CUDA graph")

    def bind(arrays: Sequence[Any]) -> Callable[[], Any]:
        replay = gpu.capture_graph(eager.bind(arrays))
        if eager.restore:  # Capturing calls the model, which may have overwritten its inputs.
            eager.restore()
        return replay

    return eager._replace(bind=bind)
