"""Changes to recurrent, convolutional, routed and graph models, and to their training. See wrong_changes.py."""

import copy
from collections import deque

import numpy as np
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


class ScanState:
    __slots__ = ("hidden", "window")


@cases("ok_einsum bad_window_not_shifted bad_stale_hidden bad_stored_without_decay", ("float32", "bfloat16"))
def state_space(change, dtype):
    """One decoding step of a selective state-space layer, whose state is an object with slots."""

    def step(x, kernel, decay, readout, state):
        window = torch.cat([state.window[..., 1:], x[..., None]], -1)
        update = functional.silu((window * kernel).sum(-1))[..., None]
        hidden = state.hidden * decay + update
        if change == "bad_window_not_shifted":
            state.window[..., -1] = x
        else:
            state.window = window
        if change == "bad_stored_without_decay":
            state.hidden = state.hidden + update
        elif change != "bad_stale_hidden":
            state.hidden = hidden
        return torch.einsum("bcn,n->bc", hidden, readout) if change == "ok_einsum" else (hidden * readout).sum(-1)

    state = ScanState()
    state.window, state.hidden = torch.randn(2, 24, 4).to(dtype), torch.randn(2, 24, 8).to(dtype)
    tensors = torch.randn(2, 24), torch.randn(24, 4) / 2, torch.rand(24, 8), torch.randn(8)
    return Work(step, (*(tensor.to(dtype) for tensor in tensors), state))


class StreamingLSTM(nn.Module):
    """It keeps its state in a private attribute of its own."""

    def __init__(self, change):
        super().__init__()
        self.change = change
        self.cell = nn.LSTMCell(12, 12)
        self.name = "_memory" if change == "ok_renamed_state" else "_carry"
        setattr(self, self.name, (torch.zeros(2, 12), torch.zeros(2, 12)))

    @torch.no_grad()
    def forward(self, x):
        hidden, memory = getattr(self, self.name)
        if self.change == "ok_by_hand":
            gates = functional.linear(x, self.cell.weight_ih, self.cell.bias_ih)
            gates += functional.linear(hidden, self.cell.weight_hh, self.cell.bias_hh)
            keep_new, keep_old, new, show = gates.chunk(4, 1)
            memory = keep_old.sigmoid() * memory + keep_new.sigmoid() * new.tanh()
            hidden = show.sigmoid() * memory.tanh()
        else:
            hidden, memory = self.cell(x, (hidden, memory))
        carried = {"bad_swapped_state": (memory, hidden), "bad_memory_reset": (hidden, 0 * memory)}
        setattr(self, self.name, carried.get(self.change, (hidden, memory)))
        return hidden


@cases("ok_by_hand ok_renamed_state bad_swapped_state bad_memory_reset")
def lstm(change, _):
    return Work(StreamingLSTM(change), (torch.randn(2, 12),), grad=False)


class Residual(nn.Sequential):
    def forward(self, x):
        return (x + super().forward(x)).relu()


@cases(
    """ok_channels_last ok_foreach ok_zeroed_gradients bad_norm_momentum bad_no_nesterov bad_no_decay bad_no_schedule
    bad_no_clipping bad_gradients_pile_up bad_average_decay"""
)
def resnet(change, _):
    """A training step with batch norm, clipping, a schedule and averaged weights, at a rate that amplifies rounding."""
    momentum = 0.01 if change == "bad_norm_momentum" else 0.1
    blocks = [Residual(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8, momentum=momentum)) for _ in range(4)]
    model = nn.Sequential(nn.Conv2d(3, 8, 3), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))
    average = copy.deepcopy(model).requires_grad_(False)
    if change == "ok_channels_last":
        model.to(memory_format=torch.channels_last)
    decay = 0 if change == "bad_no_decay" else 1e-4
    options = {"nesterov": change != "bad_no_nesterov", "foreach": change == "ok_foreach"}
    optimizer = torch.optim.SGD(model.parameters(), 0.3, 0.9, weight_decay=decay, **options)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)

    def step(model, average, images, labels):
        if change != "bad_gradients_pile_up":
            optimizer.zero_grad(set_to_none=change != "ok_zeroed_gradients")
        loss = functional.cross_entropy(model(images), labels)
        loss.backward()
        if change != "bad_no_clipping":
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        if change != "bad_no_schedule":
            schedule.step()
        for averaged, weight in zip(average.parameters(), model.parameters(), strict=True):
            averaged.data.lerp_(weight.data, 0.01 if change == "bad_average_decay" else 0.1)
        return loss.item()

    return Work(step, (model, average, torch.randn(8, 3, 10, 10), torch.randint(5, (8,))))


class Lion:
    """An optimizer that is no subclass of torch's."""

    def __init__(self, weights, change):
        self.weights = list(weights)
        self.means = [torch.zeros_like(weight) for weight in self.weights]
        self.change = change

    @torch.no_grad()
    def step(self):
        shares = (0.01, 0.1) if self.change == "bad_swapped_betas" else (0.1, 0.01)
        for weight, mean in zip(self.weights, self.means, strict=True):
            if self.change == "ok_no_lerp":
                direction = mean * (1 - shares[0]) + weight.grad * shares[0]
            else:
                direction = mean.lerp(weight.grad, shares[0])
            weight -= 3e-4 * (direction.sign() + (0 if self.change == "bad_no_decay" else 0.1) * weight)
            mean.lerp_(weight.grad, shares[1])
            weight.grad = None


@cases("ok_no_lerp ok_two_halves bad_swapped_betas bad_no_decay")
def lion(change, _):
    """A step that returns nothing, with its optimizer as an argument."""

    def step(model, optimizer, tokens):
        parts = tokens.chunk(2 if change == "ok_two_halves" else 1)
        for part in parts:
            loss = functional.cross_entropy(model(part[:, :-1]).flatten(0, 1), part[:, 1:].flatten())
            (loss / len(parts)).backward()
        optimizer.step()

    model = nn.Sequential(nn.Embedding(20, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 20))
    return Work(step, (model, Lion(model.parameters(), change), torch.randint(20, (4, 9))))


@cases("ok_fused ok_math_attention bad_epsilon bad_beta2 bad_coupled_decay bad_small_decay_dropped")
def encoder(change, _):
    """A transformer's training step. The keys' bias has a gradient that is all rounding error."""
    model = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
    optimizer = (torch.optim.Adam if change == "bad_coupled_decay" else torch.optim.AdamW)(
        model.parameters(),
        lr=1e-4,
        betas=(0.9, 0.95 if change == "bad_beta2" else 0.999),
        eps=1e-5 if change == "bad_epsilon" else 1e-8,
        weight_decay=0 if change == "bad_small_decay_dropped" else 0.01,
        fused=change == "ok_fused",
    )
    backends = torch.nn.attention.SDPBackend

    def step(model, x, target):
        optimizer.zero_grad()
        with torch.nn.attention.sdpa_kernel(
            backends.MATH if change == "ok_math_attention" else backends.FLASH_ATTENTION
        ):
            loss = functional.mse_loss(model(x), target)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return Work(step, (model, *torch.randn(2, 4, 6, 16)))


class Router(nn.Module):
    """A mixture of experts that balances its load with a bias."""

    def __init__(self, change):
        super().__init__()
        self.change = change
        self.gate = nn.Linear(16, 6)
        self.experts = nn.Parameter(torch.randn(6, 16, 16) / 4)
        self.register_buffer("balance", torch.zeros(6))
        self.register_buffer("is_open", torch.arange(6) < (4 if change == "bad_closed_expert" else 5))

    @torch.no_grad()
    def forward(self, x):
        scores = self.gate(x).sigmoid()
        chosen = (scores + self.balance).masked_fill(~self.is_open, -1).topk(2).indices
        shares = torch.zeros_like(scores).scatter(1, chosen, scores.gather(1, chosen))
        load = (shares > 0).sum(0).float()
        self.balance += (load.mean() - load).sign() * (-1e-3 if self.change == "bad_balance_sign" else 1e-3)
        if self.change != "bad_not_normalised":
            shares /= shares.sum(1, keepdim=True)
        if self.change == "ok_einsum":
            return torch.einsum("te,ti,eio->to", shares, x, self.experts)
        return sum(shares[:, [index]] * (x @ expert) for index, expert in enumerate(self.experts))


@cases("ok_einsum bad_closed_expert bad_balance_sign bad_not_normalised")
def experts(change, _):
    return Work(Router(change), (torch.randn(32, 16),), grad=False)


class Graph:
    def __init__(self, edges):
        self.edges = edges


@cases("ok_cached_degrees bad_overwrites_features bad_reverses_edges")
def graph_convolution(change, _):
    def convolve(graph, features):
        sources, targets = graph.edges
        degrees = getattr(graph, "_degrees", None)
        if degrees is None:
            degrees = targets.bincount(minlength=len(features)) + 1
        if change == "ok_cached_degrees":
            graph._degrees = degrees
        if change == "bad_reverses_edges":
            graph.edges = graph.edges.flip(0)
        add = features.index_add_ if change == "bad_overwrites_features" else features.index_add
        return add(0, targets, features[sources]) / degrees[:, None]

    return Work(convolve, (Graph(torch.randint(30, (2, 90))), torch.randn(30, 8)))


@cases("ok_deque bad_third_order_weights bad_history_reversed")
def sampler(change, _):
    """A diffusion sampler, whose history is in a closure. Its third-order formula starts at the third call."""
    history = deque() if change == "ok_deque" else []
    third_order = (23, -16, 4) if change == "bad_third_order_weights" else (23, -16, 5)

    def step(x, matrix):
        slope = (x @ matrix * (1 + len(history))).tanh()
        history.insert(len(history) if change == "bad_history_reversed" else 0, slope)
        weights = [(12,), (18, -6), third_order][min(len(history), 3) - 1]
        return x - sum(weight * past for weight, past in zip(weights, history, strict=False)) / 120

    return Work(step, (torch.randn(4, 16), torch.randn(16, 16) / 8))


class RunningMoments:
    def __init__(self, change):
        self._change = change
        self.count = 0
        self.mean = np.zeros(6)
        self.squares = np.zeros(6)

    def update(self, rows):
        shift = rows.mean(0) - self.mean
        total = self.count + len(rows)
        if self._change == "ok_sum_of_squares":
            self.squares += ((rows - rows.mean(0)) ** 2).sum(0)
        else:
            self.squares += rows.var(0, ddof=self._change == "bad_sample_variance") * len(rows)
        self.squares += shift**2 * self.count * len(rows) / total
        self.mean += shift * len(rows) / total
        self.count = len(rows) if self._change == "bad_count_not_added" else total


@cases("ok_sum_of_squares bad_sample_variance bad_count_not_added", ("float64",))
def moments(change, _):
    """A bound method that returns nothing, in numpy."""
    return Work(RunningMoments(change).update, (np.random.rand(50, 6),))


@cases("ok_eager bad_last_token_dropped bad_last_layer_negated")
def llama(change, _):
    """One decoding step of a Llama model from transformers, with its `DynamicCache`."""
    from transformers import DynamicCache, LlamaConfig, LlamaModel

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    attention = "eager" if change == "ok_eager" else "sdpa"
    model = LlamaModel(LlamaConfig(vocab_size=50, attn_implementation=attention, **sizes)).eval()

    @torch.no_grad()
    def step(model, tokens, cache):
        hidden = model(tokens, past_key_values=cache).last_hidden_state
        if change == "bad_last_token_dropped":
            cache.crop(-1)
        if change == "bad_last_layer_negated":
            cache.layers[-1].values[:, :, -1] *= -1
        return hidden

    return Work(step, (model, torch.randint(50, (1, 3)), DynamicCache()), grad=False)
