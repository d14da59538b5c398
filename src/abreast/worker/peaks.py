"""Measures a device's peak rates: the best that its matrix product, a copy and a read reach."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from typing import Any

from abreast.worker import gpu
from abreast.worker.system import processor

_SIZES = (1 << 20, 1 << 22, 1 << 24, 1 << 26, 1 << 29)  # of the data, from a core's cache to main memory


def _least(call: Callable[[], object], seconds: float) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds:
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return min(times)


def measure(wanted: tuple[str, str]) -> dict[str, Any]:
    """FLOP/s for the dtype, and bytes/s for each size of data."""
    device, dtype = wanted
    flops, bandwidths = _on_cpu(dtype) if device == "cpu" else _on_gpu(device, dtype)
    rungs = [[size, max(bandwidths[place:])] for place, size in enumerate(_SIZES)]
    return {"flops": flops, "bandwidths": rungs, "cpu_seconds": time.process_time()}


def _on_cpu(dtype: str) -> tuple[float, list[float]]:
    import numpy as np

    def product(side: int) -> float:
        library = import_module("numpy" if dtype in ("float32", "float64") else "torch")
        left, right = (library.ones((side, side), dtype=getattr(library, dtype)) for _ in range(2))
        return 2 * side**3 / _least(partial(library.matmul, left, right), 0.4)

    cores = processor.cores()
    flops, side = product(512), 1024
    while side <= 8192 and 2 * side**3 / flops < 0.15:
        flops, side = max(flops, product(side)), 2 * side
    bandwidths = []
    with ThreadPoolExecutor(cores) as threads:
        for size in _SIZES:
            repeats, parts = (
                max(1, (1 << 26) // size),
                [np.ones((2, size // cores // 8), "float32") for _ in range(cores)],
            )

            def repeated(step: Callable[[Any], object], part: Any, repeats: int = repeats) -> None:
                for _ in range(repeats):
                    step(part)

            steps: tuple[Callable[[Any], object], ...] = (lambda part: np.copyto(part[0], part[1]), np.ndarray.max)
            seconds = min(_least(lambda: list(threads.map(partial(repeated, step), parts)), 0.08) for step in steps)  # noqa: B023
            bandwidths.append(size * repeats / seconds)
    return flops, bandwidths


def _on_gpu(device: str, dtype: str) -> tuple[float, list[float]]:
    import torch

    def rate(amount: float, step: Callable[[], object], repeats: int) -> float:
        def call() -> None:
            for _ in range(repeats):
                step()
            torch.cuda.synchronize(device)

        return amount * repeats / _least(call, 0.2)

    gpu.set_tf32(True)  # the most that a float32 kernel may use
    matrix = torch.randn(8192, 8192, device=device).to(getattr(torch, dtype))
    halves = [torch.ones(2, size // 8, device=device) for size in _SIZES]
    flops = rate(2 * 8192**3, partial(torch.matmul, matrix, matrix), 3)
    return flops, [rate(size, partial(own[0].copy_, own[1]), 50) for size, own in zip(_SIZES, halves, strict=True)]
