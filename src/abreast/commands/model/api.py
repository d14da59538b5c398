"""Runs matrices of models."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from abreast.commands.model import config
from abreast.commands.model.matrix import Matrix, matrix
from abreast.commands.model.preparation import FILE, Preparation
from abreast.commands.model.result import ModelRun
from abreast.commands.shared.session import SuiteSession
from abreast.common.digests import digest
from abreast.common.errors import UsageError
from abreast.common.files import check_folder
from abreast.common.names import distinct
from abreast.common.progress import ProgressCallback
from abreast.environments.suite import Suite
from abreast.worker.models.spec import QUIET
from abreast.worker.protocol import SuiteFile, send

MAX_PAIRS = 8
"""Fewer than elsewhere, since each costs a load of every model, and runtimes seldom differ by little."""
File = str | os.PathLike[str]


def model(
    model: File,
    *,
    python: File | None = None,
    save_artifacts: File | None = None,
    progress: ProgressCallback | None = None,
    **options: Any,
) -> ModelRun:
    """Measure a model on each backend, at each precision and batch size, and judge its outputs by those in fp32.

    `model` may also be a YAML or TOML config. `options` are the command's, such as `backend`, `precision`,
    `batch_size`, `inputs` and `smoke`.
    """
    own = {key: value for key in Matrix._fields if (value := options.pop(key, None)) is not None}
    if str(model).lower().endswith(config.ENDINGS):
        matrices, settings = config.read(Path(model), own)
        theirs = settings.pop("save_artifacts", None)
        save_artifacts = save_artifacts or theirs
        options = settings | {key: value for key, value in options.items() if value is not None}
    else:
        options["threads"] = own.get("threads")
        matrices = [matrix(own | {"model": os.fspath(model)}, Path.cwd())]
    if save_artifacts:
        check_folder(Path(save_artifacts))
    return _measure(matrices, options, python, save_artifacts, progress)


def _measure(
    matrices: Sequence[Matrix],
    given: Mapping[str, Any],
    python: File | None,
    artifacts: File | None,
    progress: ProgressCallback | None,
) -> ModelRun:
    session = SuiteSession(ModelRun, given, progress, {"max_pairs": MAX_PAIRS})
    if not given.get("select"):  # the project's own is meant for its benchmarks
        session.settings = session.settings._replace(select=())
    interpreter = session.location.interpreter(python)
    with session.open() as preparer:
        suite = Suite(variables=dict(QUIET))
        side = preparer.bare_side(interpreter, suite, session.settings.requirements)
        session.recorder.run.sides.append(side.facts)
        tuning = {name: value for name, value in os.environ.items() if name.startswith(("TORCH", "ATEN_", "CXX"))}
        hardware = [session.recorder.run.machine.get(fact) for fact in ("cpu", "gpu", "driver")]
        about = [interpreter.path, interpreter.packages, side.facts["added_packages"], tuning, hardware]
        preparation = Preparation(
            session,
            session.pool([side], suite),
            lambda one: preparer.cache.growing(f"model-{digest(one.model, about)}"),
        )
        for one, name in zip(matrices, distinct(one.name for one in matrices), strict=True):
            preparation.add(one, name)
        if not preparation.comparisons:
            raise UsageError("-k selects no row.")
        preparation.try_all()
        if artifacts:
            preparation.save_artifacts(Path(artifacts))
        listed = session.supervisor.scratch / FILE
        with listed.open("wb") as file:
            send(file, [(variant.case, entry) for variant, entry in preparation.entries.items()])
        suite.files.append(SuiteFile("model", FILE, str(listed)))
        return session.recorder.publish(session.measure(preparation.comparisons, session.pool([side], suite)))
