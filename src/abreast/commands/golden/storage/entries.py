"""From results to a manifest's entries, each with a calibrated tolerance; and from entries to a verdict."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from abreast.commands.golden.storage import fingerprint
from abreast.commands.golden.storage.manifest import Stored
from abreast.common.digests import of_bytes
from abreast.results import outputs, tensor_store
from abreast.results.outputs import RTOL, Tolerance, decode
from abreast.worker.goldens import leaves
from abreast.worker.gradients import PREFIX, STEP
from abreast.worker.protocol import Leaves, Snapshot, Tensor

WHOLE = 1 << 17
"""Bytes, past which a result is kept as a fingerprint."""
FLOORS = RTOL | dict.fromkeys(("float32", "complex64"), 2e-5) | dict.fromkeys(("float64", "complex128"), 1e-10)
_MARGIN, _COARSE_MARGIN = 16, 4  # times a result's own error against float64; the second is for 16 bits or fewer
_FAR = 0.02  # of a result's scale
STATEFUL = "depends on earlier calls"
"""Stands for the step of the weights where an optimizer has momentum, say."""

Entries = Mapping[str, Stored | str]
Values = Callable[[str], bytes]
"""A tensor's bytes, by its file's name."""


def calibrate(
    inputs: Leaves, results: Leaves, wide: Leaves | None, given: Tolerance, is_trusted: bool = True
) -> dict[str, Tolerance]:
    """For each tensor among the results. What the user has given stands.

    Unless `is_trusted`, a result that is inaccurate on the whole gets no room for its own error.
    """
    floats = [leaf for leaf in inputs.values() if isinstance(leaf, Tensor) and leaf.dtype in RTOL]
    is_narrow = any(FLOORS[leaf.dtype] > FLOORS["float64"] for leaf in floats)
    largest = max((outputs.scale(decode(one)) for one in floats), default=0.0)
    found = {}
    for path, leaf in results.items():
        if not isinstance(leaf, Tensor):
            continue
        if leaf.dtype not in RTOL:
            found[path] = Tolerance(0.0, 0.0)
            continue
        if path == STEP:
            found[path] = outputs.STEP_TOLERANCE
            continue
        values = decode(leaf)
        is_item = not floats and _was_narrow(values) and not np.array_equal(values, values.round(), equal_nan=True)
        rtol = max(FLOORS[leaf.dtype], FLOORS["float32"] if is_narrow or is_item else 0)
        margin = _MARGIN if rtol <= FLOORS["float32"] else _COARSE_MARGIN
        rtol, scale = rtol if given.rtol is None else given.rtol, outputs.scale(values)
        error, typical, truth = _error(leaf, (wide or {}).get(path), rtol / margin)
        feeding = 1.0 if path.startswith(PREFIX) else largest
        rounding = 0.05 * rtol * min(feeding, 1.0)
        if truth <= 1e-4 * scale or not scale or (scale < 1e-13 * feeding and _was_narrow(values)):
            # It is zero on paper, and holds its inputs' rounding errors. In float64, their few bits tell.
            atol = max(4 * _MARGIN * error, rounding, 4 * scale)
        elif 1e-3 * scale < error < 0.05 * rtol * feeding:  # most of it has cancelled
            atol = max(rtol * scale, 4 * error, min(rounding, truth / 2))
        elif not is_trusted and typical > max(rtol, RTOL[leaf.dtype]) * scale:
            atol = rtol * scale
        else:
            # A float64 run that is far off has computed something else, such as the other sign of a vector.
            room = min(margin * error, max(2 * error, margin * _FAR * scale))
            atol = max(rtol * scale, room if error < max(_FAR, 8 * rtol) * scale else 0.0)
        found[path] = Tolerance(rtol, float(f"{atol:.2g}") if given.atol is None else given.atol)
    return found


def settle_step(calls: list[Leaves], tolerances: Mapping[str, Tolerance]) -> list[Leaves]:
    """Repeated calls' results, without a step that varies. Where gradients accumulate, only some calls make one."""
    steps = [own[STEP] for own in calls if STEP in own]
    if not any(unlike({STEP: steps[0]}, {STEP: step}, tolerances) for step in steps):
        return calls
    if all(isinstance(step, Tensor) and decode(step).any() for step in steps):
        return [own | {STEP: STATEFUL} for own in calls]
    return [{path: leaf for path, leaf in own.items() if path != STEP} for own in calls]


def _was_narrow(values: Any) -> bool:
    """What `.item()` gives for float32 is no more precise than float32."""
    with np.errstate(over="ignore", invalid="ignore"):
        return bool(values.dtype == float and np.array_equal(values.astype("float32"), values, equal_nan=True))


def _error(leaf: Tensor, wide: Tensor | str | None, share: float) -> tuple[float, float, float]:
    """The largest error beyond this share of each element, the errors' scale, and the scale of the float64 result."""
    if not isinstance(wide, Tensor) or wide.shape != leaf.shape or wide.dtype not in RTOL:
        return 0.0, 0.0, math.inf
    own, truth = decode(leaf), decode(wide)
    both = np.isfinite(own) & np.isfinite(truth)
    with np.errstate(over="ignore"):
        errors = np.abs(own[both] - truth[both].astype(np.result_type(truth, float)))
    beyond = errors - share * np.abs(truth[both])
    return float(beyond.max(initial=0)), outputs.scale(errors), outputs.scale(truth)


def entries(found: Leaves, tolerances: Mapping[str, Tolerance], files: dict[str, bytes]) -> dict[str, Stored | str]:
    """The files that they need are added to `files`. Without a tolerance, a tensor is an input and is kept whole."""

    def store(tensor: Tensor | None) -> str | None:
        if tensor is None or not tensor.data:
            return None
        data = tensor_store.serialise(tensor)
        files[name := of_bytes(data)] = data
        return name

    def entry(path: str, tensor: Tensor) -> Stored:
        if path not in tolerances:
            return Stored(tensor.dtype, tensor.shape, file=store(tensor))
        rtol, atol = tolerances[path].rtol or 0.0, tolerances[path].atol or 0.0
        digest, kept = fingerprint.take(tensor, rtol, atol) if len(tensor.data) > WHOLE else (None, tensor)
        return Stored(tensor.dtype, tensor.shape, *_summary(tensor), rtol, atol, digest, store(kept))

    return {path: entry(path, leaf) if isinstance(leaf, Tensor) else leaf for path, leaf in found.items()}


def _summary(tensor: Tensor) -> tuple[str | None, str | None, str | None]:
    if not (values := decode(tensor)).size:
        return None, None, None
    values = np.abs(values) if values.dtype.kind == "c" else values
    with np.errstate(all="ignore"):
        least, mean, most = (
            f"{float(figure):.4g}" for figure in (values.min(), values.mean(dtype=float), values.max())
        )
    return least, mean, most


def tensors(stored: Entries, values: Values) -> Leaves:
    """A fingerprint stands as a tensor without data."""
    return {
        path: entry
        if isinstance(entry, str)
        else Tensor(entry.dtype, entry.shape, values(entry.file) if entry.file and not entry.digest else b"")
        for path, entry in stored.items()
    }


def faults(stored: Entries, values: Values, actual: Leaves) -> list[str]:
    """Structure, shape and dtype come first."""
    expected = tensors(stored, values)
    if STEP not in stored:
        actual = {path: leaf for path, leaf in actual.items() if path != STEP}
    elif stored[STEP] == STATEFUL and isinstance(step := actual.get(STEP), Tensor):
        actual = actual | {STEP: STATEFUL if decode(step).any() else "zero"}
    if found := leaves.mismatches(expected, actual):
        return found
    for path, entry in stored.items():
        if isinstance(entry, Stored) and isinstance(own := actual[path], Tensor):
            if not entry.digest:
                found += unlike({path: expected[path]}, actual, {path: Tolerance(entry.rtol, entry.atol)})
            elif fault := fingerprint.fault(
                own, entry.rtol, entry.atol, entry.digest, values(entry.file) if entry.file else None
            ):
                found.append(f"{path}: {fault}")
    return found


def unlike(expected: Leaves, actual: Leaves, tolerances: Mapping[str, Tolerance]) -> list[str]:
    """Over the paths that both have."""
    found = []
    for path in (path for path, leaf in expected.items() if actual.get(path, leaf) != leaf):
        wanted, got = (Snapshot({"output": side[path]}, True, ()) for side in (expected, actual))
        found += [f"{path}: {own.text}" for own in outputs.differences(wanted, got, tolerances.get(path, Tolerance()))]
    return found
