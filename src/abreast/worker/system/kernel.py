"""Linux's files about the machine, in /sys and /proc. Elsewhere they are absent, and every reading is empty."""

import contextlib
import os
from pathlib import Path
from typing import Any

from abreast.common import units
from abreast.worker.system import LINUX, processor

CPUS = "sys/devices/system/cpu"


def root() -> Path:
    """A container may have its host's files elsewhere."""
    return Path(os.environ.get("ABREAST_SYSTEM_ROOT") or "/")


def read(path: str | Path) -> str:
    with contextlib.suppress(OSError):
        return (root() / path).read_text().strip() if LINUX else ""
    return ""


def each(pattern: str) -> dict[Path, str]:
    return {path: text for path in sorted(root().glob(pattern) if LINUX else ()) if (text := read(path))}


def isolated() -> list[int]:
    return units.cores(read(f"{CPUS}/isolated"), "The kernel's list of isolated cores")


def cpu_quota() -> float | None:
    """The cores' worth of time that this process's control groups allow, in version 2 or 1."""
    own = Path(read("proc/self/cgroup").rpartition("0::/")[2].partition("\n")[0])
    limits = [read(Path("sys/fs/cgroup", folder, "cpu.max")).split() for folder in (own, *own.parents)]
    limits.append([read(f"sys/fs/cgroup/cpu/cpu.cfs_{name}_us") for name in ("quota", "period")])
    return min((int(limit[0]) / int(limit[1]) for limit in limits if limit and limit[0].isdigit()), default=None)


def is_busy() -> bool:
    """Whether any thread but the caller is running or waiting to, as far as can be known."""
    return int([*read("proc/loadavg").split()[3:], "0"][0].partition("/")[0]) > 1


def memory_left() -> int | None:
    """Within the container's limit, if there is one."""
    limit, used = read("sys/fs/cgroup/memory.max"), read("sys/fs/cgroup/memory.stat").split()[1:2]  # "anon" comes first
    return int(limit) - int(used[0]) if limit.isdigit() and used else None


def _fields(text: str, name: str) -> list[str]:
    return [line.partition(":")[2].strip() for line in text.splitlines() if line.partition(":")[0].strip() == name]


def cpu_name() -> str:
    """Arm gives a part's number in place of a name."""
    text, machine = read("proc/cpuinfo"), os.uname().machine
    return [*_fields(text, "model name"), *(f"{machine} {part}" for part in _fields(text, "CPU part")), machine][0]


def device() -> dict[str, Any]:
    """What a tuned kernel depends on."""
    gpus = _fields("\n".join(each("proc/driver/nvidia/gpus/*/information").values()), "Model")
    return {
        "cpu": cpu_name(),
        "cores": processor.cores(),
        "gpus": sorted({*gpus, *each("sys/class/drm/card?/device/device").values()}),
        "visible": os.environ.get("CUDA_VISIBLE_DEVICES") if len(set(gpus)) > 1 else None,
        "driver": read("sys/module/nvidia/version"),
    }
