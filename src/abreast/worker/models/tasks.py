"""What happens to each row before it is timed: a build in one fresh process, and a trial in another."""

import contextlib
import os
import time
from importlib import metadata

from abreast.common.errors import AbreastError, Unsupported, require
from abreast.worker import backends, gpu, waiting
from abreast.worker.backends import Session
from abreast.worker.models import samples
from abreast.worker.models.inspection import pack
from abreast.worker.models.model import Model
from abreast.worker.models.spec import Built, PreparedRow, RowCheck
from abreast.worker.system import memory

_begun: list[
    tuple[PreparedRow, Model, Session, object, object, RowCheck]
] = []  # with its call, which holds the buffers


def build(entry: PreparedRow) -> Built:
    backend, model = backends.find(entry.variant.backend), Model(entry, is_building=True)
    if (devices := getattr(backend, "DEVICES", None)) and model.device.partition(":")[0] not in devices:
        raise Unsupported(f"It runs on {' or '.join(devices)}, and the device is {model.device}.")
    if model.precision not in getattr(backend, "PRECISIONS", ("fp32",)):
        raise Unsupported("The backend lacks that precision.")
    require(*getattr(backend, "PACKAGES", ()))
    files = backend.build(model) if hasattr(backend, "build") else []
    return Built(
        list(map(str, files)), sum(model.costs.values()), bool(model.costs) and not model.has_built, model.notes
    )


def load(entry: PreparedRow) -> tuple[Model, Session]:
    model = Model(entry)
    session = backends.find(entry.variant.backend).load(model)
    return model, session if entry.problem.overwrites else session._replace(restore=None)


def begin_trial(entry: PreparedRow) -> int:
    """Stops at the moment for weighing, and gives the id of this process, by which NVML can be asked too."""
    began = time.perf_counter()
    model, session = load(entry)
    call = session.bind(model.inputs)
    waiting.drain(())
    loaded = time.perf_counter()
    result = call()
    waiting.drain(())
    first_call = time.perf_counter() - loaded
    for _ in range(2):  # some runtimes specialise in the first calls, and what is timed is what follows
        if session.restore:
            session.restore()
        result = call()
    waiting.drain(())
    trial = RowCheck([], {}, {}, model.notes, loaded - began, first_call, memory.peak_memory(), gpu.peak_reserved())
    _begun.append((entry, model, session, call, result, trial))
    return os.getpid()


def end_trial(_: None) -> RowCheck:
    entry, model, session, _call, result, trial = _begun.pop()
    runtime = session.read_back(result)
    _check(model, runtime)
    outputs = [pack(session.fetch(result))]
    rest = (samples.read(entry.problem.samples, number) for number in range(1, entry.problem.batches))
    outputs += [pack(session.fetch(session.bind(batch)())) for batch in rest]
    versions = {}
    for name in getattr(backends.find(entry.variant.backend), "PACKAGES", ()):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return trial._replace(outputs=outputs, runtime=runtime, versions=versions)


def _check(model: Model, runtime: dict[str, object]) -> None:
    """A row is what it is called, or it is not measured."""
    device, precision = str(runtime.get("device", model.device)), runtime.get("precision", model.precision)
    if any(asked != ran for asked, ran in zip(model.device.split(":"), device.split(":"), strict=False)):
        raise AbreastError(f"It was to run on {model.device}, but ran on {device}.")
    if precision != model.precision:
        raise Unsupported(f"Asked for {model.precision}, it computes in {precision} on this device.")
