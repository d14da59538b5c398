"""Takes a matrix to comparisons that are ready for timing: each row built, tried in a fresh process, and judged."""

import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from abreast.commands.model.accuracy import accuracy
from abreast.commands.model.matrix import Matrix
from abreast.commands.model.tensor_files import copy_for_workers
from abreast.commands.shared.session import SuiteSession
from abreast.common.errors import UsageError, suggest
from abreast.common.names import distinct
from abreast.engine import gpus, machine
from abreast.engine.comparison import Comparison, Variant
from abreast.engine.pool import WorkerFailed
from abreast.engine.process_pool import ProcessPool
from abreast.results.row import new_metric
from abreast.worker.backends import BUILT_IN, ON_TORCH_STREAMS
from abreast.worker.models.spec import Answer, Built, ModelInfo, ModelRequest, PreparedRow, RowCheck, RowSpec
from abreast.worker.protocol import CallFunction, CaseInfo, Failure

FILE = "models"
_TASKS = "abreast.worker.models"
_LEAST_TRIAL_SECONDS = 60.0
_REPLAYS = (("cudagraph", ""), ("compile", "reduce-overhead"), ("compile", "max-autotune"))


class Preparation:
    def __init__(self, session: SuiteSession, pool: ProcessPool, cache: Callable[[Matrix], Path]) -> None:
        self._session, self._pool, self._cache = session, pool, cache
        self._slots: dict[tuple[RowSpec, str, int], int] = {}  # each has processes of its own
        self._rows: list[tuple[Variant, PreparedRow, Answer, Matrix, ModelInfo]] = []
        self.comparisons: list[Comparison] = []
        self.entries: dict[Variant, PreparedRow] = {}

    def add(self, matrix: Matrix, name: str) -> None:
        """Look at the model, and list its rows."""
        self._session.recorder.announce(f"Loading {name}")
        try:
            self._pool.call("abreast.common.errors:require", "numpy")
            survey: ModelInfo = self._call("inspection:survey", self._wish(matrix))
        except WorkerFailed as failed:
            if failed.failure.code == "usage":
                raise UsageError(failed.failure.reason) from None
            for size in matrix.batch_size or [1]:
                self._comparison(matrix, name, size, [], lambda row_spec: 0, failed.failure)
            return
        for answer in survey.answers:
            problem, fault = answer.problem, answer.expected if isinstance(answer.expected, Failure) else None
            if fault and fault.code == "usage":
                raise UsageError(fault.reason)

            def slot(row_spec: RowSpec, where: tuple[str, int] = (problem.device, problem.threads)) -> int:
                return self._slots.setdefault((row_spec, *where), len(self._slots))

            for variant, row_spec in self._comparison(matrix, name, problem.batch_size, survey.backends, slot, fault):
                self._rows.append((variant, PreparedRow(problem, row_spec), answer, matrix, survey))

    def _wish(self, matrix: Matrix) -> ModelRequest:
        settings = self._session.settings
        scratch = self._session.supervisor.scratch / f"model-{len(self.comparisons)}"
        scratch.mkdir(exist_ok=True)
        is_file = isinstance(matrix.inputs, Path)
        return ModelRequest(
            source=matrix.model,
            reference=matrix.reference,
            onnx=str(matrix.onnx) if matrix.onnx else None,
            shapes=() if isinstance(matrix.inputs, Path) else matrix.inputs,
            samples=copy_for_workers(Path(str(matrix.inputs)), scratch / "inputs.npz") if is_file else None,
            calibration=copy_for_workers(matrix.calibration, scratch / "calibration.npz")
            if matrix.calibration
            else None,
            batch_sizes=tuple(matrix.batch_size),
            seq_len=matrix.seq_len,
            device=matrix.device,
            threads=matrix.threads or settings.threads or len(settings.cpus) or _default_threads(),
            scratch=str(scratch),
            cache=str(self._cache(matrix)),
        )

    def _comparison(
        self,
        matrix: Matrix,
        name: str,
        size: int,
        offered: list[str],
        slot: Callable[[RowSpec], int],
        fault: Failure | None,
    ) -> list[tuple[Variant, RowSpec]]:
        problem, made = f"{name}[batch_size={size}]", []
        for row_spec in _variants(matrix, offered, strict=not fault):
            params = {"batch_size": size, "backend": row_spec.label.partition("/")[0], "precision": row_spec.precision}
            case_id = f"{name}[{','.join(f'{key}={value}' for key, value in params.items())}]"
            if self._session.is_selected(case_id):
                case = CaseInfo(case_id, case_id, FILE, params, problem, row_spec.label, group=name)
                made.append((Variant(slot(row_spec), case, problem, row_spec.label, fault), row_spec))
        if made:
            self.comparisons.append(
                comparison := self._session.comparison(problem, [variant for variant, _ in made], False)
            )
            comparison.is_checked = True
        return made

    def try_all(self) -> None:
        for variant, entry, answer, matrix, survey in self._rows:
            if variant.failure:
                continue
            try:
                self._try(variant, entry, answer, matrix, survey)
            except WorkerFailed as failed:
                variant.failure = failed.failure

    def _try(self, variant: Variant, entry: PreparedRow, answer: Answer, matrix: Matrix, survey: ModelInfo) -> None:
        session, row_spec = self._session, entry.variant
        if (
            entry.problem.device != "cpu"
            and session.meter != type(session.meter)()
            and row_spec.backend not in ON_TORCH_STREAMS
        ):
            raise WorkerFailed(0, Failure("unsupported", "--timer and --l2 reach only what runs on torch's streams."))
        if entry.problem.device != "cpu" and session.meter.timer == "graph" and row_spec[:2] in _REPLAYS:
            raise WorkerFailed(0, Failure("unsupported", "It replays CUDA graphs of its own. Give --timer events."))
        session.recorder.announce(f"Building {variant.name} {variant.label}")
        built: Built = self._call("tasks:build", entry)
        entry = self.entries[variant] = entry._replace(files=tuple(built.files))
        held = gpus.memory_of(self._call("tasks:begin_trial", entry))
        timeout = max(self.comparisons[0].timeout, _LEAST_TRIAL_SECONDS)
        trial: RowCheck = self._pool.ask(0, CallFunction(f"{_TASKS}.tasks:end_trial", None), timeout)
        figures = {
            "peak_memory": trial.peak_memory,
            "device_memory": held or trial.device_memory,
            "build_time": built.seconds,
            "load_time": trial.load_seconds,
            "first_call_time": trial.first_call_seconds,
        }
        variant.ran, variant.weight = True, trial.peak_memory or 0
        variant.known = {name: new_metric(name, value=value) for name, value in figures.items() if value is not None}
        variant.runtime |= trial.runtime | {
            "cached": built.cached,
            "inputs": "real" if survey.has_real_inputs else "random",
        }
        variant.lossy = row_spec.precision != "fp32"
        variant.facts = {"versions": trial.versions}
        variant.notes |= dict.fromkeys([*survey.notes, *built.notes, *trial.notes])
        if isinstance(answer.expected, list):
            tolerance = matrix.tolerance[row_spec.precision]
            judged = accuracy(answer.expected, trial.outputs, tolerance, survey.is_classifier, variant.lossy)
            variant.known |= judged.metrics
            variant.outputs, variant.outputs_reason = "differ" if judged.fault else "match", judged.fault
            # A wrong shape, or nothing like the right answer, is no precision's doing.
            variant.lossy &= not judged.fault or not judged.metrics.keys().isdisjoint(("max_error", "relative_error"))
        else:
            variant.outputs_reason = str(answer.expected)

    def _call(self, task: str, argument: object) -> Any:
        return self._pool.call(f"{_TASKS}.{task}", argument)

    def save_artifacts(self, folder: Path) -> None:
        groups = list(dict.fromkeys(variant.case.group or "" for variant in self.entries))
        names = dict(zip(groups, distinct(map(_file_name, groups)), strict=True))
        for variant, entry in self.entries.items():
            if entry.files and not variant.failure and (variant.outputs != "differ" or variant.lossy):
                row = _file_name(f"{variant.label}-batch{entry.problem.batch_size}")
                target = folder / names[variant.case.group or ""] / row
                for file in map(Path, entry.files):
                    copy = target / file.relative_to(Path(entry.files[0]).parent)
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    if not (copy.exists() and copy.samefile(file)):
                        shutil.copyfile(file, copy)


def _file_name(text: str) -> str:
    return re.sub(r"[^\w.-]+|^\.", "-", text)


def _default_threads() -> int:
    """The same for every runtime, whose own defaults differ."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    cores = machine.facts()["cores"]
    return int(asked) if asked.isdigit() and int(asked) else min(cores, psutil.cpu_count(logical=False) or cores)


def _variants(matrix: Matrix, offered: list[str], strict: bool) -> list[RowSpec]:
    known = [*BUILT_IN, *offered]
    options = {"min_block_size": matrix.min_block_size, "optimization_level": matrix.optimization_level}
    precisions = matrix.precision[:1] if matrix.model.kind == "engine" else matrix.precision  # it has but one
    variants = []
    for text in dict.fromkeys(name for word in matrix.backend for name in (known if word == "all" else [word])):
        backend, _, mode = text.partition(":")
        if strict and backend not in known:
            raise UsageError(f"There is no backend {backend!r}. {suggest(backend, known)}")
        if mode and backend in ("eager", "torchscript", "aoti", "cudagraph", "iree", "tensorrt"):
            raise UsageError(f"The backend {backend} has no modes, so {text!r} means nothing.")
        own = tuple((key, value) for key, value in options.items() if value is not None and "tensorrt" in backend)
        variants += [RowSpec(backend, mode, precision, own) for precision in precisions]
    return variants
