"""Reads the labels of `--labels`, and calls the function of `--metric`."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from abreast.common.errors import UsageError
from abreast.worker.models import raw_inputs, samples, sources
from abreast.worker.models.sources import LoadedModel
from abreast.worker.models.spec import SCORE_TASKS, ModelCase, Task
from abreast.worker.signatures import signature_of

_ARGUMENT_ALIASES = {"actual": "outputs", "expected": "reference", "y_pred": "outputs", "y_true": "labels"}
_ARGUMENTS = ("outputs", "reference", "labels", "inputs")


def read_labels(path: str, loaded: LoadedModel, sample_count: int) -> Any:
    """Return the labels as an array with a row for each sample. The model's class names become their numbers."""
    if path.endswith(".npz"):
        with np.load(path) as file:
            if len(file) != 1:
                raise UsageError(f"--labels must hold one tensor, not {len(file)}.")
            [labels] = file.values()
    else:
        labels = _parse_labels([line.strip() for line in raw_inputs.read_lines(path)], loaded)
    if labels.shape[:1] != (sample_count,):
        raise UsageError(f"--labels has {len(np.atleast_1d(labels)):,} labels, but there are {sample_count:,} inputs.")
    if labels.dtype.kind == "f" and np.isfinite(labels).all() and not (labels % 1).any():
        return labels.astype("int64")
    return labels


def _parse_labels(words: list[str], loaded: LoadedModel) -> Any:
    number_of_class = {name.lower(): number for number, name in getattr(loaded.config, "id2label", {}).items()}
    if all(word.lower() in number_of_class for word in words):
        return np.array([number_of_class[word.lower()] for word in words])
    try:
        return np.array(words, float)
    except ValueError:
        return np.array(words)


def are_classes(labels: Any, task: Task, scores_shape: Sequence[int], is_required: bool) -> bool:
    """Return whether the labels name a class for each row of the first output. Negative ones name none."""
    if task not in SCORE_TASKS:
        problem = f"the first output is judged as {task}, not as scores. Give --task classes, or give --metric"
    elif labels.dtype.kind not in "biu":
        problem = "they are neither whole numbers nor all among the model's class names"
    elif list(labels.shape[1:]) != list(scores_shape[1:-1]):
        problem = f"they have the shape {list(labels.shape)}, and the scores have {list(scores_shape)} in a batch"
    elif not 0 <= labels.max() < scores_shape[-1]:
        problem = f"they go up to {labels.max()}, and the model's classes go from 0 to {scores_shape[-1] - 1}"
    else:
        return True
    if is_required:
        raise UsageError(f"--labels gives no accuracy, because {problem}.")
    return False


def save_labels(inputs_prefix: str, labels: Any) -> None:
    np.save(f"{inputs_prefix}-labels.npy", labels)


def reference_prefix(case: ModelCase) -> str:
    return f"{case.inputs_prefix}-reference"


def evaluate(case: ModelCase, outputs: Iterable[samples.Batch]) -> dict[str, float]:
    """Return the figures that the user's function gives for these outputs, by name."""
    if not case.metric:
        return {}
    path, _, name = case.metric.rpartition(":")
    function = sources.import_name(path, name)
    if not callable(function):
        raise UsageError(f"--metric must name a function, and {name} is {type(function).__name__}.")

    def joined(batches: Iterable[samples.Batch]) -> Any:
        arrays = [samples.join(parts, case.batch_size, case.samples) for parts in zip(*batches, strict=True)]
        return arrays[0] if len(arrays) == 1 else arrays

    def labels() -> Any:
        if not case.has_labels:
            raise UsageError(f"The metric {name} takes labels. Give --labels FILE.")
        return np.load(f"{case.inputs_prefix}-labels.npy")

    providers: dict[str, Callable[[], Any]] = {
        "outputs": lambda: joined(outputs),
        "reference": lambda: joined(samples.read_batches(reference_prefix(case))),
        "inputs": lambda: joined(samples.read_batches(case.inputs_prefix)),
        "labels": labels,
    }
    meanings = _parameter_meanings(function, name, case.has_labels)
    result = function(**{parameter: providers[meaning]() for parameter, meaning in meanings.items()})
    figures = result if isinstance(result, Mapping) else {name: result}
    try:
        return {str(key): float(value) for key, value in figures.items()}
    except (TypeError, ValueError):
        raise UsageError(f"{name} must return a number or a dict of numbers, not {type(result).__name__}.") from None


def _parameter_meanings(function: Callable[..., Any], name: str, has_labels: bool) -> dict[str, str]:
    """Return what each of the function's parameters is given. Those with other names go by their order."""
    meanings = {}
    unknown = []
    for parameter in signature_of(function).parameters.values():
        meaning = _ARGUMENT_ALIASES.get(parameter.name, parameter.name)
        is_required = parameter.default is inspect.Parameter.empty
        if meaning in _ARGUMENTS:
            if meaning != "labels" or has_labels or is_required:
                meanings[parameter.name] = meaning
        elif is_required and parameter.kind is inspect.Parameter.POSITIONAL_OR_KEYWORD:
            unknown.append(parameter.name)
    in_order = ("outputs", "labels" if has_labels else "reference")
    remaining = [meaning for meaning in in_order if meaning not in meanings.values()]
    meanings.update(zip(unknown, remaining, strict=False))
    if len(unknown) > len(remaining) or "outputs" not in meanings.values():
        raise UsageError(f"{name} must take `outputs`, and may also take `reference`, `labels` and `inputs`.")
    return meanings
