"""Eager PyTorch, without any export or compilation."""

from abreast.worker.models.model import Model
from abreast.worker.models.session import Session
from abreast.worker.models.spec import PRECISIONS as PRECISIONS

PACKAGES = ("torch",)
RECIPES = ("dynamic", "weights")


def load(model: Model) -> Session:
    network = model.network()
    return model.checked_session(network, network.module, "torch")
