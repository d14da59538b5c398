"""Guards the use of TorchScript and of other deprecated parts of torch that have no replacement."""

import contextlib
import warnings
from collections.abc import Iterator

from abreast.common.errors import Unsupported

LAST_TORCH_WITH_TORCHSCRIPT = "2.15"


@contextlib.contextmanager
def ignore_deprecation(*messages: str) -> Iterator[None]:
    """Hide the warnings that start with one of these patterns. The user can do nothing about them."""
    with warnings.catch_warnings():
        for message in messages:
            warnings.filterwarnings("ignore", message)
        yield


@contextlib.contextmanager
def torchscript() -> Iterator[None]:
    """Surround calls of `torch.jit`. Raise Unsupported if the installed torch no longer has them."""
    import torch

    if not hasattr(torch.jit, "trace"):
        raise Unsupported(
            f"TorchScript needs torch {LAST_TORCH_WITH_TORCHSCRIPT} or older, and this is torch {torch.__version__}. "
            "Give --python with an environment that has an older torch."
        )
    with ignore_deprecation(
        r"`torch\.jit\.\w+` is (deprecated|not supported in Python)",
        "You are using the legacy TorchScript-based ONNX export",
    ):
        yield
