"""Reads Linux's files about the machine, in /sys and /proc. On other systems every reading is empty."""

import os
import sys
from pathlib import Path
from typing import Any

from abreast.common import units
from abreast.worker.system import LINUX, processor

CPU_FOLDER = "sys/devices/system/cpu"


def root() -> Path:
    """Return the folder that holds `sys` and `proc`. A container may have its host's somewhere other than `/`."""
    return Path(os.environ.get("ABREAST_SYSTEM_ROOT") or "/")


def read(path: str | Path) -> str:
    """Return the text of one of the kernel's files, or "" if it cannot be read."""
    if not LINUX:
        return ""
    try:
        return (root() / path).read_text().strip()
    except OSError:
        return ""


def read_matching(pattern: str) -> dict[Path, str]:
    """Return the text of each file that matches the pattern and is not empty."""
    if not LINUX:
        return {}
    return {path: text for path in sorted(root().glob(pattern)) if (text := read(path))}


def isolated_cores() -> list[int]:
    """Return the cores that the kernel keeps free of ordinary tasks."""
    return units.parse_cores(read(f"{CPU_FOLDER}/isolated"), "The kernel's list of isolated cores")


def cpu_quota() -> float | None:
    """Return how many cores' worth of time this process's control groups allow, or None if they set no limit."""
    # Each limit is a quota and a period. Version 2 of cgroups has one at each level, and version 1 has two files.
    group = Path(read("proc/self/cgroup").rpartition("0::/")[2].partition("\n")[0])
    limits = [read(Path("sys/fs/cgroup", folder, "cpu.max")).split() for folder in (group, *group.parents)]
    limits.append([read(f"sys/fs/cgroup/cpu/cpu.cfs_{name}_us") for name in ("quota", "period")])
    return min((int(limit[0]) / int(limit[1]) for limit in limits if limit and limit[0].isdigit()), default=None)


def is_busy() -> bool:
    """Return whether any thread but the caller is running or waiting to run, as far as can be known."""
    fields = read("proc/loadavg").split()  # such as "0.20 0.18 0.12 1/80 11206", where 1 of 80 threads can run
    if len(fields) < 4:
        return False
    return int(fields[3].partition("/")[0]) > 1


def memory_left() -> int | None:
    """Return the bytes that are left under the container's limit, or None if there is no limit."""
    limit = read("sys/fs/cgroup/memory.max")
    usage = read("sys/fs/cgroup/memory.stat").split()  # It starts with "anon" and that number of bytes.
    if not limit.isdigit() or len(usage) < 2:
        return None
    return int(limit) - int(usage[1])


def _field_values(text: str, name: str) -> list[str]:
    """Return the values of all the lines of the form `name: value`."""
    lines = (line.partition(":") for line in text.splitlines())
    return [value.strip() for key, _, value in lines if key.strip() == name]


def cpu_flags() -> list[str]:
    """Return the names of an x86 processor's features, or none where they cannot be read."""
    return next(iter(_field_values(read("proc/cpuinfo"), "flags")), "").split()


def cpu_name() -> str:
    cpuinfo = read("proc/cpuinfo")
    if names := _field_values(cpuinfo, "model name"):
        return names[0]
    architecture = os.uname().machine
    if part_numbers := _field_values(cpuinfo, "CPU part"):  # Arm gives this in place of a name.
        return f"{architecture} {part_numbers[0]}"
    if sys.platform == "darwin":
        import subprocess

        command = ["sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or architecture
    return architecture


def hardware_facts() -> dict[str, Any]:
    """Return the facts about the hardware that the result of tuning depends on."""
    nvidia_info = "\n".join(read_matching("proc/driver/nvidia/gpus/*/information").values())
    nvidia_models = set(_field_values(nvidia_info, "Model"))
    pci_ids = read_matching("sys/class/drm/card?/device/device").values()
    return {
        "cpu": cpu_name(),
        "cores": processor.cores(),
        "gpus": sorted({*nvidia_models, *pci_ids}),
        # Which cards are visible matters only if they differ.
        "visible": os.environ.get("CUDA_VISIBLE_DEVICES") if len(nvidia_models) > 1 else None,
        "driver": read("sys/module/nvidia/version"),
    }
