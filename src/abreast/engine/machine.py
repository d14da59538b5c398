"""Facts about this machine."""

import contextlib
import platform
import re
from pathlib import Path
from typing import Any

import psutil

from abreast.engine import gpus
from abreast.worker import system


def facts() -> dict[str, Any]:
    cpu = platform.machine()
    with contextlib.suppress(OSError):
        named = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        cpu = named[1] if named else cpu
    return {
        "cpu": cpu,
        "cores": system.cores(),
        "memory": psutil.virtual_memory().total,
        "system": f"{platform.system()} {platform.release()}",
        "architecture": platform.machine(),
    } | gpus.facts()


def is_busy() -> bool:
    """Whether any thread but the caller is running or waiting to, as far as can be known."""
    with contextlib.suppress(OSError):
        return int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0]) > 1
    return False


def busy_seconds() -> float:
    """That all cores together have worked so far."""
    times = psutil.cpu_times()
    return float(times.user + times.nice + times.system)


def available_memory() -> int:
    """Bytes that can still be taken, within the container's limit if there is one."""
    available = int(psutil.virtual_memory().available)
    with contextlib.suppress(OSError, ValueError):  # the limit is "max" where there is none
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        used = int(Path("/sys/fs/cgroup/memory.stat").read_text().split()[1])  # "anon", the first line
        available = min(available, limit - used)
    return available
