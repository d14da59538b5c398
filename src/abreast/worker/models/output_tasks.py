"""Finds out what each output of a model is used for, so that it can be judged by what it decides."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from abreast.common.errors import UsageError
from abreast.worker.models import samples
from abreast.worker.models.sources import LoadedModel
from abreast.worker.models.spec import SCORE_TASKS, OutputBatches, OutputTask, Task

_SCORES_NAME = re.compile("logit|prob")
_EMBEDDINGS_NAME = re.compile("embed|last_hidden_state|pooler_output")
_BY_PRODUCT_NAME = re.compile("hidden_state|attentions|past_key_values|^present")
_MIN_VOCABULARY = 5000  # A model that scores this many things at each position predicts tokens.
_UNIT_NORM_TOLERANCE = 1e-3


def find_tasks(
    loaded: LoadedModel, names: Sequence[str], expected: OutputBatches, requested: Task | None
) -> list[OutputTask]:
    """Return the task of each output. `requested` is the user's choice for the first one."""
    tasks = []
    padded_names = [*names, *[""] * len(expected[0])]
    for index, tensor in enumerate(expected[0]):
        is_table = (
            "float" in tensor.dtype
            and len(tensor.shape) > 1
            and tensor.shape[-1] > 1
            and bool(tensor.data)
            and all(batch[index].shape == tensor.shape for batch in expected)
        )
        if index == 0 and requested:
            if requested != "values" and not is_table:
                raise UsageError(
                    f"The first output cannot be judged as {requested}: it is {tensor.dtype} {list(tensor.shape)}, "
                    "and that needs rows of several floats, in the same shape for every batch."
                )
            tasks.append(OutputTask(requested))
        elif is_table and len(tensor.shape) <= 3:
            tasks.append(_task_of(loaded, padded_names[index].lower(), samples.unpack(tensor), is_first=index == 0))
        else:
            tasks.append(OutputTask("values"))
    if tasks[0].task in SCORE_TASKS:
        for index in range(1, len(tasks)):
            if _BY_PRODUCT_NAME.search(padded_names[index]):
                tasks[index] = OutputTask("by-product")
    return tasks


def _task_of(loaded: LoadedModel, name: str, array: Any, is_first: bool) -> OutputTask:
    """Return the task of a table of floats, from its name or else from its contents."""
    width = array.shape[-1]
    scores_tokens = width == _vocabulary_size(loaded) or (array.ndim == 3 and width >= _MIN_VOCABULARY)
    if _SCORES_NAME.search(name):
        if getattr(loaded.config, "problem_type", None) in ("regression", "multi_label_classification"):
            return OutputTask("values")  # The highest score decides nothing there.
        return OutputTask("tokens" if scores_tokens else "classes")
    if _EMBEDDINGS_NAME.search(name) or np.allclose(np.linalg.norm(array, axis=-1), 1, atol=_UNIT_NORM_TOLERANCE):
        return OutputTask("embeddings")
    if is_first and scores_tokens:
        return OutputTask("tokens", is_guess=True)
    return OutputTask("classes" if is_first and array.ndim == 2 else "values", is_guess=True)


def _vocabulary_size(loaded: LoadedModel) -> int | None:
    """Return the number of rows in the model's largest table of embeddings."""
    if loaded.module is None:
        return None
    sizes = [getattr(layer, "num_embeddings", None) for layer in loaded.module.modules()]
    return max((size for size in sizes if isinstance(size, int)), default=None)
