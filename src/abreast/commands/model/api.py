"""`abreast.model`: measure a model on several backends and precisions."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from abreast.commands.model import config
from abreast.commands.model.matrix import OPTION_NAMES, Matrix, read_matrix
from abreast.commands.model.preparation import SUITE_LABEL, RowPreparer
from abreast.commands.model.result import ModelRun
from abreast.commands.shared.keywords import public
from abreast.commands.shared.session import SuiteSession
from abreast.commands.shared.settings import settings_among
from abreast.common.digests import digest
from abreast.common.errors import UsageError
from abreast.common.files import check_folder
from abreast.common.names import number_repeats
from abreast.common.progress import ProgressCallback
from abreast.environments.suite import Suite
from abreast.worker.models.spec import NO_TELEMETRY
from abreast.worker.protocol import SuiteFile, send
from abreast.worker.system import kernel

MAX_PAIRS = 8
"""This is fewer than elsewhere, because each pair loads every model again, and runtimes seldom differ by little."""
_BUILD_VARIABLE_PREFIXES = ("TORCH", "ATEN_", "CXX")  # These environment variables change what torch compiles.

_Path = str | os.PathLike[str]
_Texts = str | Sequence[str]


@public
def model(
    model: _Path,
    *,
    name: str | None = None,
    backend: _Texts | None = None,
    precision: _Texts | None = None,
    batch_size: int | str | Sequence[int | str] | None = None,
    inputs: _Path | Mapping[str, Any] | None = None,
    seq_len: int | str | Sequence[int | str] | None = None,
    calibration: _Path | Mapping[str, Any] | None = None,
    max_samples: int | None = None,
    labels: _Path | None = None,
    metric: str | None = None,
    task: Literal["classes", "tokens", "embeddings", "values"] | None = None,
    require: _Texts | None = None,
    reference: _Path | None = None,
    onnx: _Path | None = None,
    tolerance: float | _Texts | Mapping[str, float | str] | None = None,
    random_weights: bool | None = None,
    device: str | int | None = None,
    threads: int | str | Sequence[int | str] | None = None,
    min_block_size: int | None = None,
    optimization_level: int | None = None,
    save_artifacts: _Path | None = None,
    python: _Path | None = None,
    requirements: _Texts | None = None,
    select: _Texts | None = None,
    smoke: bool | None = None,
    threshold: float | str | None = None,
    timeout: float | str | None = None,
    max_time: float | str | None = None,
    max_pairs: int | None = None,
    one_at_a_time: bool | None = None,
    cpus: int | str | Sequence[int] | None = None,
    timer: Literal["wall", "events", "graph"] | None = None,
    l2: Literal["warm", "cold"] | None = None,
    cache_dir: _Path | None = None,
    cache_size: int | str | None = None,
    store: _Path | None = None,
    metadata: Mapping[str, object] | None = None,
    weights: Mapping[str, float] | None = None,
    fail_on: _Texts | None = None,
    progress: ProgressCallback | None = None,
    # The rest are for suites, and do not change a model's rows. `abreast.run` passes them on with a config.
    command: _Texts | None = None,
    set: Mapping[str, object] | None = None,
    pytest_args: _Texts | None = None,
    build: str | bool | None = None,
    project: _Path | None = None,
    pythonpath: _Path | Sequence[_Path] | None = None,
    extras: _Texts | None = None,
) -> ModelRun:
    """Measure a model on each backend, at each precision and batch size, and check its outputs against fp32.

    `model` is `hf:ID`, `timm:NAME`, `torchvision:NAME`, `file.py:factory`, a model file, or a YAML or TOML config.
    The keywords are the options of `abreast model`, and they outrank what a config says.
    `inputs` and `calibration` may also be tensors by name, such as what a tokenizer returns.

    >>> run = abreast.model("hf:microsoft/resnet-50", backend=["eager", "openvino"], batch_size=[1, 8])
    >>> print(run)
    """
    arguments = locals()
    settings = settings_among(arguments)
    settings.pop("device", None)  # That setting fixes a benchmark's parameter, whereas here it is the model's device.
    options = {key: arguments[key] for key in OPTION_NAMES if key != "model" and arguments[key] is not None}
    if config.is_config(model):
        from_file = config.read_config(Path(model), options)
        matrices = from_file.matrices
        settings = from_file.settings | settings
        save_artifacts = save_artifacts or from_file.save_artifacts
    else:
        matrices = [read_matrix(options | {"model": model}, Path.cwd())]
    settings.pop("threads", None)  # Each runtime is told its row's threads, but one number also holds for the rest.
    if threads is not None and len(matrices[0].thread_counts) == 1:
        settings["threads"] = matrices[0].thread_counts[0]
    if save_artifacts:
        check_folder(Path(save_artifacts))
    return _measure(matrices, settings, python, save_artifacts, progress)


def _measure(
    matrices: Sequence[Matrix],
    settings: Mapping[str, Any],
    python: _Path | None,
    save_artifacts: _Path | None,
    progress: ProgressCallback | None,
) -> ModelRun:
    session = SuiteSession(ModelRun, settings, progress, {"max_pairs": MAX_PAIRS})
    if not settings.get("select"):  # The `select` in pyproject.toml is meant for the project's benchmarks.
        session.settings = session.settings._replace(select=())
    interpreter = session.location.interpreter(python)
    with session.open() as side_preparer:
        suite = Suite(variables=dict(NO_TELEMETRY))
        side = side_preparer.bare_side(interpreter, suite, session.settings.requirements)
        session.recorder.run.sides.append(side.facts)
        variables = {name: value for name, value in os.environ.items() if name.startswith(_BUILD_VARIABLE_PREFIXES)}
        hardware = [session.recorder.run.machine.get(fact) for fact in ("cpu", "gpu", "driver")]
        hardware.append(kernel.hardware_facts()["gpus"])  # NVML knows only NVIDIA's cards.
        environment = [interpreter.path, interpreter.packages, side.facts["added_packages"], variables, hardware]

        row_preparer = RowPreparer(session, session.pool([side], suite))
        for matrix, name in zip(matrices, number_repeats(matrix.name for matrix in matrices), strict=True):
            cache = side_preparer.cache.growing_folder(f"model-{digest(matrix.source, environment)}")
            row_preparer.add_model(matrix, name, cache)
        if not row_preparer.comparisons:
            raise UsageError("-k selects no row.")
        row_preparer.build_and_check_rows()
        if save_artifacts:
            row_preparer.save_artifacts(Path(save_artifacts))

        rows_file = session.supervisor.scratch / SUITE_LABEL
        with rows_file.open("wb") as file:
            send(file, [(variant.case, row) for variant, row in row_preparer.built_rows.items()])
        suite.files.append(SuiteFile("model", SUITE_LABEL, str(rows_file)))
        return session.recorder.publish(session.measure(row_preparer.comparisons, session.pool([side], suite)))
