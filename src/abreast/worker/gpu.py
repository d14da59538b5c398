"""Measures time and memory on NVIDIA GPUs through torch, but only once the work itself has started to use one."""

import gc
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from abreast.common.errors import Unsupported
from abreast.worker.api import Timed
from abreast.worker.protocol import GpuTiming, Runtime

DEVICE_FILES = ("/dev/nvidiactl", "/dev/kfd")  # NVIDIA's and AMD's; looking for them saves importing a runtime
_L2_FLUSH_BYTES = 256 << 20  # This is what `triton.testing.do_bench` writes.
_LEAD_IN_CYCLES = 200_000  # About 0.1 ms, during which the host queues the work, so that its launch is not timed.
_GRAPH_WARMUP_CALLS = 3  # torch asks for a few calls on a side stream before a capture.
_GRAPH_SECONDS = 1e-3  # A graph repeats the call for this long, so that its own launch is a small share.
_MAX_GRAPH_CALLS = 500
_TRIAL_CALLS = 3  # The shortest wait of these counts, so that one delay of the host does not refuse the work.
_IDLE_SYNC_SECONDS = 2e-4  # Synchronizing with an idle device takes less than this.
_AMPERE_CAPABILITY = (8, 0)
_LOST_IN_TF32 = 2.0**-12  # Added to 1, this is below TF32's 10 bits and within float32's 23.
_TF32_PROBE_SIDE = 1024


def _cuda() -> Any:
    return sys.modules["torch"].cuda


def devices() -> list[int]:
    """Return the indexes of the CUDA devices that torch is using."""
    return devices_in_use(getattr(sys.modules.get("torch"), "cuda", None))


def devices_in_use(backend: Any) -> list[int]:
    """Return the devices in use of `torch.cuda` or `torch.xpu`. Touching another one would create a context on it."""
    if not backend or not backend.is_initialized():
        return []
    used = [index for index in range(backend.device_count()) if backend.memory_reserved(index)]
    return used or [backend.current_device()]


def runtime(timing: GpuTiming) -> Runtime:
    """Return what a row records about the GPUs in use and about how they are timed."""
    used = devices()
    return Runtime(
        device=",".join(f"cuda:{index}" for index in used),
        gpu=_cuda().get_device_name(used[0]),
        uuid=f"GPU-{_cuda().get_device_properties(used[0]).uuid}",
        timer=timing.timer,
        l2=timing.l2,
    )


def other_runtime(is_self_timed: bool) -> Runtime | None:
    """Return what a row records about work that torch's CUDA timers do not time, or None for plain work on the CPU."""
    record = Runtime(self_timed=True) if is_self_timed else Runtime()
    if names := _accelerators_in_use():
        record["device"] = ",".join(names)
    return record or None


def _accelerators_in_use() -> list[str]:
    """Return the devices, other than the CPU, on which torch, JAX or CuPy has data."""
    names = [f"cuda:{index}" for index in devices()]
    names += [f"xpu:{index}" for index in devices_in_use(getattr(sys.modules.get("torch"), "xpu", None))]
    if uses_mps():
        names.append("mps")
    if jax := sys.modules.get("jax"):
        for device in {device for array in jax.live_arrays() for device in array.devices()}:
            if device.platform != "cpu":
                names.append(f"{'cuda' if device.platform == 'gpu' else device.platform}:{device.id}")
    if (cupy := sys.modules.get("cupy")) and cupy.get_default_memory_pool().total_bytes():
        names.append(f"cuda:{cupy.cuda.runtime.getDevice()}")
    return sorted(set(names))


def uses_mps() -> bool:
    """Return whether torch has tensors on Apple's GPU."""
    torch = sys.modules.get("torch")
    if not torch or sys.platform != "darwin":
        return False
    return bool(torch.backends.mps.is_available() and torch.mps.current_allocated_memory())


def card_name(device: str) -> str | None:
    """Return the name of the card that torch has under this device, or None if torch does not use it."""
    return str(_cuda().get_device_name(device)) if device.startswith("cuda") and devices() else None


def peak_reserved() -> int | None:
    """Return the most bytes that torch has reserved on the GPUs, or None if it uses none."""
    used = devices()
    return sum(map(_cuda().max_memory_reserved, used)) if used else None


class DeviceMemoryMeter:
    """Measures the GPU memory that a set-up keeps, plus the most that the first call adds.

    It reads torch's own count for this process, which other processes on the card cannot change.
    """

    def __init__(self) -> None:
        self._start_bytes = _allocated_bytes()
        self._setup_bytes = 0
        self.peak: int | None = None

    def after_setup(self) -> None:
        self._setup_bytes = max(0, _allocated_bytes() - self._start_bytes)

    def before_call(self) -> None:
        self._start_bytes = _allocated_bytes()
        for index in devices():
            _cuda().reset_peak_memory_stats(index)

    def after_call(self) -> None:
        if used := devices():
            call_bytes = sum(map(_cuda().max_memory_allocated, used)) - self._start_bytes
            self.peak = self._setup_bytes + max(0, call_bytes)


def _allocated_bytes() -> int:
    return sum(_cuda().memory_allocated(index) for index in devices())


def make_l2_flush() -> Callable[[], object]:
    """Return a function that empties the L2 cache of each device in use."""
    torch = sys.modules["torch"]
    buffers = [torch.empty(_L2_FLUSH_BYTES // 4, dtype=torch.int32, device=f"cuda:{index}") for index in devices()]

    def flush() -> None:
        for buffer in buffers:
            buffer.zero_()

    return flush


def capture_graph(call: Callable[[], Any], times: int = 1) -> Callable[[], Any]:
    """Capture so many calls in a CUDA graph, and return a function that replays it."""
    cuda = _cuda()
    graph = cuda.CUDAGraph()
    stream = cuda.Stream()
    stream.wait_stream(cuda.current_stream())
    with cuda.stream(stream):
        for _ in range(_GRAPH_WARMUP_CALLS):
            call()
    cuda.current_stream().wait_stream(stream)
    # A collection could free a CUDA event, a stream or another graph, and any such call would end the capture.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with cuda.graph(graph):
            for _ in range(times):
                result = call()
    finally:
        if was_collecting:
            gc.enable()

    def replay(keep_alive: object = call) -> Any:  # The graph holds only the addresses of the call's inputs.
        graph.replay()
        return result

    return replay


def timed_by_events(call: Callable[[], Any], timing: GpuTiming, may_repeat: bool) -> Callable[[], Timed]:
    """Return a function that times the call with CUDA events. Work that the events would miss is refused.

    `may_repeat` says that calls can follow each other with nothing restored in between.
    """
    used = devices()
    if len(used) > 1:
        raise Unsupported("Device events time one GPU, and this work uses several. Give --timer wall.")
    cuda = _cuda()
    cuda.set_device(used[0])
    start = cuda.Event(enable_timing=True)
    end = cuda.Event(enable_timing=True)
    lead_in = make_l2_flush() if timing.l2 == "cold" else partial(cuda._sleep, _LEAD_IN_CYCLES)

    def timed(run: Callable[[], Any], calls: int = 1) -> Timed:
        lead_in()
        start.record()
        run()
        end.record()
        end.synchronize()
        return Timed(start.elapsed_time(end) / 1e3 / calls)

    call_seconds = _check_single_stream(partial(timed, call))
    if timing.timer == "events":
        return partial(timed, call)
    calls = 1
    if may_repeat and timing.l2 == "warm":
        calls = max(1, min(int(_GRAPH_SECONDS / max(call_seconds, 1e-9)), _MAX_GRAPH_CALLS))
    return partial(timed, capture_graph(call, calls), calls)


def _check_single_stream(timed_call: Callable[[], Timed]) -> float:
    """Refuse work that is still running after its end event, and return the seconds of the last trial call."""
    sync_seconds = []
    for _ in range(_TRIAL_CALLS):
        call_seconds = timed_call().seconds
        start = time.perf_counter()
        _cuda().synchronize()
        sync_seconds.append(time.perf_counter() - start)
    if min(sync_seconds) > _IDLE_SYNC_SECONDS:
        raise Unsupported("The work runs kernels on other streams, which device events would miss. Give --timer wall.")
    return call_seconds


def set_tf32(enabled: bool) -> None:
    """Allow or forbid TF32 in torch's float32 matrix products, convolutions and recurrent layers."""
    import torch

    # torch raises when it reads one of these older flags and finds that `fp32_precision` disagrees, and `torch.export`
    # reads them. So they are set on every version. They come first, because setting them resets `fp32_precision`.
    torch.set_float32_matmul_precision("high" if enabled else "highest")
    torch.backends.cudnn.allow_tf32 = enabled
    for operator in _fp32_precision_settings(torch):
        operator.fp32_precision = "tf32" if enabled else "ieee"


def has_tf32(device: str) -> bool:
    """Return whether the card computes in TF32 when it is allowed to."""
    import torch

    if not torch.version.hip:
        return bool(torch.cuda.get_device_capability(device) >= _AMPERE_CAPABILITY)
    # Any AMD card reports a capability above Ampere's. Few have TF32, and some need a variable set, so it is tried.
    set_tf32(True)
    matrix = torch.full((_TF32_PROBE_SIDE, _TF32_PROBE_SIDE), 1 + _LOST_IN_TF32, device=device)
    return bool((matrix @ torch.eye(_TF32_PROBE_SIDE, device=device) == 1).all())


def uses_tf32() -> bool:
    """Return whether torch allows TF32 for any operator on a GPU, whichever of its flags the model's code has set."""
    import torch

    if operators := _fp32_precision_settings(torch):
        return any(operator.fp32_precision == "tf32" for operator in operators)
    return bool(torch.backends.cudnn.allow_tf32 or torch.backends.cuda.matmul.allow_tf32)


def _fp32_precision_settings(torch: Any) -> list[Any]:
    """Return the objects that hold each GPU operator's `fp32_precision`. An older torch has none."""
    if not hasattr(torch.backends, "fp32_precision"):
        return []
    return [torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn]
