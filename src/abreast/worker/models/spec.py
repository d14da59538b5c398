"""What abreast and its workers tell each other about a model."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from abreast.common.notes import Note
from abreast.worker.protocol import Failure, Tensor

Kind = Literal["hf", "timm", "torchvision", "factory", "pt2", "torchscript", "onnx", "aoti", "engine"]
TORCH_KINDS: tuple[Kind, ...] = ("hf", "timm", "torchvision", "factory", "pt2", "torchscript")
PRECISIONS = ("fp32", "tf32", "fp16", "bf16", "autocast", "int8")
QUIET = dict.fromkeys(
    (
        "ORT_DISABLE_TELEMETRY",
        "OPENVINO_TELEMETRY_OPTOUT",
        "HF_HUB_DISABLE_TELEMETRY",
        "DISABLE_SAFETENSORS_CONVERSION",  # which would ask the hub to open a pull request
    ),
    "1",
)
"""Variables that keep the runtimes from reporting home. They count only if set before the import."""

Outputs = list[list[Tensor]]
"""For each batch of samples."""


class ModelSource(NamedTuple):
    kind: Kind
    name: str  # an id or a path; for a factory, `path:function`
    random_weights: bool = False


class Input(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int | None, ...]  # None: any size
    values: tuple[int, int] = (0, 2)  # the range of random whole numbers


class ModelRequest(NamedTuple):
    """What the user said of one model."""

    source: ModelSource
    reference: ModelSource | None
    onnx: str | None  # to be used in place of an export
    shapes: tuple[Input, ...]
    samples: str | None  # an .npz file of real inputs
    calibration: str | None  # likewise
    batch_sizes: tuple[int, ...]
    seq_len: int | None
    device: str | None
    threads: int
    scratch: str
    cache: str


class Ports(NamedTuple):
    """The names of a model's inputs and outputs, in order; "" for one that has none."""

    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()


def by_name(items: Sequence[Any], names: Sequence[str], wanted: Sequence[str]) -> list[Any]:
    """The items in the order of `wanted`, if those are their very names, and else as they are."""
    named = dict(zip(names, items, strict=False))
    is_same = all(names) and len(named) == len(items) and sorted(names) == sorted(wanted)
    return [named[name] for name in wanted] if is_same else list(items)


class ModelCase(NamedTuple):
    """A model at one batch size."""

    source: ModelSource
    onnx: str | None
    batch_size: int
    factory_batch: int | None  # what a factory is called with
    keywords: tuple[str, ...] | None  # of the inputs, each "" if positional; None: as in the model's own example
    device: str
    threads: int
    samples: str  # a stem: batch N is in `STEM.N.npz`
    batches: int
    calibration: str | None  # a stem likewise
    weights: str  # their checksum
    cache: str  # the folder for its builds, which is named after all that they depend on
    ports: Ports
    overwrites: bool  # a call changes its inputs


class Answer(NamedTuple):
    problem: ModelCase
    expected: Outputs | str | Failure  # or why there are none, or why the model does not run at this size


class ModelInfo(NamedTuple):
    answers: list[Answer]
    has_real_inputs: bool
    is_classifier: bool
    backends: list[str]  # that other packages offer
    notes: list[Note]  # for every row


class RowSpec(NamedTuple):
    backend: str
    mode: str
    precision: str
    options: tuple[tuple[str, Any], ...] = ()

    @property
    def label(self) -> str:
        return f"{self.backend}{':' if self.mode else ''}{self.mode}/{self.precision}"


class Built(NamedTuple):
    files: list[str]
    seconds: float  # that its exports and builds took when they were made
    cached: bool
    notes: list[Note]


class PreparedRow(NamedTuple):
    """All that a worker needs to run one row."""

    problem: ModelCase
    variant: RowSpec
    files: tuple[str, ...] = ()


class RowCheck(NamedTuple):
    """What a fresh process saw when it loaded an entry and ran it on the samples."""

    outputs: Outputs
    runtime: dict[str, Any]
    versions: dict[str, str]
    notes: list[Note]
    load_seconds: float
    first_call_seconds: float
    peak_memory: int | None
    device_memory: int | None
