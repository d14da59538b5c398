"""The steps that workers carry out before timing: inspect a model, build a row, and check it in a fresh process."""

import os
import sys
import time
from collections.abc import Callable
from importlib import metadata
from typing import NamedTuple, cast

from abreast.common.errors import AbreastError, Unsupported, require
from abreast.worker import backends, gpu, waiting
from abreast.worker.models import inspection, samples, user_metric
from abreast.worker.models.model import Model
from abreast.worker.models.session import Session
from abreast.worker.models.spec import ModelInfo, ModelRequest, PreparedRow, RowBuild, RowCheck
from abreast.worker.protocol import Runtime
from abreast.worker.system import memory

_WARMUP_CALLS = 2  # Some runtimes specialise during their first calls, and the check must see the code that is timed.


class _UnfinishedCheck(NamedTuple):
    row: PreparedRow
    model: Model
    session: Session
    call: Callable[[], object]  # It is kept because it owns the buffers that the result may point into.
    result: object
    check: RowCheck


_unfinished_checks: list[_UnfinishedCheck] = []


def inspect_model(request: ModelRequest) -> ModelInfo:
    return inspection.inspect_model(request, backends.plugin_names())


def build(row: PreparedRow) -> RowBuild:
    """Make the row's files, or take them from the cache. Raise Unsupported if its backend cannot run it."""
    backend = backends.find(row.spec.backend)
    model = Model(row, is_building=True)
    devices = getattr(backend, "DEVICES", None)
    if devices and model.device.partition(":")[0] not in devices:
        raise Unsupported(f"The backend runs on {' or '.join(devices)}, and the device is {model.device}.")
    if model.precision not in getattr(backend, "PRECISIONS", ("fp32",)):
        raise Unsupported("The backend lacks that precision.")
    if model.recipe and model.recipe not in getattr(backend, "RECIPES", ()):
        raise Unsupported("The backend lacks that int8 recipe.")
    require(*getattr(backend, "PACKAGES", ()))
    files = backend.build(model) if hasattr(backend, "build") else []
    return RowBuild([str(file) for file in files], list(model.cache.used.values()), model.notes, model.quantiser)


def load(row: PreparedRow) -> tuple[Model, Session]:
    model = Model(row)
    session = backends.find(row.spec.backend).load(model)
    return model, session if row.case.overwrites_inputs else session._replace(restore=None)


def begin_check(row: PreparedRow) -> int:
    """Load the row and make its first calls. Return this process's id, so that NVML can be asked for its memory.

    The rest is left to `finish_check`, which needs more memory than running the model does.
    """
    began = time.perf_counter()
    model, session = load(row)
    call = session.bind(model.inputs)
    waiting.wait_for_setup(())
    loaded = time.perf_counter()
    result = call()
    waiting.wait_for_setup(())
    first_call_seconds = time.perf_counter() - loaded
    for _ in range(_WARMUP_CALLS):
        if session.restore:
            session.restore()
        result = call()
    waiting.wait_for_setup(())
    check = RowCheck(
        outputs=[],
        user_metrics={},
        runtime={},
        versions={},
        notes=model.notes,
        load_seconds=loaded - began,
        first_call_seconds=first_call_seconds,
        peak_memory=memory.peak_memory(),
        device_memory=gpu.peak_reserved(),
    )
    _unfinished_checks.append(_UnfinishedCheck(row, model, session, call, result, check))
    return os.getpid()


def finish_check(_: None) -> RowCheck:
    """Read back what the row ran on, and collect its outputs for every batch."""
    row, model, session, _call, first_result, check = _unfinished_checks.pop()
    outputs = [samples.pack_batch(session.fetch(first_result))]
    runtime = cast(Runtime, session.read_back(first_result))
    _verify_runtime(model, runtime)
    for number in range(1, model.case.batches):
        batch = samples.read_batch(model.case.inputs_prefix, number)
        outputs.append(samples.pack_batch(session.fetch(session.bind(batch)())))
    versions = _package_versions(row.spec.backend)
    user_metrics = user_metric.evaluate(model.case, (list(map(samples.unpack, batch)) for batch in outputs))
    return check._replace(outputs=outputs, user_metrics=user_metrics, runtime=runtime, versions=versions)


def _verify_runtime(model: Model, runtime: Runtime) -> None:
    """Raise unless the row ran on the device, and at the precision, that its label names."""
    device = str(runtime.get("device", model.device))
    # `cuda` agrees with `cuda:0`, so the index counts only where both have one.
    if any(wanted != actual for wanted, actual in zip(model.device.split(":"), device.split(":"), strict=False)):
        raise AbreastError(f"The backend was asked for {model.device}, but ran on {device}.")
    precision = runtime.get("precision", model.precision)
    if precision != model.precision:
        raise Unsupported(f"The backend was asked for {model.precision}, but computes in {precision} on this device.")


def _package_versions(backend_name: str) -> dict[str, str]:
    packages = getattr(backends.find(backend_name), "PACKAGES", ())
    return {package: version for package in packages if (version := _version_of(package))}


def _version_of(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:  # It is installed under another name, such as onnxruntime-gpu.
        return getattr(sys.modules.get(package.replace("-", "_")), "__version__", None)
