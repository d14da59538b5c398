"""One figure for what a call does to the parameters of torch modules, as a training step does.

The new weights themselves would raise false alarms: Adam makes a full step of a gradient that is rounding error.
"""

from typing import Any

from abreast.worker import inputs, tensors
from abreast.worker.api import Work

PATH = "step of the weights"
STATEFUL = "depends on earlier calls"
"""Stands for the figure where an optimizer has momentum, say."""


class Step:
    def __init__(self, work: Work) -> None:
        self._before = {
            f"{path}.{name}": (weight, weight.detach().clone())
            for path, part in inputs.parts(work)
            if tensors.is_module(part)
            for name, weight in part.named_parameters()
        }

    def parts(self, caught: dict[str, Any]) -> dict[str, float]:
        """The change along the gradients that were caught, or else along itself. Nothing, if there was none."""
        sizes = []
        for path, (weight, was) in self._before.items():
            if (change := (weight.detach() - was).nan_to_num().cpu()).any():
                along = caught[path].to_dense() if path in caught else change
                sizes.append(float((change.cdouble() * along.cdouble().conj()).real.sum()))
        return {PATH: sum(sizes)} if sizes else {}
