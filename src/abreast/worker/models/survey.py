"""The first look at a model: its inputs, its right answers in fp32, and a name for all that its builds depend on."""

import hashlib
import importlib.util
import os
import sys
import sysconfig
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from abreast.worker import backends, tensors
from abreast.worker.errors import Unsupported, UsageError, require
from abreast.worker.models import onnx_files, samples, sources
from abreast.worker.models.samples import Batch, Samples
from abreast.worker.models.sources import Loaded
from abreast.worker.models.spec import Answer, Outputs, Problem, Source, Survey, Wish
from abreast.worker.protocol import Failure
from abreast.worker.suites.case import failure

_MOST_BYTES, _MOST_SECONDS = 1 << 27, 10.0  # of right answers, after which no more samples are taken


def survey(wish: Wish) -> Survey:
    device = wish.device or _best_device(wish.source)
    answers: list[Answer] = []
    loaded = oracle = None
    for size in wish.batch_sizes or [None]:
        if loaded is None or oracle is None or loaded.takes_batch_size or oracle.takes_batch_size:
            loaded = sources.load(wish.source, size, wish.seq_len, online=True)
            oracle = sources.load(wish.reference, size, wish.seq_len, online=True) if wish.reference else loaded
            weights = _weights(wish.source, loaded)
        teller = loaded if loaded.inputs or loaded.example or loaded.module is not None else oracle
        chosen = samples.choose(wish, teller, size)
        stem = os.path.join(wish.scratch, f"samples-{len(answers)}")
        expected: Outputs | str | Failure
        try:
            _check_shapes(wish.source, loaded, chosen)
            expected = _answers(wish, oracle, chosen if oracle is teller else _for(oracle, chosen), device, stem)
        except Exception as error:
            expected = failure(error)
        calibration = _save_calibration(wish, teller, chosen, f"{stem}-calibration")
        shapes = [(array.shape, array.dtype.name) for array in next(chosen.batches())]
        extra = onnx_files.files(wish.onnx) if wish.onnx else []
        key = _digest(
            weights,
            shapes,
            chosen.keywords,
            expected[:1] if loaded.module is not None else None,
            files=[*extra, *_own_code()],
        )
        batches = len(expected) if isinstance(expected, list) else 1
        cache = os.path.join(wish.cache, key)
        problem = Problem(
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
        )
        answers.append(Answer(problem, expected))
    assert oracle
    first = next((answer.expected[0][0] for answer in answers if isinstance(answer.expected, list)), None)
    has_scores = first is not None and len(first.shape) == 2 and first.shape[1] > 1 and "float" in first.dtype
    return Survey(answers, bool(wish.samples), has_scores and oracle.is_classifier is not False, backends.offered())


def _best_device(source: Source) -> str:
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


def _weights(source: Source, loaded: Loaded) -> str:
    if loaded.module is None:
        return _digest(files=onnx_files.files(source.name) if source.kind == "onnx" else [Path(source.name)])
    from abreast.worker.models import torch_models

    return torch_models.checksum(loaded.module)


def _digest(*parts: object, files: Sequence[Path]) -> str:
    digest = hashlib.sha256(repr(parts).encode())
    for path in files:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()[:20]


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


def _for(oracle: Loaded, chosen: Samples) -> Samples:
    """The same samples for the reference, which may have other names for its inputs."""
    if oracle.example:
        return chosen._replace(keywords=None)
    names = chosen.keywords or ()
    if not (all(names) and set(names) <= set(sources.parameter_names(oracle))):
        names = tuple(given.name for given in oracle.inputs)
    return chosen._replace(keywords=(*names, *[""] * len(chosen.arrays))[: len(chosen.arrays)])


def _check_shapes(source: Source, loaded: Loaded, chosen: Samples) -> None:
    if source.kind not in ("onnx", "engine"):
        return
    for given, array in zip(loaded.inputs, next(chosen.batches()), strict=False):
        fits = [size in (None, actual) for size, actual in zip(given.shape, array.shape, strict=False)]
        if given.shape and (len(given.shape) != array.ndim or not all(fits)):
            shape = ", ".join("any" if size is None else str(size) for size in given.shape)
            raise Unsupported(f"The file's input {given.name!r} has the shape ({shape}), not {array.shape}.")


def _answers(wish: Wish, oracle: Loaded, chosen: Samples, device: str, stem: str) -> Outputs | str:
    """Saves each batch that has an answer."""
    samples.save(stem, 0, first := next(chosen.batches()))
    source = wish.reference or wish.source
    if (run := _reference(source, oracle, chosen, device, wish.threads)) is None:
        return "A compiled file has no right answers of its own. Give --reference MODEL."
    found: Outputs = []
    end = time.monotonic() + _MOST_SECONDS
    for batch in chosen.batches():
        samples.save(stem, len(found), batch)
        found.append(pack(outputs := run(batch)))
        if not outputs:
            raise UsageError("The model returns no tensor.")
        if time.monotonic() > end or sum(len(tensor.data) for own in found for tensor in own) > _MOST_BYTES:
            break
    import numpy as np

    for again, was in zip(run(first), found[0], strict=True):
        was_array = np.frombuffer(was.data, was.dtype)
        if again.size != was_array.size or not np.allclose(again.ravel(), was_array, 1e-4, 1e-5, equal_nan=True):
            return "The model gives other outputs each time for the same inputs, so there is no right answer."
    return found


def pack(arrays: Sequence[Any]) -> list[Any]:
    return [tensors.pack(array) for array in arrays]


def _reference(
    source: Source, oracle: Loaded, chosen: Samples, device: str, threads: int
) -> Callable[[Batch], Batch] | None:
    if oracle.module is not None:
        from abreast.worker.models import torch_models

        try:
            torch_models.configure(device, "fp32", threads)
        except Unsupported:  # another runtime may still have the device
            torch_models.configure(device := "cpu", "fp32", threads)
        network = torch_models.Network(oracle, chosen.keywords, device, "fp32")
        return lambda batch: torch_models.to_arrays(network.bind(network.module, network.tensors(batch))())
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
    return lambda batch: runner.run(None, onnx_files.feeds(oracle.inputs, batch))


def _save_calibration(wish: Wish, loaded: Loaded, chosen: Samples, stem: str) -> str | None:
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
