"""A traced and frozen TorchScript module."""

from pathlib import Path

from abreast.worker.models import torch_compat
from abreast.worker.models.model import Model
from abreast.worker.models.session import Session

PACKAGES = ("torch",)
PRECISIONS = ("fp32", "tf32", "fp16", "bf16", "int8")
RECIPES = ("dynamic",)


def build(model: Model) -> list[Path]:
    def trace(folder: Path) -> None:
        import torch

        with torch_compat.torchscript():
            network = model.network(for_tracing=True)
            traced = torch.jit.trace(network.flat_module(), network.tensors(model.inputs), check_trace=False)
            traced.save(str(folder / "model.pt"))

    return [model.row_artifact("torchscript", trace) / "model.pt"]


def load(model: Model) -> Session:
    import torch

    from abreast.worker.models import torch_models

    torch_models.configure(model.device, model.precision, model.threads)
    with torch_compat.torchscript():
        module = torch.jit.load(model.files[0], map_location=model.device).eval()
        frozen = torch.jit.freeze(module)
    return torch_models.flat_session(frozen, "torch.jit", model.device, model.precision)
