"""What happens to each row before it is timed: a build in one fresh process, and a trial in another."""

import contextlib
import os
import time
from importlib import metadata

from abreast.worker import backends, gpu, system, waiting
from abreast.worker.backends import Session
from abreast.worker.errors import AbreastError, Unsupported, require
from abreast.worker.models import samples
from abreast.worker.models.model import Model
from abreast.worker.models.spec import Built, Entry, Trial
from abreast.worker.models.survey import pack


def build(entry: Entry) -> Built:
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


def load(entry: Entry) -> tuple[Model, Session]:
    model = Model(entry)
    return model, backends.find(entry.variant.backend).load(model)


def trial(entry: Entry) -> Trial:
    began = time.perf_counter()
    model, session = load(entry)
    call = session.bind(model.inputs)
    waiting.drain(())
    loaded = time.perf_counter()
    result = call()
    waiting.drain(())
    first_call = time.perf_counter() - loaded
    for _ in range(2):  # some runtimes specialise in the first calls, and what is timed is what follows
        result = call()
    waiting.drain(())
    peak_memory, device_memory = system.peak_memory(), gpu.peak_reserved()
    runtime = session.read_back(result)
    _check(model, runtime)
    outputs = [pack(session.fetch(result))]
    rest = (samples.read(entry.problem.samples, number) for number in range(1, entry.problem.batches))
    outputs += [pack(session.fetch(session.bind(batch)())) for batch in rest]
    versions = {}
    for name in getattr(backends.find(entry.variant.backend), "PACKAGES", ()):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return Trial(
        outputs, runtime, versions, model.notes, loaded - began, first_call, peak_memory, device_memory, os.getpid()
    )


def _check(model: Model, runtime: dict[str, object]) -> None:
    """A row is what it is called, or it is not measured."""
    device, precision = str(runtime.get("device", model.device)), runtime.get("precision", model.precision)
    if any(asked != ran for asked, ran in zip(model.device.split(":"), device.split(":"), strict=False)):
        raise AbreastError(f"It was to run on {model.device}, but ran on {device}.")
    if precision != model.precision:
        raise Unsupported(f"Asked for {model.precision}, it computes in {precision} on this device.")
