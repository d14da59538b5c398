"""Records or checks one golden. The commands and the pytest fixture differ only in where the work runs."""

import logging
import re
from collections.abc import Callable
from typing import NamedTuple

from abreast.commands.golden import comparison, submodules
from abreast.commands.golden.calibration import GOLDEN_RTOL, calibrate
from abreast.commands.golden.outcome import GoldenOutcome
from abreast.commands.golden.storage import entries
from abreast.commands.golden.storage.folder import GoldenFolder, RecordingRefused
from abreast.commands.golden.storage.manifest import VERSION, Manifest, Owner, Replacement, StoredTensor
from abreast.common.errors import Skip, UsageError
from abreast.common.redaction import sanitize
from abreast.results.outputs import Tolerance
from abreast.worker.goldens import constants, leaves
from abreast.worker.later_calls import SAME_OUTPUT
from abreast.worker.protocol import Leaves, Replay, ReplayResult, Tensor

logger = logging.getLogger(__name__)

ReplayFunction = Callable[[Replay], ReplayResult]
_MAX_LISTED = 3
_LACKS_STATE = (
    "The golden has format version 1, which lacks the state that this call changes. Record again to add it, which "
    "needs no reason."
)
_SVD_HINT = "The work runs an SVD, whose extra vectors have no derivative. If it uses them, give full_matrices=False."
_UPDATE = Replacement("Brought up to date, with results that still matched", "The state that the call changes is new.")


class GoldenCall(NamedTuple):
    """A call that has a golden, or is to get one."""

    id: str
    owner: Owner
    replay: ReplayFunction
    tolerance: Tolerance = Tolerance()  # the user's
    replay_in_other_process: ReplayFunction | None = None
    checks_gradients: bool = True  # against finite differences


def check(folder: GoldenFolder, subject: GoldenCall, lists_operators: bool = False) -> GoldenOutcome:
    """Run the call on its golden's inputs, and compare the results.

    Raise `Skip` for work that can have no golden, and `UsageError` for a golden that is damaged.
    """
    stored = folder.read(subject.id)
    if stored is None:
        _skip_if_nothing_to_compare(subject.replay(_own_inputs(subject)._replace(trace_operators=lists_operators)))
        return GoldenOutcome("missing", "No golden has been recorded.")
    replayed = subject.replay(_stored_inputs(folder, stored, subject)._replace(trace_operators=lists_operators))
    if replayed.mismatches:
        return GoldenOutcome("differs", f"The arguments are not the golden's: {_list_first(replayed.mismatches)}.")
    tolerance = _as_dict(subject.tolerance)
    if tolerance != stored.user_tolerance:
        text = f"The tolerance is {_describe(tolerance)}, and the golden's is {_describe(stored.user_tolerance)}."
        return GoldenOutcome("differs", text)
    faults, gaps = comparison.compare(stored, folder.read_tensor, replayed)
    if faults:
        sentences = [f"{_list_first(faults)}.", replayed.gradient_error or ""]
        if stored.submodules:
            traced = subject.replay(_stored_inputs(folder, stored, subject)._replace(trace_submodules=True))
            if name := submodules.first_that_differs(stored.submodules, traced.submodules or {}):
                sentences.append(f"The first submodule whose output differs is {name}.")
        return GoldenOutcome("differs", " ".join(filter(None, sentences)), replayed.operators)
    if replayed.omits_state:
        return GoldenOutcome("matches", _LACKS_STATE, replayed.operators, is_partial=True)
    return GoldenOutcome("matches", " ".join(gaps[:1]), replayed.operators, is_partial=bool(gaps))


def record(
    folder: GoldenFolder, subject: GoldenCall, reason: str | None, new_inputs: bool, reason_option: str
) -> GoldenOutcome:
    """Record the golden if it is missing. Replace one that differs only if there is a `reason`.

    `reason_option` is the name of the option with which the user gives a reason.
    """
    stored = folder.read(subject.id)
    if stored is None:
        logger.info("Recording %s, because it has no golden.", subject.id)
        return _write(folder, subject, _own_inputs(subject), [])

    request = _own_inputs(subject)
    if new_inputs and entries.to_entries(subject.replay(request).inputs, {}, {}) != stored.inputs:
        change = "The inputs are new."
    else:
        try:
            outcome = check(folder, subject)
            request = _stored_inputs(folder, stored, subject)._replace(version=VERSION)
        except UsageError as damage:
            change = str(damage)
        else:
            change = outcome.text
            if outcome.text == _LACKS_STATE:
                logger.info("Bringing the golden of %s up to date, because it matches and lacks state.", subject.id)
                updated = _write(folder, subject, request, [*stored.history, _UPDATE])
                return updated if updated.is_fault else GoldenOutcome("replaced", _UPDATE.change)
            has_other_layout = outcome.is_partial and comparison.NOT_RECORDED not in outcome.text
            if outcome.state == "matches" and not (has_other_layout and reason):
                return outcome._replace(state="unchanged", operators=None)
    if not reason or not reason.strip():
        return GoldenOutcome("differs", f"{change} To replace the golden, say why with {reason_option}.")
    logger.info("Replacing the golden of %s, because it differs and a reason was given.", subject.id)
    history = [*stored.history, Replacement(sanitize(reason), sanitize(change))]
    written = _write(folder, subject, request, history)
    return written if written.is_fault else GoldenOutcome("replaced", f"{change} {written.text}".strip())


def _own_inputs(subject: GoldenCall) -> Replay:
    """Return a request to run the work on the arguments that it was given."""
    return Replay(subject.id, {}, {})


def _stored_inputs(folder: GoldenFolder, stored: Manifest, subject: GoldenCall) -> Replay:
    """Return a request to run the work on the golden's inputs and upstream gradients."""
    upstream = entries.to_leaves(stored.upstream, folder.read_tensor)
    inputs = entries.to_leaves(stored.inputs, folder.read_tensor)
    tensors = {index: leaf for index, leaf in upstream.items() if isinstance(leaf, Tensor)}
    return Replay(subject.id, inputs, tensors, version=stored.version)


def _write(folder: GoldenFolder, subject: GoldenCall, request: Replay, history: list[Replacement]) -> GoldenOutcome:
    """Run the work and store its golden. It is refused if its results cannot be trusted or are too large."""
    replayed = subject.replay(request._replace(is_recording=True, check_gradients=subject.checks_gradients))
    _skip_if_nothing_to_compare(replayed)
    if replayed.float64_results is None:
        logger.info("%s did not run in float64, so its tolerances follow from its dtype and scale alone.", subject.id)
    try:
        _require_comparable(replayed)
        tolerances = calibrate(replayed.inputs, replayed.results, replayed.float64_results, subject.tolerance)
        results = _repeatable_results(subject, replayed, tolerances)
        _require_correct(replayed, tolerances, subject.tolerance)
        folder.write(*_build_golden(subject, replayed, results, tolerances, history))
    except RecordingRefused as refusal:
        return GoldenOutcome("refused", str(refusal))
    left_out = [f"{name} is {leaf}." for name, leaf in results.items() if leaf == comparison.NOT_RECORDED]
    return GoldenOutcome("recorded", " ".join([*replayed.gaps, *left_out][:_MAX_LISTED]))


def _skip_if_nothing_to_compare(replayed: ReplayResult) -> None:
    """Raise `Skip` if there are no values, because comparing nothing must not count as a match."""
    if all(leaf == "None" or leaves.is_opaque(leaf) for leaf in replayed.results.values() if leaf != SAME_OUTPUT):
        raise Skip("The call returns nothing that can be compared.")


def _require_comparable(replayed: ReplayResult) -> None:
    if replayed.gradient_error:
        raise RecordingRefused(f"{replayed.gradient_error.rstrip('.')}. To leave gradients out, give Work grad=False.")
    for path, leaf in comparison.first_call_results(replayed).items():
        if leaves.is_opaque(leaf):
            raise RecordingRefused(f"{path} is {leaf}, which cannot be compared. Return its values instead.")


def _repeatable_results(subject: GoldenCall, replayed: ReplayResult, tolerances: dict[str, Tolerance]) -> Leaves:
    """Return the results to store, or refuse if another seed or another process gives different ones."""
    calls = [replayed.results, *replayed.repeats]
    if subject.replay_in_other_process:
        other = subject.replay_in_other_process(Replay(subject.id, replayed.inputs, replayed.upstream))
        if other.mismatches:
            raise RecordingRefused(f"The arguments differ from process to process: {_list_first(other.mismatches)}.")
        calls.append(other.results)
    calls = comparison.steady_results(calls, replayed.state, tolerances)
    results, *repeats = entries.without_varying_step(calls, tolerances)
    for repeat in repeats:
        faults = leaves.mismatches(results, repeat) or entries.value_differences(results, repeat, tolerances)
        if faults := faults or entries.moving_numbers(results, repeat):
            raise RecordingRefused(
                f"The call is nondeterministic: on the same inputs, {faults[0]}. Pass random values in as arguments."
            )
    return results


def _require_correct(replayed: ReplayResult, tolerances: dict[str, Tolerance], user_tolerance: Tolerance) -> None:
    """Refuse results that contradict the work's reference, or gradients that contradict finite differences."""
    if faults := _reference_faults(replayed, tolerances, user_tolerance):
        raise RecordingRefused(f"The result contradicts its reference: {_list_first(faults)}.")
    if replayed.gradcheck_error:
        sentences = [replayed.gradcheck_error, "If that is intended, turn finite differences off."]
        if "aten::_linalg_svd" in (replayed.operators or {}).get("forward", ()):
            sentences.insert(1, _SVD_HINT)
        raise RecordingRefused(" ".join(sentences))


def _reference_faults(replayed: ReplayResult, tolerances: dict[str, Tolerance], user_tolerance: Tolerance) -> list[str]:
    """Compare the results with the reference's, which may have other dtypes, no gradients and no side effects."""
    if replayed.reference is None:
        return []
    reference = _in_form_of(replayed.results, replayed.reference)
    if unshared := _output_paths(reference) ^ _output_paths(replayed.results):
        return [f"{min(unshared)} is in only one of them"]
    reference_tolerances = {}
    if replayed.float64_reference:
        # The reference's error is known, so an inaccurate result need not be judged by its own error.
        inputs = replayed.inputs
        float64_reference = _in_form_of(replayed.results, replayed.float64_reference)
        tolerances = calibrate(
            inputs, replayed.results, replayed.float64_results, user_tolerance, allows_inaccuracy=False
        )
        reference_tolerances = calibrate(inputs, reference, float64_reference, user_tolerance)

    combined = {}
    for path, tolerance in tolerances.items():
        rtol, atol = tolerance.rtol or 0.0, tolerance.atol or 0.0
        expected = reference.get(path)
        if rtol and user_tolerance.rtol is None and isinstance(expected, Tensor):
            # A reference in a less precise dtype widens both parts of the tolerance.
            factor = max(1.0, GOLDEN_RTOL.get(expected.dtype, 0.0) / rtol)
            rtol *= factor
            atol *= factor
        reference_atol = reference_tolerances.get(path, Tolerance()).atol or 0.0
        combined[path] = tolerance._replace(rtol=rtol, atol=max(atol, reference_atol), same_dtype=False)
    return entries.value_differences(reference, replayed.results, combined)


def _in_form_of(results: Leaves, reference: Leaves) -> Leaves:
    """Return the reference with a Series where the results have one in place of its array, and the reverse."""
    adapted = dict(reference)
    for path in _output_paths(reference):
        if f"{path}.values" in results:  # An array has no index or name, so the results' own stand.
            adapted |= {part: leaf for part, leaf in results.items() if part.startswith(f"{path}[")}
            adapted[f"{path}.values"] = adapted.pop(path)
    for path in _output_paths(results):
        if f"{path}.values" in reference:
            adapted = {part: leaf for part, leaf in adapted.items() if not part.startswith(f"{path}[")}
            adapted[path] = adapted.pop(f"{path}.values")
    return adapted


def _output_paths(results: Leaves) -> set[str]:
    return {path for path in results if re.match(r"output(\[|\.|$)", path)}


def _build_golden(
    subject: GoldenCall,
    replayed: ReplayResult,
    results: Leaves,
    tolerances: dict[str, Tolerance],
    history: list[Replacement],
) -> tuple[Manifest, dict[str, bytes]]:
    """Return the manifest and the tensor files."""
    files: dict[str, bytes] = {}
    # A large upstream gradient is not stored, because a check can make the same one again.
    small = {
        index: tensor for index, tensor in replayed.upstream.items() if len(tensor.data) <= constants.MAX_WHOLE_BYTES
    }
    upstream = entries.to_entries(small, {}, files)
    manifest = Manifest(
        id=subject.id,
        owner=subject.owner,
        inputs=entries.to_entries(replayed.inputs, {}, files),
        upstream={index: entry for index, entry in upstream.items() if isinstance(entry, StoredTensor)},
        results=entries.to_entries(results, tolerances, files),
        state=comparison.encode_state(replayed.state),
        user_tolerance=_as_dict(subject.tolerance),
        operators=replayed.operators or {},
        submodules=submodules.summaries(replayed.submodules or {}),
        history=history,
    )
    return manifest, files


def _as_dict(tolerance: Tolerance) -> dict[str, float]:
    parts = {"rtol": tolerance.rtol, "atol": tolerance.atol}
    return {name: value for name, value in parts.items() if value is not None}


def _describe(tolerance: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:g}" for name, value in tolerance.items()) or "the default"


def _list_first(faults: list[str]) -> str:
    listed = faults[:_MAX_LISTED]
    if len(faults) > _MAX_LISTED:
        listed.append(f"and {len(faults) - _MAX_LISTED:,} more")
    return "; ".join(listed)
