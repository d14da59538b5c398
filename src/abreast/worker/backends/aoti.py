"""AOTInductor: an exported program, compiled ahead of time into a package."""

import os
import tempfile
from pathlib import Path

from abreast.common.errors import Unsupported
from abreast.worker.backends import Session
from abreast.worker.models.model import Model

PACKAGES = ("torch",)
PRECISIONS = ("fp32", "tf32", "fp16", "bf16")


def build(model: Model) -> list[Path]:
    def package(folder: Path) -> None:
        with tempfile.TemporaryDirectory(dir=folder) as os.environ["TORCHINDUCTOR_CACHE_DIR"]:
            import torch

            network = model.network()
            program = torch.export.export(network.flat(), network.tensors(model.inputs))
            torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "model.pt2"))

    if model.kind == "torchscript":
        raise Unsupported("torch.export cannot look into TorchScript.")
    return [
        Path(model.problem.source.name) if model.kind == "aoti" else model.own_artifact("aoti", package) / "model.pt2"
    ]


def load(model: Model) -> Session:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{model.problem.cache}/probes"  # which loading compiles, in 5 s
    import torch

    from abreast.worker.models import torch_models

    torch_models.configure(model.device, model.precision, model.threads)
    os.environ["AOTI_RUNTIME_CHECK_INPUTS"] = str(int(model.kind == "aoti"))  # another's shapes may not be these
    index = torch.device(model.device).index
    runner = torch._inductor.aoti_load_package(str(model.files[0]), device_index=-1 if index is None else index)
    return torch_models.flat_session(runner, "AOTInductor", model.device, model.precision)
