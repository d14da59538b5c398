"""Finds the differences between a case's outputs that randomness does not explain. `ab`, `run` and `tune` use this.

They differ only in when they capture outputs: see `output_check.py` and commands/tune/trials.py. Whether two values
are close enough is decided in results/outputs.py.
"""

import itertools

from abreast.engine import constants
from abreast.results.outputs import Difference, Tolerance, differences, undecided
from abreast.worker.nodes import ORDER_PREFIX
from abreast.worker.protocol import CapturedOutputs, CaseInfo, Snapshot

type Differences = dict[str, Difference]
"""Differences by their paths, such as `output['logits']`."""


def diff_outputs(case: CaseInfo, expected: Snapshot, actual: Snapshot, *, same_dtype: bool = False) -> Differences:
    """Return where two outputs differ by more than the case's tolerance."""
    all_differences = differences(expected, actual, Tolerance(case.rtol, case.atol, same_dtype))
    return {difference.path: difference for difference in itertools.islice(all_differences, constants.MAX_DIFFERENCES)}


def uncompared(expected: Snapshot, actual: Snapshot) -> list[str]:
    """Return a sentence for each place where two outputs can be called neither equal nor different."""
    places = itertools.islice(undecided(expected, actual), constants.MAX_DIFFERENCES)
    return [f"Not all of {place.path} can be compared, because {place.text}." for place in places]


def random_inputs(first: CapturedOutputs, second: CapturedOutputs) -> tuple[str, ...]:
    """Return the names of the arguments that differ between two set-ups of the same code."""
    return tuple(name for name, checksum in first.inputs.items() if second.inputs.get(name) != checksum)


class RandomOutputs:
    """The parts of an output that have differed between runs of the same code."""

    def __init__(self) -> None:
        self._structure_varies: dict[str, bool] = {}  # by path

    @property
    def paths(self) -> list[str]:
        """The paths of the random values. An order that follows the hash seed leaves all the values comparable."""
        return [path for path in self._structure_varies if not path.startswith(ORDER_PREFIX)]

    def learn(self, case: CaseInfo, first: Snapshot, second: Snapshot) -> None:
        """Take every difference between two outputs of the same code to be random."""
        for path, difference in diff_outputs(case, first, second, same_dtype=True).items():
            self._structure_varies[path] = self._structure_varies.get(path, False) or difference.structural

    def unexplained(self, candidates: Differences) -> list[Difference]:
        """Return the differences that randomness does not explain. Random values do not explain another shape."""
        varying_items = tuple(f"{path}[" for path, varies in self._structure_varies.items() if varies)

        def is_explained(difference: Difference) -> bool:
            if difference.path.removeprefix(ORDER_PREFIX).startswith(varying_items):
                return True
            if difference.path not in self._structure_varies:
                return False
            return self._structure_varies[difference.path] or not difference.structural

        return [difference for difference in candidates.values() if not is_explained(difference)]
