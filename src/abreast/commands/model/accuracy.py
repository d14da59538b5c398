"""How far a model's outputs are from its right answers, and whether that is near enough for its precision."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from abreast.results.outputs import RTOL, Difference, Tolerance, decode, differences
from abreast.results.row import Metric, new_metric
from abreast.worker.protocol import Snapshot, Tensor

TOLERANCES = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 5e-2, "autocast": 5e-2, "int8": 1e-1}
"""Of the relative error."""
_ELEMENT = 10  # times the tolerance, for any one element

Batches = Sequence[Sequence[Tensor]]


class Accuracy(NamedTuple):
    metrics: dict[str, Metric]
    fault: str | None


def accuracy(
    expected: Batches, actual: Batches, tolerance: float, is_classifier: bool, is_lossy: bool = False
) -> Accuracy:
    """Each output is judged by itself, so that a large one cannot hide a small one's error.

    The error of whole numbers is the share that differ, and only a lossy precision may have any.
    """
    if (wanted := len(expected[0])) != (count := len(actual[0])):
        return Accuracy({}, f"{count} outputs, expected {wanted}")
    floats = [place for place in range(wanted) if expected[0][place].dtype in RTOL]
    faults: list[Difference] = []
    for right, own in zip(expected, actual, strict=True):
        names = ["output"] if wanted == 1 else [f"output {place}" for place in range(wanted)]
        sides = [Snapshot(dict(zip(names, side, strict=True)), True, ()) for side in (right, own)]
        faults += differences(sides[0], sides[1], Tolerance(_ELEMENT * tolerance, None, False))
    if any(a.shape != b.shape for pair in zip(expected, actual, strict=True) for a, b in zip(*pair, strict=True)):
        return Accuracy({}, str(next(fault for fault in faults if fault.structural)))
    if is_lossy:
        faults = [fault for fault in faults if names.index(fault.path) in floats]
    pairs = [([batch[place] for batch in expected], [batch[place] for batch in actual]) for place in range(wanted)]
    errors = [_errors(*pairs[place]) for place in floats]
    shares = [_share(*pair) for place, pair in enumerate(pairs) if place not in floats]
    relative = max([*(error for _, error in errors), *shares], default=0.0)
    figures = ({"max_error": max(errors)[0]} if errors else {}) | {"relative_error": relative}
    metrics = {name: new_metric(name, value=value) for name, value in figures.items() if math.isfinite(value)}
    if is_classifier:
        picks = [
            np.concatenate([decode(b[0]).reshape(b[0].shape).argmax(-1) for b in side]) for side in (expected, actual)
        ]
        metrics["top1_agreement"] = new_metric(
            "top1_agreement", value=float(np.mean(picks[0] == picks[1])), calls=len(picks[0])
        )
    if tolerance < relative < math.inf:
        return Accuracy(metrics, f"The relative error is {relative:.2g}, and the tolerance {tolerance:g}.")
    return Accuracy(metrics, str(faults[0]) if faults else None)


def _share(expected: Sequence[Tensor], actual: Sequence[Tensor]) -> float:
    """Of the elements that differ."""
    right, own = (np.concatenate(list(map(decode, side))) for side in (expected, actual))
    return float(np.mean(right != own)) if right.size else 0.0


def _errors(expected: Sequence[Tensor], actual: Sequence[Tensor]) -> tuple[float, float]:
    """The largest, and the norm of all over the norm of what was expected."""
    largest = squares = scale = 0.0
    for right, own in zip(map(decode, expected), map(decode, actual), strict=True):
        finite = np.isfinite(right)
        error = np.abs(own[finite].astype(np.result_type(own, float)) - right[finite])
        if not np.isfinite(error).all():
            return math.inf, math.inf
        largest = max(largest, float(error.max(initial=0)))
        squares += float(error @ error)
        scale += float(np.linalg.norm(np.abs(right[finite]).astype(float)) ** 2)
    return largest, math.sqrt(squares / scale) if scale else math.inf if squares else 0.0
