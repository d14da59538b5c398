"""Measures a device's peak rates: the best that a matrix product, a copy and a read reach on it."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from typing import Any, TypedDict

from abreast.worker import gpu
from abreast.worker.system import processor

_DATA_SIZES = (1 << 20, 1 << 22, 1 << 24, 1 << 26, 1 << 29)  # in bytes, from a core's cache to main memory
_FLOAT32_BYTES = 4
_MIN_CALLS = 3  # The first call pays for warming up, and one more may be disturbed.

# On a CPU, the matrices double in size until a product would take too long.
_MIN_MATRIX_SIDE = 512
_MAX_MATRIX_SIDE = 8192
_MAX_PRODUCT_SECONDS = 0.15
_CPU_BYTES_PER_CALL = 1 << 26  # Small data is passed over many times, to hide the cost of waking the threads.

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
        flops, bandwidths = _cpu_flops(dtype), _cpu_bandwidths()
    else:
        flops, bandwidths = _gpu_rates(device, dtype)
    # Small data can always be moved at least as fast as larger data.
    by_size = [(size, max(bandwidths[index:])) for index, size in enumerate(_DATA_SIZES)]
    return Peaks(flops=flops, bandwidths=by_size, cpu_seconds=time.process_time())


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


def _cpu_flops(dtype: str) -> float:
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


def _cpu_bandwidths() -> list[float]:
    """Return, for each size of data, the better rate of copying it and of reading it on all cores at once."""
    import numpy as np

    cores = processor.cores()

    def copy_half(buffer: Any) -> None:
        np.copyto(buffer[0], buffer[1])

    def bandwidth(threads: ThreadPoolExecutor, size: int) -> float:
        passes = max(1, _CPU_BYTES_PER_CALL // size)
        buffers = [np.ones((2, size // cores // (2 * _FLOAT32_BYTES)), "float32") for _ in range(cores)]

        def repeat(operation: Callable[[Any], object], buffer: Any) -> None:
            for _ in range(passes):
                operation(buffer)

        def best_time(operation: Callable[[Any], object]) -> float:
            return _best_time(lambda: list(threads.map(partial(repeat, operation), buffers)), _CPU_BANDWIDTH_SECONDS)

        return size * passes / min(best_time(copy_half), best_time(np.ndarray.max))

    with ThreadPoolExecutor(cores) as threads:
        return [bandwidth(threads, size) for size in _DATA_SIZES]


def _gpu_rates(device: str, dtype: str) -> tuple[float, list[float]]:
    """Return the FLOP/s, and the bandwidth for each size of data."""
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
