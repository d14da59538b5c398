"""Judges a row's outputs against the reference outputs.

An fp32 row must give the same numbers, within a tolerance. A lossy row is judged by what its outputs decide, and by
the tolerance where they decide nothing or the inputs are random.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from abreast.commands.model import decisions
from abreast.commands.model.decisions import Array
from abreast.commands.model.limits import DEFAULT_LABEL_LIMIT, DEFAULT_LIMITS, Limit
from abreast.common.errors import UsageError, suggest
from abreast.results.metrics import METRICS, SIGNS, Direction, spec_of
from abreast.results.outputs import RTOL, Difference, Tolerance, decode, differences
from abreast.results.row import Metric, new_metric
from abreast.worker.models import samples
from abreast.worker.models.spec import SCORE_TASKS, OutputBatches, Reference
from abreast.worker.protocol import Snapshot, Tensor

_DECISION_METRICS = (*decisions.SCORE_METRICS, *decisions.EMBEDDING_METRICS, *decisions.LABEL_METRICS)
_NEED_REAL_INPUTS = ("top1_agreement", "neighbor_agreement")  # On random inputs, most choices are nearly tied.
_ELEMENT_TOLERANCE_FACTOR = 10  # A single element may be further off than the output as a whole.
_GROSS_ERROR = 0.5  # An order or a cosine can hold while the numbers are as far off as this.
_MIN_SPREAD = 1e-5  # of an output's size; less than this may be the rounding of equal values


class Criteria(NamedTuple):
    tolerance: float
    is_lossy: bool = False
    is_tolerance_given: bool = False  # by the user, so that it holds for every output
    required: Sequence[Limit] = ()  # by the user, in place of the default limits


class Accuracy(NamedTuple):
    metrics: dict[str, Metric]
    mismatch: str | None  # why the outputs do not match
    limits: Sequence[str] = ()  # those that they were held to
    is_broken: bool = False  # a lower precision does not explain the mismatch, such as another shape or a NaN


class _Output(NamedTuple):
    """One output of the model, over all batches."""

    name: str
    expected: list[Tensor]
    actual: list[Tensor]

    @property
    def is_float(self) -> bool:
        return self.expected[0].dtype in RTOL


class _Figure(NamedTuple):
    value: float
    basis: int | None = None  # the number of decisions or samples behind it


type _Figures = dict[str, _Figure]


def judge_accuracy(
    reference: Reference, actual: OutputBatches, criteria: Criteria, user_figures: Mapping[str, float] | None = None
) -> Accuracy:
    """Compare a row's outputs with the reference. Each is judged by itself, so that none hides another's error."""
    count = len(reference.outputs[0])
    if wrong_counts := set(map(len, actual)) - {count}:
        return Accuracy({}, f"{min(wrong_counts)} outputs, expected {count}", is_broken=True)
    outputs = [
        _Output(
            "output" if count == 1 else f"output {index}",
            [batch[index] for batch in reference.outputs],
            [batch[index] for batch in actual],
        )
        for index in range(count)
    ]
    if fault := next(_faults(outputs), None):
        return Accuracy({}, fault, is_broken=True)

    by_output = [
        _error_figures(output) | _decision_figures(reference, index, output) for index, output in enumerate(outputs)
    ]
    figures = _worst(by_output)
    figures |= {name: _Figure(value, reference.samples) for name, value in (user_figures or {}).items()}
    mismatches: list[str] = []
    limits: list[Limit] = []
    for index, output in enumerate(outputs):
        if _is_held_to_tolerance(reference, index, criteria):
            limits.append(Limit("relative_error", "<=", criteria.tolerance))
            mismatches += _tolerance_mismatches(reference, index, output, by_output[index], criteria)
        if criteria.is_lossy and not criteria.required:
            defaults = _default_limits(reference, index, by_output[index])
            limits += defaults
            mismatches += _missed(defaults, by_output[index], _advice(reference, index))
            mismatches += _gross_errors(reference, index, output, criteria)
    limits += criteria.required
    mismatches += _missed(criteria.required, figures)
    metrics = {
        name: new_metric(name, better=_direction(name, criteria), value=figure.value, calls=figure.basis)
        for name, figure in figures.items()
        if math.isfinite(figure.value)
    }
    return Accuracy(metrics, next(iter(mismatches), None), list(dict.fromkeys(map(str, limits))))


def check_names(reference: Reference, required: Sequence[Limit]) -> None:
    """Raise unless the user's metrics have names of their own, and each required metric can be measured."""
    for name in reference.user_metrics:
        if name in METRICS and name not in _DECISION_METRICS:
            raise UsageError(f"--metric gives a figure called {name!r}, which is one of abreast's own. Rename it.")
    if not required:
        return
    known = [*judge_accuracy(reference, reference.outputs, Criteria(0)).metrics, *reference.user_metrics]
    for limit in required:
        if limit.metric in known:
            continue
        if limit.metric in decisions.LABEL_METRICS:
            advice = "Give --labels FILE."
        elif limit.metric in _DECISION_METRICS:
            advice = f"These outputs and samples give only: {', '.join(known)}."
        else:
            advice = suggest(limit.metric, known)
        raise UsageError(f"--require names {limit.metric}, which cannot be measured here. {advice}")


# Faults.


def _faults(outputs: Sequence[_Output]) -> Iterator[str]:
    """Yield the differences that no loss of precision explains."""
    for output in outputs:
        for expected, actual in zip(output.expected, output.actual, strict=True):
            if expected.shape != actual.shape:
                yield str(Difference(output.name, f"shape {list(actual.shape)}, expected {list(expected.shape)}"))
            elif lost := int(np.sum(np.isfinite(decode(expected)) & ~np.isfinite(decode(actual)))):
                yield str(Difference(output.name, f"{lost:,} values are NaN or infinite, and should be finite"))


# Figures.


def _error_figures(output: _Output) -> _Figures:
    """Return the errors of the numbers, leaving out those that are not meant to be finite.

    The error of an integer output is the share of its elements that differ.
    """
    pairs = zip(map(decode, output.expected), map(decode, output.actual), strict=True)
    if not output.is_float:
        differs = np.concatenate([expected != actual for expected, actual in pairs])
        return {"relative_error": _Figure(float(np.mean(differs)) if differs.size else 0.0)}
    largest = error_squares = expected_squares = 0.0
    for expected, actual in pairs:
        finite = np.isfinite(expected)
        error = np.abs(actual[finite].astype(np.result_type(actual, float)) - expected[finite])
        largest = max(largest, float(error.max(initial=0)))
        error_squares += float(error @ error)
        expected_squares += float(np.linalg.norm(np.abs(expected[finite]).astype(float)) ** 2)
    relative = _ratio(math.sqrt(error_squares), math.sqrt(expected_squares))
    return {"max_error": _Figure(largest), "relative_error": _Figure(relative)}


def _ratio(error: float, size: float) -> float:
    if size:
        return error / size
    return math.inf if error else 0.0


def _joined(reference: Reference, tensors: Sequence[Tensor]) -> Array:
    parts = [decode(tensor).reshape(tensor.shape) for tensor in tensors]
    joined: Array = samples.join(parts, reference.batch_size, reference.samples)
    return joined


def _judged_positions(reference: Reference, expected: Array) -> Array:
    """Return which rows of an output count: those that are not padding, and in which the reference has numbers."""
    is_judged: Array = np.isfinite(expected.max(-1))
    if reference.masks and (mask := _joined(reference, reference.masks)).shape == is_judged.shape:
        is_judged &= mask != 0
    return is_judged


def _decision_figures(reference: Reference, index: int, output: _Output) -> _Figures:
    task = reference.tasks[index].task
    if task not in DEFAULT_LIMITS:
        return {}
    expected, actual = _joined(reference, output.expected), _joined(reference, output.actual)
    is_judged = _judged_positions(reference, expected)
    if not is_judged.any():
        return {}
    if task == "embeddings":
        pooled = [_mean_over_positions(array, is_judged) for array in (expected, actual)]
        return _counted(decisions.embedding_figures(*pooled), len(pooled[0]))
    figures = _counted(decisions.score_figures(expected[is_judged], actual[is_judged]), int(is_judged.sum()))
    if index == 0 and reference.labels:
        labels = samples.unpack(reference.labels)
        if labels.shape == is_judged.shape and (is_labelled := is_judged & (labels >= 0)).any():
            label_figures = decisions.label_figures(expected[is_labelled], actual[is_labelled], labels[is_labelled])
            figures |= _counted(label_figures, int(is_labelled.sum()))
    return figures


def _mean_over_positions(array: Array, is_judged: Array) -> Array:
    """Return one embedding for each sample, as sentence encoders pool theirs."""
    return np.stack([sample[keep].mean(0) for sample, keep in zip(array, is_judged, strict=True) if keep.any()])


def _counted(values: Mapping[str, float], count: int) -> _Figures:
    return {name: _Figure(value, count) for name, value in values.items()}


def _worst(by_output: Sequence[_Figures]) -> _Figures:
    worst: _Figures = {}
    for figures in by_output:
        for name, figure in figures.items():
            sign = SIGNS[spec_of(name).better]
            if name not in worst or sign * figure.value > sign * worst[name].value:
                worst[name] = figure
    return worst


def _direction(name: str, criteria: Criteria) -> Direction:
    """Return which way a metric is better. For one of the user's, only its limit can say."""
    if name in METRICS:
        return METRICS[name].better
    is_capped = any(limit.metric == name and limit.sign.startswith("<") for limit in criteria.required)
    return "lower" if is_capped else "higher"


# Limits.


def _is_held_to_tolerance(reference: Reference, index: int, criteria: Criteria) -> bool:
    if not criteria.is_lossy or criteria.is_tolerance_given:
        return True
    if any(
        limit.metric not in _DECISION_METRICS or limit.metric in reference.user_metrics for limit in criteria.required
    ):
        return False  # The user's own measure speaks for all the outputs.
    return reference.tasks[index].task == "values" or (reference.inputs == "random" and not criteria.required)


def _default_limits(reference: Reference, index: int, figures: _Figures) -> list[Limit]:
    limits = [*DEFAULT_LIMITS.get(reference.tasks[index].task, ()), DEFAULT_LABEL_LIMIT]
    unfit = _NEED_REAL_INPUTS if reference.inputs == "random" else ()
    return [limit for limit in limits if limit.metric in figures and limit.metric not in unfit]


def _advice(reference: Reference, index: int) -> str:
    task, is_guess = reference.tasks[index]
    return f" The output was taken for scores of {task}. If it is not, give --task." if is_guess else ""


def _missed(limits: Sequence[Limit], figures: _Figures, advice: str = "") -> Iterator[str]:
    for limit in limits:
        value = figures[limit.metric].value if limit.metric in figures else math.nan
        if not limit.allows(value):
            yield f"The {spec_of(limit.metric).label} is {value:.4g}, and the limit is {limit}.{advice}"


def _tolerance_mismatches(
    reference: Reference, index: int, output: _Output, figures: _Figures, criteria: Criteria
) -> Iterator[str]:
    tolerance = criteria.tolerance
    if (relative := figures["relative_error"].value) > tolerance:
        yield f"The relative error is {relative:.2g}, and the tolerance is {tolerance:g}."
        return
    if output.is_float or not criteria.is_lossy:
        element_tolerance = Tolerance(_ELEMENT_TOLERANCE_FACTOR * tolerance, None, False)
        for pair in zip(output.expected, output.actual, strict=True):
            expected, actual = (Snapshot({output.name: tensor}, True, ()) for tensor in pair)
            if difference := next(differences(expected, actual, element_tolerance), None):
                yield str(difference)
                return
    task, is_guess = reference.tasks[index]
    may_be_scores = task in SCORE_TASKS or (is_guess and index == 0)
    if criteria.is_lossy and may_be_scores and not criteria.is_tolerance_given:
        error = _error_without_offsets(_joined(reference, output.expected), _joined(reference, output.actual))
        if error > tolerance:
            yield f"Without each row's common offset, the relative error is {error:.2g}, above {tolerance:g}."


def _error_without_offsets(expected: Array, actual: Array) -> float:
    """Return the relative error after each row's mean is taken out. Adding a constant to scores changes nothing."""
    finite = np.isfinite(expected).all(-1)
    expected, error = expected[finite], actual[finite] - expected[finite]
    spread = float(np.linalg.norm(expected - expected.mean(-1, keepdims=True)))
    if spread <= _MIN_SPREAD * np.linalg.norm(expected):
        return 0.0
    return float(np.linalg.norm(error - error.mean(-1, keepdims=True))) / spread


def _gross_errors(reference: Reference, index: int, output: _Output, criteria: Criteria) -> Iterator[str]:
    """Yield a mismatch if most rows of scores or embeddings are far off, whatever they decide.

    Where the task is only a guess, the output may be plain values, so its typical row must keep to the tolerance.
    """
    task, is_guess = reference.tasks[index]
    if task not in DEFAULT_LIMITS:
        return
    expected, actual = _joined(reference, output.expected), _joined(reference, output.actual)
    is_judged = _judged_positions(reference, expected) & np.isfinite(expected).all(-1)
    if not is_judged.any():
        return
    expected, actual = expected[is_judged], actual[is_judged]
    errors, sizes = (np.linalg.norm(rows, axis=-1).tolist() for rows in (actual - expected, expected))
    median = float(np.median(list(map(_ratio, errors, sizes, strict=True))))
    bound = criteria.tolerance if is_guess else max(_GROSS_ERROR, criteria.tolerance)
    if median > bound:
        advice = " If only what the output decides matters, give --task." if is_guess else ""
        yield f"The median row of the {output.name} has a relative error of {median:.2g}, above {bound:g}.{advice}"
