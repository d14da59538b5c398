"""Measures a device's peak rates of arithmetic and of memory traffic."""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from typing import TypedDict

from abreast.common.errors import Unsupported, require
from abreast.worker import gpu, peak_loops
from abreast.worker.system import processor

_DATA_SIZES = tuple(1 << bits for bits in (15, 18, 20, 22, 24, 26, 29))  # in bytes, from the first cache to main memory
_FLOAT32_BYTES = 4
_MIN_CALLS = 3  # The first call pays for warming up, and one more may be disturbed.

# On a CPU, the matrices double in size until a product would take too long.
_MIN_MATRIX_SIDE = 512
_MAX_MATRIX_SIDE = 8192
_MAX_PRODUCT_SECONDS = 0.15
# Each core gets this much to do in a call, to hide the cost of waking the threads. Small data is passed over again.
_CPU_BYTES_PER_CALL = 1 << 29
_CPU_STEPS_PER_CALL = 2_000_000

# On a GPU, a call launches several kernels, to hide the cost of waiting for the device.
_GPU_PRODUCTS_PER_CALL = 3
_GPU_COPIES_PER_CALL = 50

# The time that is spent on each measurement. Together they take a few seconds.
_CPU_PRODUCT_SECONDS = 0.4
_CPU_BANDWIDTH_SECONDS = 0.08
_GPU_SECONDS = 0.2


class Peaks(TypedDict):
    flops: float  # per second
    bandwidths: list[tuple[int, float]]  # bytes per second for each size of data, from the smallest size
    cpu_seconds: float  # that measuring them took


def measure(device_and_dtype: tuple[str, str]) -> Peaks:
    device, dtype = device_and_dtype
    if device == "cpu":
        flops, bandwidths = _cpu_rates(dtype)
    else:
        flops, bandwidths = _gpu_rates(device, dtype)
    # Small data can always be moved at least as fast as larger data.
    by_size = [(size, max(bandwidths[index:])) for index, size in enumerate(_DATA_SIZES)]
    return Peaks(flops=flops, bandwidths=by_size, cpu_seconds=sum(os.times()[:4]))


def _best_time(call: Callable[[], object], total_seconds: float) -> float:
    times: list[float] = []
    while len(times) < _MIN_CALLS or sum(times) < total_seconds:
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return min(times)


def _product_flops(side: int) -> int:
    """Return the number of operations in the product of two square matrices."""
    return 2 * side**3


def _matrix_product_flops(dtype: str) -> float:
    library = import_module("numpy" if dtype in ("float32", "float64") else "torch")

    def rate(side: int) -> float:
        left, right = (library.ones((side, side), dtype=getattr(library, dtype)) for _ in range(2))
        return _product_flops(side) / _best_time(partial(library.matmul, left, right), _CPU_PRODUCT_SECONDS)

    best_rate = rate(_MIN_MATRIX_SIDE)
    side = 2 * _MIN_MATRIX_SIDE
    while side <= _MAX_MATRIX_SIDE and _product_flops(side) / best_rate < _MAX_PRODUCT_SECONDS:
        best_rate = max(best_rate, rate(side))
        side *= 2
    return best_rate


def _cpu_rates(dtype: str) -> tuple[float, list[float]]:
    """Return the FLOP/s, and the bandwidth for each size of data, on all cores at once."""
    import numpy as np

    loops = peak_loops.compile_loops()
    if loops is None:  # A library's best is no bound: a tuned kernel can beat it by half.
        raise Unsupported("Measuring the peaks needs a C compiler. Install one, or name it in CC.")
    cores = processor.cores()

    def rate(loop: Callable[..., float], arguments: Sequence[tuple[int, ...]], seconds: float) -> float:
        def call() -> float:
            return sum(threads.map(lambda one_core: loop(*one_core), arguments))

        return call() / _best_time(call, seconds)

    def bandwidth(size: int) -> float:
        size_per_core = max(size // cores, _DATA_SIZES[0] // 2)
        buffers = [np.ones(size_per_core + peak_loops.ALIGNMENT, "uint8") for _ in range(cores)]
        starts = [buffer.ctypes.data + -buffer.ctypes.data % peak_loops.ALIGNMENT for buffer in buffers]
        arguments = [(start, size_per_core, max(1, _CPU_BYTES_PER_CALL // size_per_core)) for start in starts]
        return max(rate(loop, arguments, _CPU_BANDWIDTH_SECONDS) for loop in (loops.read_all, loops.update_half))

    with ThreadPoolExecutor(cores) as threads:
        flops = rate(loops.multiply_and_add, [(_CPU_STEPS_PER_CALL,)] * cores, _CPU_PRODUCT_SECONDS)
        bandwidths = list(map(bandwidth, _DATA_SIZES))
    if dtype == "float64":  # A vector holds half as many.
        flops /= 2
    # A library may use a matrix unit, such as AMX or Apple's, or instructions for 16 bits.
    return max(flops, _matrix_product_flops(dtype)), bandwidths


def _gpu_rates(device: str, dtype: str) -> tuple[float, list[float]]:
    """Return the FLOP/s, and the bandwidth for each size of data."""
    if not device.startswith("cuda"):
        raise Unsupported("abreast measures the peaks of CPUs, and of NVIDIA's and AMD's GPUs.")
    require("torch")
    import torch

    def rate(work: float, launch: Callable[[], object], launches: int) -> float:
        def call() -> None:
            for _ in range(launches):
                launch()
            torch.cuda.synchronize(device)

        return work * launches / _best_time(call, _GPU_SECONDS)

    gpu.set_tf32(True)  # A float32 kernel may use TF32, so the bound has to allow for it.
    matrix = torch.randn(_MAX_MATRIX_SIDE, _MAX_MATRIX_SIDE, device=device).to(getattr(torch, dtype))
    buffers = {size: torch.ones(2, size // (2 * _FLOAT32_BYTES), device=device) for size in _DATA_SIZES}
    flops = rate(_product_flops(_MAX_MATRIX_SIDE), partial(torch.matmul, matrix, matrix), _GPU_PRODUCTS_PER_CALL)
    return flops, [
        rate(size, partial(buffer[0].copy_, buffer[1]), _GPU_COPIES_PER_CALL) for size, buffer in buffers.items()
    ]
