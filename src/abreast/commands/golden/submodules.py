"""Keeps a few figures about each torch submodule's output, which show where a model leaves its golden.

They only explain a difference in the results, and never make one.
"""

import contextlib
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from abreast.results.outputs import RTOL, decode
from abreast.worker.gradients import scramble
from abreast.worker.protocol import Tensor

_PROJECTIONS = 3  # An error is seldom at right angles to this many random directions.


def summaries(outputs: Mapping[str, Tensor]) -> dict[str, str]:
    """Return a line of figures for each submodule."""
    return {name: " ".join(f"{figure:.7g}" for figure in _figures(tensor)) for name, tensor in outputs.items()}


def first_that_differs(stored: Mapping[str, str], outputs: Mapping[str, Tensor]) -> str | None:
    for name, tensor in outputs.items():
        with contextlib.suppress(KeyError, ValueError):  # The submodule is new, or its line is damaged.
            expected = np.array(stored[name].split(), float)
            tolerance = max(RTOL.get(tensor.dtype, 0.0), RTOL["float32"]) * np.abs(expected).max()
            if not np.allclose(_figures(tensor), expected, rtol=0, atol=tolerance):
                return name
    return None


def _figures(tensor: Tensor) -> NDArray[np.float64]:
    """Return the root mean square, and projections that an error moves by about its own root mean square."""
    values = np.nan_to_num(decode(tensor).real.astype(float), posinf=0, neginf=0)
    indices = np.arange(values.size)
    sums = [np.linalg.norm(values), *(values @ scramble(indices, salt) for salt in range(_PROJECTIONS))]
    return np.array([total / max(1, values.size) ** 0.5 for total in sums], float)
