"""Checks gradients against finite differences, along one direction for each argument.

The outputs are multiplied by the upstream gradient and summed, which gives one number. The gradient predicts that
number's slope along a direction, and moving the argument by small steps measures it.
"""

import itertools
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from abreast.worker import gradients, tensors
from abreast.worker.api import Timed, Work
from abreast.worker.goldens import constants, leaves
from abreast.worker.goldens.calls import call, preserving_inputs, replace_tensors
from abreast.worker.protocol import Leaves, Tensor

Array = NDArray[Any]
WeightedOutputs = Callable[[Array], Array]
"""Takes a change to one argument, and returns the outputs times the upstream gradient."""


class StepSettings(NamedTuple):
    steps: tuple[float, ...]
    rtol: float
    noise: float


FLOAT64 = StepSettings(constants.FLOAT64_STEPS, constants.FLOAT64_SLOPE_RTOL, constants.FLOAT64_NOISE)
NATIVE = StepSettings(constants.NATIVE_STEPS, constants.NATIVE_SLOPE_RTOL, constants.NATIVE_NOISE)
"""For work that runs only in its own dtype."""


def find_contradiction(work: Work, results: Leaves, upstream: dict[str, Tensor], settings: StepSettings) -> str | None:
    """Return a message about the first gradient in `results` that finite differences contradict, or None."""
    if not upstream:  # The work runs its own backward pass, or has none.
        return None
    arguments = {
        path: tensor for path, tensor in gradients.differentiable_arguments(work).items() if not _is_sparse(tensor)
    }
    if not arguments:
        return None

    outputs = _outputs_after_change(work, next(iter(arguments.values())), 0.0)
    masks = [_measurable(_flat_values(output)) for output in outputs]
    weights = [
        gradients.upstream_values(output, index, np.arange) * masks[index] for index, output in enumerate(outputs)
    ]
    mask = np.concatenate(masks)
    has_fill_values = not mask.all()
    if has_fill_values:  # The gradients must leave out the same outputs as the differences do.
        masked_upstream = {str(index): _pack_like(weights[index], output) for index, output in enumerate(outputs)}
        results = call(work, work.fn, masked_upstream, follows_state=False).results

    # torch's complex gradients are the conjugates of JAX's.
    conjugate = np.asarray if any(map(tensors.is_jax, arguments.values())) else np.conj
    factors = conjugate(np.concatenate(weights))

    def weighted_outputs(argument: Any, change: Array) -> Array:
        changed = _outputs_after_change(work, argument, change.reshape(argument.shape))
        values = np.concatenate([_flat_values(output) for output in changed])
        weighted: Array = values[mask] * factors[mask]
        return weighted.real

    for path, argument in arguments.items():
        result = results.get(leaves.mask_credentials(gradients.GRADIENT_PREFIX + path))
        if isinstance(result, Tensor):
            gradient = conjugate(_flat_values(result))
        elif result == "None" and not tensors.is_instance(argument, "torch.nn", "Parameter"):
            gradient = None
        else:  # A parameter asks for a gradient by default, and may be used without one, as a teacher model's is.
            continue
        function = partial(weighted_outputs, argument)
        if fault := _check_argument(argument, gradient, function, settings, has_fill_values):
            return f"The gradient of {path} {fault}."
    return None


def _check_argument(
    argument: Any, gradient: Array | None, function: WeightedOutputs, settings: StepSettings, has_fill_values: bool
) -> str | None:
    """Return what is wrong with one argument's gradient, as the end of a sentence. None stands for a missing one."""
    values = _flat_values(argument)
    if not values.size or not np.isfinite(values).all():
        return None
    is_missing = gradient is None
    if gradient is None:
        gradient = np.zeros_like(values)
    is_finite = np.isfinite(gradient)
    gradient = np.where(is_finite, gradient, 0)

    direction = gradients.upstream_values(argument, 1, np.arange)  # Any scrambled values will do.
    step_sizes = np.abs(values) + constants.MIN_STEP_SHARE * (np.abs(values).mean() or 1)
    if not has_fill_values and not is_finite.all():
        along_non_finite = direction * step_sizes * ~is_finite
        if _is_smooth(function, along_non_finite, settings):
            return "is NaN or infinite where finite differences find a slope"

    # The direction leans towards the gradient, so that the errors of a wrong scale add up and do not cancel.
    lean = np.conj(gradient) / (2 * np.abs(gradient) + (gradient == 0))
    direction = (direction + lean) * step_sizes * is_finite
    terms = np.real(gradient * direction)
    slope = _contradicting_slope(function, direction, terms, settings)
    if slope is None:
        return None
    claim = "is missing" if is_missing else f"gives a slope of {terms.sum():.6g}"
    return f"{claim}, and finite differences give {slope:.6g}"


def _slopes(function: WeightedOutputs, unchanged: Array, direction: Array, step: float) -> tuple[float, float]:
    """Return the slopes over one step ahead and one step behind."""
    ahead = function(step * direction)
    behind = function(-step * direction)
    return float(np.sum(ahead - unchanged)) / step, float(np.sum(unchanged - behind)) / step


def _is_smooth(function: WeightedOutputs, direction: Array, settings: StepSettings) -> bool:
    """Return whether the two smallest steps find the same finite slope on both sides."""
    unchanged = function(0 * direction)
    slopes = [slope for step in settings.steps[:2] for slope in _slopes(function, unchanged, direction, step)]
    return bool(np.isfinite(slopes).all() and np.ptp(slopes) <= constants.SMOOTHNESS_SHARE * np.abs(slopes).max())


def _contradicting_slope(
    function: WeightedOutputs, direction: Array, terms: Array, settings: StepSettings
) -> float | None:
    """Return the measured slope if it contradicts the sum of `terms`, which is the slope that the gradient predicts.

    That takes two step sizes that agree with each other at a point without a kink, and none that fits the prediction.
    """
    predicted = float(terms.sum())
    tolerance = settings.rtol * max(float(np.linalg.norm(terms)), abs(predicted))
    unchanged = function(0 * direction)
    smooth_slopes = []
    for step in settings.steps:
        ahead, behind = _slopes(function, unchanged, direction, step)
        slope = (ahead + behind) / 2
        noise = settings.noise * float(np.linalg.norm(unchanged)) / step
        disagrees = abs(slope - predicted) > tolerance + noise  # A NaN is no evidence, and gives False.
        if not disagrees:
            return None
        if abs(ahead - behind) <= constants.SMOOTHNESS_SHARE * 2 * abs(slope - predicted):
            smooth_slopes.append(slope)

    # Work that rounds inside is flat for small steps. A slope of zero counts only if the largest step is flat too.
    is_really_flat = not (ahead or behind) and abs(predicted) > constants.NEGLIGIBLE_SLOPE
    if not is_really_flat:
        smooth_slopes = [slope for slope in smooth_slopes if slope]
    for first, second in itertools.combinations(smooth_slopes, 2):
        if abs(first - second) <= constants.STEP_AGREEMENT_SHARE * abs(first - predicted):
            return first
    return None


def _measurable(outputs: Array) -> Array:
    """Return which outputs finite differences can measure: all but an attention mask's fill values."""
    is_ordinary: Array = np.abs(outputs) < constants.MASK_FILL_SIZE
    return is_ordinary if is_ordinary.any() else np.isfinite(outputs)


def _outputs_after_change(work: Work, argument: Any, change: Array | float) -> list[Any]:
    """Return the differentiable outputs of a call in which `change` is added to one argument."""
    with preserving_inputs(work) as keeper:
        if not tensors.is_torch(argument):
            changed = replace_tensors(work, [argument], [argument + _convert_like(change, argument)])
            return _differentiable_outputs(changed, is_jax=True)
        current = keeper.work()
        original = argument.data
        argument.data = original + _convert_like(change, original)
        try:
            # The outputs may be views of the arguments, which are about to be restored.
            return [output.detach().clone() for output in _differentiable_outputs(current, is_jax=False)]
        finally:
            argument.data = original


def _differentiable_outputs(work: Work, is_jax: bool) -> list[Any]:
    output = work.fn(*work.args, **work.kwargs)
    output = output.output if isinstance(output, Timed) else output
    return gradients.differentiable_outputs(_without_arbitrary_vectors(output), is_jax)


def _without_arbitrary_vectors(output: Any) -> Any:
    """Return the result of a full SVD with zeros for the vectors that only complete its bases.

    Any others would do as well, so they have no derivative, and torch's backward pass ignores them.
    """
    if type(output).__module__ != "torch.return_types" or type(output).__name__ not in ("svd", "linalg_svd"):
        return output
    left, values, right = (part.clone() for part in output)
    rank = values.shape[-1]
    if left.ndim > 1:  # `compute_uv=False` may leave them empty.
        left[..., rank:] = 0
        (right if type(output).__name__ == "svd" else right.mT)[..., rank:] = 0
    return left, values, right


def _is_sparse(tensor: Any) -> bool:
    return "sparse" in str(getattr(tensor, "layout", ""))


def _flat_values(tensor: Any) -> Array:
    """Return a flat float64 or complex128 copy of a tensor."""
    if isinstance(tensor, Tensor):
        tensor = np.frombuffer(tensor.data, tensor.dtype)
    elif tensors.is_torch(tensor):
        tensor = tensor.detach().cpu()
        tensor = tensor.cdouble().resolve_conj() if tensor.is_complex() else tensor.double()
        tensor = tensor.resolve_neg().numpy()
    return np.array(tensor, complex if np.iscomplexobj(tensor) else float).ravel()


def _convert_like(values: Array | float, tensor: Any) -> Any:
    """Return the values with the tensor's dtype and, for torch, on its device."""
    if tensors.is_torch(tensor):
        return sys.modules["torch"].as_tensor(values).to(tensor.device, tensor.dtype)
    return np.asarray(values, tensor.dtype)


def _pack_like(flat: Array, tensor: Any) -> Any:
    return tensors.pack(_convert_like(flat.reshape(tensor.shape), tensor))
