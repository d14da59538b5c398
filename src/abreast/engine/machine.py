"""Facts about this machine."""

import platform
from typing import Any

import psutil

from abreast.engine import gpus
from abreast.worker.system import kernel, processor


def facts() -> dict[str, Any]:
    return {
        "cpu": kernel.cpu_name(),
        "cores": processor.cores(),
        "memory": psutil.virtual_memory().total,
        "system": f"{platform.system()} {platform.release()}",
        "architecture": platform.machine(),
    } | gpus.facts()


def busy_seconds() -> float:
    """That all cores together have worked so far."""
    times = psutil.cpu_times()
    return float(times.user + times.nice + times.system)


def available_memory() -> int:
    """Bytes that can still be taken, within the container's limit if there is one."""
    available, left = int(psutil.virtual_memory().available), kernel.memory_left()
    return available if left is None else min(available, left)
