"""A model's inputs: from the user's file, from its own example, or drawn at random; cut into batches."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from abreast.worker.errors import UsageError
from abreast.worker.models import sources
from abreast.worker.models.sources import Loaded
from abreast.worker.models.spec import Input, Wish

Batch = list[Any]
"""An array for each input."""

_RANDOM_SAMPLES = 8
_MOST_SAMPLES = 256
_MOST_ELEMENTS = 2**31


class Samples(NamedTuple):
    arrays: Batch
    keywords: tuple[str, ...] | None  # as in a Problem
    batch_size: int

    def batches(self) -> Iterator[Batch]:
        """Whole ones. Too few samples are repeated. An input of another length than the first is given whole."""
        count = len(self.arrays[0]) if self.arrays[0].ndim else 0
        for start in range(0, max(1, min(count, _MOST_SAMPLES) - self.batch_size + 1), self.batch_size):
            rows = np.arange(start, start + self.batch_size) % (count or 1)
            yield [array[rows] if array.ndim and len(array) == count else array for array in self.arrays]


def choose(wish: Wish, loaded: Loaded, batch_size: int | None) -> Samples:
    """Without a `batch_size`, that of the inputs as they are given."""
    if wish.samples:
        return from_file(wish.samples, "--inputs", loaded, batch_size)
    if loaded.example and not wish.shapes:
        from abreast.worker.models import torch_models

        arrays = torch_models.to_arrays(loaded.example)
        if not arrays:
            raise UsageError("The model's example inputs hold no tensor.")
        own = _length(arrays[0])
        return Samples(arrays, None, own if loaded.takes_batch_size or not arrays[0].ndim else batch_size or own)
    inputs = _merged(wish.shapes, loaded.inputs) if wish.shapes else loaded.inputs
    if not inputs:
        raise UsageError("The model does not say what it takes. Give --inputs, such as '(1,3,224,224)@fp32'.")
    return _random(inputs, batch_size, wish.seq_len or sources.SEQ_LEN)


def _length(array: Any) -> int:
    return len(array) if array.ndim else 1


def _merged(shapes: Sequence[Input], known: Sequence[Input]) -> list[Input]:
    """The user's shapes, under the names and with the ranges that the model gives."""
    merged = [
        own._replace(name=theirs.name, values=theirs.values, dtype=own.dtype or theirs.dtype)
        for own, theirs in zip(shapes, known, strict=False)
    ]
    return [own._replace(dtype=own.dtype or "float32") for own in [*merged, *shapes[len(merged) :]]]


def _random(inputs: Sequence[Input], batch_size: int | None, seq_len: int) -> Samples:
    first = inputs[0].shape[:1]
    batch_size = (batch_size or first[0] or 1) if first else 1
    draw, arrays = np.random.default_rng(0), []
    for given in inputs:
        shape, is_float = list(given.shape), "float" in given.dtype
        if shape and shape[0] in (None, *first):
            shape[0] = batch_size * math.ceil(_RANDOM_SAMPLES / batch_size)
        if len(shape) == 2 and not is_float:
            shape[1] = shape[1] or seq_len
        if None in shape:
            raise UsageError(f"The model's input {given.name!r} may have any size. Give its shape with --inputs.")
        if math.prod(sizes := [size or 0 for size in shape]) > _MOST_ELEMENTS:
            raise UsageError(f"An input of shape {tuple(sizes)} is past the limit of {_MOST_ELEMENTS:,} elements.")
        array: Any
        if "mask" in given.name:
            array = np.ones(sizes)
        else:
            array = draw.standard_normal(sizes, np.float32) if is_float else draw.integers(*given.values, sizes)
        arrays.append(np.asarray(array, "float32" if is_float else given.dtype))
    return Samples(arrays, tuple(given.name for given in inputs), batch_size)


def from_file(path: str, option: str, loaded: Loaded, batch_size: int | None) -> Samples:
    """Tensors go by their names if those are the model's, and in order if they are numbered or there is but one."""
    with np.load(path) as file:
        named = dict(file)
    known = sources.parameter_names(loaded)
    if named.keys() <= set(known):
        keywords = tuple(name for name in known if name in named)
        arrays = [named[name] for name in keywords]
    elif len(named) == 1 or all(re.fullmatch(r"\D*\d+", name) for name in named):
        arrays = [named[name] for name in sorted(named, key=lambda name: int(re.sub(r"\D", "", name) or 0))]
        keywords = ("",) * len(arrays)
    else:
        raise UsageError(f"{option} holds {', '.join(named)}, but the model takes {', '.join(known) or 'no names'}.")
    return Samples(arrays, keywords, batch_size or _length(arrays[0]))


def save(stem: str, number: int, batch: Batch) -> None:
    np.savez(f"{stem}.{number}.npz", *batch)


def read(stem: str, number: int) -> Batch:
    with np.load(f"{stem}.{number}.npz") as file:
        return list(file.values())
