"""Times and weighs work on NVIDIA GPUs, through torch, and only once the work itself has started to use one."""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from abreast.common.errors import Unsupported
from abreast.worker.api import Timed
from abreast.worker.protocol import GpuTiming

_FLUSH_BYTES = 256 << 20
_LEAD_CYCLES = 200_000  # about 0.1 ms, in which the host queues the work behind the first event
_GRAPH_SECONDS, _GRAPH_CALLS = 1e-3, 500
_STRAY_SECONDS = 2e-4


def _cuda() -> Any:
    return sys.modules["torch"].cuda


def devices() -> list[int]:
    """Those in use. Touching another would create a context on it."""
    if not hasattr(sys.modules.get("torch"), "cuda") or not _cuda().is_initialized():
        return []
    used = [index for index in range(_cuda().device_count()) if _cuda().memory_reserved(index)]
    return used or [_cuda().current_device()]


def facts(meter: GpuTiming) -> dict[str, Any]:
    used = devices()
    return {
        "device": ",".join(f"cuda:{index}" for index in used),
        "gpu": _cuda().get_device_name(used[0]),
        "uuid": f"GPU-{_cuda().get_device_properties(used[0]).uuid}",
        **meter._asdict(),
    }


def peak_reserved() -> int | None:
    return sum(map(_cuda().max_memory_reserved, used)) if (used := devices()) else None


class DeviceMemoryMeter:
    """Weighs by torch's own account of this process, which no neighbour on the card can change."""

    def __init__(self) -> None:
        self._start, self._kept = self._held(), 0
        self.peak: int | None = None

    def _held(self) -> int:
        return sum(_cuda().memory_allocated(index) for index in devices())

    def set_up(self) -> None:
        self._kept = max(0, self._held() - self._start)

    def before_call(self) -> None:
        self._start = self._held()
        for index in devices():
            _cuda().reset_peak_memory_stats(index)

    def after_call(self) -> None:
        if used := devices():
            self.peak = self._kept + max(0, sum(map(_cuda().max_memory_allocated, used)) - self._start)


def flusher() -> Callable[[], object]:
    """A function that empties the L2 cache of each device in use."""
    torch = sys.modules["torch"]
    buffers = [torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device=f"cuda:{index}") for index in devices()]
    return lambda: [buffer.zero_() for buffer in buffers]


def captured(call: Callable[[], Any], times: int = 1) -> Callable[[], Any]:
    """A function that replays so many calls from a CUDA graph."""
    cuda = _cuda()
    graph, stream = cuda.CUDAGraph(), cuda.Stream()
    stream.wait_stream(cuda.current_stream())
    with cuda.stream(stream):
        for _ in range(3):
            call()
    cuda.current_stream().wait_stream(stream)
    with cuda.graph(graph):
        for _ in range(times):
            result = call()

    def replay(inputs: object = call) -> Any:  # the graph holds only their addresses
        graph.replay()
        return result

    return replay


def metered(call: Callable[[], Any], meter: GpuTiming, may_repeat: bool) -> Callable[[], Timed]:
    """The call, timed by events on the device. Work that they would not see is refused."""
    if len(used := devices()) > 1:
        raise Unsupported("Device events time one GPU, and this work uses several. Give --timer wall.")
    cuda = _cuda()
    cuda.set_device(used[0])
    start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
    lead = flusher() if meter.l2 == "cold" else partial(cuda._sleep, _LEAD_CYCLES)

    def timed(run: Callable[[], Any], calls: int = 1) -> Timed:
        lead()
        start.record()
        run()
        end.record()
        end.synchronize()
        return Timed(start.elapsed_time(end) / 1e3 / calls)

    strays = []
    for _ in range(3):
        seconds = timed(call).seconds
        began = time.perf_counter()
        cuda.synchronize()
        strays.append(time.perf_counter() - began)
    if min(strays) > _STRAY_SECONDS:
        raise Unsupported("It leaves work on other streams, which device events would miss. Give --timer wall.")
    if meter.timer == "events":
        return partial(timed, call)
    calls = (
        max(1, min(int(_GRAPH_SECONDS / max(seconds, 1e-9)), _GRAPH_CALLS)) if may_repeat and meter.l2 == "warm" else 1
    )
    return partial(timed, captured(call, calls), calls)


def set_tf32(enabled: bool) -> None:
    """Allows or forbids TF32 in torch's float32 matrix products, convolutions and recurrent layers."""
    import torch

    # torch raises when it reads one of these older flags and finds that `fp32_precision` disagrees, and `torch.export`
    # reads them. So they are set on every version. They come first, because setting them resets `fp32_precision`.
    torch.set_float32_matmul_precision("high" if enabled else "highest")
    torch.backends.cudnn.allow_tf32 = enabled
    for operator in _fp32_precision_settings(torch):
        operator.fp32_precision = "tf32" if enabled else "ieee"


def uses_tf32() -> bool:
    """Returns whether torch allows TF32 for any operator on a GPU, whichever of its flags the model's code has set."""
    import torch

    if operators := _fp32_precision_settings(torch):
        return any(operator.fp32_precision == "tf32" for operator in operators)
    return bool(torch.backends.cudnn.allow_tf32 or torch.backends.cuda.matmul.allow_tf32)


def _fp32_precision_settings(torch: Any) -> list[Any]:
    """Returns the objects that hold each GPU operator's `fp32_precision`. An older torch has none."""
    if not hasattr(torch.backends, "fp32_precision"):
        return []
    return [torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn]
