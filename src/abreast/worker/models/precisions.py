"""Observes the precisions in which a torch module really computes, whatever its weights are stored in."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

PRECISION_OF_DTYPE = {torch.float32: "fp32", torch.float64: "fp64", torch.float16: "fp16", torch.bfloat16: "bf16"}


class _WorkCounter(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.flops: Counter[str] = Counter()  # of matrix products, convolutions and attention
        self.elements: Counter[str] = Counter()  # that other operators write

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        tensors = [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        precision = PRECISION_OF_DTYPE.get(tensors[0].dtype) if tensors else None
        family = getattr(operator, "overloadpacket", None)
        if precision and family in flop_registry:
            self.flops[precision] += flop_registry[family](*args, **kwargs, out_val=result)
        elif precision and family is not torch.ops.aten._to_copy and not getattr(operator, "is_view", False):
            self.elements[precision] += tensors[0].numel()
        return result


def shares_of_work(call: Callable[[], object]) -> dict[str, float]:
    """Make the call, and return each precision's share of its heavy operators or, if it has none, of the others."""
    with _WorkCounter() as counter:
        call()
    work = +counter.flops or +counter.elements
    return {precision: amount / work.total() for precision, amount in work.most_common()}
