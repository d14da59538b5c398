"""Computes a model's reference outputs, in fp32 and without optimisations. Every row is checked against them."""

import importlib.util
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from abreast.common.errors import Unsupported, UsageError, require
from abreast.worker.models import onnx_files, samples
from abreast.worker.models.samples import Batch, InputSamples
from abreast.worker.models.sources import LoadedModel
from abreast.worker.models.spec import ModelSource, OutputBatches

# No more batches are checked once the reference outputs have taken this much, unless the user asked for them.
_MAX_OUTPUT_BYTES = 1 << 27
# A second call may differ from the first by this much, since threads can add up in another order.
_REPEAT_RTOL = 1e-4
_REPEAT_ATOL = 1e-5


class ReferenceCall(NamedTuple):
    """The result of one call of a model."""

    output_names: tuple[str, ...]
    outputs: Batch
    overwrote_inputs: bool = False


ReferenceRunner = Callable[[Batch], ReferenceCall]


def make_runner(
    source: ModelSource, loaded: LoadedModel, keywords: Sequence[str] | None, device: str, threads: int
) -> ReferenceRunner | None:
    """Return a function that runs the model, or None for a compiled file, which cannot be a reference."""
    if loaded.module is not None:
        return torch_runner(loaded, keywords, device, threads)
    return _onnx_runner(source.name, loaded) if source.kind == "onnx" else None


def torch_runner(loaded: LoadedModel, keywords: Sequence[str] | None, device: str, threads: int) -> ReferenceRunner:
    from abreast.worker.models import nested_tensors, torch_models

    try:
        torch_models.configure(device, "fp32", threads)
    except Unsupported:  # Another runtime may still have the device.
        device = "cpu"
        torch_models.configure(device, "fp32", threads)
    network = torch_models.Network(loaded, keywords, device, "fp32")

    def run(batch: Batch) -> ReferenceCall:
        inputs = network.tensors(batch)
        result = network.bind(network.module, inputs)()
        after_and_before = zip(torch_models.to_arrays(inputs), batch, strict=True)
        overwrote = not all(np.array_equal(after, before, equal_nan=True) for after, before in after_and_before)
        names = nested_tensors.output_names(result)
        return ReferenceCall(names, torch_models.to_arrays(result), overwrote or network.takes_objects)

    return run


def _onnx_runner(path: str, loaded: LoadedModel) -> ReferenceRunner:
    if importlib.util.find_spec("onnxruntime"):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    else:
        require("onnx")
        from onnx.reference import ReferenceEvaluator

        session = ReferenceEvaluator(path)
    return lambda batch: ReferenceCall(loaded.output_names, session.run(None, onnx_files.feeds(loaded.inputs, batch)))


def compute_outputs(
    run: Callable[[Batch], Batch], inputs: InputSamples, inputs_prefix: str, max_samples: int | None
) -> OutputBatches | str:
    """Return the outputs for each batch, or why they cannot serve as a reference. Each batch that ran is saved."""
    expected: OutputBatches = []
    total_bytes = 0
    deadline = time.monotonic() + samples.DEFAULT_BUDGET.seconds
    for number, batch in enumerate(inputs.batches(max_samples)):
        samples.save_batch(inputs_prefix, number, batch)
        outputs = samples.pack_batch(run(batch))
        if not outputs:
            raise UsageError("The model returns no tensor.")
        expected.append(outputs)
        total_bytes += sum(len(tensor.data) for tensor in outputs)
        if not max_samples and (time.monotonic() > deadline or total_bytes > _MAX_OUTPUT_BYTES):
            break
    return _why_unusable(expected, run(inputs.first_batch())) or expected


def _why_unusable(expected: OutputBatches, repeated_outputs: Batch) -> str | None:
    """Return why no row can be checked against these outputs, given those of a second call on the first batch."""
    for index, repeated in enumerate(repeated_outputs):
        arrays = [np.frombuffer(batch[index].data, batch[index].dtype) for batch in expected if index < len(batch)]
        is_repeatable = repeated.size == arrays[0].size and np.allclose(
            repeated.ravel(), arrays[0], _REPEAT_RTOL, _REPEAT_ATOL, equal_nan=True
        )
        if not is_repeatable:
            return "The model gives other outputs each time for the same inputs, so there is no right answer."
        if any(array.size for array in arrays) and not any(np.isfinite(array).any() for array in arrays):
            return f"On these inputs, output {index} is all NaN or infinite, so any model would match. Give others."
    return None
