"""Makes the ONNX file that several runtimes start from: exported or given, and converted to a precision."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from abreast.common.errors import Unsupported, require
from abreast.worker.models import calibration, onnx_files, onnx_int8, samples, torch_compat
from abreast.worker.models.artifacts import ArtifactCache
from abreast.worker.models.spec import TORCH_KINDS, ModelCase, TensorNames, reorder_by_name

if TYPE_CHECKING:
    from abreast.worker.models.torch_models import Network

Quantiser = Literal["static", "symmetric", "dynamic", "weights", "auto"]
"""One of the int8 recipes, or else:

`symmetric` is static with each range centred on zero, which is all that TensorRT takes. `auto` follows ONNX Runtime's
advice: static for a convolutional model or where there is calibration data, and else dynamic.
"""

_RECURRENT_OPERATORS = ("LSTM", "GRU", "RNN")


class OnnxBuilder:
    """Makes the ONNX files of one case. Each step is cached, so backends share them."""

    def __init__(
        self,
        case: ModelCase,
        cache: ArtifactCache,
        load_network: Callable[[str, str], "Network"],
        add_note: Callable[[str, str], None],
    ) -> None:
        self._case = case
        self._cache = cache
        self._load_network = load_network  # for a precision and a device
        self._add_note = add_note
        self.quantiser: str | None = None  # what made the int8 file

    def file_at(self, precision: str, static: bool, quantiser: Quantiser) -> Path:
        """Return the file at a precision. Its inputs and outputs keep their dtypes."""
        if precision == "tf32":
            precision = "fp32"
        source = self._case.source
        user_file = self._case.onnx or (source.name if source.kind == "onnx" else None)
        if user_file:
            path = self._in_model_order(Path(user_file))
            if static:
                path = self._cached("onnx-static", partial(self._fix_input_sizes, path))
        elif source.kind not in TORCH_KINDS:
            raise Unsupported("A compiled file runs only on its own runtime.")
        elif precision == "int8":
            path = self._exported("fp32")
        else:
            return self._exported(precision)

        file_precision = onnx_files.precision(path)
        if file_precision == precision:
            return path
        if file_precision != "fp32" or precision == "bf16":
            raise Unsupported(f"The ONNX file is in {file_precision}, and cannot be converted to {precision}.")
        require("onnxruntime")
        if precision == "fp16":
            return self._cached("onnx-fp16", partial(_convert_to_fp16, path), static)
        return self._quantised(path, quantiser)

    def _cached(self, name: str, build: Callable[[Path], None], *key: object) -> Path:
        return self._cache.get(name, build, *key) / onnx_files.FILE_NAME

    def _first_batch(self) -> samples.Batch:
        return samples.read_batch(self._case.inputs_prefix, 0)

    def _exported(self, precision: str) -> Path:
        return self._cached("onnx", partial(self._export, precision), precision)

    def _export(self, precision: str, folder: Path) -> None:
        require("onnx", "onnxscript")
        import torch

        from abreast.worker.models import torch_models

        network = self._load_network(precision, "cpu" if precision == "fp32" else self._case.device)
        arrays = self._first_batch()
        example = torch_models.to_tensors(arrays, network.device, "fp32")
        keywords = self._case.keywords or [""] * len(example)
        names = [keyword or f"input_{index}" for index, keyword in enumerate(keywords)]
        module = network.flat_module(fp32_outputs=True)
        path = folder / onnx_files.FILE_NAME
        if isinstance(network.module, torch.jit.ScriptModule):
            with torch_compat.torchscript():
                traced = torch.jit.trace(module, example, check_trace=False)
                torch.onnx.export(traced, example, path, input_names=names, dynamo=False, verbose=False)
            _restore_unused_inputs(path, dict(zip(names, arrays, strict=True)))
        else:
            torch.onnx.export(module, example, path, input_names=names, dynamo=True, verbose=False)

    def _in_model_order(self, path: Path) -> Path:
        """Return the file with its inputs and outputs in the model's order, where they have the model's names."""
        file_names = onnx_files.tensor_names(path)
        model_names = self._case.tensor_names
        ordered = TensorNames(
            tuple(reorder_by_name(file_names.inputs, file_names.inputs, model_names.inputs)),
            tuple(reorder_by_name(file_names.outputs, file_names.outputs, model_names.outputs)),
        )

        def reorder(folder: Path) -> None:
            proto = onnx_files.load(path, with_weights=True)
            _sort_by_name(proto.graph.input, ordered.inputs)
            _sort_by_name(proto.graph.output, ordered.outputs)
            onnx_files.save(proto, folder)

        return path if ordered == file_names else self._cached("onnx-ordered", reorder)

    def _fix_input_sizes(self, path: Path, folder: Path) -> None:
        proto = onnx_files.load(path, with_weights=True)
        for value, array in zip(onnx_files.graph_inputs(proto.graph), self._first_batch(), strict=True):
            for dim, size in zip(value.type.tensor_type.shape.dim, array.shape, strict=True):
                dim.dim_value = size
        del proto.graph.value_info[:]
        onnx_files.save(proto, folder)

    def _quantised(self, path: Path, quantiser: Quantiser) -> Path:
        if quantiser == "auto":
            quantiser = "static" if self._case.calibration_prefix or onnx_files.is_convolutional(path) else "dynamic"
        reduce_range = quantiser != "weights" and calibration.needs_7_bit_weights(self._case.device)
        key: list[object] = [quantiser, str(path), reduce_range]
        if quantiser == "weights":
            build = partial(onnx_int8.quantise_weights, path)
        elif quantiser == "dynamic":
            build = partial(onnx_int8.quantise_dynamically, path, reduce_range)
        else:
            data = calibration.calibration_data(self._case, self._add_note)
            key.append(data.digest)
            build = partial(onnx_int8.quantise_statically, path, data.prefix, quantiser == "symmetric", reduce_range)
        if quantiser in ("weights", "dynamic") and onnx_files.is_convolutional(path):
            raise Unsupported(f"int8:{quantiser} would leave the model's convolutions in fp32. Give int8:static.")
        quantised = self._cached("onnx-int8", build, *key)
        for operator in onnx_files.operators(quantised):
            if operator in _RECURRENT_OPERATORS:
                raise Unsupported(f"Quantisation leaves the model's {operator} layers in fp32.")
        self.quantiser = f"ONNX Runtime, {quantiser}{', 7-bit weights' if reduce_range else ''}"
        return quantised


def _sort_by_name(values: Any, names: Sequence[str]) -> None:
    """Sort a graph's inputs or outputs in place. Those that are not named come last."""
    values.sort(key=lambda value: names.index(value.name) if value.name in names else len(names))


def _restore_unused_inputs(path: Path, arrays: dict[str, Any]) -> None:
    """Add back the inputs that TorchScript's exporter dropped as unused, because every runtime is fed them all."""
    import onnx

    proto = onnx_files.load(path)
    kept = {value.name for value in proto.graph.input}
    dropped = {name: array for name, array in arrays.items() if name not in kept}
    if not dropped:
        return
    for name, array in dropped.items():
        dtype = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        proto.graph.input.append(onnx.helper.make_tensor_value_info(name, dtype, array.shape))
    _sort_by_name(proto.graph.input, list(arrays))
    path.write_bytes(proto.SerializeToString())


def _convert_to_fp16(path: Path, folder: Path) -> None:
    from onnxruntime.transformers.onnx_model import OnnxModel

    converter = OnnxModel(onnx_files.load(path, with_weights=True))
    converter.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    converter.topological_sort()
    onnx_files.save(converter.model, folder)
