"""The runtimes that a model can run on. Each is a module here, or an entry point in the group `abreast.backends`.

The one other module, `tasks`, uses a backend to build, load and check a row.
"""

from collections.abc import Sequence
from importlib import import_module, metadata
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, cast

from abreast.common.errors import UsageError, suggest
from abreast.worker.models.session import Session

if TYPE_CHECKING:
    from abreast.worker.models.model import Model

_ENTRY_POINT_GROUP = "abreast.backends"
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
WITHOUT_MODES = ("eager", "torchscript", "aoti", "cudagraph", "iree", "tensorrt")
WITHOUT_OPTIONS = ("eager", "torchscript", "cudagraph", "iree", "tensorrt")


class Backend(Protocol):
    """The interface of a backend. All but `load` may be left out, and either function may raise `Unsupported`."""

    PACKAGES: Sequence[str]  # that must be installed
    PRECISIONS: Sequence[str]  # by default, fp32 alone
    RECIPES: Sequence[str]  # of int8, which it reads from `model.recipe`; by default, none
    DEVICES: Sequence[str]  # by default, any

    def build(self, model: "Model") -> Sequence[Path]:
        """Return the files to deploy, made through `model.artifact`. They reach `load` as `model.files`."""

    def load(self, model: "Model") -> Session: ...


def plugin_names() -> list[str]:
    """Return the names of the backends that other installed packages offer."""
    return sorted({entry_point.name for entry_point in metadata.entry_points(group=_ENTRY_POINT_GROUP)} - set(BUILT_IN))


def find(name: str) -> Backend:
    if name in BUILT_IN:
        return import_module(f"{__name__}.{name.replace('-', '_')}")
    entry_point = next(iter(metadata.entry_points(group=_ENTRY_POINT_GROUP, name=name)), None)
    if entry_point is None:
        raise UsageError(f"There is no backend {name!r}. {suggest(name, [*BUILT_IN, *plugin_names()])}")
    module_or_class = entry_point.load()
    return cast(Backend, module_or_class() if isinstance(module_or_class, type) else module_or_class)
