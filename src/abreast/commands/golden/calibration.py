"""Chooses the tolerance of each tensor in a new golden.

`rtol` follows from the dtype. `atol` follows from the tensor's scale (its root mean square) and from its error
against a run of the same work in float64.
"""

import logging
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from abreast.results import floats, outputs
from abreast.results.outputs import RTOL, Tolerance, decode
from abreast.worker import gradients
from abreast.worker.goldens import constants
from abreast.worker.protocol import Leaves, Tensor

logger = logging.getLogger(__name__)

GOLDEN_RTOL = RTOL | constants.TIGHTER_RTOL


class _FloatInputs(NamedTuple):
    exist: bool
    are_below_float64: bool  # at least one is less precise than float64
    scale: float  # the largest of their scales


class _MeasuredError(NamedTuple):
    """A tensor's distance from the float64 result. The defaults stand for work that has no float64 result."""

    largest: float = 0.0  # beyond what `rtol` already covers
    typical: float = 0.0
    float64_scale: float = math.inf


def calibrate(
    inputs: Leaves,
    results: Leaves,
    float64_results: Leaves | None,
    user_tolerance: Tolerance,
    allows_inaccuracy: bool = True,
) -> dict[str, Tolerance]:
    """Return a tolerance for each tensor among the results. The user's `rtol` and `atol` replace the calibrated ones.

    Without `allows_inaccuracy`, a result that is inaccurate throughout gets no allowance for its own error.
    """
    float_inputs = _float_inputs(inputs)
    tolerances = {}
    for path, leaf in results.items():
        if not isinstance(leaf, Tensor):
            continue
        if leaf.dtype not in RTOL:
            tolerances[path] = Tolerance(0.0, 0.0)
        elif path == gradients.WEIGHT_STEP:
            tolerances[path] = outputs.STEP_TOLERANCE
        else:
            float64_leaf = (float64_results or {}).get(path)
            tolerances[path] = _tolerance(path, leaf, float64_leaf, float_inputs, user_tolerance, allows_inaccuracy)
    return tolerances


def _float_inputs(inputs: Leaves) -> _FloatInputs:
    tensors = [leaf for leaf in inputs.values() if isinstance(leaf, Tensor) and leaf.dtype in RTOL]
    return _FloatInputs(
        exist=bool(tensors),
        are_below_float64=any(GOLDEN_RTOL[tensor.dtype] > GOLDEN_RTOL["float64"] for tensor in tensors),
        scale=max((floats.scale(decode(tensor)) for tensor in tensors), default=0.0),
    )


def _tolerance(
    path: str,
    tensor: Tensor,
    float64_leaf: Tensor | str | None,
    inputs: _FloatInputs,
    user_tolerance: Tolerance,
    allows_inaccuracy: bool,
) -> Tolerance:
    values = decode(tensor)
    default_rtol = _default_rtol(tensor.dtype, values, inputs)
    rtol = default_rtol if user_tolerance.rtol is None else user_tolerance.rtol
    exact = _exact_values(tensor, float64_leaf)
    if user_tolerance.rtol is None and _is_truly_float64(values, exact):
        rtol = max(GOLDEN_RTOL["float64"], float(f"{floats.rtol_beside_offset(values, rtol):.1g}"))
    if user_tolerance.atol is not None:
        return Tolerance(rtol, user_tolerance.atol)

    is_low_precision = default_rtol > GOLDEN_RTOL["float32"]
    margin = constants.LOW_PRECISION_ERROR_MARGIN if is_low_precision else constants.ERROR_MARGIN
    error = _measure_error(values, exact, rtol / margin)
    scale = floats.scale(values)
    # A gradient's input is the upstream gradient, whose values lie between -1 and 1.
    input_scale = 1.0 if path.startswith(gradients.GRADIENT_PREFIX) else inputs.scale

    if _should_be_zero(values, scale, error, input_scale):
        reason = "the result should be zero, and holds only rounding error"
        atol = _atol_of_zero(rtol, scale, error, input_scale)
    elif _has_mostly_cancelled(rtol, scale, error, input_scale):
        reason = "most of the result's digits have cancelled"
        atol = _atol_after_cancellation(rtol, scale, error, input_scale)
    elif not allows_inaccuracy and error.typical > max(rtol, RTOL[tensor.dtype]) * scale:
        reason = "the result is inaccurate throughout, so its error earns no allowance"
        atol = rtol * scale
    else:
        reason = "that covers the result's scale and its error against float64"
        atol = max(rtol * scale, _error_allowance(rtol, scale, error, margin))
    atol = float(f"{atol:.2g}")  # Two digits keep the manifest readable.
    logger.debug("%s gets rtol %g and atol %g, because %s.", path, rtol, atol, reason)
    if outliers := floats.find_outliers(values, tensor.shape):
        is_ordinary = ~outliers.mask(tensor.shape)
        ordinary = values[is_ordinary]
        ordinary_error = _measure_error(ordinary, None if exact is None else exact[is_ordinary], rtol / margin)
        ordinary_atol = _ordinary_atol(rtol, floats.ordinary_scale(ordinary, scale, rtol), ordinary_error, margin)
        if ordinary_atol < constants.MAX_ORDINARY_ATOL_SHARE * atol:
            logger.debug("%s gets atol %g outside its %s, so that they hide no error.", path, ordinary_atol, outliers)
            return Tolerance(rtol, atol, outliers=outliers, ordinary_atol=ordinary_atol)
    return Tolerance(rtol, atol)


def _ordinary_atol(rtol: float, scale: float, error: _MeasuredError, margin: float) -> float:
    """Return the `atol` of the elements beside a tensor's outliers. Any error of theirs may come from the outliers."""
    allowance = _error_allowance(rtol, scale, error, margin) or margin * error.largest
    return float(f"{max(rtol * scale, allowance):.2g}")


def _exact_values(tensor: Tensor, float64_leaf: Tensor | str | None) -> NDArray[Any] | None:
    """Return a tensor's values in the float64 run, if that gave any."""
    if isinstance(float64_leaf, Tensor) and float64_leaf.shape == tensor.shape and float64_leaf.dtype in RTOL:
        return decode(float64_leaf)
    return None


def _is_truly_float64(values: NDArray[Any], exact: NDArray[Any] | None) -> bool:
    """Return whether a float64 result owes none of its rounding to less precise inputs, as a timestamp does not."""
    if exact is None or values.dtype != float or floats.fits_float32(values):
        return False
    return bool(np.allclose(values, exact, rtol=constants.TRUE_FLOAT64_RTOL, atol=0, equal_nan=True))


def _default_rtol(dtype: str, values: NDArray[Any], inputs: _FloatInputs) -> float:
    """Return the dtype's `rtol`. A float64 result that was computed from less precise numbers counts as float32."""
    if inputs.exist:
        counts_as_float32 = inputs.are_below_float64
    else:  # Only the values can tell. Whole numbers fit float32 by chance, and must stay exact.
        counts_as_float32 = floats.fits_float32(values) and not np.array_equal(values, values.round(), equal_nan=True)
    if counts_as_float32:
        return max(GOLDEN_RTOL[dtype], GOLDEN_RTOL["float32"])
    return GOLDEN_RTOL[dtype]


def _measure_error(values: NDArray[Any], exact: NDArray[Any] | None, covered_share: float) -> _MeasuredError:
    """Compare a tensor with its float64 version. `rtol` covers errors up to `covered_share` of each element."""
    if exact is None:
        return _MeasuredError()
    is_finite = np.isfinite(values) & np.isfinite(exact)
    with np.errstate(over="ignore"):
        errors = np.abs(values[is_finite] - exact[is_finite].astype(np.result_type(exact, float)))
    uncovered = errors - covered_share * np.abs(exact[is_finite])
    return _MeasuredError(float(uncovered.max(initial=0)), floats.scale(errors), floats.scale(exact))


def _input_rounding(rtol: float, input_scale: float) -> float:
    return constants.INPUT_ROUNDING_SHARE * rtol * input_scale


def _should_be_zero(values: NDArray[Any], scale: float, error: _MeasuredError, input_scale: float) -> bool:
    """Return whether the exact result is zero, as a residual is."""
    if not scale or error.float64_scale <= constants.ZERO_SHARE * scale:
        return True
    # In float64 itself, what cancellation leaves is tiny and has only a few significant bits.
    return scale < constants.FLOAT64_ZERO_SHARE * input_scale and floats.fits_float32(values)


def _atol_of_zero(rtol: float, scale: float, error: _MeasuredError, input_scale: float) -> float:
    rounding = _input_rounding(rtol, min(input_scale, 1.0))
    return max(rounding, constants.CANCELLATION_MARGIN * max(constants.ERROR_MARGIN * error.largest, scale))


def _has_mostly_cancelled(rtol: float, scale: float, error: _MeasuredError, input_scale: float) -> bool:
    """Return whether the error is large for the result, and yet no more than the rounding of the inputs."""
    return constants.CANCELLATION_SHARE * scale < error.largest < _input_rounding(rtol, input_scale)


def _atol_after_cancellation(rtol: float, scale: float, error: _MeasuredError, input_scale: float) -> float:
    # The allowance for rounding stays below half of the true result, so that zero does not pass for it.
    rounding = min(_input_rounding(rtol, min(input_scale, 1.0)), error.float64_scale / 2)
    return max(rtol * scale, constants.CANCELLATION_MARGIN * error.largest, rounding)


def _error_allowance(rtol: float, scale: float, error: _MeasuredError, margin: float) -> float:
    """Return the `atol` that an ordinary result earns by its error against float64."""
    is_rounding = error.largest < max(constants.LARGE_ERROR_SHARE, constants.LARGE_ERROR_RTOLS * rtol) * scale
    if not is_rounding:
        return 0.0
    cap = max(constants.MIN_ERROR_MARGIN * error.largest, margin * constants.LARGE_ERROR_SHARE * scale)
    return min(margin * error.largest, cap)
