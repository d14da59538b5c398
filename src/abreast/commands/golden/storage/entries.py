"""Converts between results and a manifest's entries, and compares results with entries."""

from collections.abc import Callable, Mapping
from typing import cast

import numpy as np
from msgspec.structs import replace

from abreast.commands.golden.storage import fingerprint
from abreast.commands.golden.storage.manifest import StoredTensor
from abreast.common.digests import digest_bytes
from abreast.results import outputs, tensor_store
from abreast.results.floats import fits_float32
from abreast.results.outputs import Tolerance, decode
from abreast.worker import gradients
from abreast.worker.goldens import constants, leaves
from abreast.worker.protocol import Leaves, Snapshot, Tensor

STATEFUL_STEP = "depends on earlier calls"
"""This is stored in place of the step of the weights when the optimizer has state, such as momentum."""

Entries = Mapping[str, StoredTensor | str]
TensorReader = Callable[[str], bytes]
"""Takes the name of a tensor's file, and returns the tensor's raw bytes."""


def to_entries(
    values: Mapping[str, Tensor | str], tolerances: Mapping[str, Tolerance], files: dict[str, bytes]
) -> dict[str, StoredTensor | str]:
    """Return a manifest's entries for these values, and add the files that they need to `files`.

    A tensor without a tolerance is an input, and is stored whole whatever its size.
    """
    return {
        path: _entry(leaf, tolerances.get(path), files) if isinstance(leaf, Tensor) else leaf
        for path, leaf in values.items()
    }


def _entry(tensor: Tensor, tolerance: Tolerance | None, files: dict[str, bytes]) -> StoredTensor:
    if tolerance is None:
        return StoredTensor(tensor.dtype, tensor.shape, file=_add_file(tensor, files))
    entry = StoredTensor(
        tensor.dtype,
        tensor.shape,
        *_min_mean_max(tensor),
        rtol=tolerance.rtol or 0.0,
        atol=tolerance.atol or 0.0,
        outliers=tolerance.outliers,
        ordinary_atol=tolerance.ordinary_atol,
    )
    if len(tensor.data) <= constants.MAX_WHOLE_BYTES:
        return replace(entry, file=_add_file(tensor, files))
    entry = replace(entry, buckets=fingerprint.bucket_count(entry))
    digest, sums = fingerprint.compute(tensor, entry)
    return replace(entry, digest=digest, file=_add_file(sums, files))


def _add_file(tensor: Tensor | None, files: dict[str, bytes]) -> str | None:
    """Add a tensor's file and return its name. The name is a digest, so equal tensors share one file."""
    if tensor is None or not tensor.data:
        return None
    content = tensor_store.serialise(tensor)
    name = digest_bytes(content)
    files[name] = content
    return name


def _min_mean_max(tensor: Tensor) -> tuple[str | None, str | None, str | None]:
    values = decode(tensor)
    if not values.size:
        return None, None, None
    if values.dtype.kind == "c":
        values = np.abs(values)
    with np.errstate(all="ignore"):
        return f"{float(values.min()):.4g}", f"{float(values.mean(dtype=float)):.4g}", f"{float(values.max()):.4g}"


def to_leaves(stored: Entries, read_tensor: TensorReader) -> Leaves:
    """Return the values of a manifest's entries. A fingerprint is returned as a tensor without data."""
    values: Leaves = {}
    for path, entry in stored.items():
        if isinstance(entry, str):
            values[path] = entry
        else:
            data = read_tensor(entry.file) if entry.file and not entry.digest else b""
            values[path] = Tensor(entry.dtype, entry.shape, data)
    return values


def compare_results(stored: Entries, read_tensor: TensorReader, actual: Leaves) -> list[str]:
    """Return how results differ from a golden's. Values are compared only if structure, shapes and dtypes match."""
    expected = to_leaves(stored, read_tensor)
    actual = _with_step_as_stored(actual, stored)
    if mismatches := leaves.mismatches(expected, actual):
        return mismatches
    messages = []
    for path, entry in stored.items():
        tensor = actual[path]
        if not (isinstance(entry, StoredTensor) and isinstance(tensor, Tensor)):
            continue
        if entry.digest:
            sums = read_tensor(entry.file) if entry.file else None
            if difference := fingerprint.compare(tensor, entry, sums):
                messages.append(f"{path}: {difference}")
        else:
            messages += value_differences({path: expected[path]}, actual, {path: entry.tolerance})
    return messages


def value_differences(expected: Leaves, actual: Leaves, tolerances: Mapping[str, Tolerance]) -> list[str]:
    """Return the differences beyond the tolerances, over the paths that both sides have.

    Classes are left out, because a reference may use other containers. `leaves.mismatches` compares them.
    """
    messages = []
    for path, leaf in expected.items():
        if path in actual and actual[path] != leaf and not path.startswith(leaves.CLASS_PREFIX):
            tolerance = tolerances.get(path, Tolerance())
            differences = outputs.differences(_as_snapshot(leaf), _as_snapshot(actual[path]), tolerance)
            messages += [f"{path}: {difference.text}" for difference in differences]
    return messages


def moving_numbers(first: Leaves, second: Leaves) -> list[str]:
    """Return how the single float64 values differ between two runs of the same call, whatever their tolerance.

    A clock moves too little during a recording to leave its tolerance, and far more before the next check.
    """
    messages = []
    for path, leaf in first.items():
        is_single_float64 = isinstance(leaf, Tensor) and (leaf.dtype, leaf.shape) == ("float64", ())
        if is_single_float64 and not fits_float32(decode(cast(Tensor, leaf))):
            messages += value_differences({path: leaf}, second, {path: Tolerance(constants.REPEAT_RTOL, 0.0)})
    return messages


def _as_snapshot(leaf: Tensor | str) -> Snapshot:
    return Snapshot({"output": leaf}, True, ())


def without_varying_step(calls: list[Leaves], tolerances: Mapping[str, Tolerance]) -> list[Leaves]:
    """Return the results of repeated calls, with a step of the weights that varies made comparable.

    With momentum, every call takes another step, so the golden only says that there is one. With gradient
    accumulation, only some calls take one, so it is left out.
    """
    name = gradients.WEIGHT_STEP
    steps = [results[name] for results in calls if name in results]
    if not any(value_differences({name: steps[0]}, {name: step}, tolerances) for step in steps):
        return calls
    if all(isinstance(step, Tensor) and decode(step).any() for step in steps):
        return [results | {name: STATEFUL_STEP} for results in calls]
    return [_without_step(results) for results in calls]


def _with_step_as_stored(results: Leaves, stored: Entries) -> Leaves:
    """Treat the step of the weights as `without_varying_step` did when the golden was recorded."""
    if gradients.WEIGHT_STEP not in stored:
        return _without_step(results)
    step = results.get(gradients.WEIGHT_STEP)
    if stored[gradients.WEIGHT_STEP] == STATEFUL_STEP and isinstance(step, Tensor):
        return results | {gradients.WEIGHT_STEP: STATEFUL_STEP if decode(step).any() else "zero"}
    return results


def _without_step(results: Leaves) -> Leaves:
    return {path: leaf for path, leaf in results.items() if path != gradients.WEIGHT_STEP}
