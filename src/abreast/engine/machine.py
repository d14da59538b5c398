"""Facts about this machine."""

import platform
from typing import Any

import psutil

from abreast.engine import gpus
from abreast.worker.system import kernel, processor


def facts() -> dict[str, Any]:
    """Return the description of this machine that is saved with a run."""
    return {
        "cpu": kernel.cpu_name(),
        "cores": processor.cores(),
        "memory": psutil.virtual_memory().total,
        "system": f"{platform.system()} {platform.release()}",
        "architecture": platform.machine(),
    } | gpus.facts()


def busy_seconds() -> float:
    """Return how long all cores together have worked so far."""
    times = psutil.cpu_times()
    return float(times.user + times.nice + times.system)


def available_memory() -> int:
    """Return the bytes that can still be allocated, within the container's limit if there is one."""
    available = int(psutil.virtual_memory().available)
    left_in_container = kernel.memory_left()
    return available if left_in_container is None else min(available, left_in_container)
