"""ONNX Runtime, on the execution provider that follows the colon, or else on the device's own."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from abreast.common.errors import AbreastError, Unsupported
from abreast.common.notes import Note
from abreast.worker.backends import Session
from abreast.worker.models import onnx_files
from abreast.worker.models.model import Model
from abreast.worker.models.spec import Input

PACKAGES = ("onnxruntime",)
PRECISIONS = ("fp32", "tf32", "fp16", "bf16", "int8")
_CPU, _CUDA, _TENSORRT = (f"{name}ExecutionProvider" for name in ("CPU", "CUDA", "Tensorrt"))
_TYPES = {"float": "fp32", "float16": "fp16", "bfloat16": "bf16", "int8": "int8", "uint8": "int8"}
_DTYPES = {"float": "float32", "double": "float64"}


def build(model: Model) -> list[Path]:
    provider = _provider(model)
    if (provider, model.precision) in ((_CPU, "tf32"), (_CPU, "bf16"), (_TENSORRT, "fp32")):
        raise Unsupported(f"{provider} lacks that precision.")
    return model.onnx(quantiser="symmetric" if provider == _TENSORRT else "auto")


def _provider(model: Model) -> str:
    import onnxruntime

    wanted = (model.mode or model.device.partition(":")[0]).lower().removesuffix("executionprovider")
    available = {name.lower().removesuffix("executionprovider"): name for name in onnxruntime.get_available_providers()}
    if wanted not in available or wanted == "azure":
        hint = " Install onnxruntime-gpu in its place." if wanted in ("cuda", "tensorrt") else ""
        raise Unsupported(f"This onnxruntime has no provider {wanted!r}.{hint}")
    if available[wanted] in (_CUDA, _TENSORRT) and not model.device.startswith("cuda"):
        raise Unsupported(f"{available[wanted]} needs --device cuda.")
    return str(available[wanted])


def _index(model: Model) -> int:
    return int(model.device.partition(":")[2] or 0)


def _open(model: Model, provider: str, profile: Path | None = None) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = model.threads
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    index = {"device_id": _index(model)}
    cuda = (_CUDA, index | {"use_tf32": int(model.precision == "tf32")})
    engines = {"trt_engine_cache_enable": True, "trt_engine_cache_path": f"{model.problem.cache}/ort-{model.precision}"}
    engines |= {f"trt_{model.precision}_enable": True} if model.precision != "tf32" else {}
    providers = {_CUDA: [cuda], _TENSORRT: [(_TENSORRT, index | engines), cuda]}.get(provider, [provider])
    if provider in (_CUDA, _TENSORRT) and hasattr(onnxruntime, "preload_dlls"):
        onnxruntime.preload_dlls()
    session = onnxruntime.InferenceSession(str(model.files[0]), options, providers, enable_fallback=False)
    if (used := session.get_providers()[0]) != provider:
        raise AbreastError(f"ONNX Runtime could not load {provider}, and would have run on {used}.")
    return session


def load(model: Model) -> Session:
    import onnxruntime

    session = _open(model, provider := _provider(model))
    on_gpu, index = provider in (_CUDA, _TENSORRT), _index(model)
    expected = tuple(Input(one.name, _DTYPES.get(one.type[7:-1], one.type[7:-1]), ()) for one in session.get_inputs())

    def bind(arrays: Sequence[Any]) -> Callable[[], Any]:
        feeds = onnx_files.feeds(expected, list(arrays))
        if not on_gpu:
            return partial(session.run, None, feeds)
        binding = session.io_binding()
        held = [onnxruntime.OrtValue.ortvalue_from_numpy(array, "cuda", index) for array in feeds.values()]
        for name, value in zip(feeds, held, strict=True):
            binding.bind_ortvalue_input(name, value)
        for output in session.get_outputs():
            binding.bind_output(output.name, "cuda", index)

        def call(held: object = held) -> Any:
            session.run_with_iobinding(binding)
            binding.synchronize_outputs()
            return binding

        return call

    def read_back(_: Any) -> dict[str, Any]:
        precision = _profiled(model, provider, onnx_files.feeds(expected, model.inputs))
        if on_gpu and precision == "fp32":
            uses_tf32 = provider == _TENSORRT or session.get_provider_options()[_CUDA].get("use_tf32") == "1"
            precision = "tf32" if uses_tf32 else precision
        device = f"cuda:{index}" if on_gpu else "cpu" if provider == _CPU else model.device
        threads = session.get_session_options().intra_op_num_threads
        return {"device": device, "provider": session.get_providers()[0], "precision": precision, "threads": threads}

    return Session(bind, (lambda binding: binding.copy_outputs_to_cpu()) if on_gpu else list, read_back)


def _profiled(model: Model, provider: str, feeds: dict[str, Any]) -> str:
    """A provider may widen what it lacks, or hand it to the CPU. Only a profile shows what each node did."""
    session = _open(model, provider, Path(model.problem.samples))
    session.run(None, feeds)
    events = json.loads(Path(session.end_profiling()).read_text())
    nodes = [event["args"] for event in events if "provider" in event.get("args", {})]
    heavy = [node for node in nodes if any(word in node["op_name"] for word in onnx_files.HEAVY)]
    if nodes and all(node["provider"] != provider for node in nodes):
        raise AbreastError(f"{provider} took no part of the model, and it ran on {nodes[0]['provider']}.")
    if elsewhere := sum(node["provider"] != provider for node in heavy):
        model.notes.append(
            Note("other-provider", f"{elsewhere} convolutions or products of matrices do not run on {provider}.")
        )
    weights = Counter(_precision_of(node) for node in heavy)
    stated = onnx_files.precision(model.files[0])
    return stated if not weights or weights[stated] >= len(heavy) / 4 else weights.most_common(1)[0][0]


def _precision_of(node: dict[str, Any]) -> str:
    kinds = [kind for given in node.get("input_type_shape", []) for kind in given]
    is_integer = any(word in node["op_name"] for word in ("Integer", "Quantize", "QLinear", "QGemm"))
    return "int8" if is_integer else _TYPES.get(kinds[0], kinds[0]) if kinds else "fp32"
