"""PyTorch as it is."""

from abreast.worker.backends import Session
from abreast.worker.models.model import Model
from abreast.worker.models.spec import PRECISIONS as PRECISIONS

PACKAGES = ("torch",)


def load(model: Model) -> Session:
    network = model.network()
    return network.session(network.module, "torch")
