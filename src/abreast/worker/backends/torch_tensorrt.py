"""Torch-TensorRT: ahead of time, through `torch.compile` with `:compile`, or from TorchScript with `:ts`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from abreast.common.errors import AbreastError, UsageError
from abreast.worker.backends.compile import compiled_session
from abreast.worker.models import torch_compat
from abreast.worker.models.model import Model
from abreast.worker.models.session import Session

PACKAGES = ("torch-tensorrt", "torch")
PRECISIONS = ("fp32", "tf32", "fp16", "bf16")
DEVICES = ("cuda",)
_NOTE_FILE = "note.txt"  # It keeps the build's note for runs that take the build from the cache.


def _settings(model: Model) -> dict[str, Any]:
    settings = {"disable_tf32": model.precision != "tf32", "truncate_double": True, "min_block_size": 1}
    return settings | model.options


def _uses_torchscript(model: Model) -> bool:
    return model.mode == "ts" or model.kind == "torchscript"


def _count_parts(graphs: Sequence[Any]) -> tuple[int, int]:
    """Return how many parts of the graphs run on TensorRT, and how many on torch."""
    on_tensorrt = on_torch = 0
    for graph in graphs:
        names = [name for name, _ in graph.named_children()] if hasattr(graph, "named_children") else []
        if engines := sum("_run_on_acc" in name for name in names):
            on_tensorrt += engines
            on_torch += sum("_run_on_gpu" in name for name in names)
        else:  # The graph was not worth splitting, so all of it runs on torch.
            on_torch += 1
    return on_tensorrt, on_torch


def _fallback_note(on_tensorrt: int, on_torch: int) -> str:
    """Return a note on the parts that are left to torch, or "" if there are none. Raise if all of them are."""
    if not on_tensorrt:
        raise AbreastError("Torch-TensorRT gave no part of the model to TensorRT.")
    return f"The model runs only partly on TensorRT: {on_torch} of its parts run on torch." if on_torch else ""


def build(model: Model) -> list[Path]:
    if model.mode not in ("", "ts", "compile"):
        raise UsageError(f"torch-tensorrt has no mode {model.mode!r}. Choose from: compile, ts.")
    if model.mode == "compile":
        return []
    file_name = "model.ts" if _uses_torchscript(model) else "model.ep"
    convert = _convert_torchscript if _uses_torchscript(model) else _convert_exported_program

    def convert_into(folder: Path) -> None:
        (folder / _NOTE_FILE).write_text(convert(model, folder / file_name))

    folder = model.row_artifact("torch-tensorrt", convert_into)
    if note := (folder / _NOTE_FILE).read_text():
        model.add_note("partly-converted", note)
    return [folder / file_name]


def _convert_torchscript(model: Model, path: Path) -> str:
    """Trace, convert and save the model. Return the note on what is left to torch."""
    import torch
    import torch_tensorrt

    network = model.network()
    example = network.tensors(model.inputs)
    settings = _settings(model)
    with torch_compat.torchscript():
        converted = torch_tensorrt.ts.compile(
            torch.jit.trace(network.flat_module(), example, check_trace=False),
            inputs=list(example),
            device=torch_tensorrt.Device(gpu_id=torch.cuda.current_device()),  # Its default is fixed at import.
            enabled_precisions={network.dtype},
            truncate_long_and_double=True,
            disable_tf32=settings["disable_tf32"],
            min_block_size=settings["min_block_size"],
        )
        graph = str(converted.inlined_graph)
        torch_operators = re.findall(r"aten::(?!to\(|__)", graph)  # Casts and indexing do no real work.
        note = _fallback_note(graph.count("tensorrt::execute_engine"), len(torch_operators))
        torch.jit.save(converted, path)
    return note


def _convert_exported_program(model: Model, path: Path) -> str:
    """Export, convert and save the model. Return the note on what is left to torch."""
    import torch
    import torch_tensorrt

    network = model.network()
    example = network.tensors(model.inputs)
    program = torch.export.export(network.flat_module(), example)
    converted = torch_tensorrt.dynamo.compile(program, arg_inputs=example, **_settings(model))
    note = _fallback_note(*_count_parts([converted]))
    torch_tensorrt.save(converted, str(path), arg_inputs=example)
    return note


def load(model: Model) -> Session:
    import torch
    import torch_tensorrt  # noqa: F401  It registers its operators and its backend.

    from abreast.worker.models import torch_models

    if model.mode == "compile":
        return _just_in_time_session(model, torch._dynamo.lookup_backend("torch_tensorrt"))
    torch_models.configure(model.device, model.precision, model.threads)
    if _uses_torchscript(model):
        with torch_compat.torchscript():
            module = torch.jit.load(model.files[0])
    else:
        module = torch.export.load(model.files[0]).module()
    return torch_models.flat_session(module, "Torch-TensorRT", model.device, model.precision)


def _just_in_time_session(model: Model, convert: Any) -> Session:
    graphs: list[Any] = []

    def backend(graph: Any, inputs: Sequence[Any]) -> Any:
        graphs.append(convert(graph, inputs, options=_settings(model) | {"pass_through_build_failures": True}))
        return graphs[-1]

    session = compiled_session(model, "torch_tensorrt", backend=backend)

    def read_back(result: Any) -> dict[str, Any]:
        runtime = session.read_back(result)
        if note := _fallback_note(*_count_parts(graphs)):
            model.add_note("partly-converted", note)
        return runtime

    return session._replace(read_back=read_back)
