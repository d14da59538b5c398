"""What a backend is given: one model at one batch size and precision, and a cache for what it builds."""

import fcntl
import glob
import shutil
import time
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from abreast.common.digests import of_blocks, of_bytes
from abreast.common.errors import Unsupported, UsageError
from abreast.common.notes import Note
from abreast.worker.models import onnx_files, samples, sources
from abreast.worker.models.spec import TORCH_KINDS, PreparedRow

if TYPE_CHECKING:
    from abreast.worker.models.torch_models import Network

_SECONDS = ".seconds"  # written last, so it also marks a folder as whole


class Model:
    def __init__(self, entry: PreparedRow, is_building: bool = False) -> None:
        self.problem = problem = entry.problem
        self.kind, self.device, self.threads = problem.source.kind, problem.device, problem.threads
        self.precision, self.mode, self.options = (
            entry.variant.precision,
            entry.variant.mode,
            dict(entry.variant.options),
        )
        self.files = list(map(Path, entry.files))
        self.notes: list[Note] = []
        self.costs: dict[Path, float] = {}
        self.has_built = False
        self._is_building = is_building

    @cached_property
    def inputs(self) -> samples.Batch:
        """numpy arrays. Floats are in fp32, whatever the precision."""
        return samples.read(self.problem.samples, 0)

    def network(self, precision: str | None = None, device: str | None = None, for_tracing: bool = False) -> "Network":
        """A fresh copy of the torch module, cast and moved. With `for_tracing`, its int8 layers can be traced."""
        if self.kind not in TORCH_KINDS:
            raise Unsupported("It needs a PyTorch model, and this file is not one.")
        from abreast.worker.models import torch_models

        problem, precision, device = self.problem, precision or self.precision, device or self.device
        torch_models.configure(device, precision, self.threads)
        loaded = sources.load(problem.source, problem.factory_batch)
        if self._is_building and torch_models.checksum(loaded.module) != problem.weights:
            raise UsageError(
                "The model has other weights each time that it is made. Load them, or seed their generator."
            )
        if self.kind == "pt2":
            own = torch_models.own_precision(loaded)
            if precision not in ([own] if own in torch_models.DTYPES else ["fp32", "tf32"]):
                raise Unsupported(f"An exported program keeps the precision that it was exported in, {own}.")
        cast = self.kind != "pt2" or precision not in torch_models.DTYPES
        return torch_models.Network(loaded, problem.keywords, device, precision, cast, for_tracing)

    def onnx(self, precision: str | None = None, static: bool = False, quantiser: str = "static") -> list[Path]:
        """The ONNX file, followed by those that hold its weights."""
        return onnx_files.files(onnx_files.at(self, precision or self.precision, static, quantiser))

    def calibration(self) -> Iterator[samples.Batch]:
        stem = self.problem.calibration or self.problem.samples
        return (samples.read(stem, number) for number in range(len(glob.glob(f"{glob.escape(stem)}.*.npz"))))

    def calibration_key(self) -> str:
        return of_blocks(array.tobytes() for batch in self.calibration() for array in batch)

    def artifact(self, name: str, fill: Callable[[Path], object], *key: object) -> Path:
        """A folder that `fill` fills once. `key` is what it depends on besides the model and the packages."""
        folder = Path(self.problem.cache, f"{name}-{of_bytes(repr(key).encode())}")
        folder.parent.mkdir(parents=True, exist_ok=True)
        with open(f"{folder}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / _SECONDS).exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                began = time.perf_counter()
                fill(folder)
                (draft := folder / f"{_SECONDS}.new").write_text(str(time.perf_counter() - began))
                draft.replace(folder / _SECONDS)
                self.has_built = True
        self.costs[folder] = float((folder / _SECONDS).read_text())
        return folder

    def own_artifact(self, name: str, fill: Callable[[Path], object], *key: Any) -> Path:
        """One that depends on the variant too."""
        return self.artifact(name, fill, self.precision, self.mode, self.device, self.threads, self.options, *key)
