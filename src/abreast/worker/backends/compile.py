"""`torch.compile`, in the mode that follows the colon. Each batch size is compiled for itself."""

import logging
import os
from pathlib import Path
from typing import Any

from abreast.common.errors import AbreastError, Unsupported, UsageError, suggest
from abreast.common.notes import Note
from abreast.worker.backends import Session
from abreast.worker.models.model import Model

PACKAGES = ("torch",)
PRECISIONS = ("fp32", "tf32", "fp16", "bf16", "autocast")
_FILE = "cache_artifacts.bin"


def build(model: Model) -> list[Path]:
    def first_call(folder: Path) -> None:
        import torch

        model.files = [folder / _FILE]
        session = load(model)
        session.read_back(session.bind(model.inputs)())
        (folder / _FILE).write_bytes((torch.compiler.save_cache_artifacts() or [b""])[0])

    files = [model.own_artifact("compile", first_call) / _FILE]
    model.notes.clear()  # the trial finds them again
    return files


def load(model: Model) -> Session:
    if model.kind == "torchscript":
        raise Unsupported("torch.compile cannot look into TorchScript.")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(model.files[0].parent / "inductor")
    import torch

    if model.mode and model.mode not in (modes := torch._inductor.list_mode_options()):
        raise UsageError(f"torch.compile has no mode {model.mode!r}. {suggest(model.mode, modes)}")
    return compiled(model, "inductor", backend="inductor", mode=model.mode or None)


def compiled(model: Model, provider: str, **options: Any) -> Session:
    """Its row says what was left to run eagerly."""
    import torch
    from torch._dynamo.utils import counters

    network = model.network()
    torch.compiler.reset()
    counters.clear()
    torch._dynamo.config.suppress_errors = False
    logging.getLogger("torch._dynamo").addHandler(warnings := _Warnings())
    session = network.session(torch.compile(network.module, dynamic=False, **options), provider)

    def read_back(result: Any) -> dict[str, Any]:
        if not (graphs := counters["stats"]["unique_graphs"]):
            raise AbreastError("torch.compile compiled nothing, and the model ran eagerly.")
        if breaks := counters["graph_break"]:
            first = next(iter(breaks)).strip().partition("\n")[0]
            model.notes.append(Note("graph-breaks", f"Not all of it is compiled: the graph breaks ({first})."))
        if warnings.hit_limit:
            model.notes.append(
                Note(
                    "recompile-limit", "Not all of it is compiled: a function hit the recompile limit and runs eagerly."
                )
            )
        return session.read_back(result) | {"graphs": graphs, "graph_breaks": sum(breaks.values())}

    return session._replace(read_back=read_back)


class _Warnings(logging.Handler):
    hit_limit = False

    def emit(self, record: logging.LogRecord) -> None:
        self.hit_limit |= "hit config." in record.getMessage()
