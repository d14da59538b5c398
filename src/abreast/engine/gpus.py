"""What NVML says of this machine's NVIDIA GPUs. Only `lock` changes a setting."""

import contextlib
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import pynvml

# The bits of NVML's reasons for a lowered clock, apart from harmless ones such as idling.
_THROTTLES = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}


class Clock(NamedTuple):
    megahertz: int
    throttles: frozenset[str]


@cache
def _handles() -> list[Any]:
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return list(map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())))
    return []


def facts() -> dict[str, Any]:
    with contextlib.suppress(pynvml.NVMLError):
        if names := list(map(pynvml.nvmlDeviceGetName, _handles())):
            return {
                "gpu": ", ".join(dict.fromkeys(names)),
                "gpus": len(names),
                "driver": pynvml.nvmlSystemGetDriverVersion(),
            }
    return {}


def clock(uuid: str) -> Clock | None:
    """Return a GPU's current clock. GPUs are given by UUID, because CUDA and NVML number them differently."""

    def read(handle: Any) -> Clock:
        reasons = pynvml.nvmlDeviceGetCurrentClocksEventReasons(handle)
        throttles = frozenset(name for bit, name in _THROTTLES.items() if reasons & bit)
        return Clock(pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM), throttles)

    return _query(uuid, read)


def uuids() -> list[str]:
    with contextlib.suppress(pynvml.NVMLError):
        return list(map(pynvml.nvmlDeviceGetUUID, _handles()))
    return []


def _query[T](uuid: str, read: Callable[[Any], T]) -> T | None:
    with contextlib.suppress(pynvml.NVMLError, ValueError):
        return read(_handles()[uuids().index(uuid)])
    return None


def max_megahertz(uuid: str) -> int | None:
    return _query(uuid, lambda handle: pynvml.nvmlDeviceGetMaxClockInfo(handle, pynvml.NVML_CLOCK_SM))


def process_count(uuid: str) -> int:
    """Return the number of processes that compute on the GPU."""
    return len(_query(uuid, pynvml.nvmlDeviceGetComputeRunningProcesses) or ())


def lock_clock(uuid: str, megahertz: int | None) -> None:
    """Lock the GPU's clock at this speed, or unlock it for None."""
    try:
        handle = _handles()[uuids().index(uuid)]
        if megahertz:
            pynvml.nvmlDeviceSetGpuLockedClocks(handle, megahertz, megahertz)
        else:
            pynvml.nvmlDeviceResetGpuLockedClocks(handle)
    except (pynvml.NVMLError, ValueError) as error:
        raise OSError(0, str(error)) from None


def memory_of(pid: int) -> int | None:
    """Return the bytes that a process holds on all GPUs, with its context, or None if a container hides them."""
    return sum(_allocations(pid)) or None


def _allocations(pid: int) -> Iterator[int]:
    for handle in _handles():
        with contextlib.suppress(pynvml.NVMLError):
            processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
            yield from (process.usedGpuMemory or 0 for process in processes if process.pid == pid)
