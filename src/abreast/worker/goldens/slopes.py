"""Checks gradients against finite differences, along one direction for each argument."""

import itertools
import sys
from typing import Any

import numpy as np

from abreast.worker import gradients, tensors
from abreast.worker.api import Timed, Work
from abreast.worker.goldens.replay import kept, substituted
from abreast.worker.protocol import Leaves, Tensor

_STEPS = {True: (1e-6, 1e-5, 1e-3, 1e-2), False: (3e-3, 1e-2, 3e-2)}
_TOLERANCE = {True: 1e-3, False: 5e-2}
_NEGLIGIBLE = 1e-9


def _values(tensor: Any) -> Any:
    if isinstance(tensor, Tensor):
        return np.frombuffer(tensor.data, tensor.dtype).reshape(tensor.shape).real.astype(float)
    return (
        tensor.detach().real.double().cpu().numpy().copy()
        if tensors.is_torch(tensor)
        else np.asarray(tensor).real.astype(float)
    )


def contradiction(work: Work, results: Leaves, upstream: dict[str, Tensor], is_wide: bool) -> str | None:
    """Only two step sizes that agree, at a point without a kink, can contradict a gradient."""
    if not upstream:  # it runs its own backward pass, or has none
        return None
    for path, leaf in gradients.leaves(work).items():
        if not isinstance(stored := results.get(gradients.PREFIX + path), Tensor) or not stored.data:
            continue
        gradient, values = _values(stored), _values(leaf)
        if not (np.isfinite(gradient).all() and np.isfinite(values).all()):
            continue
        # Leaning towards the gradient, so that a wrong scale cannot cancel out; in proportion to each value.
        direction = gradients.scramble(np.arange(gradient.size), 1).reshape(gradient.shape) + np.sign(gradient) / 2
        direction *= np.abs(values) + 0.1 * (np.abs(values).mean() or 1)
        claimed, size = float((gradient * direction).sum()), float(np.linalg.norm(gradient * direction))
        middle, smooth = _weighed(work, leaf, 0 * direction), []
        for step in _STEPS[is_wide]:
            ahead, behind = (_weighed(work, leaf, sign * step * direction) for sign in (1, -1))
            up, down = (float(np.sum(after - before)) / step for after, before in ((ahead, middle), (middle, behind)))
            is_flat = not (up or down)
            noise = (1e-13 if is_wide else 1e-6) * float(np.linalg.norm(middle)) / step
            if not abs((up + down) / 2 - claimed) > _TOLERANCE[is_wide] * max(size, abs(claimed)) + noise:
                break
            if abs(up - down) <= 0.05 * abs(up + down - 2 * claimed):
                smooth.append((up + down) / 2)
        else:
            # Work that rounds inside is flat for the smallest steps alone.
            smooth = [slope for slope in smooth if slope or (is_flat and abs(claimed) > _NEGLIGIBLE)]
            for one, other in itertools.combinations(smooth, 2):
                if abs(one - other) <= 0.1 * abs(one - claimed):
                    return f"The gradient of {path} gives a slope of {claimed:.6g}, and finite differences {one:.6g}."
    return None


def _weighed(work: Work, leaf: Any, change: Any) -> Any:
    """The outputs times their upstream gradients, with the leaf changed by so much."""
    with kept(work) as keeper:
        if tensors.is_torch(leaf):
            own, data = keeper.work(), leaf.data
            leaf.data = data + sys.modules["torch"].as_tensor(change).to(data.device, data.dtype)
        else:
            own = substituted(work, [leaf], [leaf + np.asarray(change, leaf.dtype)])
        try:
            output = work.fn(*own.args, **own.kwargs)
            ends = map(
                _values, gradients.ends(output.output if isinstance(output, Timed) else output, tensors.is_jax(leaf))
            )
            return np.concatenate(
                [end.ravel() * gradients.scramble(np.arange(end.size), salt) for salt, end in enumerate(ends)]
            )
        finally:
            if tensors.is_torch(leaf):
                leaf.data = data
