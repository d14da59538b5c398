"""The first look at a model: its inputs, its right answers in fp32, and a name for all that its builds depend on."""

import importlib.util
import os
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from abreast.common.digests import of_blocks
from abreast.common.errors import Unsupported, UsageError, require
from abreast.common.notes import Note
from abreast.worker import backends, tensors
from abreast.worker.models import onnx_files, samples, sources
from abreast.worker.models.samples import Batch, InputSamples
from abreast.worker.models.sources import Loaded
from abreast.worker.models.spec import Answer, ModelCase, ModelInfo, ModelRequest, ModelSource, Outputs, Ports, by_name
from abreast.worker.protocol import Failure
from abreast.worker.suites.case import failure

_MOST_BYTES, _MOST_SECONDS = 1 << 27, 10.0  # of right answers, after which no more samples are taken


class _Result(NamedTuple):
    """Of one call."""

    names: tuple[str, ...]
    arrays: Batch
    overwrote: bool  # its inputs


_Runner = Callable[[Batch], _Result]


def survey(wish: ModelRequest) -> ModelInfo:
    device = wish.device or _best_device(wish.source)
    answers: list[Answer] = []
    loaded = oracle = None
    for size in wish.batch_sizes or [None]:
        if loaded is None or oracle is None or loaded.takes_batch_size or oracle.takes_batch_size:
            loaded = sources.load(wish.source, size, wish.seq_len, online=True)
            oracle = sources.load(wish.reference, size, wish.seq_len, online=True) if wish.reference else loaded
            weights, notes = _weights(wish.source, loaded), _notes(wish.source, loaded)
        teller = loaded if loaded.inputs or loaded.example or loaded.module is not None else oracle
        chosen = samples.choose(wish, teller, size)
        stem = os.path.join(wish.scratch, f"samples-{len(answers)}")
        expected: Outputs | str | Failure
        ports, own = Ports(chosen.names(teller), loaded.outputs), _Result((), [], False)
        try:
            _check_shapes(wish.source, loaded, chosen)
            first_batch = next(chosen.batches())
            samples.save(stem, 0, first_batch)
            if loaded.module is not None:
                own = _on_torch(loaded, chosen.keywords, device, wish.threads)(first_batch)
                ports = ports._replace(outputs=own.names)
            places = range(len(chosen.arrays)), chosen.keywords
            order, keywords = places if oracle is teller else samples.match(ports.inputs, oracle, "For --reference, it")
            if run := _reference(wish.reference or wish.source, oracle, keywords, device, wish.threads):
                expected = _answers(partial(_answer, run, order, ports), chosen, stem)
            else:
                expected = "A compiled file has no right answers of its own. Give --reference MODEL."
        except Exception as error:
            expected = failure(error)
        calibration = _save_calibration(wish, teller, chosen, f"{stem}-calibration")
        shapes = [(array.shape, array.dtype.name) for array in next(chosen.batches())]
        files = [Path(wish.source.name)] if wish.source.kind in ("pt2", "torchscript") else []  # they hold its code
        files += onnx_files.files(wish.onnx) if wish.onnx else []
        key = _digest(weights, shapes, chosen.keywords, ports, pack(own.arrays), files=[*files, *_own_code()])
        batches = len(expected) if isinstance(expected, list) else 1
        cache = os.path.join(wish.cache, key)
        problem = ModelCase(
            wish.source,
            wish.onnx,
            chosen.batch_size,
            size,
            chosen.keywords,
            device,
            wish.threads,
            stem,
            batches,
            calibration,
            weights,
            cache,
            ports,
            own.overwrote or wish.source.kind == "aoti",  # which has not been run yet, and may
        )
        answers.append(Answer(problem, expected))
    assert oracle
    first = next((answer.expected[0][0] for answer in answers if isinstance(answer.expected, list)), None)
    has_scores = first is not None and len(first.shape) == 2 and first.shape[1] > 1 and "float" in first.dtype
    is_classifier = has_scores and oracle.is_classifier is not False
    return ModelInfo(answers, bool(wish.samples), is_classifier, backends.offered(), notes)


def _notes(source: ModelSource, loaded: Loaded) -> list[Note]:
    if loaded.module is None:
        return []
    from abreast.worker.models import torch_models

    own = torch_models.own_precision(loaded)
    is_cast = own == "fp64" or (own != "fp32" and source.kind != "pt2")
    text = f"The model is in {own}. It is cast to each row's precision, and to fp32 for its right answers."
    return [Note("cast", text)] if is_cast else []


def _best_device(source: ModelSource) -> str:
    if source.kind == "engine":
        return "cuda"
    if os.path.exists("/dev/nvidiactl") or os.path.exists("/dev/kfd"):
        if source.kind == "onnx" and importlib.util.find_spec("onnxruntime"):
            import onnxruntime

            return "cuda" if "CUDAExecutionProvider" in onnxruntime.get_available_providers() else "cpu"
        if importlib.util.find_spec("torch"):
            import torch

            return "cuda" if torch.cuda.is_available() else "cpu"
    return "cpu"


def _weights(source: ModelSource, loaded: Loaded) -> str:
    if loaded.module is None:
        return _digest(files=onnx_files.files(source.name) if source.kind == "onnx" else [Path(source.name)])
    from abreast.worker.models import torch_models

    return torch_models.checksum(loaded.module)


def _digest(*parts: object, files: Sequence[Path]) -> str:
    def blocks() -> Iterator[bytes]:
        yield repr(parts).encode()
        for path in files:
            with path.open("rb") as file:
                yield from iter(partial(file.read, 1 << 20), b"")

    return of_blocks(blocks())


def _own_code() -> list[Path]:
    """What has been imported from outside the installed packages, whose versions stand for theirs."""
    named = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    standard, ours = sysconfig.get_path("stdlib"), str(Path(__file__).parents[2])
    own = {file for file in named if isinstance(file, str) and not file.startswith((standard, ours))}
    return [
        Path(file)
        for file in sorted(own)
        if "-packages" not in file and "_remote_module" not in file and os.path.isfile(file)
    ]


def _check_shapes(source: ModelSource, loaded: Loaded, chosen: InputSamples) -> None:
    if source.kind not in ("onnx", "engine"):
        return
    for given, array in zip(loaded.inputs, next(chosen.batches()), strict=False):
        fits = [size in (None, actual) for size, actual in zip(given.shape, array.shape, strict=False)]
        if given.shape and (len(given.shape) != array.ndim or not all(fits)):
            shape = ", ".join("any" if size is None else str(size) for size in given.shape)
            raise Unsupported(f"The file's input {given.name!r} has the shape ({shape}), not {array.shape}.")


def _answer(run: _Runner, order: Sequence[int], ports: Ports, batch: Batch) -> Batch:
    """The reference may take its inputs, and give its outputs, in another order than the model."""
    result = run([batch[place] for place in order])
    return by_name(result.arrays, result.names, ports.outputs)


def _answers(run: Callable[[Batch], Batch], chosen: InputSamples, stem: str) -> Outputs | str:
    """Saves each batch that has an answer."""
    found: Outputs = []
    end = time.monotonic() + _MOST_SECONDS
    for batch in chosen.batches():
        samples.save(stem, len(found), batch)
        found.append(pack(outputs := run(batch)))
        if not outputs:
            raise UsageError("The model returns no tensor.")
        if time.monotonic() > end or sum(len(tensor.data) for own in found for tensor in own) > _MOST_BYTES:
            break
    for place, again in enumerate(run(next(chosen.batches()))):
        were = [np.frombuffer(own[place].data, own[place].dtype) for own in found if place < len(own)]
        if again.size != were[0].size or not np.allclose(again.ravel(), were[0], 1e-4, 1e-5, equal_nan=True):
            return "The model gives other outputs each time for the same inputs, so there is no right answer."
        if any(was.size for was in were) and not any(np.isfinite(was).any() for was in were):
            return f"On these inputs, output {place} is all NaN or infinite, so any model would match. Give others."
    return found


def pack(arrays: Sequence[Any]) -> list[Any]:
    return [tensors.pack(array) for array in arrays]


def _on_torch(loaded: Loaded, keywords: Sequence[str] | None, device: str, threads: int) -> _Runner:
    from abreast.worker.models import torch_models

    try:
        torch_models.configure(device, "fp32", threads)
    except Unsupported:  # another runtime may still have the device
        torch_models.configure(device := "cpu", "fp32", threads)
    network = torch_models.Network(loaded, keywords, device, "fp32")

    def run(batch: Batch) -> _Result:
        result = network.bind(network.module, inputs := network.tensors(batch))()
        pairs = zip(torch_models.to_arrays(inputs), batch, strict=True)
        overwrote = not all(np.array_equal(now, was, equal_nan=True) for now, was in pairs)
        return _Result(torch_models.names(result), torch_models.to_arrays(result), overwrote)

    return run


def _reference(
    source: ModelSource, oracle: Loaded, keywords: Sequence[str] | None, device: str, threads: int
) -> _Runner | None:
    if oracle.module is not None:
        return _on_torch(oracle, keywords, device, threads)
    if source.kind != "onnx":
        return None
    if importlib.util.find_spec("onnxruntime"):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        runner = onnxruntime.InferenceSession(source.name, options, ["CPUExecutionProvider"])
    else:
        require("onnx")
        from onnx.reference import ReferenceEvaluator

        runner = ReferenceEvaluator(source.name)
    return lambda batch: _Result(oracle.outputs, runner.run(None, onnx_files.feeds(oracle.inputs, batch)), False)


def _save_calibration(wish: ModelRequest, loaded: Loaded, chosen: InputSamples, stem: str) -> str | None:
    if not wish.calibration:
        return None
    wanted = [array.shape for array in next(chosen.batches())]
    for number, batch in enumerate(
        samples.from_file(wish.calibration, "--calibration", loaded, chosen.batch_size).batches()
    ):
        if (shapes := [array.shape for array in batch]) != wanted:
            raise UsageError(f"--calibration gives batches of the shapes {shapes}, but the inputs have {wanted}.")
        samples.save(stem, number, batch)
    return stem
