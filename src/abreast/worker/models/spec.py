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
INT8_RECIPES = ("dynamic", "static", "weights")
"""Activations get their ranges during each call, or from calibration, or only the weights are stored in int8."""
NO_TELEMETRY = {
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "NNCF_CI": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DISABLE_SAFETENSORS_CONVERSION": "1",  # which would ask the hub to open a pull request
}
"""These variables turn off the runtimes' telemetry. They have an effect only if they are set before the import."""

Task = Literal["classes", "tokens", "embeddings", "values", "by-product"]
"""What an output is used for. A by-product, such as a KV cache beside the logits, decides nothing by itself."""
SCORE_TASKS: tuple[Task, ...] = ("classes", "tokens")
InputKind = Literal["real", "random", "example"]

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
    inputs_file: str | None  # an .npz file, a .txt file, or a folder of images or audio
    calibration_file: str | None  # likewise
    labels_file: str | None  # an .npz or a text file
    metric: str | None  # `path:function`
    task: Task | None  # of the first output
    max_samples: int | None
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
    samples: int  # in those batches, without the repeats that fill the last one
    metric: str | None
    has_labels: bool
    calibration_prefix: str | None
    weights_checksum: str
    cache: str  # the folder for its builds, which is named after all that they depend on
    tensor_names: TensorNames
    overwrites_inputs: bool


class OutputTask(NamedTuple):
    task: Task
    is_guess: bool = False  # neither the user nor the model says so


class Reference(NamedTuple):
    """The right outputs, and what is needed to judge a row's outputs against them."""

    outputs: OutputBatches
    tasks: Sequence[OutputTask]  # one for each output
    batch_size: int
    samples: int
    inputs: InputKind = "real"
    masks: Sequence[Tensor] = ()  # for each batch, the positions that are not padding
    labels: Tensor | None = None  # the right classes
    user_metrics: Sequence[str] = ()  # the names of the figures that `--metric` gives


class InspectedCase(NamedTuple):
    case: ModelCase
    # The reference outputs, or the reason why there are none, or the failure of the model at this batch size.
    expected: Reference | str | Failure
    inputs: InputKind
    input_shapes: str  # as `--inputs` takes them
    inputs_origin: str  # for the log
    available_samples: int  # of which the first `case.samples` are checked


class ModelInfo(NamedTuple):
    """What the inspection of a model found."""

    cases: list[InspectedCase]
    plugin_backends: list[str]  # those that other packages offer
    device_reason: str  # for the log
    notes: list[Note]  # for every row
    input_notes: Sequence[Note]  # for the run


class RowSpec(NamedTuple):
    """One way of running a model."""

    backend: str
    mode: str
    precision: str
    options: tuple[tuple[str, Any], ...] = ()  # for the backend
    recipe: str = ""  # of int8; by default, the backend chooses
    written_options: tuple[str, ...] = ()  # those of `options` that are part of the row's name, as KEY=VALUE

    @property
    def backend_label(self) -> str:
        return ":".join(filter(None, (self.backend, self.mode, *self.written_options)))

    @property
    def precision_label(self) -> str:
        return f"{self.precision}:{self.recipe}" if self.recipe else self.precision

    @property
    def label(self) -> str:
        return f"{self.backend_label}/{self.precision_label}"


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
    quantiser: str | None = None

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
    user_metrics: dict[str, float]
    runtime: Runtime
    versions: dict[str, str]
    notes: list[Note]
    load_seconds: float
    first_call_seconds: float
    peak_memory: int | None
    device_memory: int | None
