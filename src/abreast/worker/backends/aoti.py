"""AOTInductor: an exported program, compiled ahead of time into a package."""

import os
import tempfile
from pathlib import Path

from abreast.common.errors import Unsupported
from abreast.worker.models.model import Model
from abreast.worker.models.session import Session

PACKAGES = ("torch",)
PRECISIONS = ("fp32", "tf32", "fp16", "bf16")


def build(model: Model) -> list[Path]:
    def package(folder: Path) -> None:
        with tempfile.TemporaryDirectory(dir=folder) as inductor_cache:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = inductor_cache
            import torch

            network = model.network()
            program = torch.export.export(network.flat_module(), network.tensors(model.inputs))
            torch._inductor.aoti_compile_and_package(
                program, package_path=str(folder / "model.pt2"), inductor_configs=model.options or None
            )

    if model.kind == "torchscript":
        raise Unsupported("torch.export cannot look into TorchScript.")
    if model.kind == "aoti":
        return [Path(model.case.source.name)]
    return [model.row_artifact("aoti", package) / "model.pt2"]


def load(model: Model) -> Session:
    # Loading compiles programs that probe the CPU, which takes about 5 s unless they are cached.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{model.case.cache}/probes"
    import torch

    from abreast.worker.models import torch_models

    torch_models.configure(model.device, model.precision, model.threads)
    # A package that the user built may be for other shapes than these inputs have.
    os.environ["AOTI_RUNTIME_CHECK_INPUTS"] = "1" if model.kind == "aoti" else "0"
    index = torch.device(model.device).index
    runner = torch._inductor.aoti_load_package(
        str(model.files[0]),
        run_single_threaded=model.device
        != "cpu",  # The other runner queries events, which a CUDA graph cannot capture.
        device_index=-1 if index is None else index,
    )
    return torch_models.flat_session(runner, "AOTInductor", model.device, model.precision)
