"""What a backend is given: one model at one batch size and precision, and a cache for what it builds."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from abreast.common.errors import Unsupported, UsageError
from abreast.common.notes import Note
from abreast.worker.models import onnx_files, samples, sources
from abreast.worker.models.artifacts import ArtifactCache
from abreast.worker.models.onnx_builder import OnnxBuilder, Quantiser
from abreast.worker.models.session import Session
from abreast.worker.models.spec import TORCH_KINDS, PreparedRow

if TYPE_CHECKING:
    from abreast.worker.models.torch_models import Network

# The shares of a 16-bit row's work that may be done in a wider precision. Many models need a little of that.
_MAX_WIDE_SHARE = 0.5
_NOTED_WIDE_SHARE = 0.05


class Model:
    """The argument of a backend's `build` and `load`."""

    def __init__(self, row: PreparedRow, is_building: bool = False) -> None:
        self.case = row.case
        self.kind = self.case.source.kind
        self.device = self.case.device
        self.threads = self.case.threads
        self.precision = row.spec.precision
        self.recipe = row.spec.recipe
        self.quantiser: str | None = None  # the tool and the recipe that made an int8 build
        self.mode = row.spec.mode
        self.options = dict(row.spec.options)
        self.files = [Path(file) for file in row.files]
        self.notes: list[Note] = []
        self.cache = ArtifactCache(Path(self.case.cache))
        self._is_building = is_building

    @cached_property
    def inputs(self) -> samples.Batch:
        """The batch that is timed, as numpy arrays. Floats are in fp32, whatever the precision."""
        return samples.read_batch(self.case.inputs_prefix, 0)

    def add_note(self, code: str, text: str) -> None:
        self.notes.append(Note(code, text))

    def network(self, precision: str | None = None, device: str | None = None, for_tracing: bool = False) -> "Network":
        """Return a fresh copy of the torch module, cast and moved. With `for_tracing`, its int8 can be traced."""
        if self.kind not in TORCH_KINDS:
            raise Unsupported("The backend needs a PyTorch model, and this file is not one.")
        from abreast.worker.models import torch_models

        precision = precision or self.precision
        device = device or self.device
        torch_models.configure(device, precision, self.threads)
        loaded = sources.load(self.case.source, self.case.factory_batch_size)
        if self._is_building and torch_models.checksum(loaded.module) != self.case.weights_checksum:
            raise UsageError(
                "The model has other weights each time that it is made. Load them, or seed their generator."
            )
        should_cast = True
        if self.kind == "pt2":
            exported = torch_models.stored_precision(loaded)
            is_half = exported in torch_models.HALF_DTYPES
            if precision not in ([exported] if is_half else ["fp32", "tf32"]):
                raise Unsupported(f"An exported program keeps the precision that it was exported in, {exported}.")
            should_cast = not is_half
        network = torch_models.Network(
            loaded, self.case.keywords, device, precision, should_cast, for_tracing, self.recipe
        )
        if self._is_building:
            self._check_precision(network)
        return network

    def checked_session(self, network: "Network", function: Callable[..., Any], provider: str) -> Session:
        """Return the session of the module or of a compiled form of it. Reading it back also checks its precision."""
        session = network.session(function, provider)

        def read_back(result: Any) -> dict[str, Any]:
            self._check_precision(network)
            return session.read_back(result)

        return session._replace(read_back=read_back)

    def _check_precision(self, network: "Network") -> None:
        """Raise Unsupported if the model's own code takes most of its work out of a 16-bit precision."""
        if network.precision not in ("fp16", "bf16", "autocast"):
            return
        shares = network.shares_of_work(self.inputs)
        wide = {precision: share for precision, share in shares.items() if precision in ("fp32", "fp64")}
        if not wide:
            return
        text = f"{sum(wide.values()):.0%} of its work in {' and '.join(wide)}, as after `.float()`"
        if sum(wide.values()) >= _MAX_WIDE_SHARE:
            raise Unsupported(f"The backend was asked for {network.precision}, but the model does {text}.")
        if sum(wide.values()) >= _NOTED_WIDE_SHARE:
            self.add_note("mixed-precision", f"The model does {text}.")

    def onnx(self, precision: str | None = None, static: bool = False, quantiser: Quantiser = "static") -> list[Path]:
        """Return the ONNX file, followed by the files that hold its weights. `static` fixes the inputs' sizes."""
        builder = OnnxBuilder(self.case, self.cache, self.network, self.add_note)
        path = builder.file_at(precision or self.precision, static, quantiser)
        self.quantiser = builder.quantiser
        return onnx_files.all_files(path)

    def artifact(self, name: str, fill: Callable[[Path], object], *key: object) -> Path:
        """Return a cached folder that `fill` fills once. `key` is what it depends on besides the model and packages."""
        return self.cache.get(name, fill, *key)

    def row_artifact(self, name: str, fill: Callable[[Path], object], *key: object) -> Path:
        """Return an artifact that also depends on the row's precision, mode, device, threads and options."""
        row = (self.precision, self.recipe, self.mode, self.device, self.threads, self.options)
        return self.artifact(name, fill, *row, *key)
