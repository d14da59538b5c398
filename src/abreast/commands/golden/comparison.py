"""Compares a call's results with its golden's, where state and later calls need rules of their own."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, cast, get_args

from abreast.commands.golden.storage import entries
from abreast.commands.golden.storage.entries import TensorReader
from abreast.commands.golden.storage.manifest import Manifest
from abreast.common.errors import UsageError
from abreast.results import state
from abreast.results.outputs import Tolerance
from abreast.worker.goldens import leaves
from abreast.worker.later_calls import CALLS, SAME_OUTPUT
from abreast.worker.protocol import (
    Leaves,
    ReplayResult,
    StateChange,
    StateFact,
    StateFacts,
    StateScope,
    later_output,
    state_part,
)

NOT_RECORDED = "not recorded, because it varies from run to run or cannot be read"

_LATER_OUTPUTS = [later_output(call) for call in range(2, CALLS + 1)]
_ASPECT = re.compile("(class of |order of )?")
_PART_AFTER_CALL = re.compile(r"(.*) after call (\d{1,3})", re.DOTALL)
_FACT = re.compile(f"({'|'.join(get_args(StateChange))}) ({'|'.join(get_args(StateScope))}) ?(.*)")


class Findings(NamedTuple):
    faults: list[str]
    gaps: list[str]  # a sentence for each thing that could not be compared


def compare(stored: Manifest, read_tensor: TensorReader, replayed: ReplayResult) -> Findings:
    """Return how the results differ from the golden's."""
    expected_facts, actual_facts = decode_state(stored.state), _stored_facts(replayed.state)
    expected = _by_part(stored.results, _optional_parts(expected_facts))
    actual = _by_part(replayed.results, _optional_parts(actual_facts))

    def faults_of(expected_name: str, actual_name: str) -> list[str]:
        renamed = _renamed(expected.get(expected_name, {}), expected_name, actual_name)
        return entries.compare_results(renamed, read_tensor, actual.get(actual_name, {}))

    plan = state.compare_versions(expected_facts, actual_facts, lambda one, other: not faults_of(one, other))
    first_call = {**expected.get("", {}), **expected.get("output", {})}
    faults = entries.compare_results(first_call, read_tensor, {**actual.get("output", {}), **actual.get("", {})})
    faults += [f"{name}: {fault}" for name, fault in plan.faults.items()]
    gaps = [*replayed.gaps, *plan.gaps]
    for name in dict.fromkeys([*expected, *actual]):
        if name in ("", "output") or name in plan.ignored:
            continue
        if expected.get(name) == {name: NOT_RECORDED}:
            gaps.append(f"{name} is {NOT_RECORDED}.")
        elif name not in actual:
            gaps.append(f"The work has no state now, so {name} was not compared.")
        elif name in expected:
            faults += faults_of(name, "output" if _is_repeat(name, actual[name]) else name)
        elif not faults and not _is_repeat(name, actual[name]):  # A later output that equals the first is not stored.
            faults += faults_of("output", name)
    return Findings(faults, gaps)


def steady_results(calls: Sequence[Leaves], facts: StateFacts, tolerances: Mapping[str, Tolerance]) -> list[Leaves]:
    """Return the results of repeated calls as they are to be stored.

    State and later outputs may hold a time, or depend on something that abreast cannot put back. They are then
    marked as not recorded, so that they do not keep the first call from having a golden.
    """
    names = _optional_parts(_stored_facts(facts))
    first, *repeats = [_by_part(results, names) for results in calls]
    kept: Leaves = {}

    def part_tolerances(name: str) -> Mapping[str, Tolerance]:
        return {**_renamed(tolerances, "output", name), **tolerances} if _is_repeat(name, first[name]) else tolerances

    for name in first:
        if name in ("", "output"):
            continue
        versions = [_spelled_out(name, parts) for parts in (first, *repeats) if name in parts]
        part = versions[0]
        if all(_is_repeat(name, parts[name]) for parts in (first, *repeats) if name in parts):
            continue
        varies = any(_differ(part, version, part_tolerances(name)) for version in versions[1:])
        varies |= any(entries.moving_numbers(part, version) for version in versions[1:])
        if varies or any(map(leaves.is_opaque, part.values())):
            kept[name] = NOT_RECORDED
        elif name not in _LATER_OUTPUTS or _differ(first["output"], _renamed(part, name, "output"), tolerances):
            kept |= part
    return [parts.get("output", {}) | parts.get("", {}) | kept for parts in (first, *repeats)]


def first_call_results(replayed: ReplayResult) -> Leaves:
    """Return the results without the state and the later outputs."""
    parts = _by_part(replayed.results, _optional_parts(_stored_facts(replayed.state)))
    return parts.get("output", {}) | parts.get("", {})


def _is_repeat(name: str, part: Leaves) -> bool:
    return part == {name: SAME_OUTPUT}


def _spelled_out(name: str, parts: Mapping[str, Leaves]) -> Leaves:
    """Return a part, with the first output in place of a mere mention of it."""
    return _renamed(parts["output"], "output", name) if _is_repeat(name, parts[name]) else parts[name]


def _differ(first: Leaves, second: Leaves, tolerances: Mapping[str, Tolerance]) -> bool:
    return bool(leaves.mismatches(first, second) or entries.value_differences(first, second, tolerances))


def _optional_parts(facts: StateFacts) -> set[str]:
    return {*state.changed_parts(facts), *_LATER_OUTPUTS}


def _by_part[T](results: Mapping[str, T], names: Collection[str]) -> dict[str, dict[str, T]]:
    """Group results under the longest of the names, or "output", that starts their path. The rest go under ""."""
    groups: defaultdict[str, dict[str, T]] = defaultdict(dict)
    for path, leaf in results.items():
        bare = _ASPECT.sub("", path, count=1)
        starts = [bare[: match.start()] for match in re.finditer(r"[.\[]|\Z", bare)]
        groups[next((start for start in reversed(starts) if start in names or start == "output"), "")][path] = leaf
    return dict(groups)


def _renamed[T](part: Mapping[str, T], old_name: str, new_name: str) -> dict[str, T]:
    return {path.replace(old_name, new_name, 1): leaf for path, leaf in part.items()}


def _stored_facts(facts: StateFacts) -> StateFacts:
    """Return the facts that a golden keeps. An overwritten argument shows in its results, and needs none."""
    return {
        call: {
            leaves.mask_credentials(path): fact
            for path, fact in table.items()
            if (fact.scope != "data" or call > 1) and (fact.change, fact.kind) != ("none", "object")
        }
        for call, table in facts.items()
    }


def encode_state(facts: StateFacts) -> dict[str, str]:
    """Return the facts as a manifest holds them, such as `"args[1].keys": "changed public tensor [2, 8]"`."""
    tables = _stored_facts(facts).items()
    return {state_part(path, call): " ".join(fact) for call, table in tables for path, fact in table.items()}


def decode_state(lines: Mapping[str, str]) -> StateFacts:
    facts: StateFacts = {1: {}}
    for name, text in lines.items():
        fact = _FACT.fullmatch(text)
        if not fact:
            raise UsageError(f"The golden's line about the state of {name} is damaged.")
        later = _PART_AFTER_CALL.fullmatch(name)
        path, call = (later[1], int(later[2])) if later else (name, 1)
        facts.setdefault(call, {})[path] = StateFact(cast(StateChange, fact[1]), cast(StateScope, fact[2]), fact[3])
    return facts
