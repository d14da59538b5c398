"""Checks gradients against finite differences, along one direction for each argument."""

import itertools
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from abreast.worker import gradients, tensors
from abreast.worker.api import Timed, Work
from abreast.worker.goldens.replay import call, kept, substituted
from abreast.worker.protocol import Leaves, Tensor

_STEPS = {True: (1e-6, 1e-5, 1e-3, 1e-2), False: (3e-3, 1e-2, 3e-2)}
_TOLERANCE = {True: 1e-3, False: 5e-2}
_NEGLIGIBLE, _FILL = 1e-9, 1e8


def _values(tensor: Any) -> Any:
    """Flat, in a float64 or complex128 array of their own."""
    if isinstance(tensor, Tensor):
        tensor = np.frombuffer(tensor.data, tensor.dtype)
    elif tensors.is_torch(tensor):
        tensor = tensor.detach().cpu()
        tensor = (tensor.cdouble().resolve_conj() if tensor.is_complex() else tensor.double()).resolve_neg().numpy()
    return np.array(tensor, complex if np.iscomplexobj(tensor) else float).ravel()


def contradiction(work: Work, results: Leaves, upstream: dict[str, Tensor], is_wide: bool) -> str | None:
    if not upstream:  # it runs its own backward pass, or has none
        return None
    leaves = {
        path: own for path, own in gradients.leaves(work).items() if "sparse" not in str(getattr(own, "layout", ""))
    }
    if not leaves:
        return None
    is_jax = any(map(tensors.is_jax, leaves.values()))
    ends = _ends(work, next(iter(leaves.values())), 0.0)
    counted = [_counted(_values(end)) for end in ends]
    weights = [gradients.weights(end, salt, np.arange) * counted[salt] for salt, end in enumerate(ends)]
    if not all(own.all() for own in counted):
        given = {str(salt): _packed(weights[salt], end) for salt, end in enumerate(ends)}
        results = call(work, work.fn, given).results
    # torch and JAX differ in which of a complex pair is the conjugate.
    turned = np.asarray if is_jax else np.conj
    mask, factors = np.concatenate(counted), turned(np.concatenate(weights))

    def weighed(leaf: Any, change: Any) -> Any:
        outputs = np.concatenate([_values(end) for end in _ends(work, leaf, change.reshape(leaf.shape))])
        return (outputs[mask] * factors[mask]).real

    for path, leaf in leaves.items():
        stored, values = results.get(gradients.PREFIX + path), _values(leaf)
        # A parameter asks for a gradient by default, and may well be used without one, as a teacher's is.
        is_missing = stored == "None" and not tensors.is_a(leaf, "torch.nn", "Parameter")
        if not (isinstance(stored, Tensor) or is_missing) or not values.size or not np.isfinite(values).all():
            continue
        gradient = turned(_values(stored)) if isinstance(stored, Tensor) else 0 * values
        direction = gradients.weights(leaf, 1, np.arange)
        reach, known = np.abs(values) + 0.1 * (np.abs(values).mean() or 1), np.isfinite(gradient)
        gradient = np.where(known, gradient, 0)
        if mask.all() and not known.all() and _is_smooth(partial(weighed, leaf), direction * reach * ~known, is_wide):
            return f"The gradient of {path} is NaN or infinite where finite differences find a slope."
        # Leaning towards the gradient, so that a wrong scale cannot cancel out; in proportion to each value.
        direction = (direction + np.conj(gradient) / (2 * np.abs(gradient) + (gradient == 0))) * reach * known
        terms = (gradient * direction).real
        if (slope := _other_slope(partial(weighed, leaf), direction, terms, is_wide)) is not None:
            said = f"gives a slope of {terms.sum():.6g}" if isinstance(stored, Tensor) else "is missing"
            return f"The gradient of {path} {said}, and finite differences give {slope:.6g}."
    return None


def _counted(outputs: Any) -> Any:
    """Differences can tell nothing of a mask's fill values."""
    ordinary = np.abs(outputs) < _FILL
    return ordinary if ordinary.any() else np.isfinite(outputs)


def _slopes(weighed: Callable[[Any], Any], middle: Any, direction: Any, step: float) -> tuple[float, float]:
    """Ahead and behind."""
    ahead, behind = (weighed(sign * step * direction) for sign in (1, -1))
    return float(np.sum(ahead - middle)) / step, float(np.sum(middle - behind)) / step


def _is_smooth(weighed: Callable[[Any], Any], direction: Any, is_wide: bool) -> bool:
    middle = weighed(0 * direction)
    found = [slope for step in _STEPS[is_wide][:2] for slope in _slopes(weighed, middle, direction, step)]
    return bool(np.isfinite(found).all() and np.ptp(found) <= 0.05 * np.abs(found).max())


def _other_slope(weighed: Callable[[Any], Any], direction: Any, terms: Any, is_wide: bool) -> float | None:
    """Only two step sizes that agree, at a point without a kink, can contradict the slope that the terms add up to."""
    claimed, size = float(terms.sum()), float(np.linalg.norm(terms))
    middle, smooth = weighed(0 * direction), []
    for step in _STEPS[is_wide]:
        up, down = _slopes(weighed, middle, direction, step)
        noise = (1e-13 if is_wide else 1e-6) * float(np.linalg.norm(middle)) / step
        if not abs((up + down) / 2 - claimed) > _TOLERANCE[is_wide] * max(size, abs(claimed)) + noise:
            return None
        if abs(up - down) <= 0.05 * abs(up + down - 2 * claimed):
            smooth.append((up + down) / 2)
    # Work that rounds inside is flat for the smallest steps alone.
    smooth = [slope for slope in smooth if slope or (not (up or down) and abs(claimed) > _NEGLIGIBLE)]
    pairs = itertools.combinations(smooth, 2)
    return next((one for one, other in pairs if abs(one - other) <= 0.1 * abs(one - claimed)), None)


def _like(array: Any, tensor: Any) -> Any:
    if tensors.is_torch(tensor):
        return sys.modules["torch"].as_tensor(array).to(tensor.device, tensor.dtype)
    return np.asarray(array, tensor.dtype)


def _packed(flat: Any, end: Any) -> Any:
    return tensors.pack(_like(flat.reshape(end.shape), end))


def _ends(work: Work, leaf: Any, change: Any) -> list[Any]:
    """The outputs that have gradients, with the leaf changed by so much."""
    with kept(work) as keeper:
        if is_torch := tensors.is_torch(leaf):
            own, data = keeper.work(), leaf.data
            leaf.data = data + _like(change, data)
        else:
            own = substituted(work, [leaf], [leaf + _like(change, leaf)])
        try:
            output = work.fn(*own.args, **own.kwargs)
            ends = gradients.ends(output.output if isinstance(output, Timed) else output, not is_torch)
            return [end.detach().clone() for end in ends] if is_torch else ends  # they may be views of the arguments
        finally:
            if is_torch:
                leaf.data = data
