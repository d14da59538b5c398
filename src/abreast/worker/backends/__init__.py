"""The runtimes that a model can run on. Each is a module here, or an entry point in the group `abreast.backends`."""

from collections.abc import Callable, Sequence
from importlib import import_module, metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from abreast.common.errors import UsageError, suggest

if TYPE_CHECKING:
    from abreast.worker.models.model import Model

GROUP = "abreast.backends"
BUILT_IN = (
    "eager",
    "torchscript",
    "compile",
    "aoti",
    "cudagraph",
    "onnxruntime",
    "openvino",
    "iree",
    "tensorrt",
    "torch-tensorrt",
)
ON_TORCH_STREAMS = ("eager", "torchscript", "compile", "aoti", "cudagraph", "tensorrt", "torch-tensorrt")


class Session(NamedTuple):
    """A loaded model."""

    bind: Callable[[Sequence[Any]], Callable[[], Any]]
    """Puts a batch of numpy arrays on the device, and returns the call that is timed."""
    fetch: Callable[[Any], Sequence[Any]] = list
    """From that call's result to numpy arrays, in the order of the model's outputs."""
    read_back: Callable[[Any], dict[str, Any]] = lambda _: {}
    """From a result to what the runtime says that it used: `device`, `provider`, `precision` and `threads`."""
    restore: Callable[[], object] | None = None
    """Puts back the inputs that were last bound, in a runtime where a model can overwrite them."""


class Backend(Protocol):
    """All but `load` may be left out. Either function may raise `Unsupported`."""

    PACKAGES: Sequence[str]  # to import
    PRECISIONS: Sequence[str]  # by default, fp32 alone
    DEVICES: Sequence[str]  # by default, any

    def build(self, model: "Model") -> Sequence[Path]:
        """The files to deploy, made through `model.artifact`. They reach `load` as `model.files`."""

    def load(self, model: "Model") -> Session: ...


def offered() -> list[str]:
    return sorted({point.name for point in metadata.entry_points(group=GROUP)} - set(BUILT_IN))


def find(name: str) -> Backend:
    if name in BUILT_IN:
        return import_module(f"{__name__}.{name.replace('-', '_')}")
    for point in metadata.entry_points(group=GROUP, name=name):
        found = point.load()
        return found() if isinstance(found, type) else found  # type: ignore[no-any-return]
    raise UsageError(f"There is no backend {name!r}. {suggest(name, [*BUILT_IN, *offered()])}")
