"""Inspects a model before any row is built: its device, its inputs, its reference outputs and its cache key."""

import importlib.util
import os
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from abreast.common.digests import digest_blocks
from abreast.common.errors import Unsupported, UsageError, describe_error
from abreast.common.notes import Note
from abreast.worker import gpu
from abreast.worker.failures import failure_of
from abreast.worker.models import onnx_files, output_tasks, reference, samples, sources, user_metric
from abreast.worker.models.reference import ReferenceCall
from abreast.worker.models.samples import Batch, InputMapping, InputSamples
from abreast.worker.models.sources import LoadedModel
from abreast.worker.models.spec import (
    InspectedCase,
    ModelCase,
    ModelInfo,
    ModelRequest,
    ModelSource,
    OutputBatches,
    Reference,
    TensorNames,
    reorder_by_name,
)
from abreast.worker.protocol import Failure, Tensor

_READ_BLOCK_BYTES = 1 << 20
_PADDING_MASKS = ("decoder_attention_mask", "attention_mask")


class _Models(NamedTuple):
    measured: LoadedModel
    reference: LoadedModel  # the same object, unless --reference is given
    # These two are taken before the model's first call, which casts its weights to fp32.
    weights_checksum: str
    notes: list[Note]

    @property
    def input_source(self) -> LoadedModel:
        """The model that says what inputs it takes. An AOTInductor package leaves that to the reference."""
        describes_inputs = self.measured.inputs or self.measured.example or self.measured.module is not None
        return self.measured if describes_inputs else self.reference

    @property
    def described(self) -> LoadedModel:
        """The model that comes with a processor and the names of its classes. An exported file has neither."""
        has_description = self.measured.config or self.measured.make_image_transform
        return self.measured if has_description else self.reference


def inspect_model(request: ModelRequest, plugin_backends: list[str]) -> ModelInfo:
    """Load the model, and return its case for each batch size."""
    device, device_reason = _choose_device(request)
    batch_sizes = request.batch_sizes or (None,)
    models = _load_models(request, batch_sizes[0])
    cases = []
    inputs = None
    for index, batch_size in enumerate(batch_sizes):
        if index and (models.measured.takes_batch_size or models.reference.takes_batch_size):
            models = _load_models(request, batch_size)
        if inputs and batch_size and inputs.kind == "real":  # Preparing raw inputs again would be slow.
            inputs = inputs._replace(batch_size=batch_size)
        else:
            inputs = _choose_inputs(request, models, batch_size)
        inputs_prefix = os.path.join(request.scratch, f"samples-{index}")
        cases.append(_inspect_case(request, models, device, inputs, batch_size, inputs_prefix))
    # The metric's file is imported last, so that it is no part of any cache key.
    return ModelInfo(
        list(map(_with_user_metrics, cases)),
        plugin_backends,
        device_reason,
        models.notes,
        inputs.notes if inputs else (),
    )


def _choose_inputs(request: ModelRequest, models: _Models, batch_size: int | None) -> InputSamples:
    inputs = samples.choose(request, models.input_source, models.described, batch_size)
    source = request.source if models.input_source is models.measured else request.reference or request.source
    if inputs.kind == "example" and sources.has_random_example(source, models.input_source, batch_size):
        return inputs._replace(origin="the model's example, which is drawn at random", kind="random")
    return inputs


def _choose_device(request: ModelRequest) -> tuple[str, str]:
    """Return the device, and the reason for it."""
    if request.device:
        return request.device, "it was asked for"
    if request.source.kind == "engine":
        return "cuda", "a TensorRT engine needs a GPU"
    if not any(map(os.path.exists, gpu.DEVICE_FILES)):
        return "cpu", "the machine has no NVIDIA or AMD GPU"
    if request.source.kind == "onnx" and importlib.util.find_spec("onnxruntime"):
        import onnxruntime

        if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
            return "cuda", "ONNX Runtime has a CUDA provider"
        return "cpu", "ONNX Runtime has no CUDA provider"
    if importlib.util.find_spec("torch"):
        import torch

        if torch.cuda.is_available():
            return "cuda", "torch finds a GPU"
        return "cpu", "torch finds no GPU"
    return "cpu", "no installed runtime can use the GPU"


def _load_models(request: ModelRequest, batch_size: int | None) -> _Models:
    measured = sources.load(request.source, batch_size, request.seq_len, online=True)
    reference_model = measured
    if request.reference:
        reference_model = sources.load(request.reference, batch_size, request.seq_len, online=True)
    checksum = _weights_checksum(request.source, measured)
    return _Models(measured, reference_model, checksum, _cast_notes(request.source, measured))


def _inspect_case(
    request: ModelRequest,
    models: _Models,
    device: str,
    inputs: InputSamples,
    batch_size: int | None,
    inputs_prefix: str,
) -> InspectedCase:
    available_samples = inputs.sample_count + inputs.unprepared
    labels = None
    if request.labels_file:
        if inputs.kind == "random":
            raise UsageError("--labels needs the inputs that they belong to. Give --inputs FILE.")
        labels = user_metric.read_labels(request.labels_file, models.described, available_samples)
    names = TensorNames(inputs.names(models.input_source), models.measured.output_names)
    first_call = ReferenceCall((), [])
    expected: OutputBatches | str | Failure
    try:
        _check_shapes(request.source, models.measured, inputs.first_batch())
        samples.save_batch(inputs_prefix, 0, inputs.first_batch())
        if models.measured.module is not None:
            run = reference.torch_runner(models.measured, inputs.keywords, device, request.threads)
            first_call = run(inputs.first_batch())
            names = names._replace(outputs=first_call.output_names)
        expected = _expected_outputs(request, models, device, inputs, names, inputs_prefix)
    except Exception as error:  # The model may still work at the other batch sizes.
        expected = failure_of(error)
    batches = len(expected) if isinstance(expected, list) else 1
    case = ModelCase(
        source=request.source,
        onnx=request.onnx,
        batch_size=inputs.batch_size,
        factory_batch_size=batch_size,
        keywords=inputs.keywords,
        device=device,
        threads=request.threads,
        inputs_prefix=inputs_prefix,
        batches=batches,
        samples=min(inputs.sample_count, batches * inputs.batch_size),
        metric=request.metric if isinstance(expected, list) else None,
        has_labels=labels is not None,
        calibration_prefix=_save_calibration(request, models, inputs, f"{inputs_prefix}-calibration"),
        weights_checksum=models.weights_checksum,
        cache=os.path.join(request.cache, _cache_key(request, models, device, inputs, names, first_call.outputs)),
        tensor_names=names,
        # An AOTInductor package has not been run yet, so it may overwrite its inputs.
        overwrites_inputs=first_call.overwrote_inputs or request.source.kind == "aoti",
    )
    right = _reference(request, models, case, inputs, expected, labels) if isinstance(expected, list) else expected
    return InspectedCase(case, right, inputs.kind, _describe_shapes(inputs), inputs.origin, available_samples)


def _reference(
    request: ModelRequest, models: _Models, case: ModelCase, inputs: InputSamples, outputs: OutputBatches, labels: Any
) -> Reference:
    names = case.tensor_names
    tasks = output_tasks.find_tasks(models.described, names.outputs, outputs, request.task)
    masks: list[Tensor] = []
    if mask_name := next((name for name in _PADDING_MASKS if name in names.inputs), None):
        index = names.inputs.index(mask_name)
        masks = samples.pack_batch([batch[index] for batch in samples.read_batches(case.inputs_prefix)])
    class_labels = None
    if labels is not None:
        user_metric.save_labels(case.inputs_prefix, labels[: case.samples])
        if user_metric.are_classes(labels, tasks[0].task, outputs[0][0].shape, is_required=not request.metric):
            [class_labels] = samples.pack_batch([labels[: case.samples]])
    return Reference(outputs, tasks, case.batch_size, case.samples, inputs.kind, masks, class_labels)


def _with_user_metrics(inspected: InspectedCase) -> InspectedCase:
    """Try `--metric` on the reference outputs, so that a mistake in it shows before anything is built."""
    case, expected = inspected.case, inspected.expected
    if not case.metric or not isinstance(expected, Reference):
        return inspected
    outputs = [list(map(samples.unpack, batch)) for batch in expected.outputs]
    for number, batch in enumerate(outputs):
        samples.save_batch(user_metric.reference_prefix(case), number, batch)
    try:
        names = list(user_metric.evaluate(case, outputs))
    except (UsageError, Unsupported):
        raise
    except Exception as error:
        raise UsageError(f"--metric fails on the reference outputs. {describe_error(error)}") from None
    return inspected._replace(expected=expected._replace(user_metrics=names))


def _expected_outputs(
    request: ModelRequest, models: _Models, device: str, inputs: InputSamples, names: TensorNames, inputs_prefix: str
) -> OutputBatches | str:
    """Return the reference outputs in the measured model's order, or why there are none."""
    if models.reference is models.input_source:
        mapping = InputMapping(list(range(len(inputs.arrays))), inputs.keywords)
    else:
        mapping = samples.map_inputs(names.inputs, models.reference, "For --reference, the model's inputs")
    source = request.reference or request.source
    runner = reference.make_runner(source, models.reference, mapping.keywords, device, request.threads)
    if runner is None:
        return "A compiled file has no right answers of its own. Give --reference MODEL."

    def run(batch: Batch) -> Batch:
        call = runner([batch[index] for index in mapping.order])
        return reorder_by_name(call.outputs, call.output_names, names.outputs)

    return reference.compute_outputs(run, inputs, inputs_prefix, request.max_samples)


def _describe_shapes(inputs: InputSamples) -> str:
    return ";".join(f"({','.join(map(str, array.shape))})@{array.dtype.name}" for array in inputs.first_batch())


def _cast_notes(source: ModelSource, loaded: LoadedModel) -> list[Note]:
    """Return a note if the model's weights are cast to fp32 for the reference outputs."""
    if loaded.module is None:
        return []
    from abreast.worker.models import torch_models

    precision = torch_models.stored_precision(loaded)
    if precision == "fp32" or (source.kind == "pt2" and precision != "fp64"):
        return []
    text = f"The model is in {precision}. It is cast to each row's precision, and to fp32 for its right answers."
    return [Note("cast", text)]


def _check_shapes(source: ModelSource, loaded: LoadedModel, batch: Batch) -> None:
    """Raise Unsupported if the model is a file whose inputs are fixed to other shapes."""
    if source.kind not in ("onnx", "engine"):
        return
    for spec, array in zip(loaded.inputs, batch, strict=False):
        sizes_fit = all(size in (None, actual) for size, actual in zip(spec.shape, array.shape, strict=False))
        if spec.shape and (len(spec.shape) != array.ndim or not sizes_fit):
            shape = ", ".join("any" if size is None else str(size) for size in spec.shape)
            raise Unsupported(f"The file's input {spec.name!r} has the shape ({shape}), not {array.shape}.")


def _save_calibration(request: ModelRequest, models: _Models, inputs: InputSamples, prefix: str) -> str | None:
    """Save the batches of `--calibration` and return their prefix, or return None if it was not given."""
    path = request.calibration_file
    if not path:
        return None
    input_shapes = [array.shape for array in inputs.first_batch()]
    input_names = inputs.names(models.input_source)
    if "input_ids" in input_names:  # Texts are padded or cut to the length of the inputs.
        request = request._replace(seq_len=input_shapes[input_names.index("input_ids")][-1])
    calibration = samples.from_file(
        request, path, "--calibration", models.input_source, models.described, inputs.batch_size
    )
    for number, batch in enumerate(calibration.batches()):
        shapes = [array.shape for array in batch]
        if shapes != input_shapes:
            raise UsageError(f"--calibration gives batches of the shapes {shapes}, but the inputs have {input_shapes}.")
        samples.save_batch(prefix, number, batch)
    return prefix


def _weights_checksum(source: ModelSource, loaded: LoadedModel) -> str:
    if loaded.module is None:
        return _digest(files=onnx_files.all_files(source.name) if source.kind == "onnx" else [Path(source.name)])
    from abreast.worker.models import torch_models

    return torch_models.checksum(loaded.module)


def _cache_key(
    request: ModelRequest, models: _Models, device: str, inputs: InputSamples, names: TensorNames, outputs: Batch
) -> str:
    """Return a digest of what the case's builds depend on. The outputs show changes that the rest would miss."""
    files = []
    if request.source.kind in ("pt2", "torchscript"):  # These files hold the model's code.
        files.append(Path(request.source.name))
    if request.onnx:
        files += onnx_files.all_files(request.onnx)
    files += _imported_user_files()
    shapes = [(array.shape, array.dtype.name) for array in inputs.first_batch()]
    packed_outputs = samples.pack_batch(outputs)
    card = gpu.card_name(device)  # A machine may have cards of several kinds.
    return _digest(models.weights_checksum, shapes, inputs.keywords, names, packed_outputs, card, files=files)


def _digest(*parts: object, files: Sequence[Path]) -> str:
    def blocks() -> Iterator[bytes]:
        yield repr(parts).encode()
        for path in files:
            with path.open("rb") as file:
                yield from iter(partial(file.read, _READ_BLOCK_BYTES), b"")

    return digest_blocks(blocks())


def _imported_user_files() -> list[Path]:
    """Return the imported files that are not part of Python, abreast or an installed package, which have versions."""
    excluded_folders = (sysconfig.get_path("stdlib") + os.sep, str(Path(__file__).parents[2]) + os.sep)
    files = set()
    for module in list(sys.modules.values()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or file.startswith(excluded_folders) or "-packages" in file:
            continue
        if "_remote_module" not in file and os.path.isfile(file):  # torch writes that one to a new folder each time.
            files.add(file)
    return [Path(file) for file in sorted(files)]
