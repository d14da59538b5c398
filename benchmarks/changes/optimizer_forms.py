"""Each torch optimizer, changed from its plain form to its foreach or fused one. See wrong_changes.py."""

import inspect
from functools import partial

import torch
from torch import nn

from abreast import Work

APPLIED = False
CASES = {}


def training(optimizer_class, change, dtype):
    model = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True).to(dtype)
    options = {change.removeprefix("ok_"): True} if change else {"foreach": False}
    extras = {"momentum": 0.9, "weight_decay": 0.01}
    options |= {name: value for name, value in extras.items() if name in inspect.signature(optimizer_class).parameters}
    optimizer = optimizer_class(model.parameters(), **options)

    def step(model, optimizer, x, target):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), target)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return Work(step, (model, optimizer, *torch.randn(2, 4, 6, 16).to(dtype)))


for name, member in vars(torch.optim).items():
    if inspect.isclass(member):
        for form in sorted({"foreach", "fused"} & inspect.signature(member).parameters.keys()):
            for dtype in ("float32", "bfloat16"):
                CASES[f"{name}-{dtype}-ok_{form}"] = partial(training, member), f"ok_{form}", getattr(torch, dtype)
