"""ONNX Runtime, on the execution provider that follows the colon, or else on the device's own."""

import contextlib
import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, cast

from abreast.common.digests import digest
from abreast.common.errors import AbreastError, Unsupported, UsageError
from abreast.worker.models import onnx_files
from abreast.worker.models.model import Model
from abreast.worker.models.onnx_builder import Quantiser
from abreast.worker.models.session import Session
from abreast.worker.models.spec import INT8_RECIPES, TensorSpec
from abreast.worker.system import shared_libraries

PACKAGES = ("onnxruntime",)
PRECISIONS = ("fp32", "tf32", "fp16", "bf16", "int8")
RECIPES = INT8_RECIPES
_CPU = "CPUExecutionProvider"
_CUDA = "CUDAExecutionProvider"
_TENSORRT = "TensorrtExecutionProvider"
_PRECISION_OF_TYPE = {"float": "fp32", "float16": "fp16", "bfloat16": "bf16", "int8": "int8", "uint8": "int8"}
_DTYPE_OF_TYPE = {"float": "float32", "double": "float64"}
_INTEGER_OPERATOR_WORDS = ("Integer", "Quantize", "QLinear", "QGemm", "NBits")
_MIN_SHARE_AT_PRECISION = 0.25  # of the heavy nodes; a converted model keeps some of them in fp32


def build(model: Model) -> list[Path]:
    provider = _provider(model)
    if (provider, model.precision) in ((_CPU, "tf32"), (_CPU, "bf16"), (_TENSORRT, "fp32")):
        raise Unsupported(f"{provider} lacks that precision.")
    if provider != _TENSORRT:
        return model.onnx(quantiser=cast(Quantiser, model.recipe or "auto"))
    _load_tensorrt_libraries()
    if model.recipe not in ("", "static"):
        raise Unsupported(f"{provider} lacks that int8 recipe.")
    return model.onnx(quantiser="symmetric")


def _load_tensorrt_libraries() -> None:
    """Load the major version of TensorRT that the provider was linked with. pip puts it outside the search path."""
    import onnxruntime

    provider_library = Path(onnxruntime.__file__).with_name("capi") / "libonnxruntime_providers_tensorrt.so"
    needed = provider_library.exists() and re.search(rb"libnvinfer\.so\.(\d+)", provider_library.read_bytes())
    if not needed:
        return
    major = needed[1].decode()
    with contextlib.suppress(ImportError):
        import_module("tensorrt_libs")  # It loads the libraries of its wheel.
    try:
        shared_libraries.load(f"libnvinfer.so.{major}")
    except OSError:
        raise Unsupported(
            f"{_TENSORRT} of ONNX Runtime {onnxruntime.__version__} needs TensorRT {major}. "
            f"Install 'tensorrt=={major}.*' in another environment, and give that with --python."
        ) from None


def _short_name(provider: str) -> str:
    return provider.lower().removesuffix("executionprovider")


def _provider(model: Model) -> str:
    """Return the full name of the row's execution provider. Raise Unsupported if it cannot be used."""
    import onnxruntime

    wanted = _short_name(model.mode or model.device.partition(":")[0])
    available: dict[str, str] = {_short_name(name): name for name in onnxruntime.get_available_providers()}
    if wanted not in available or wanted == "azure":  # Azure's provider only calls remote endpoints.
        hint = " Install 'onnxruntime-gpu[cuda,cudnn]' in its place." if wanted in ("cuda", "tensorrt") else ""
        raise Unsupported(f"This onnxruntime has no provider {wanted!r}.{hint}")
    provider = available[wanted]
    if provider in (_CUDA, _TENSORRT) and not model.device.startswith("cuda"):
        raise Unsupported(f"{provider} needs --device cuda.")
    return provider


def _device_index(model: Model) -> int:
    return int(model.device.partition(":")[2] or 0)


def _providers_with_options(model: Model, provider: str) -> list[Any]:
    if provider not in (_CUDA, _TENSORRT):
        return [(provider, {})]
    cuda = (_CUDA, {"device_id": _device_index(model), "use_tf32": int(model.precision == "tf32")})
    if provider == _CUDA:
        return [cuda]
    build_key = digest(str(model.files[0]), model.options)
    tensorrt_options = {
        "device_id": _device_index(model),
        "trt_engine_cache_enable": True,
        "trt_engine_cache_path": f"{model.case.cache}/ort-{model.precision}-{build_key}",
    }
    if model.precision != "tf32":
        tensorrt_options[f"trt_{model.precision}_enable"] = True
    return [(_TENSORRT, tensorrt_options), cuda]


def _apply_options(model: Model, options: Any, providers: list[Any]) -> None:
    """Hand each of the row's options to the session's attributes, to its config entries or to the provider."""
    for name, value in model.options.items():
        text = str(int(value) if isinstance(value, bool) else value)
        if "." in name:
            options.add_session_config_entry(name, text)
        elif hasattr(options, name):
            choices = getattr(type(getattr(options, name)), "__members__", {})  # of an enum
            if choices and value not in choices:
                raise UsageError(f"{name} cannot be {value!r}. Choose from: {', '.join(choices)}.")
            setattr(options, name, choices.get(value, value))
        elif providers[0][0] == _CPU:  # It would ignore the option.
            raise UsageError(f"ONNX Runtime's sessions have no option {name!r}.")
        else:
            providers[0][1][name] = text


def _open_session(model: Model, provider: str, profile_prefix: str | None = None) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = model.threads
    if profile_prefix:
        options.enable_profiling = True
        options.profile_file_prefix = profile_prefix
    if provider in (_CUDA, _TENSORRT) and hasattr(onnxruntime, "preload_dlls"):
        onnxruntime.preload_dlls()
    if provider == _TENSORRT:
        _load_tensorrt_libraries()
    providers = _providers_with_options(model, provider)
    _apply_options(model, options, providers)
    session = onnxruntime.InferenceSession(str(model.files[0]), options, providers, enable_fallback=False)
    actual_provider = session.get_providers()[0]
    if actual_provider != provider:
        hint = " Its libraries come with 'onnxruntime-gpu[cuda,cudnn]'." if provider == _CUDA else ""
        raise AbreastError(f"ONNX Runtime could not load {provider}, and would have run on {actual_provider}.{hint}")
    return session


def _input_spec(node_arg: Any) -> TensorSpec:
    element_type = node_arg.type.removeprefix("tensor(").removesuffix(")")
    return TensorSpec(node_arg.name, _DTYPE_OF_TYPE.get(element_type, element_type), ())


def load(model: Model) -> Session:
    provider = _provider(model)
    session = _open_session(model, provider)
    is_on_gpu = provider in (_CUDA, _TENSORRT)
    specs = [_input_spec(node_arg) for node_arg in session.get_inputs()]

    def bind(arrays: Sequence[Any]) -> Callable[[], Any]:
        feeds = onnx_files.feeds(specs, arrays)
        return _bind_on_gpu(session, feeds, _device_index(model)) if is_on_gpu else partial(session.run, None, feeds)

    def fetch(result: Any) -> list[Any]:
        return list(result.copy_outputs_to_cpu() if is_on_gpu else result)

    def read_back(_: Any) -> dict[str, Any]:
        precision = _profiled_precision(model, provider, onnx_files.feeds(specs, model.inputs))
        device = "cpu" if provider == _CPU else model.device
        if is_on_gpu:
            device = f"cuda:{_device_index(model)}"
            if precision == "fp32" and _uses_tf32(session, provider):
                precision = "tf32"
        threads = session.get_session_options().intra_op_num_threads
        return {"device": device, "provider": session.get_providers()[0], "precision": precision, "threads": threads}

    return Session(bind, fetch, read_back)


def _uses_tf32(session: Any, provider: str) -> bool:
    return provider == _TENSORRT or session.get_provider_options()[_CUDA].get("use_tf32") == "1"


def _bind_on_gpu(session: Any, feeds: dict[str, Any], device_index: int) -> Callable[[], Any]:
    """Return a call whose inputs and outputs stay on the GPU, so that no copy is timed."""
    import onnxruntime

    binding = session.io_binding()
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(array, "cuda", device_index) for array in feeds.values()]
    for name, value in zip(feeds, values, strict=True):
        binding.bind_ortvalue_input(name, value)
    for output in session.get_outputs():
        binding.bind_output(output.name, "cuda", device_index)

    def call(_kept_alive: object = values) -> Any:
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        return binding

    return call


def _profiled_precision(model: Model, provider: str, feeds: dict[str, Any]) -> str:
    """Return the precision that the model really computes in.

    A provider may widen a precision that it lacks, or hand nodes to the CPU. Only a profile shows what each node did.
    """
    session = _open_session(model, provider, profile_prefix=model.case.inputs_prefix)
    session.run(None, feeds)
    events = json.loads(Path(session.end_profiling()).read_text())
    nodes = [event["args"] for event in events if "provider" in event.get("args", {})]
    if nodes and all(node["provider"] != provider for node in nodes):
        raise AbreastError(f"{provider} took no part of the model, which ran on {nodes[0]['provider']}.")
    heavy_nodes = [node for node in nodes if any(word in node["op_name"] for word in onnx_files.HEAVY_OPERATORS)]
    if count := sum(node["provider"] != provider for node in heavy_nodes):
        model.add_note("other-provider", f"{count} convolutions or products of matrices do not run on {provider}.")
    node_counts = Counter(_node_precision(node) for node in heavy_nodes)
    file_precision = onnx_files.precision(model.files[0])
    if node_counts[file_precision] >= _MIN_SHARE_AT_PRECISION * len(heavy_nodes):
        return file_precision
    return node_counts.most_common(1)[0][0]


def _node_precision(node: dict[str, Any]) -> str:
    if any(word in node["op_name"] for word in _INTEGER_OPERATOR_WORDS):
        return "int8"
    input_types: list[str] = [name for shape_by_type in node.get("input_type_shape", []) for name in shape_by_type]
    if not input_types:
        return "fp32"
    return _PRECISION_OF_TYPE.get(input_types[0], input_types[0])
