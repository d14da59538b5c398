"""The data that abreast and its workers exchange about a model."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from abreast.common.notes import Note
from abreast.worker.protocol import Failure, Runtime, Tensor

T = TypeVar("T")

ModelKind = Literal["hf", "timm", "torchvision", "factory", "pt2", "torchscript", "onnx", "aoti", "engine"]
TORCH_KINDS: tuple[ModelKind, ...] = ("hf", "timm", "torchvision", "factory", "pt2", "torchscript")
LOSSY_PRECISIONS = ("tf32", "fp16", "bf16", "autocast", "int8")
PRECISIONS = ("fp32", *LOSSY_PRECISIONS)
NO_TELEMETRY = {
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DISABLE_SAFETENSORS_CONVERSION": "1",  # which would ask the hub to open a pull request
}
"""These variables turn off the runtimes' telemetry. They have an effect only if they are set before the import."""

OutputBatches = list[list[Tensor]]
"""The model's outputs for each batch of samples."""


class ModelSource(NamedTuple):
    kind: ModelKind
    name: str  # an id or a path; for a factory, `path:function`
    random_weights: bool = False


class TensorSpec(NamedTuple):
    """Describes an input or an output of a model. An empty name or dtype is unknown."""

    name: str
    dtype: str
    shape: tuple[int | None, ...]  # None means any size
    value_range: tuple[int, int] = (0, 2)  # for random integers, without its upper end


class ModelRequest(NamedTuple):
    """The user's options for one model."""

    source: ModelSource
    reference: ModelSource | None
    onnx: str | None  # a file to use in place of an export
    shapes: tuple[TensorSpec, ...]  # for random inputs
    inputs_file: str | None  # an .npz file
    calibration_file: str | None  # an .npz file
    batch_sizes: tuple[int, ...]
    seq_len: int | None
    device: str | None
    threads: int
    scratch: str
    cache: str


class TensorNames(NamedTuple):
    """The names of a model's inputs and outputs, in order. A tensor without a name has an empty one."""

    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()


def reorder_by_name(items: Sequence[T], names: Sequence[str], wanted_names: Sequence[str]) -> list[T]:
    """Return the items in the order of `wanted_names` if those are exactly their names, and else as they are."""
    by_name = dict(zip(names, items, strict=False))
    has_same_names = all(names) and len(by_name) == len(items) and sorted(names) == sorted(wanted_names)
    return [by_name[name] for name in wanted_names] if has_same_names else list(items)


class ModelCase(NamedTuple):
    """A model at one batch size."""

    source: ModelSource
    onnx: str | None
    batch_size: int
    factory_batch_size: int | None  # what a factory is called with
    keywords: tuple[str, ...] | None  # one for each input, "" if it is positional; None means as in the example
    device: str
    threads: int
    inputs_prefix: str  # batch N is in `PREFIX.N.npz`
    batches: int  # how many are checked
    calibration_prefix: str | None
    weights_checksum: str
    cache: str  # the folder for its builds, which is named after all that they depend on
    tensor_names: TensorNames
    overwrites_inputs: bool


class InspectedCase(NamedTuple):
    case: ModelCase
    # The reference outputs, or the reason why there are none, or the failure of the model at this batch size.
    expected: OutputBatches | str | Failure
    inputs_description: str  # for the log


class ModelInfo(NamedTuple):
    """What the inspection of a model found."""

    cases: list[InspectedCase]
    has_real_inputs: bool
    is_classifier: bool
    plugin_backends: list[str]  # those that other packages offer
    device_reason: str  # for the log
    notes: list[Note]  # for every row


class RowSpec(NamedTuple):
    """One way of running a model."""

    backend: str
    mode: str
    precision: str
    options: tuple[tuple[str, Any], ...] = ()

    @property
    def backend_and_mode(self) -> str:
        return f"{self.backend}:{self.mode}" if self.mode else self.backend

    @property
    def label(self) -> str:
        return f"{self.backend_and_mode}/{self.precision}"


class Artifact(NamedTuple):
    """An export or a build that a row uses."""

    name: str
    folder: str
    seconds: float  # that it took when it was made
    miss_reason: str | None  # why it was not taken from the cache; None if it was


class RowBuild(NamedTuple):
    files: list[str]
    artifacts: list[Artifact]
    notes: list[Note]

    @property
    def seconds(self) -> float:
        return sum(artifact.seconds for artifact in self.artifacts)

    @property
    def is_cached(self) -> bool:
        return bool(self.artifacts) and not any(artifact.miss_reason for artifact in self.artifacts)


class PreparedRow(NamedTuple):
    """All that a worker needs to run one row."""

    case: ModelCase
    spec: RowSpec
    files: tuple[str, ...] = ()


class RowCheck(NamedTuple):
    """What a fresh process observed when it loaded a row and ran it on the samples."""

    outputs: OutputBatches
    runtime: Runtime
    versions: dict[str, str]
    notes: list[Note]
    load_seconds: float
    first_call_seconds: float
    peak_memory: int | None
    device_memory: int | None
