"""Makes a matrix's rows ready for timing: each is built, run in a fresh process, and checked against the reference."""

import contextlib
import json
import logging
import math
import os
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from abreast.commands.model.accuracy import Criteria, check_names, judge_accuracy
from abreast.commands.model.limits import TOLERANCES
from abreast.commands.model.matrix import Matrix, Samples
from abreast.commands.model.tensor_files import copy_for_workers
from abreast.commands.shared.session import SuiteSession
from abreast.common.errors import UsageError, suggest
from abreast.common.names import number_repeats
from abreast.engine import gpus, machine
from abreast.engine.comparison import Comparison, Variant
from abreast.engine.pool import WorkerFailed
from abreast.engine.process_pool import ProcessPool
from abreast.results.row import new_metric
from abreast.worker.backends import BUILT_IN, ON_TORCH_STREAMS, WITHOUT_MODES, WITHOUT_OPTIONS
from abreast.worker.models.samples import DEFAULT_BUDGET
from abreast.worker.models.spec import (
    InspectedCase,
    ModelCase,
    ModelInfo,
    ModelRequest,
    PreparedRow,
    Reference,
    RowBuild,
    RowCheck,
    RowSpec,
)
from abreast.worker.protocol import CallFunction, CaseInfo, Failure, GpuTiming

logger = logging.getLogger(__name__)

SUITE_LABEL = "models"
_TASKS_MODULE = "abreast.worker.backends.tasks"
_MIN_CHECK_SECONDS = 60.0  # --timeout is meant for one call, whereas the check runs every batch of samples.
_REPLAYS_CUDA_GRAPHS = (("cudagraph", ""), ("compile", "reduce-overhead"), ("compile", "max-autotune"))


class _PendingRow(NamedTuple):
    """A row that has yet to be built and checked."""

    variant: Variant
    spec: RowSpec
    inspected: InspectedCase
    model_info: ModelInfo
    criteria: Criteria


class RowPreparer:
    """Collects the rows of each model, and then builds and checks them."""

    def __init__(self, session: SuiteSession, pool: ProcessPool) -> None:
        self._session = session
        self._pool = pool
        self._slots: dict[tuple[RowSpec, str, int], int] = {}
        self._pending_rows: list[_PendingRow] = []
        self.comparisons: list[Comparison] = []
        self.built_rows: dict[Variant, PreparedRow] = {}

    def add_model(self, matrix: Matrix, name: str, cache: Path) -> None:
        """Add a comparison for each of the model's batch sizes, sequence lengths and numbers of threads."""
        shapes_seen: set[tuple[int, str]] = set()
        seq_lens: Sequence[int | None] = [*matrix.seq_lens] or [None]
        thread_counts: Sequence[int | None] = [*matrix.thread_counts] or [None]
        for seq_len, threads in product(seq_lens, thread_counts):
            # A single value stays out of the rows' ids, which earlier runs share.
            params = {"seq_len": seq_len} if seq_len and len(matrix.seq_lens) > 1 else {}
            params |= {"threads": threads} if threads and len(matrix.thread_counts) > 1 else {}
            for inspected in self._add_cases(matrix, name, self._request(matrix, cache, seq_len, threads), params):
                key = (inspected.case.threads, inspected.input_shapes)
                if "seq_len" in params and key in shapes_seen:
                    raise UsageError(f"--seq-len does not change the inputs of {name}, which are {key[1]}.")
                shapes_seen.add(key)

    def _add_cases(
        self, matrix: Matrix, name: str, request: ModelRequest, params: dict[str, int]
    ) -> list[InspectedCase]:
        """Inspect the model in a worker, and add a comparison for each of its batch sizes."""
        self._session.recorder.announce(f"Loading {name}")
        try:
            self._pool.call("abreast.common.errors:require", "numpy")
            model_info: ModelInfo = self._run_task("inspect_model", request)
        except WorkerFailed as error:
            _raise_if_usage_error(error.failure)
            for batch_size in matrix.batch_sizes or [1]:
                specs = _row_specs(matrix, [], must_be_known=False)
                self._add_comparison(name, {"batch_size": batch_size} | params, specs, error.failure)
            return []
        for code, text in model_info.input_notes:
            self._session.recorder.run.add_note(code, f"{name}: {text}")
        for inspected in model_info.cases:
            case = inspected.case
            failure = inspected.expected if isinstance(inspected.expected, Failure) else None
            if failure:
                _raise_if_usage_error(failure)
            case_params = {"batch_size": case.batch_size} | params
            _log_case(_row_id(name, case_params), inspected, model_info)
            if isinstance(inspected.expected, Reference):
                check_names(inspected.expected, matrix.required)
            specs = _row_specs(matrix, model_info.plugin_backends, must_be_known=not failure)
            for spec, variant in self._add_comparison(name, case_params, specs, failure, case).items():
                if not failure:
                    self._pending_rows.append(
                        _PendingRow(variant, spec, inspected, model_info, _criteria(matrix, spec))
                    )
        return model_info.cases

    def _request(self, matrix: Matrix, cache: Path, seq_len: int | None, threads: int | None) -> ModelRequest:
        settings = self._session.settings
        scratch = Path(tempfile.mkdtemp(prefix="model-", dir=self._session.supervisor.scratch))

        def for_workers(source: Samples | None, name: str) -> str | None:
            return None if source is None else copy_for_workers(source, scratch / f"{name}.npz")

        return ModelRequest(
            source=matrix.source,
            reference=matrix.reference,
            onnx=str(matrix.onnx) if matrix.onnx else None,
            shapes=matrix.inputs if isinstance(matrix.inputs, tuple) else (),
            inputs_file=None if isinstance(matrix.inputs, tuple) else for_workers(matrix.inputs, "inputs"),
            calibration_file=for_workers(matrix.calibration, "calibration"),
            labels_file=for_workers(matrix.labels, "labels"),
            metric=matrix.metric,
            task=matrix.task,
            max_samples=matrix.max_samples,
            batch_sizes=tuple(matrix.batch_sizes),
            seq_len=seq_len,
            device=matrix.device,
            threads=threads or settings.threads or len(settings.cpus) or _default_threads(),
            scratch=str(scratch),
            cache=str(cache),
        )

    def _add_comparison(
        self,
        name: str,
        case_params: dict[str, int],
        specs: list[RowSpec],
        failure: Failure | None,
        case: ModelCase | None = None,
    ) -> dict[RowSpec, Variant]:
        """Add the comparison of the selected rows at one batch size. There is no `case` if the model did not load."""
        comparison_id = _row_id(name, case_params)
        variants = {}
        for spec in specs:
            params = {**case_params, "backend": spec.backend_label, "precision": spec.precision_label}
            row_id = _row_id(name, params)
            if not self._session.is_selected(row_id):
                continue
            info = CaseInfo(row_id, row_id, SUITE_LABEL, params, comparison_id, spec.label, group=name)
            variants[spec] = Variant(self._slot(spec, case) if case else 0, info, comparison_id, spec.label, failure)
            if failure:
                _log_failure(variants[spec], failure)
        if variants:
            comparison = self._session.comparison(comparison_id, list(variants.values()))
            comparison.only_needs_timing = True
            self.comparisons.append(comparison)
        return variants

    def _slot(self, spec: RowSpec, case: ModelCase) -> int:
        """Return the row's worker slot. Rows share processes only if they set up their runtime in the same way."""
        return self._slots.setdefault((spec, case.device, case.threads), len(self._slots))

    def build_and_check_rows(self) -> None:
        for row in self._pending_rows:
            failure = _timer_conflict(row.spec, row.inspected.case.device, self._session.gpu_timing)
            if not failure:
                try:
                    self._build_and_check(row)
                except WorkerFailed as error:
                    failure = error.failure
            if failure:
                row.variant.failure = failure
                _log_failure(row.variant, failure)

    def _build_and_check(self, row: _PendingRow) -> None:
        variant = row.variant
        self._session.recorder.announce(f"Building {variant.name} {variant.label}")
        unbuilt = PreparedRow(row.inspected.case, row.spec)
        build: RowBuild = self._run_task("build", unbuilt)
        _log_artifacts(variant, build)
        self.built_rows[variant] = unbuilt._replace(files=tuple(build.files))

        pid = self._run_task("begin_check", self.built_rows[variant])
        gpu_memory = gpus.memory_of(pid)
        timeout = max(self.comparisons[0].timeout, _MIN_CHECK_SECONDS)
        timeout *= math.ceil(row.inspected.case.samples / DEFAULT_BUDGET.samples)
        check: RowCheck = self._pool.ask(0, CallFunction(f"{_TASKS_MODULE}:finish_check", None), timeout)
        _record_check(row, build, check._replace(device_memory=gpu_memory or check.device_memory))
        _judge_outputs(row, check)

    def _run_task(self, function: str, argument: object) -> Any:
        return self._pool.call(f"{_TASKS_MODULE}:{function}", argument)

    def save_artifacts(self, folder: Path) -> None:
        """Copy the files of each row into a folder of its own, unless the row failed or is wrong."""
        model_names = list(dict.fromkeys(variant.case.group or "" for variant in self.built_rows))
        folder_names = dict(zip(model_names, number_repeats(map(_safe_file_name, model_names)), strict=True))
        for variant, row in self.built_rows.items():
            is_wrong = variant.outputs == "differ" and not variant.is_lossy
            if not row.files or variant.failure or is_wrong:
                continue
            sizes = [
                f"-{key}{variant.case.params[key]}" for key in ("seq_len", "threads") if key in variant.case.params
            ]
            row_name = _safe_file_name(f"{variant.label}-batch{row.case.batch_size}{''.join(sizes)}")
            row_folder = folder / folder_names[variant.case.group or ""] / row_name
            for file in map(Path, row.files):
                copy = row_folder / file.relative_to(Path(row.files[0]).parent)
                copy.parent.mkdir(parents=True, exist_ok=True)
                if not (copy.exists() and copy.samefile(file)):
                    shutil.copyfile(file, copy)


def _row_id(name: str, params: Mapping[str, object]) -> str:
    return f"{name}[{','.join(f'{key}={value}' for key, value in params.items())}]"


def _criteria(matrix: Matrix, spec: RowSpec) -> Criteria:
    return Criteria(
        tolerance=(TOLERANCES | matrix.tolerances)[spec.precision],
        is_lossy=spec.precision != "fp32",
        is_tolerance_given=spec.precision in matrix.tolerances,
        required=matrix.required,
    )


def _raise_if_usage_error(failure: Failure) -> None:
    if failure.code == "usage":
        raise UsageError(failure.reason) from None


def _timer_conflict(spec: RowSpec, device: str, timing: GpuTiming) -> Failure | None:
    """Return why the row cannot be timed with this `--timer` and `--l2`, or None if it can."""
    if device == "cpu":
        return None
    if timing != GpuTiming() and spec.backend not in ON_TORCH_STREAMS:
        return Failure("unsupported", "--timer and --l2 work only for backends that run on torch's streams.")
    if timing.timer == "graph" and (spec.backend, spec.mode) in _REPLAYS_CUDA_GRAPHS:
        return Failure("unsupported", "The backend replays CUDA graphs of its own. Give --timer events.")
    return None


def _record_check(row: _PendingRow, build: RowBuild, check: RowCheck) -> None:
    """Copy the costs of the build and of the first calls, and what they ran on, to the row's variant."""
    variant = row.variant
    figures = {
        "peak_memory": check.peak_memory,
        "device_memory": check.device_memory,
        "build_time": build.seconds,
        "load_time": check.load_seconds,
        "first_call_time": check.first_call_seconds,
    }
    variant.has_run = True
    variant.memory_needed = check.peak_memory or 0
    variant.extra_metrics = {
        name: new_metric(name, value=value) for name, value in figures.items() if value is not None
    }
    variant.runtime.update(check.runtime)
    variant.runtime["cached"] = build.is_cached
    variant.runtime["inputs"] = row.inspected.inputs
    variant.runtime["input_shapes"] = row.inspected.input_shapes
    if build.quantiser:
        variant.runtime["quantiser"] = build.quantiser
    variant.facts = {"versions": check.versions}
    variant.notes |= dict.fromkeys([*row.model_info.notes, *build.notes, *check.notes])


def _judge_outputs(row: _PendingRow, check: RowCheck) -> None:
    variant, expected = row.variant, row.inspected.expected
    variant.is_lossy = row.criteria.is_lossy
    if isinstance(expected, Reference):
        accuracy = judge_accuracy(expected, check.outputs, row.criteria, check.user_metrics)
        variant.extra_metrics |= accuracy.metrics
        variant.outputs = "differ" if accuracy.mismatch else "match"
        variant.outputs_reason = accuracy.mismatch
        variant.is_lossy &= not accuracy.is_broken
        variant.runtime["samples"] = expected.samples
        variant.runtime["available_samples"] = row.inspected.available_samples
        variant.runtime["task"] = expected.tasks[0].task
        variant.runtime["limits"] = list(accuracy.limits)
        reason = accuracy.mismatch or f"They keep to {', '.join(accuracy.limits)}."
    else:
        reason = variant.outputs_reason = str(expected)
    logger.info("%s %s: outputs %s. %s", variant.name, variant.label, variant.outputs, reason)


def _log_case(subject: str, inspected: InspectedCase, model_info: ModelInfo) -> None:
    case = inspected.case
    logger.info("%s: the device is %s, because %s.", subject, case.device, model_info.device_reason)
    logger.info("%s: the inputs are %s: %s.", subject, inspected.inputs_origin, inspected.input_shapes)
    if isinstance(inspected.expected, Reference):
        tasks = [f"{task}{' (a guess)' if is_guess else ''}" for task, is_guess in inspected.expected.tasks]
        logger.info("%s: the outputs are judged as %s, on %d samples.", subject, ", ".join(tasks), case.samples)
    logger.debug("%s: threads: %d, batches to check: %d, cache: %s", subject, case.threads, case.batches, case.cache)


def _log_artifacts(variant: Variant, build: RowBuild) -> None:
    for artifact in build.artifacts:
        subject = f"{variant.name} {variant.label}"
        if artifact.miss_reason:
            logger.info("%s: built %s, because %s.", subject, artifact.name, artifact.miss_reason)
        else:
            logger.info("%s: took %s from the cache, because nothing it depends on changed.", subject, artifact.name)
        logger.debug(
            "%s: %s took %.1f s to build, and is in %s.", subject, artifact.name, artifact.seconds, artifact.folder
        )


def _log_failure(variant: Variant, failure: Failure) -> None:
    logger.info("%s %s: %s. %s", variant.name, variant.label, failure.status, failure.reason)


def _safe_file_name(text: str) -> str:
    return re.sub(r"[^\w.-]+|^\.", "-", text)


def _default_threads() -> int:
    """Return one number of threads for every runtime, because their own defaults differ."""
    requested = os.environ.get("OMP_NUM_THREADS", "")
    if requested.isdigit() and int(requested):
        return int(requested)
    usable_cores: int = machine.facts()["cores"]
    return min(usable_cores, psutil.cpu_count(logical=False) or usable_cores)


def _backend_option(text: str) -> tuple[str, object]:
    """Return the name and the value of KEY=VALUE. A value is text unless it is a number, true or false."""
    name, _, value = text.partition("=")
    with contextlib.suppress(ValueError):
        if isinstance(parsed := json.loads(value.lower()), (int, float)):
            return name, parsed
    return name, value


def _row_specs(matrix: Matrix, plugin_backends: list[str], must_be_known: bool) -> list[RowSpec]:
    """Return each backend of the matrix at each of its precisions."""
    known = [*BUILT_IN, *plugin_backends]
    requested: list[str] = []
    for word in matrix.backends:
        requested += known if word == "all" else [word]
    options = {"min_block_size": matrix.min_block_size, "optimization_level": matrix.optimization_level}
    tensorrt_options = tuple((name, value) for name, value in options.items() if value is not None)
    # An engine keeps the precision that it was built with, so it gets one row.
    precisions = matrix.precisions[:1] if matrix.source.kind == "engine" else matrix.precisions

    specs = []
    for text in dict.fromkeys(requested):
        backend, *parts = text.split(":")
        mode = ":".join(part for part in parts if "=" not in part)
        written = tuple(part for part in parts if "=" in part)
        if must_be_known and backend not in known:
            raise UsageError(f"There is no backend {backend!r}. {suggest(backend, known)}")
        if mode and backend in WITHOUT_MODES:
            raise UsageError(f"The backend {backend} has no modes. Write {backend!r} in place of {text!r}.")
        if written and backend in WITHOUT_OPTIONS:
            raise UsageError(f"The backend {backend} has no options. Write {backend!r} in place of {text!r}.")
        backend_options = (*(tensorrt_options if "tensorrt" in backend else ()), *map(_backend_option, written))
        for precision_and_recipe in precisions:
            precision, _, recipe = precision_and_recipe.partition(":")
            specs.append(RowSpec(backend, mode, precision, backend_options, recipe, written))
    return list(dict.fromkeys(specs))
