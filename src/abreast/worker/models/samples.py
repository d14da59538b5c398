"""Takes a model's inputs from a file or from its example, or draws them at random, and cuts them into batches."""

import glob
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from abreast.common.errors import UsageError
from abreast.common.notes import Note
from abreast.worker import tensors
from abreast.worker.models import raw_inputs, sources
from abreast.worker.models.sources import LoadedModel
from abreast.worker.models.spec import InputKind, ModelRequest, TensorSpec
from abreast.worker.protocol import Tensor

Batch = list[Any]
"""A numpy array for each input or output of a model."""

_MIN_RANDOM_SAMPLES = 8  # With several, a backend that ignores new inputs cannot match.
DEFAULT_BUDGET = raw_inputs.SampleBudget(samples=256, seconds=10.0)  # Every row runs them all.
_MAX_ELEMENTS = 2**31  # in one random input, which is 8 GiB in fp32
_ALL_ONES_MASK = re.compile("(attention|input|pixel)_mask")  # In other masks, a one may hide its element.


class InputSamples(NamedTuple):
    arrays: Batch
    keywords: tuple[str, ...] | None  # as in a ModelCase
    batch_size: int
    is_batched: Sequence[bool]  # for each input; the others are given whole
    origin: str = ""  # for the log
    kind: InputKind = "random"
    unprepared: int = 0  # the raw inputs that come after these
    notes: Sequence[Note] = ()

    @property
    def sample_count(self) -> int:
        lengths = (len(array) for array, is_batched in zip(self.arrays, self.is_batched, strict=True) if is_batched)
        return next(lengths, self.batch_size)

    def batches(self, max_samples: int | None = None) -> Iterator[Batch]:
        """Yield full batches. The last one is filled up with the first samples."""
        inputs = list(zip(self.arrays, self.is_batched, strict=True))
        count = self.sample_count or 1
        for start in range(0, min(count, max_samples or DEFAULT_BUDGET.samples), self.batch_size):
            rows = np.arange(start, start + self.batch_size) % count
            yield [array[rows] if is_batched else array for array, is_batched in inputs]

    def first_batch(self) -> Batch:
        return next(self.batches())

    def names(self, loaded: LoadedModel) -> tuple[str, ...]:
        """Return the model's name for each input, or "" where it has none."""
        if self.keywords is None:
            return tuple(_example_names(loaded))
        parameters = sources.padded_parameter_names(loaded, len(self.keywords))
        return tuple(keyword or parameter for keyword, parameter in zip(self.keywords, parameters, strict=True))


class InputMapping(NamedTuple):
    """How some tensors are passed to a model."""

    order: list[int]  # their indices, in the order in which the model takes them
    keywords: tuple[str, ...] | None  # as in a ModelCase


def choose(
    request: ModelRequest, loaded: LoadedModel, with_processor: LoadedModel, batch_size: int | None
) -> InputSamples:
    """Return the model's inputs. The default batch size is the only one that it takes, or else that of the inputs."""
    if request.inputs_file:
        batch_size = batch_size or loaded.fixed_batch_size
        return from_file(request, request.inputs_file, "--inputs", loaded, with_processor, batch_size)
    if loaded.example and not request.shapes:
        return _from_example(loaded, batch_size)._replace(origin="the model's example", kind="example")
    specs = _complete_specs(request.shapes, loaded.inputs) if request.shapes else loaded.inputs
    if not specs:
        raise UsageError("The model does not say what it takes. Give --inputs, such as '(1,3,224,224)@fp32'.")
    samples = draw_random(specs, batch_size, request.seq_len or sources.DEFAULT_SEQ_LEN, request.max_samples)
    if loaded.example:
        samples = samples._replace(keywords=map_inputs([""] * len(specs), loaded, "--inputs").keywords)
    return samples._replace(origin=f"random, in the shapes that {'--inputs' if request.shapes else 'the model'} gives")


def _from_example(loaded: LoadedModel, batch_size: int | None) -> InputSamples:
    from abreast.worker.models import torch_models

    arrays = torch_models.to_arrays([tensor for _, tensor in sources.example_tensors(loaded)])
    if not arrays:
        raise UsageError("The model's example inputs hold no tensor.")
    if loaded.takes_batch_size and loaded.fixed_batch_size:
        # The factory made the example at this batch size, which need not be its first dimension.
        return InputSamples(arrays, None, loaded.fixed_batch_size, [False] * len(arrays))
    if loaded.takes_batch_size or not arrays[0].ndim:
        batch_size = None
    return _from_arrays(arrays, None, batch_size)


def _example_names(loaded: LoadedModel) -> list[str]:
    return [name for name, _ in sources.example_tensors(loaded)]


def _accepted_names(loaded: LoadedModel) -> list[str]:
    """Return every name by which the model takes an input."""
    return list(dict.fromkeys(filter(None, [*sources.parameter_names(loaded), *_example_names(loaded)])))


def map_inputs(names: Sequence[str], loaded: LoadedModel, subject: str) -> InputMapping:
    """Return how tensors of these names are passed to the model. `subject` says in an error where they come from.

    They go by name if the model knows every name, and else in order. They replace the tensors of its example.
    """
    accepted_names = _accepted_names(loaded)
    example_names = _example_names(loaded)
    order = list(range(len(names)))
    if set(names) <= set(accepted_names):
        order.sort(key=lambda index: accepted_names.index(names[index]))
        keywords = tuple(names[index] for index in order)
        fits_example = list(keywords) == example_names
    else:
        declared_names = tuple(spec.name for spec in loaded.inputs[: len(names)])
        keywords = declared_names if len(declared_names) == len(names) else ("",) * len(names)
        fits_example = len(names) == len(example_names)
    if loaded.example and fits_example:
        return InputMapping(order, None)
    if len(sources.example_leaves(loaded)) > len(example_names):
        listed = ", ".join(name or "?" for name in example_names)
        raise UsageError(
            f"{subject} must give the {len(example_names)} tensors of the example ({listed}), "
            "or the example's other arguments would be lost."
        )
    return InputMapping(order, keywords)


def _from_arrays(arrays: Batch, keywords: tuple[str, ...] | None, batch_size: int | None) -> InputSamples:
    """Return the arrays as samples. One whose length differs from the first one's is not cut into batches."""
    if not arrays[0].ndim:
        return InputSamples(arrays, keywords, batch_size or 1, [False] * len(arrays))
    count = len(arrays[0])
    return InputSamples(arrays, keywords, batch_size or count, [array.shape[:1] == (count,) for array in arrays])


def _complete_specs(user_specs: Sequence[TensorSpec], model_specs: Sequence[TensorSpec]) -> list[TensorSpec]:
    """Return the user's shapes with the names, ranges and default dtypes that the model gives."""
    completed = [
        model_spec._replace(shape=user_spec.shape, dtype=user_spec.dtype or model_spec.dtype)
        for user_spec, model_spec in zip(user_specs, model_specs, strict=False)
    ]
    completed += user_specs[len(completed) :]
    return [spec._replace(dtype=spec.dtype or "float32") for spec in completed]


def draw_random(
    specs: Sequence[TensorSpec], batch_size: int | None, seq_len: int, count: int | None = None
) -> InputSamples:
    """Return random samples, which are the same in every run."""
    first_length = specs[0].shape[0] if specs[0].shape else None
    batch_size = (batch_size or first_length or 1) if specs[0].shape else 1
    sample_count = batch_size * math.ceil((count or _MIN_RANDOM_SAMPLES) / batch_size)
    is_batched = [bool(spec.shape) and spec.shape[0] in (None, first_length) for spec in specs]
    generator = np.random.default_rng(0)
    arrays = []
    for spec, has_batch_dimension in zip(specs, is_batched, strict=True):
        shape = _fixed_shape(spec, sample_count if has_batch_dimension else None, seq_len)
        arrays.append(_random_array(spec, shape, generator))
    return InputSamples(arrays, tuple(spec.name for spec in specs), batch_size, is_batched)


def _fixed_shape(spec: TensorSpec, sample_count: int | None, seq_len: int) -> tuple[int, ...]:
    """Return the input's shape with a size for every dimension. A matrix of integers is taken to be text."""
    sizes = list(spec.shape)
    if sample_count:
        sizes[0] = sample_count
    if len(sizes) == 2 and "float" not in spec.dtype:
        sizes[1] = sizes[1] or seq_len
    shape = tuple(size for size in sizes if size is not None)
    if len(shape) < len(sizes):
        raise UsageError(f"The model's input {spec.name!r} may have any size. Give its shape with --inputs.")
    if math.prod(shape) > _MAX_ELEMENTS:
        raise UsageError(f"An input of shape {shape} is past the limit of {_MAX_ELEMENTS:,} elements.")
    return shape


def _random_array(spec: TensorSpec, shape: tuple[int, ...], generator: "np.random.Generator") -> Any:
    is_float = "float" in spec.dtype
    dtype = "float32" if is_float else spec.dtype
    if _ALL_ONES_MASK.search(spec.name):
        return np.ones(shape, dtype)
    if spec.name == "token_type_ids":  # Some models know only one type.
        return np.zeros(shape, dtype)
    if is_float:
        return np.asarray(generator.standard_normal(shape, np.float32))
    return np.asarray(generator.integers(*spec.value_range, shape), dtype)


def from_file(
    request: ModelRequest,
    path: str,
    option: str,
    loaded: LoadedModel,
    with_processor: LoadedModel,
    batch_size: int | None,
) -> InputSamples:
    """Return the samples in the file or folder that `option` named. Raw ones go through a model's processor."""
    if path.endswith(".npz"):
        with np.load(path) as file:
            return _from_named_arrays(dict(file), option, loaded, batch_size)
    budget = raw_inputs.SampleBudget(request.max_samples, math.inf) if request.max_samples else DEFAULT_BUDGET
    whole_batches = math.ceil(budget.samples / (batch_size or 1)) * (batch_size or 1)
    raw = raw_inputs.prepare(path, with_processor, request.seq_len, budget._replace(samples=whole_batches))
    samples = _from_named_arrays(raw.tensors, option, loaded, batch_size or 1)
    return samples._replace(unprepared=raw.total - samples.sample_count, notes=raw.notes)


def _from_named_arrays(
    arrays: dict[str, Any], option: str, loaded: LoadedModel, batch_size: int | None
) -> InputSamples:
    """Tensors go by name if the model knows their names, and in order if they are numbered or there is only one."""
    accepted_names = _accepted_names(loaded)
    arrays = sources.without_tokenizer_extras(arrays, accepted_names)
    names = list(arrays)
    if not arrays.keys() <= set(accepted_names):
        if len(names) > 1 and not all(re.fullmatch(r"\D*\d+", name) for name in names):
            accepted = ", ".join(accepted_names) or "no names"
            raise UsageError(f"{option} holds {', '.join(names)}, but the model takes {accepted}.")
        names.sort(key=lambda name: int(re.sub(r"\D", "", name) or 0))
    order, keywords = map_inputs(names, loaded, option)
    samples = _from_arrays([arrays[names[index]] for index in order], keywords, batch_size)
    return samples._replace(origin=f"from the file that {option} names", kind="real")


def pack_batch(arrays: Sequence[Any]) -> list[Tensor]:
    """Return the arrays in the form in which workers send tensors."""
    return [cast(Tensor, tensors.pack(array)) for array in arrays]


def unpack(tensor: Tensor) -> Any:
    return np.frombuffer(tensor.data, tensor.dtype).reshape(tensor.shape)


def join(parts: Sequence[Any], batch_size: int, sample_count: int) -> Any:
    """Join the batches of one tensor, without the repeats that fill the last batch."""
    joined = np.concatenate([np.atleast_1d(part) for part in parts])
    return joined[:sample_count] if len(joined) == len(parts) * batch_size else joined


def save_batch(prefix: str, number: int, batch: Batch) -> None:
    np.savez(f"{prefix}.{number}.npz", *batch)


def read_batch(prefix: str, number: int) -> Batch:
    with np.load(f"{prefix}.{number}.npz") as file:
        return list(file.values())


def read_batches(prefix: str) -> Iterator[Batch]:
    count = len(glob.glob(f"{glob.escape(prefix)}.*.npz"))
    return (read_batch(prefix, number) for number in range(count))
