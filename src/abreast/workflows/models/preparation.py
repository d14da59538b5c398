"""Takes a matrix to contests that are ready for timing: each row built, tried in a fresh process, and judged."""

import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from abreast.engine import gpus, machine
from abreast.engine.contest import Contest, Lane
from abreast.engine.crew import Failed
from abreast.engine.processes import ProcessCrew
from abreast.results.accuracy import accuracy
from abreast.results.row import new_metric
from abreast.worker.backends import BUILT_IN, ON_TORCH_STREAMS
from abreast.worker.errors import UsageError, suggest
from abreast.worker.models.spec import Answer, Built, Entry, Survey, Trial, Variant, Wish
from abreast.worker.protocol import Call, CaseInfo, Failure
from abreast.worker.suites.case import distinct
from abreast.workflows.models.matrix import Matrix
from abreast.workflows.models.tensor_files import copy_for_workers
from abreast.workflows.session import Session

FILE = "models"
_TASKS = "abreast.worker.models"
_LEAST_TRIAL_SECONDS = 60.0
_REPLAYS = (("cudagraph", ""), ("compile", "reduce-overhead"), ("compile", "max-autotune"))


class Preparation:
    def __init__(self, session: Session, crew: ProcessCrew, cache: Callable[[Matrix], Path]) -> None:
        self._session, self._crew, self._cache = session, crew, cache
        self._slots: dict[tuple[Variant, str, int], int] = {}  # each has processes of its own
        self._rows: list[tuple[Lane, Entry, Answer, Matrix, Survey]] = []
        self.contests: list[Contest] = []
        self.entries: dict[Lane, Entry] = {}

    def add(self, matrix: Matrix, name: str) -> None:
        """Look at the model, and list its rows."""
        self._session.recorder.announce(f"Loading {name}")
        try:
            self._crew.call("abreast.worker.errors:require", "numpy")
            survey: Survey = self._call("survey:survey", self._wish(matrix))
        except Failed as failed:
            if failed.failure.cause == "usage":
                raise UsageError(failed.failure.reason) from None
            for size in matrix.batch_size or [1]:
                self._contest(matrix, name, size, [], lambda variant: 0, failed.failure)
            return
        for answer in survey.answers:
            problem, fault = answer.problem, answer.expected if isinstance(answer.expected, Failure) else None
            if fault and fault.cause == "usage":
                raise UsageError(fault.reason)

            def slot(variant: Variant, where: tuple[str, int] = (problem.device, problem.threads)) -> int:
                return self._slots.setdefault((variant, *where), len(self._slots))

            for lane, variant in self._contest(matrix, name, problem.batch_size, survey.backends, slot, fault):
                self._rows.append((lane, Entry(problem, variant), answer, matrix, survey))

    def _wish(self, matrix: Matrix) -> Wish:
        settings = self._session.settings
        scratch = self._session.supervisor.scratch / f"model-{len(self.contests)}"
        scratch.mkdir(exist_ok=True)
        is_file = isinstance(matrix.inputs, Path)
        return Wish(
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

    def _contest(
        self,
        matrix: Matrix,
        name: str,
        size: int,
        offered: list[str],
        slot: Callable[[Variant], int],
        fault: Failure | None,
    ) -> list[tuple[Lane, Variant]]:
        problem, made = f"{name}[batch_size={size}]", []
        for variant in _variants(matrix, offered, strict=not fault):
            params = {"batch_size": size, "backend": variant.label.partition("/")[0], "precision": variant.precision}
            case_id = f"{name}[{','.join(f'{key}={value}' for key, value in params.items())}]"
            if self._session.is_selected(case_id):
                case = CaseInfo(case_id, case_id, FILE, params, problem, variant.label, group=name)
                made.append((Lane(slot(variant), case, problem, variant.label, fault), variant))
        if made:
            self.contests.append(contest := self._session.contest(problem, [lane for lane, _ in made], False))
            contest.is_checked = True
        return made

    def try_all(self) -> None:
        for lane, entry, answer, matrix, survey in self._rows:
            if lane.failure:
                continue
            try:
                self._try(lane, entry, answer, matrix, survey)
            except Failed as failed:
                lane.failure = failed.failure

    def _try(self, lane: Lane, entry: Entry, answer: Answer, matrix: Matrix, survey: Survey) -> None:
        session, variant = self._session, entry.variant
        if (
            entry.problem.device != "cpu"
            and session.meter != type(session.meter)()
            and variant.backend not in ON_TORCH_STREAMS
        ):
            raise Failed(0, Failure("unsupported", "--timer and --l2 reach only what runs on torch's streams."))
        if entry.problem.device != "cpu" and session.meter.timer == "graph" and variant[:2] in _REPLAYS:
            raise Failed(0, Failure("unsupported", "It replays CUDA graphs of its own. Give --timer events."))
        session.recorder.announce(f"Building {lane.name} {lane.variant}")
        built: Built = self._call("tasks:build", entry)
        entry = self.entries[lane] = entry._replace(files=tuple(built.files))
        held = gpus.memory_of(self._call("tasks:begin_trial", entry))
        timeout = max(self.contests[0].timeout, _LEAST_TRIAL_SECONDS)
        trial: Trial = self._crew.ask(0, Call(f"{_TASKS}.tasks:end_trial", None), timeout)
        figures = {
            "peak_memory": ("B", trial.peak_memory),
            "device_memory": ("B", held or trial.device_memory),
            "build_time": ("s", built.seconds),
            "load_time": ("s", trial.load_seconds),
            "first_call_time": ("s", trial.first_call_seconds),
        }
        lane.ran, lane.weight = True, trial.peak_memory or 0
        lane.known = {
            name: new_metric(unit, value=value) for name, (unit, value) in figures.items() if value is not None
        }
        lane.runtime |= trial.runtime | {
            "cached": built.cached,
            "inputs": "real" if survey.has_real_inputs else "random",
        }
        lane.lossy = variant.precision != "fp32"
        lane.facts = {"versions": trial.versions}
        lane.notes |= dict.fromkeys([*survey.notes, *built.notes, *trial.notes])
        if isinstance(answer.expected, list):
            tolerance = matrix.tolerance[variant.precision]
            judged = accuracy(answer.expected, trial.outputs, tolerance, survey.is_classifier, lane.lossy)
            lane.known |= judged.metrics
            lane.outputs, lane.outputs_reason = "differ" if judged.fault else "match", judged.fault
            # A wrong shape, or nothing like the right answer, is no precision's doing.
            lane.lossy &= not judged.fault or not judged.metrics.keys().isdisjoint(("max_error", "relative_error"))
        else:
            lane.outputs_reason = str(answer.expected)

    def _call(self, task: str, argument: object) -> Any:
        return self._crew.call(f"{_TASKS}.{task}", argument)

    def save_artifacts(self, folder: Path) -> None:
        groups = list(dict.fromkeys(lane.case.group or "" for lane in self.entries))
        names = dict(zip(groups, distinct(map(_file_name, groups)), strict=True))
        for lane, entry in self.entries.items():
            if entry.files and not lane.failure and (lane.outputs != "differ" or lane.lossy):
                row = _file_name(f"{lane.variant}-batch{entry.problem.batch_size}")
                target = folder / names[lane.case.group or ""] / row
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


def _variants(matrix: Matrix, offered: list[str], strict: bool) -> list[Variant]:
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
        variants += [Variant(backend, mode, precision, own) for precision in precisions]
    return variants
