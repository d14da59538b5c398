"""Finds the differences between a case's outputs that randomness does not explain. `ab`, `run` and `tune` use this.

They differ only in when they capture outputs: see `output_check.py` and commands/tune/trials.py. Whether two values
are close enough is decided in results/outputs.py.
"""

import itertools
import re
from typing import NamedTuple

from abreast.engine import constants
from abreast.results import state
from abreast.results.outputs import Difference, Tolerance, differences, undecided
from abreast.worker.nodes import ORDER_PREFIX
from abreast.worker.protocol import CapturedOutputs, CaseInfo, Snapshot

type Differences = dict[str, Difference]
"""Differences by their paths, such as `output['logits']`."""


class OutputComparison(NamedTuple):
    differences: Differences
    gaps: list[str]  # a sentence for each place that can be called neither equal nor different
    has_values: bool  # whether anything was compared


def diff_outputs(case: CaseInfo, expected: Snapshot, actual: Snapshot, *, same_dtype: bool = False) -> Differences:
    """Return where two outputs differ by more than the case's tolerance. `same_dtype` is for versions of one work."""
    return _diff_with_state(case, expected, actual, same_dtype)[0].differences


def compare_outputs(case: CaseInfo, expected: Snapshot, actual: Snapshot, *, same_dtype: bool) -> OutputComparison:
    """Return the differences, as `diff_outputs` does, and also what could not be compared."""
    result, compared = _diff_with_state(case, expected, actual, same_dtype)
    return result._replace(gaps=uncompared(compared, actual) + result.gaps)


def uncompared(expected: Snapshot, actual: Snapshot) -> list[str]:
    """Return a sentence for each place where two outputs can be called neither equal nor different."""
    places = itertools.islice(undecided(expected, actual), constants.MAX_DIFFERENCES)
    return [f"Not all of {place.path} can be compared, because {place.text}." for place in places]


def _diff_with_state(
    case: CaseInfo, expected: Snapshot, actual: Snapshot, same_dtype: bool
) -> tuple[OutputComparison, Snapshot]:
    """Return the comparison, and the expected snapshot without the state that does not count."""
    tolerance = Tolerance(case.rtol, case.atol, same_dtype)

    def are_equal(expected_name: str, actual_name: str) -> bool:
        if expected_name not in expected.parts or actual_name not in actual.parts:
            return False
        renamed = expected._replace(parts={actual_name: expected.parts[expected_name]})
        return not any(differences(renamed, actual, tolerance))

    if same_dtype:
        plan = state.compare_versions(expected.state, actual.state, are_equal)
    else:
        plan = state.compare_variants(expected.state, actual.state, has_output=expected.has_values)
    compared = expected._replace(
        parts={name: part for name, part in expected.parts.items() if name not in plan.ignored}
    )
    found = itertools.islice(differences(compared, actual, tolerance), constants.MAX_DIFFERENCES)
    by_path = {name: Difference(name, text, structural=True) for name, text in plan.faults.items()}
    gaps = [*expected.gaps, *actual.gaps, *plan.gaps]
    # Nobody promises the order in which a dict of state was filled, and a quicker algorithm often has another.
    state_orders = tuple(ORDER_PREFIX + name for name in state.changed_parts(expected.state))
    for difference in found:
        if difference.path.startswith(ORDER_PREFIX) and difference.path.startswith(state_orders):
            gaps.append(f"Only the {difference.path} differs: {difference.text}.")
        else:
            by_path.setdefault(difference.path, difference)
    has_values = plan.has_values or (expected.has_values and actual.has_values)
    return OutputComparison(by_path, gaps, has_values), compared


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
            key = _for_any_call(path)
            self._structure_varies[key] = self._structure_varies.get(key, False) or difference.structural

    def unexplained(self, candidates: Differences) -> list[Difference]:
        """Return the differences that randomness does not explain. Random values do not explain another shape."""
        varying_items = tuple(f"{path}[" for path, varies in self._structure_varies.items() if varies)

        def is_explained(difference: Difference) -> bool:
            key = _for_any_call(difference.path)
            if key.removeprefix(ORDER_PREFIX).startswith(varying_items):
                return True
            if key not in self._structure_varies:
                return False
            return self._structure_varies[key] or not difference.structural

        return [difference for difference in candidates.values() if not is_explained(difference)]


def _for_any_call(path: str) -> str:
    """Return a path without the number of its call. Runs make more or fewer later calls, as their time allows."""
    return re.sub(r"\bcall \d+", "a later call", path, count=1)
