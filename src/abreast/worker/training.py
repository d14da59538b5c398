"""Makes several steps of training comparable, by giving the optimizer made-up gradients.

Real training cannot be compared over several steps. It amplifies rounding errors, and Adam takes a full step even
where a gradient is nothing but rounding error. With gradients that are equal on every side and that change from step
to step, the weights depend on the optimizer alone, and a wrong momentum, decay or schedule shows in them.
"""

import contextlib
import sys
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

from abreast.worker import gradients, inputs, restoring, state, tensors
from abreast.worker.api import Work

_GRADIENT_SIZE = 2**-6
"""This is of the order of real gradients, so that the weights stay near their start at any usual learning rate."""

_WEIGHT_SHARE = 1 / 16
"""A weight's movement is compared after adding this share of the weight, whose own rounding it must allow for.

The movement alone would be mostly rounding where it is small. The whole weight would hide a small weight decay.
"""


class TrainingWatch:
    """Notices that a call runs a backward pass, and can put the state back to before it. Create it before the call."""

    def __init__(self, work: Work, variables: dict[str, state.Variable]) -> None:
        self.has_run_backward = False
        self.weights, self.holders = _trainable(variables)
        self._work = work
        self._hooks = [weight.register_hook(self._on_gradient) for weight in self.weights.values()]
        self._parts = restoring.reachable(work) if self.weights else []
        self.optimizers = list(filter(state.is_optimizer, self._parts))
        # Most work never runs a backward pass, so the tensors are copied only when one starts.
        self._start = [restoring.save_all([part for part in self._parts if not tensors.is_torch(part)])]
        self._start.append(gradients.save_gradients_of(self.weights.values()))

    def _on_gradient(self, _: Any) -> None:
        if not self.has_run_backward:
            self.has_run_backward = True
            self._start.append(restoring.save_all(list(filter(tensors.is_torch, self._parts))))

    def is_training(self, changed_paths: Collection[str]) -> bool:
        """Return whether the call was a step of training. With gradient accumulation, it changes no weight yet."""
        return self.has_run_backward and bool(self.optimizers or not self.holders.isdisjoint(changed_paths))

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    @contextlib.contextmanager
    def from_the_start(self) -> Iterator["MadeUpGradients"]:
        """Run the block from the state before the first call, with made-up gradients, and then undo all of it."""
        with contextlib.ExitStack() as undo:
            undo.callback(restoring.save_all(restoring.reachable(self._work)))
            undo.callback(gradients.save_gradients_of(self.weights.values()))
            for restore in self._start:
                restore()
            made_up = MadeUpGradients(self.weights)
            for hook in made_up.install(self.optimizers):
                undo.callback(hook.remove)
            yield made_up


def _trainable(variables: dict[str, state.Variable]) -> tuple[dict[str, Any], set[str]]:
    """Return the torch tensors that can be trained, each under one path, and the variables that hold any."""
    by_id: dict[int, tuple[str, Any]] = {}
    holders = set()
    # A model's name for a weight is preferred to an optimizer's.
    for path, variable in sorted(variables.items(), key=lambda item: ".weights[" in item[0]):
        for inner_path, part in inputs.walk(variable.value, path) if variable.tensor_checksums else ():
            if tensors.is_torch(part) and not tensors.is_uninitialised(part) and part.requires_grad and part.is_leaf:
                by_id.setdefault(id(part), (inner_path, part))
                holders.add(path)
    return dict(by_id.values()), holders


class MadeUpGradients:
    """Replaces each weight's gradient just before it is used, and keeps what the real ones were."""

    def __init__(self, weights: dict[str, Any]) -> None:
        self.step = 0
        self.first_gradients: dict[str, Any] = {}  # by the weight's path
        self.norms: list[Any] = []  # two figures about the real gradients, for each step of a torch optimizer
        self._weights = weights
        self._paths = {id(weight): path for path, weight in weights.items()}
        self._start = {path: weight.detach().to("cpu", copy=True) for path, weight in weights.items()}

    def install(self, optimizers: list[Any]) -> list[Any]:
        """Add the hooks, and return them.

        A torch optimizer's gradients are replaced last of all, after any accumulation, scaling and clipping. Any other
        weight's are replaced as soon as the backward pass has written them.
        """
        hooks = [optimizer.register_step_pre_hook(self._before_step) for optimizer in optimizers]
        hooked_ids = {id(weight) for optimizer in optimizers for weight in _weights_of(optimizer)}
        others = [weight for weight in self._weights.values() if id(weight) not in hooked_ids]
        return hooks + [weight.register_post_accumulate_grad_hook(self._replace) for weight in others]

    def weight_results(self) -> dict[str, Any]:
        """Return where each weight has gone, by name. See `_WEIGHT_SHARE`."""
        results = {}
        for path, start in self._start.items():
            weight = self._weights[path].detach().to("cpu", copy=True)
            if _has_few_bits(weight):  # The whole weight's tolerance is then only a few rounding steps.
                results[f"value of {path}"] = weight
            else:
                results[f"movement of {path}"] = weight - start + _WEIGHT_SHARE * start
        return results

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure = kwargs.get("closure") or next(iter(args[1:]), None)
        if not callable(closure):
            self._replace_all(optimizer)
            return None
        closure = partial(self._call_closure, closure, optimizer)
        return (args, kwargs | {"closure": closure}) if "closure" in kwargs else ((args[0], closure, *args[2:]), kwargs)

    def _call_closure(self, closure: Callable[[], Any], optimizer: Any) -> Any:
        loss = closure()
        self._replace_all(optimizer)
        return loss

    def _replace_all(self, optimizer: Any) -> None:
        weights = [weight for weight in _weights_of(optimizer) if weight.grad is not None]
        if weights:
            real = [_stored_values(weight.grad) for weight in weights]
            # Clipping would hide from the first figure that the last step's gradients were never cleared.
            changes = [values - _made_up(values, self.step - 1) for values in real]
            self.norms += [_norm(real), _norm(changes)]
        for weight in weights:
            self._replace(weight)

    def _replace(self, weight: Any) -> None:
        if weight.grad is None:
            return
        if self.step == 1 and id(weight) in self._paths:
            self.first_gradients[self._paths[id(weight)]] = weight.grad.detach().to("cpu", copy=True)
        if weight.grad.is_sparse:
            weight.grad = weight.grad.coalesce()
        values = _stored_values(weight.grad)
        values.copy_(_made_up(values, self.step))


def _made_up(gradient: Any, step: int) -> Any:
    """Return the values that replace a gradient in this step."""
    arange = partial(sys.modules["torch"].arange, device=gradient.device)
    values = gradients.upstream_values(gradient, step, arange).reshape(gradient.shape)
    if _has_few_bits(gradient):  # Rounding would decide the sign of a small gradient plus the weight decay.
        values += values.sgn()
    return (values * _GRADIENT_SIZE).to(gradient.dtype)


def comparable_state(value: Any) -> Any:
    """Return a private part of the state after training as it is compared, which for a 16-bit tensor is by its norm.

    A momentum gathers the rounding of every step, and in 16 bits some of its elements then exceed any useful tolerance.
    """
    is_dense_float = tensors.is_torch(value) and value.is_floating_point() and not value.is_sparse
    return _norm([value.detach()]) if is_dense_float and _has_few_bits(value) else value


def _norm(parts: list[Any]) -> Any:
    norms = [part.abs().float().norm().cpu() for part in parts]
    return sys.modules["torch"].stack(norms).norm().to(parts[0].dtype.to_real())


def _has_few_bits(tensor: Any) -> bool:
    return bool(tensor.dtype.to_real().itemsize < 4)


def _weights_of(optimizer: Any) -> list[Any]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _stored_values(gradient: Any) -> Any:
    return gradient.coalesce()._values() if gradient.is_sparse else gradient.detach()
