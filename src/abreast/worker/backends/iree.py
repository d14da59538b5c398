"""IREE, compiled from ONNX for this very CPU."""

import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from abreast.common.errors import AbreastError
from abreast.worker.backends import Session
from abreast.worker.models import onnx_files
from abreast.worker.models.model import Model
from abreast.worker.models.spec import Input
from abreast.worker.protocol import receive, send
from abreast.worker.system import processor

PACKAGES = ("iree-base-compiler", "iree-base-runtime", "onnx")
PRECISIONS = ("fp32", "fp16", "bf16")
DEVICES = ("cpu",)
FLAGS = (
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",  # the default, a generic CPU, is five times slower
)


def build(model: Model) -> list[Path]:
    source = model.onnx(static=True)[0]

    def compile_(folder: Path) -> None:
        _tool("import_onnx", source, "-o", imported := folder / "model.mlir")
        _tool("scripts.iree_compile", imported, *FLAGS, "-o", folder / "model.vmfb")
        imported.unlink()
        with (folder / "about").open("wb") as file:
            send(file, (onnx_files.inputs(source), onnx_files.precision(source)))

    return [model.artifact("iree", compile_, str(source), FLAGS) / "model.vmfb"]


def _tool(name: str, *arguments: str | Path) -> None:
    done = subprocess.run(
        [sys.executable, "-m", f"iree.compiler.tools.{name}", *arguments], capture_output=True, text=True
    )
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"status {done.returncode}"]
        cause = next((line.partition("error: ")[2] for line in lines if "error: " in line), lines[-1])
        raise AbreastError(f"IREE could not compile it: {cause[:300]}")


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
    with model.files[0].with_name("about").open("rb") as file:
        expected: tuple[Input, ...]
        expected, precision = receive(file)

    def bind(arrays: Sequence[Any]) -> Callable[[], Any]:
        feeds = onnx_files.feeds(expected, list(arrays)).values()
        return partial(function, *(iree.runtime.asdevicearray(config.device, array) for array in feeds))

    def fetch(result: Any) -> list[Any]:
        return [array.to_host().copy() for array in (result if isinstance(result, (tuple, list)) else [result])]

    def read_back(_: Any) -> dict[str, Any]:
        threads = sum(name.startswith("iree-worker") for name in processor.thread_names()) or model.threads
        facts = {"device": "cpu", "provider": "IREE local-task", "precision": precision, "threads": threads}
        return facts | {"flags": " ".join(FLAGS)}

    return Session(bind, fetch, read_back)
