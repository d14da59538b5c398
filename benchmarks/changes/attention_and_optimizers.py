"""Changes to an attention layer with a KV cache, and to two optimizers. See wrong_changes.py."""

import math

import torch
from torch import nn
from torch.nn import functional

from abreast import Work

APPLIED = False
CASES = {}


def cases(changes, dtypes=("float32",)):
    def add(build):
        for dtype in dtypes:
            for change in changes.split():
                CASES[f"{build.__name__}-{dtype}-{change}"] = build, change, getattr(torch, dtype)
        return build

    return add


class KVCache:
    def __init__(self, keys, values, length):
        self.keys = keys
        self.values = values
        self.length = length


class Attention(nn.Module):
    def __init__(self, change, width=32, heads=2):
        super().__init__()
        self.change = change
        self.heads = heads
        self.gain = nn.Parameter(torch.ones(width))
        self.project_in = nn.Linear(width, 3 * width, bias=False)
        self.project_out = nn.Linear(width, width, bias=False)

    def normalise(self, x):
        if self.change == "ok_builtin_norm":
            return functional.rms_norm(x, x.shape[-1:], self.gain, 1e-6)
        wide = x.float()
        return (wide / (wide.square().mean(-1, keepdim=True) + 1e-6).sqrt()).to(x.dtype) * self.gain

    def store(self, cache, keys, values):
        start = cache.length + (self.change == "bad_next_slot")
        slots = slice(start, start + keys.shape[2])
        if self.change != "bad_not_stored":
            cache.keys[:, :, slots] = values if self.change == "bad_values_as_keys" else keys
            cache.values[:, :, slots] = values

    def attend(self, queries, keys, values, mask):
        if self.change == "ok_sdpa":
            return functional.scaled_dot_product_attention(queries, keys, values, mask)
        size = queries.shape[-1]
        scale = {"bad_scale_by_width": size * self.heads, "bad_scale_by_3_percent": size - 1}.get(self.change, size)
        scale **= -0.5
        scores = (queries * scale) @ keys.mT if self.change == "ok_scale_first" else queries @ keys.mT * scale
        scores = scores.masked_fill(~mask, -math.inf)
        dtype = torch.float32 if self.change == "ok_wide_softmax" else None
        return scores.softmax(-1, dtype=dtype).to(values.dtype) @ values

    @torch.no_grad()
    def forward(self, x, is_token, cache):
        batch, length, _ = x.shape
        projected = self.project_in(self.normalise(x)).view(batch, length, 3, self.heads, -1)
        queries, new_keys, new_values = projected.permute(2, 0, 3, 1, 4)
        keys = torch.cat([cache.keys[:, :, : cache.length], new_keys], 2)
        values = torch.cat([cache.values[:, :, : cache.length], new_values], 2)
        self.store(cache, new_keys, new_values)
        reach = cache.length + {"bad_sees_next": 1, "bad_misses_itself": -1}.get(self.change, 0)
        mask = torch.ones(length, keys.shape[2], dtype=torch.bool).tril(reach)
        if self.change != "bad_sees_padding":
            mask = mask & is_token[:, None, None, :]
        return x + self.project_out(self.attend(queries, keys, values, mask).transpose(1, 2).flatten(2))


@cases(
    """ok_sdpa ok_scale_first ok_wide_softmax ok_builtin_norm bad_next_slot bad_not_stored bad_values_as_keys
    bad_sees_next bad_misses_itself bad_sees_padding bad_scale_by_width bad_scale_by_3_percent""",
    ("float32", "bfloat16"),
)
def attention(change, dtype):
    is_token = torch.arange(16) >= torch.tensor([[0], [3]])
    keys, values = (functional.pad(torch.randn(2, 2, 12, 16), (0, 0, 0, 20)).to(dtype) for _ in range(2))
    arguments = torch.randn(2, 4, 32).to(dtype), is_token, KVCache(keys, values, 12)
    return Work(Attention(change).to(dtype), arguments, grad=False)


class ChangedOptimizer(torch.optim.Optimizer):
    def __init__(self, weights, change, rate):
        super().__init__(weights, {})
        self.change = change
        self.rate = rate * {"bad_tenfold_rate": 10, "bad_ascent": -1}.get(change, 1)

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            self.update(weight, self.state[weight])


class AdamW(ChangedOptimizer):
    def update(self, weight, state):
        if self.change == "bad_frozen_biases" and weight.ndim == 1:
            return
        if not state or self.change == "bad_forgets":
            state.update(count=0, mean=torch.zeros_like(weight), square=torch.zeros_like(weight))
        state["count"] += 1
        beta1, beta2 = 0.9, 0.9 if self.change == "bad_beta2" else 0.999
        if self.change != "bad_no_decay":
            weight *= 1 - self.rate * 0.1
        if self.change == "ok_lerp":
            state["mean"].lerp_(weight.grad, 1 - beta1)
        else:
            state["mean"] = beta1 * state["mean"] + (1 - beta1) * weight.grad
        state["square"] = beta2 * state["square"] + (1 - beta2) * weight.grad.square()
        mean, square = state["mean"], state["square"]
        if self.change != "bad_no_bias_correction":
            mean, square = mean / (1 - beta1 ** state["count"]), square / (1 - beta2 ** state["count"])
        weight -= self.rate * mean / (square.sqrt() + 1e-8)


class Momentum(ChangedOptimizer):
    def update(self, weight, state):
        momentum = 0 if self.change == "bad_no_momentum" else 0.9
        state["velocity"] = momentum * state.get("velocity", 0) + weight.grad
        weight -= self.rate * state["velocity"]


def training(optimizer_class, change, rate):
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
    optimizer = optimizer_class(model.parameters(), change, rate)

    def step(model, x, target):
        optimizer.zero_grad()
        loss = functional.mse_loss(model(x), target)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return Work(step, (model, torch.randn(8, 16), torch.randn(8, 4)))


@cases(
    "ok_lerp bad_tenfold_rate bad_ascent bad_beta2 bad_frozen_biases bad_forgets bad_no_decay bad_no_bias_correction"
)
def adamw(change, _):
    return training(AdamW, change, 1e-3)


@cases("bad_tenfold_rate bad_ascent bad_no_momentum")
def momentum(change, _):
    return training(Momentum, change, 1e-2)
