"""`torch.compile`, in the mode that follows the colon. Each batch size is compiled for itself."""

import logging
import os
from pathlib import Path
from typing import Any

from abreast.common.errors import AbreastError, Unsupported, UsageError, suggest
from abreast.worker.models.model import Model
from abreast.worker.models.session import Session

PACKAGES = ("torch",)
PRECISIONS = ("fp32", "tf32", "fp16", "bf16", "autocast")
_CACHE_FILE = "cache_artifacts.bin"


def build(model: Model) -> list[Path]:
    def first_call(folder: Path) -> None:
        import torch

        model.files = [folder / _CACHE_FILE]
        session = load(model)
        session.read_back(session.bind(model.inputs)())
        artifacts = torch.compiler.save_cache_artifacts()
        (folder / _CACHE_FILE).write_bytes(artifacts[0] if artifacts else b"")

    files = [model.row_artifact("compile", first_call) / _CACHE_FILE]
    model.notes.clear()  # The row's check adds the same notes again.
    return files


def load(model: Model) -> Session:
    if model.kind == "torchscript":
        raise Unsupported("torch.compile cannot look into TorchScript.")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(model.files[0].parent / "inductor")
    import torch

    if model.mode and model.mode not in (modes := torch._inductor.list_mode_options()):
        raise UsageError(f"torch.compile has no mode {model.mode!r}. {suggest(model.mode, modes)}")
    if model.options:  # torch.compile takes either a mode or options.
        options = torch._inductor.list_mode_options(model.mode or "default") | model.options
        return compiled_session(model, "inductor", backend="inductor", options=options)
    return compiled_session(model, "inductor", backend="inductor", mode=model.mode or None)


def compiled_session(model: Model, provider: str, **options: Any) -> Session:
    """Return the session of `torch.compile` with these options. It notes any part of the model that runs eagerly."""
    import torch
    from torch._dynamo.utils import counters

    network = model.network()
    torch.compiler.reset()
    counters.clear()
    torch._dynamo.config.suppress_errors = False
    watcher = _RecompileLimitWatcher()
    logging.getLogger("torch._dynamo").addHandler(watcher)
    session = model.checked_session(network, torch.compile(network.module, dynamic=False, **options), provider)

    def read_back(result: Any) -> dict[str, Any]:
        graphs = counters["stats"]["unique_graphs"]
        if not graphs:
            raise AbreastError("torch.compile compiled nothing, and the model ran eagerly.")
        if breaks := counters["graph_break"]:
            first_cause = next(iter(breaks)).strip().partition("\n")[0]
            model.add_note("graph-breaks", f"The model is only partly compiled: the graph breaks ({first_cause}).")
        if watcher.hit_limit:
            model.add_note(
                "recompile-limit",
                "The model is only partly compiled: a function hit the recompile limit and runs eagerly.",
            )
        return session.read_back(result) | {"graphs": graphs, "graph_breaks": sum(breaks.values())}

    return session._replace(read_back=read_back)


class _RecompileLimitWatcher(logging.Handler):
    """Watches torch's log, which is the only place where it reports hitting the recompile limit."""

    hit_limit = False

    def emit(self, record: logging.LogRecord) -> None:
        self.hit_limit |= "hit config." in record.getMessage()
