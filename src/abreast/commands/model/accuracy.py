"""Measures how far a model's outputs are from the reference outputs, and judges that by a tolerance."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from abreast.results.outputs import RTOL, Difference, Tolerance, decode, differences
from abreast.results.row import Metric, new_metric
from abreast.worker.protocol import Snapshot, Tensor

TOLERANCES = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 5e-2, "autocast": 5e-2, "int8": 1e-1}
"""The largest relative error that still matches, for each precision."""
ERROR_METRICS = ("max_error", "relative_error")
_ELEMENT_TOLERANCE_FACTOR = 10  # A single element may be further off than the output as a whole.

Batches = Sequence[Sequence[Tensor]]
"""The outputs of the model for each batch."""


class Accuracy(NamedTuple):
    metrics: dict[str, Metric]
    mismatch: str | None  # why the outputs do not match


class _Errors(NamedTuple):
    largest: float  # of one element
    relative: float  # the norm of the error over the norm of the expected output


def judge_accuracy(
    expected: Batches, actual: Batches, tolerance: float, is_classifier: bool, is_lossy: bool = False
) -> Accuracy:
    """Compare the outputs with the expected ones.

    Each output is judged by itself, so that a large one cannot hide a small one's error. The error of an integer
    output is the share of its elements that differ, and only a lossy precision may have any.
    """
    count = len(expected[0])
    if len(actual[0]) != count:
        return Accuracy({}, f"{len(actual[0])} outputs, expected {count}")
    names = ["output"] if count == 1 else [f"output {index}" for index in range(count)]
    mismatches = _element_mismatches(expected, actual, names, tolerance)
    if _shapes(expected) != _shapes(actual):
        return Accuracy({}, str(next(mismatch for mismatch in mismatches if mismatch.structural)))
    if is_lossy:
        float_names = {name for name, tensor in zip(names, expected[0], strict=True) if tensor.dtype in RTOL}
        mismatches = [mismatch for mismatch in mismatches if mismatch.path in float_names]

    errors = _worst_errors(expected, actual)
    metrics = {name: new_metric(name, value=value) for name, value in errors.items() if math.isfinite(value)}
    if is_classifier:
        agrees = _top_classes(expected) == _top_classes(actual)
        metrics["top1_agreement"] = new_metric("top1_agreement", value=float(np.mean(agrees)), calls=len(agrees))
    relative = errors["relative_error"]
    if tolerance < relative < math.inf:
        return Accuracy(metrics, f"The relative error is {relative:.2g}, and the tolerance is {tolerance:g}.")
    return Accuracy(metrics, str(mismatches[0]) if mismatches else None)


def _shapes(batches: Batches) -> list[list[Sequence[int]]]:
    return [[tensor.shape for tensor in batch] for batch in batches]


def _element_mismatches(expected: Batches, actual: Batches, names: list[str], tolerance: float) -> list[Difference]:
    def snapshot(batch: Sequence[Tensor]) -> Snapshot:
        return Snapshot(dict(zip(names, batch, strict=True)), True, ())

    element_tolerance = Tolerance(_ELEMENT_TOLERANCE_FACTOR * tolerance, None, False)
    mismatches: list[Difference] = []
    for expected_batch, actual_batch in zip(expected, actual, strict=True):
        mismatches += differences(snapshot(expected_batch), snapshot(actual_batch), element_tolerance)
    return mismatches


def _worst_errors(expected: Batches, actual: Batches) -> dict[str, float]:
    """Return the error metrics of the worst output. Only outputs of floats have a `max_error`."""
    largest_errors, relative_errors = [], []
    for index, tensor in enumerate(expected[0]):
        expected_output = [batch[index] for batch in expected]
        actual_output = [batch[index] for batch in actual]
        if tensor.dtype in RTOL:
            errors = _float_errors(expected_output, actual_output)
            largest_errors.append(errors.largest)
            relative_errors.append(errors.relative)
        else:
            relative_errors.append(_share_that_differs(expected_output, actual_output))
    worst = {"max_error": max(largest_errors)} if largest_errors else {}
    return worst | {"relative_error": max(relative_errors, default=0.0)}


def _top_classes(batches: Batches) -> np.ndarray:
    """Return the class with the highest score in the first output, for each sample."""
    return np.concatenate([decode(scores).reshape(scores.shape).argmax(-1) for scores, *_ in batches])


def _share_that_differs(expected: Sequence[Tensor], actual: Sequence[Tensor]) -> float:
    expected_values = np.concatenate([decode(tensor) for tensor in expected])
    actual_values = np.concatenate([decode(tensor) for tensor in actual])
    return float(np.mean(expected_values != actual_values)) if expected_values.size else 0.0


def _float_errors(expected: Sequence[Tensor], actual: Sequence[Tensor]) -> _Errors:
    """Return the errors of one output over all batches, leaving out the elements that are not meant to be finite."""
    largest = error_squares = expected_squares = 0.0
    for expected_values, actual_values in zip(map(decode, expected), map(decode, actual), strict=True):
        finite = np.isfinite(expected_values)
        error = np.abs(actual_values[finite].astype(np.result_type(actual_values, float)) - expected_values[finite])
        if not np.isfinite(error).all():
            return _Errors(math.inf, math.inf)
        largest = max(largest, float(error.max(initial=0)))
        error_squares += float(error @ error)
        expected_squares += float(np.linalg.norm(np.abs(expected_values[finite]).astype(float)) ** 2)
    if not expected_squares:
        return _Errors(largest, math.inf if error_squares else 0.0)
    return _Errors(largest, math.sqrt(error_squares / expected_squares))
