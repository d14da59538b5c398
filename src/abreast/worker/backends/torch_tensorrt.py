"""Torch-TensorRT: ahead of time, through `torch.compile` with `:compile`, or from TorchScript with `:ts`."""

from pathlib import Path
from typing import Any

from abreast.worker.backends import Session
from abreast.worker.errors import AbreastError, UsageError
from abreast.worker.models.model import Model

PACKAGES = ("torch-tensorrt", "torch")
PRECISIONS = ("fp32", "tf32", "fp16", "bf16")
DEVICES = ("cuda",)


def _settings(model: Model) -> dict[str, Any]:
    settings = {"disable_tf32": model.precision != "tf32", "truncate_double": True, "min_block_size": 1}
    return settings | model.options


def _is_script(model: Model) -> bool:
    return model.mode == "ts" or model.kind == "torchscript"


def build(model: Model) -> list[Path]:
    if model.mode not in ("", "ts", "compile"):
        raise UsageError(f"torch-tensorrt has no mode {model.mode!r}. Choose from: compile, ts.")
    name = "model.ts" if _is_script(model) else "model.ep"

    def make(folder: Path) -> None:
        import torch
        import torch_tensorrt

        network = model.network()
        flat, example = network.flat(), network.tensors(model.inputs)
        if _is_script(model):
            settings = {"disable_tf32": model.precision != "tf32", "truncate_long_and_double": True}
            traced = torch.jit.trace(flat, example, check_trace=False)
            made = torch_tensorrt.ts.compile(
                traced, inputs=list(example), enabled_precisions={network.dtype}, **settings
            )
            torch.jit.save(made, folder / name)
            return
        made = torch_tensorrt.dynamo.compile(torch.export.export(flat, example), arg_inputs=example, **_settings(model))
        parts = [part for part, _ in made.named_children()]
        if not any("_run_on_acc" in part for part in parts):
            raise AbreastError("Torch-TensorRT gave no part of the model to TensorRT.")
        (folder / "left").write_text(str(sum("_run_on_gpu" in part for part in parts)))
        torch_tensorrt.save(made, str(folder / name), arg_inputs=example)

    if model.mode == "compile":
        return []
    folder = model.own_artifact("torch-tensorrt", make)
    if (folder / "left").exists() and (left := int((folder / "left").read_text())):
        model.notes.append(f"Not all of it runs on TensorRT: {left} of its parts run on torch.")
    return [folder / name]


def load(model: Model) -> Session:
    import torch
    import torch_tensorrt  # noqa: F401  It registers its operators and its backend.

    from abreast.worker.backends.compile import compiled
    from abreast.worker.models import torch_models

    if model.mode == "compile":
        return compiled(model, "torch_tensorrt", options=_settings(model) | {"pass_through_build_failures": True})
    torch_models.configure(model.device, model.precision, model.threads)
    module = torch.jit.load(model.files[0]) if _is_script(model) else torch.export.load(model.files[0]).module()
    return torch_models.flat_session(module, "Torch-TensorRT", model.device, model.precision)
