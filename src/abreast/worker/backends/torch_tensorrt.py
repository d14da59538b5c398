"""Torch-TensorRT: ahead of time, through `torch.compile` with `:compile`, or from TorchScript with `:ts`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from abreast.common.errors import AbreastError, UsageError
from abreast.common.notes import Note
from abreast.worker.backends import Session
from abreast.worker.backends.compile import compiled
from abreast.worker.models import torch_compat
from abreast.worker.models.model import Model

PACKAGES = ("torch-tensorrt", "torch")
PRECISIONS = ("fp32", "tf32", "fp16", "bf16")
DEVICES = ("cuda",)


def _settings(model: Model) -> dict[str, Any]:
    settings = {"disable_tf32": model.precision != "tf32", "truncate_double": True, "min_block_size": 1}
    return settings | model.options


def _is_script(model: Model) -> bool:
    return model.mode == "ts" or model.kind == "torchscript"


def _parts(graphs: Sequence[Any]) -> tuple[int, int]:
    """How many run on TensorRT, and how many on torch. A graph that was not worth splitting is one of the latter."""
    names = [[name for name, _ in getattr(graph, "named_children", list)()] for graph in graphs]
    engines = [sum("_run_on_acc" in name for name in own) for own in names]
    others = [sum("_run_on_gpu" in name for name in own) for own in names]
    return sum(engines), sum(left if count else 1 for count, left in zip(engines, others, strict=True))


def _left(engines: int, others: int) -> str:
    """A note on what is left to torch, which must not be everything."""
    if not engines:
        raise AbreastError("Torch-TensorRT gave no part of the model to TensorRT.")
    return f"Not all of it runs on TensorRT: {others} of its parts run on torch." if others else ""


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
            with torch_compat.torchscript():
                made = torch_tensorrt.ts.compile(
                    torch.jit.trace(flat, example, check_trace=False),
                    inputs=list(example),
                    device=torch_tensorrt.Device(gpu_id=torch.cuda.current_device()),  # its default is fixed at import
                    enabled_precisions={network.dtype},
                    truncate_long_and_double=True,
                    **{key: _settings(model)[key] for key in ("disable_tf32", "min_block_size")},
                )
                graph = str(made.inlined_graph)
                left = _left(graph.count("tensorrt::execute_engine"), len(re.findall(r"aten::(?!to\(|__)", graph)))
                torch.jit.save(made, folder / name)
        else:
            made = torch_tensorrt.dynamo.compile(
                torch.export.export(flat, example), arg_inputs=example, **_settings(model)
            )
            left = _left(*_parts([made]))
            torch_tensorrt.save(made, str(folder / name), arg_inputs=example)
        (folder / "left").write_text(left)

    if model.mode == "compile":
        return []
    folder = model.own_artifact("torch-tensorrt", make)
    model.notes += [Note("partly-converted", text) for text in (folder / "left").read_text().splitlines()]
    return [folder / name]


def load(model: Model) -> Session:
    import torch
    import torch_tensorrt  # noqa: F401  It registers its operators and its backend.

    from abreast.worker.models import torch_models

    if model.mode == "compile":
        return _just_in_time(model, torch._dynamo.lookup_backend("torch_tensorrt"))
    torch_models.configure(model.device, model.precision, model.threads)
    if _is_script(model):
        with torch_compat.torchscript():
            module = torch.jit.load(model.files[0])
    else:
        module = torch.export.load(model.files[0]).module()
    return torch_models.flat_session(module, "Torch-TensorRT", model.device, model.precision)


def _just_in_time(model: Model, convert: Any) -> Session:
    graphs: list[Any] = []

    def backend(graph: Any, inputs: Sequence[Any]) -> Any:
        graphs.append(convert(graph, inputs, options=_settings(model) | {"pass_through_build_failures": True}))
        return graphs[-1]

    session = compiled(model, "torch_tensorrt", backend=backend)

    def read_back(result: Any) -> dict[str, Any]:
        facts = session.read_back(result)
        model.notes += [Note("partly-converted", text) for text in _left(*_parts(graphs)).splitlines()]
        return facts

    return session._replace(read_back=read_back)
