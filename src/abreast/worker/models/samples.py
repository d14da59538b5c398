"""A model's inputs: from the user's file, from its own example, or drawn at random; cut into batches."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from abreast.common.errors import UsageError
from abreast.worker import tensors
from abreast.worker.models import sources
from abreast.worker.models.sources import Loaded
from abreast.worker.models.spec import Input, ModelRequest

Batch = list[Any]
"""An array for each input."""

_RANDOM_SAMPLES = 8
_MOST_SAMPLES = 256
_MOST_ELEMENTS = 2**31
_ALL_ONES = re.compile("(attention|input|pixel)_mask")  # in other masks, a one may hide its element


class InputSamples(NamedTuple):
    arrays: Batch
    keywords: tuple[str, ...] | None  # as in a Problem
    batch_size: int
    batched: Sequence[bool]  # the other inputs are given whole

    def batches(self) -> Iterator[Batch]:
        """Whole ones. The first samples fill the last."""
        pairs = list(zip(self.arrays, self.batched, strict=True))
        count = next((len(array) for array, is_batched in pairs if is_batched), 0)
        for start in range(0, max(1, min(count, _MOST_SAMPLES)), self.batch_size):
            rows = np.arange(start, start + self.batch_size) % (count or 1)
            yield [array[rows] if is_batched else array for array, is_batched in pairs]

    def names(self, loaded: Loaded) -> tuple[str, ...]:
        """Of the inputs as the model knows them; "" where it does not."""
        if self.keywords is None:
            return tuple(_slots(loaded))
        known = [*sources.parameter_names(loaded), *[""] * len(self.keywords)]
        return tuple(name or known[place] for place, name in enumerate(self.keywords))


def choose(wish: ModelRequest, loaded: Loaded, batch_size: int | None) -> InputSamples:
    """Without a `batch_size`, the only one that the model takes, or that of the inputs as they are given."""
    if wish.samples:
        return from_file(wish.samples, "--inputs", loaded, batch_size or loaded.fixed_batch)
    if loaded.example and not wish.shapes:
        from abreast.worker.models import torch_models

        arrays = torch_models.to_arrays([leaf for _, leaf in sources.example_leaves(loaded) if tensors.is_torch(leaf)])
        if not arrays:
            raise UsageError("The model's example inputs hold no tensor.")
        if loaded.takes_batch_size and loaded.fixed_batch:  # which need not be its first dimension
            return InputSamples(arrays, None, loaded.fixed_batch, [False] * len(arrays))
        return _given(arrays, None, None if loaded.takes_batch_size or not arrays[0].ndim else batch_size)
    inputs = _merged(wish.shapes, loaded.inputs) if wish.shapes else loaded.inputs
    if not inputs:
        raise UsageError("The model does not say what it takes. Give --inputs, such as '(1,3,224,224)@fp32'.")
    drawn = _random(inputs, batch_size, wish.seq_len or sources.SEQ_LEN)
    return drawn._replace(keywords=match([""] * len(inputs), loaded, "--inputs")[1]) if loaded.example else drawn


def _slots(loaded: Loaded) -> list[str]:
    """The names of the example's tensors."""
    return [name for name, leaf in sources.example_leaves(loaded) if tensors.is_torch(leaf)]


def _known(loaded: Loaded) -> list[str]:
    return list(dict.fromkeys(filter(None, [*sources.parameter_names(loaded), *_slots(loaded)])))


def match(names: Sequence[str], loaded: Loaded, giver: str) -> tuple[list[int], tuple[str, ...] | None]:
    """The order in which a model takes tensors of these names, and its keywords for them.

    They go by name if it knows every one, and else in order. They take the places of its example's tensors.
    """
    known, slots, order = _known(loaded), _slots(loaded), list(range(len(names)))
    if is_named := set(names) <= set(known):
        order.sort(key=lambda place: known.index(names[place]))
        keywords = tuple(names[place] for place in order)
    else:
        own = tuple(given.name for given in loaded.inputs[: len(names)])
        keywords = own if len(own) == len(names) else ("",) * len(names)
    if loaded.example and (list(keywords) == slots if is_named else len(names) == len(slots)):
        return order, None
    if len(sources.example_leaves(loaded)) > len(slots):
        raise UsageError(
            f"{giver} must give the {len(slots)} tensors of the example ({', '.join(name or '?' for name in slots)}), "
            "or the example's other arguments would be lost."
        )
    return order, keywords


def _given(arrays: Batch, keywords: tuple[str, ...] | None, batch_size: int | None) -> InputSamples:
    """An input of another length than the first is no part of the batch."""
    first = arrays[0].shape[:1]
    batched = [bool(first) and array.shape[:1] == first for array in arrays]
    return InputSamples(arrays, keywords, batch_size or (first[0] if first else 1), batched)


def _merged(shapes: Sequence[Input], known: Sequence[Input]) -> list[Input]:
    """The user's shapes, under the names and with the ranges that the model gives."""
    merged = [
        own._replace(name=theirs.name, values=theirs.values, dtype=own.dtype or theirs.dtype)
        for own, theirs in zip(shapes, known, strict=False)
    ]
    return [own._replace(dtype=own.dtype or "float32") for own in [*merged, *shapes[len(merged) :]]]


def _random(inputs: Sequence[Input], batch_size: int | None, seq_len: int) -> InputSamples:
    first = inputs[0].shape[:1]
    batch_size = (batch_size or first[0] or 1) if first else 1
    draw, arrays = np.random.default_rng(0), []
    batched = [bool(given.shape) and given.shape[0] in (None, *first) for given in inputs]
    for given, is_batched in zip(inputs, batched, strict=True):
        shape, is_float = list(given.shape), "float" in given.dtype
        if is_batched:
            shape[0] = batch_size * math.ceil(_RANDOM_SAMPLES / batch_size)
        if len(shape) == 2 and not is_float:
            shape[1] = shape[1] or seq_len
        if None in shape:
            raise UsageError(f"The model's input {given.name!r} may have any size. Give its shape with --inputs.")
        if math.prod(sizes := [size or 0 for size in shape]) > _MOST_ELEMENTS:
            raise UsageError(f"An input of shape {tuple(sizes)} is past the limit of {_MOST_ELEMENTS:,} elements.")
        array: Any
        if _ALL_ONES.search(given.name):
            array = np.ones(sizes)
        else:
            array = draw.standard_normal(sizes, np.float32) if is_float else draw.integers(*given.values, sizes)
        arrays.append(np.asarray(array, "float32" if is_float else given.dtype))
    return InputSamples(arrays, tuple(given.name for given in inputs), batch_size, batched)


def from_file(path: str, option: str, loaded: Loaded, batch_size: int | None) -> InputSamples:
    """Tensors go by their names if those are the model's, and in order if they are numbered or there is but one."""
    with np.load(path) as file:
        named = dict(file)
    names, known = list(named), _known(loaded)
    if not named.keys() <= set(known):
        if len(names) > 1 and not all(re.fullmatch(r"\D*\d+", name) for name in names):
            raise UsageError(
                f"{option} holds {', '.join(names)}, but the model takes {', '.join(known) or 'no names'}."
            )
        names.sort(key=lambda name: int(re.sub(r"\D", "", name) or 0))
    order, keywords = match(names, loaded, option)
    return _given([named[names[place]] for place in order], keywords, batch_size)


def save(stem: str, number: int, batch: Batch) -> None:
    np.savez(f"{stem}.{number}.npz", *batch)


def read(stem: str, number: int) -> Batch:
    with np.load(f"{stem}.{number}.npz") as file:
        return list(file.values())
