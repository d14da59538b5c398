"""Facts about this machine."""

import contextlib
import platform
import re
from typing import Any

import psutil

from abreast.engine import gpus, kernel
from abreast.worker import system


def facts() -> dict[str, Any]:
    return {
        "cpu": system.cpu_name(),
        "cores": system.cores(),
        "memory": psutil.virtual_memory().total,
        "system": f"{platform.system()} {platform.release()}",
        "architecture": platform.machine(),
    } | gpus.facts()


def is_busy() -> bool:
    """Whether any thread but the caller is running or waiting to, as far as can be known."""
    running = re.search(r"(\d+)/", kernel.read("proc/loadavg"))
    return bool(running and int(running[1]) > 1)


def busy_seconds() -> float:
    """That all cores together have worked so far."""
    times = psutil.cpu_times()
    return float(times.user + times.nice + times.system)


def available_memory() -> int:
    """Bytes that can still be taken, within the container's limit if there is one."""
    available = int(psutil.virtual_memory().available)
    with contextlib.suppress(IndexError, ValueError):  # the limit is "max" where there is none
        limit = int(kernel.read("sys/fs/cgroup/memory.max"))
        used = int(kernel.read("sys/fs/cgroup/memory.stat").split()[1])  # "anon", the first line
        available = min(available, limit - used)
    return available
