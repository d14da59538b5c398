"""Decides which parts of two works' state are compared, for every command. `worker/state.py` finds that state.

State is not all result: a harmless change may rename a private attribute, represent it in another way, or add a
cache. So a difference counts only where both sides have a variable of one name and one kind. What the baseline wrote
and the other side has no counterpart for is a gap, which is neither a match nor a difference.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from abreast.worker.protocol import StateFact, StateFacts, state_part

type AreEqual = Callable[[str, str], bool]
"""Takes the names of an expected and an actual part, and returns whether their values match."""

_EMPTY_KINDS = ("NoneType", "object")


@dataclass
class StateComparison:
    ignored: set[str] = field(default_factory=set)  # the parts whose differences do not count
    faults: dict[str, str] = field(default_factory=dict)  # by part: one side writes there and the other does not
    gaps: list[str] = field(default_factory=list)  # whole sentences
    has_values: bool = False  # whether any value is compared


def changed_parts(facts: StateFacts) -> dict[str, StateFact]:
    """Return the parts that hold state, by name. An argument's own data is a result like the output, and is not one."""
    return {
        state_part(path, call): fact
        for call, table in facts.items()
        for path, fact in table.items()
        if fact.change != "none" and (fact.scope != "data" or call > 1)
    }


def compare_versions(expected: StateFacts, actual: StateFacts, are_equal: AreEqual) -> StateComparison:
    """Compare the state of two versions of the same work, which must write to the same places."""
    result = StateComparison(ignored={*changed_parts(expected), *changed_parts(actual)})
    for call in sorted(expected.keys() & actual.keys()):
        _CallComparer(_facts_after(expected, call), _facts_after(actual, call), call, are_equal, result).run()
    if _was_trained(expected) != _was_trained(actual):
        result.gaps.append("Only one side could be followed over several steps of training.")
    return result


def compare_variants(expected: StateFacts, actual: StateFacts, has_output: bool) -> StateComparison:
    """Compare the state of two ways to do the same job. Each may keep its own, so only what they share counts."""
    expected_parts, actual_parts = changed_parts(expected), changed_parts(actual)
    result = StateComparison(ignored={*expected_parts, *actual_parts})
    for name, fact in expected_parts.items():
        other = actual_parts.get(name)
        is_private_result = fact.scope == "private" and (fact.change == "returned" or not has_output)
        if other and other.kind == fact.kind and (fact.scope in ("data", "public") or is_private_result):
            result.ignored.discard(name)
            result.has_values |= fact.kind not in _EMPTY_KINDS
    return result


def _facts_after(facts: StateFacts, call: int) -> dict[str, StateFact]:
    never_changed = {path: fact for path, fact in facts.get(1, {}).items() if fact.change == "none"}
    return never_changed | facts[call]


def _was_trained(facts: StateFacts) -> bool:
    return any(fact.change == "returned" for call, table in facts.items() if call > 1 for fact in table.values())


class _CallComparer:
    """Adds what the state after one call shows to a result."""

    def __init__(
        self,
        expected: dict[str, StateFact],
        actual: dict[str, StateFact],
        call: int,
        are_equal: AreEqual,
        result: StateComparison,
    ) -> None:
        self._expected = expected
        self._actual = actual
        self._call = call
        self._are_equal = are_equal
        self._result = result
        self._new_paths = [path for path, fact in actual.items() if fact.change != "none" and path not in expected]

    def run(self) -> None:
        for path, before in self._expected.items():
            after = self._actual.get(path)
            if after is None:
                self._judge_missing(path, before)
            elif before.change != "none" and after.change != "none":
                self._judge_values(path, before, after)
            elif before.change != "none":
                self._judge_one_writer(path, before, after, "the work no longer writes to it")
            elif after.change != "none":
                self._judge_one_writer(path, after, before, "the work now writes to it")

    def _part(self, path: str) -> str:
        return state_part(path, self._call)

    def _judge_values(self, path: str, before: StateFact, after: StateFact) -> None:
        name = self._part(path)
        if before.scope == "data" and self._call == 1:
            return
        if before.scope == "memo" or after.scope == "memo":
            if not self._are_equal(name, name):
                self._result.gaps.append(f"{name} differs, but it is a cache, which may hold anything.")
        elif before.scope == "private" and not _are_alike(before.kind, after.kind):
            self._result.gaps.append(f"{name} is private, and has changed from {before.kind} to {after.kind}.")
        else:
            self._result.ignored.discard(name)
            self._result.has_values |= before.kind not in _EMPTY_KINDS

    def _judge_one_writer(self, path: str, written: StateFact, untouched: StateFact, fault: str) -> None:
        if "memo" in (written.scope, untouched.scope):
            return
        is_same_kind = _are_alike(_without_shape(written.kind), _without_shape(untouched.kind))
        is_made_earlier = written.change == "created" and is_same_kind
        if not is_made_earlier and (written.scope != "private" or is_same_kind):
            self._result.faults[self._part(path)] = fault
        elif is_made_earlier or written is self._expected[path]:
            self._result.gaps.append(f"{self._part(path)} is set at another time, or in another form, on one side.")

    def _judge_missing(self, path: str, before: StateFact) -> None:
        """Judge a variable that only the expected side has. It may have been renamed."""
        if before.change == "none" or before.scope in ("data", "memo") or before.kind in _EMPTY_KINDS:
            return
        name = self._part(path)
        # Looking for counterparts is slow where there are none, and one gap is enough to report.
        if not self._result.gaps and self._take_counterpart(name, before):
            self._result.has_values = True
        elif before.change == "created" and before.scope == "public" and not self._new_paths:
            self._result.faults[name] = "the work no longer sets it"
        else:
            self._result.gaps.append(f"Only the baseline has {name}, and nothing on the other side equals it.")

    def _take_counterpart(self, name: str, fact: StateFact) -> bool:
        for path in self._new_paths:
            if _are_alike(fact.kind, self._actual[path].kind) and self._are_equal(name, self._part(path)):
                self._new_paths.remove(path)
                return True
        return False


def _are_alike(first_kind: str, second_kind: str) -> bool:
    """An empty `list` is like any `list of float`."""
    shorter, longer = sorted((first_kind, second_kind), key=len)
    return shorter == longer or longer.startswith(f"{shorter} of ")


def _without_shape(kind: str) -> str:
    return kind.partition(" [")[0]
