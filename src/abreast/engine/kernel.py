"""Linux's files about the machine, in /sys and /proc. Elsewhere they are absent, and every reading is empty."""

import contextlib
import os
from pathlib import Path

from abreast.worker import units

CPUS = "sys/devices/system/cpu"


def root() -> Path:
    """A container may have its host's files elsewhere."""
    return Path(os.environ.get("ABREAST_SYSTEM_ROOT") or "/")


def read(path: str | Path) -> str:
    with contextlib.suppress(OSError):
        return (root() / path).read_text().strip()
    return ""


def each(pattern: str) -> dict[Path, str]:
    return {path: text for path in sorted(root().glob(pattern)) if (text := read(path))}


def isolated() -> list[int]:
    return units.cores(read(f"{CPUS}/isolated"), "The kernel's list of isolated cores")


def cpu_quota() -> float | None:
    """The cores' worth of time that this process's control groups allow, in version 2 or 1."""
    own = Path(read("proc/self/cgroup").rpartition("0::/")[2].partition("\n")[0])
    limits = [read(Path("sys/fs/cgroup", folder, "cpu.max")).split() for folder in (own, *own.parents)]
    limits.append([read(f"sys/fs/cgroup/cpu/cpu.cfs_{name}_us") for name in ("quota", "period")])
    return min((int(limit[0]) / int(limit[1]) for limit in limits if limit and limit[0].isdigit()), default=None)
