"""IREE, compiled from ONNX for the host's CPU."""

import json
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from abreast.common.errors import AbreastError
from abreast.worker.models import onnx_files
from abreast.worker.models.model import Model
from abreast.worker.models.session import Session
from abreast.worker.models.spec import TensorSpec
from abreast.worker.system import processor

PACKAGES = ("iree-base-compiler", "iree-base-runtime", "onnx")
PRECISIONS = ("fp32", "fp16", "bf16")
DEVICES = ("cpu",)
FLAGS = (
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",  # the default, a generic CPU, is five times slower
)
_METADATA_FILE = "metadata.json"  # It saves the timed process from importing onnx.
_MAX_ERROR_LENGTH = 300  # The compiler's errors quote whole operations.


def build(model: Model) -> list[Path]:
    source = model.onnx(static=True)[0]

    def compile_into(folder: Path) -> None:
        mlir = folder / "model.mlir"
        _run_tool("import_onnx", source, "-o", mlir)
        _run_tool("scripts.iree_compile", mlir, *FLAGS, "-o", folder / "model.vmfb")
        mlir.unlink()
        inputs = [(spec.name, spec.dtype) for spec in onnx_files.input_specs(source)]
        (folder / _METADATA_FILE).write_text(json.dumps({"inputs": inputs, "precision": onnx_files.precision(source)}))

    return [model.artifact("iree", compile_into, str(source), FLAGS) / "model.vmfb"]


def _run_tool(name: str, *arguments: str | Path) -> None:
    command = [sys.executable, "-m", f"iree.compiler.tools.{name}", *arguments]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        lines = process.stderr.strip().splitlines() or [f"status {process.returncode}"]
        cause = next((line.partition("error: ")[2] for line in lines if "error: " in line), lines[-1])
        raise AbreastError(f"IREE could not compile the model: {cause[:_MAX_ERROR_LENGTH]}")


@cache
def _config(threads: int) -> Any:
    import iree.runtime

    iree.runtime.flags.parse_flags(f"--task_topology_group_count={threads}")
    return iree.runtime.Config("local-task")


def load(model: Model) -> Session:
    import iree.runtime

    config = _config(model.threads)
    module = iree.runtime.VmModule.mmap(config.vm_instance, str(model.files[0]))
    name = next(name for name in module.function_names if "$" not in name and not name.startswith("__"))
    function = iree.runtime.load_vm_module(module, config)[name]
    metadata = json.loads(model.files[0].with_name(_METADATA_FILE).read_text())
    specs = [TensorSpec(input_name, dtype, ()) for input_name, dtype in metadata["inputs"]]

    def bind(arrays: Sequence[Any]) -> Callable[[], Any]:
        feeds = onnx_files.feeds(specs, arrays).values()
        return partial(function, *(iree.runtime.asdevicearray(config.device, array) for array in feeds))

    def fetch(result: Any) -> list[Any]:
        return [array.to_host().copy() for array in (result if isinstance(result, (tuple, list)) else [result])]

    def read_back(_: Any) -> dict[str, Any]:
        threads = sum(name.startswith("iree-worker") for name in processor.thread_names()) or model.threads
        return {
            "device": "cpu",
            "provider": "IREE local-task",
            "precision": metadata["precision"],
            "threads": threads,
            "flags": " ".join(FLAGS),
        }

    return Session(bind, fetch, read_back)
