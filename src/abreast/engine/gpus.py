"""What NVML says of this machine's NVIDIA GPUs. Only `lock` changes a setting."""

import contextlib
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import pynvml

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
    """CUDA and NVML number the cards differently, so they are known by their ids."""

    def read(handle: Any) -> Clock:
        reasons = pynvml.nvmlDeviceGetCurrentClocksEventReasons(handle)
        throttles = frozenset(name for bit, name in _THROTTLES.items() if reasons & bit)
        return Clock(pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM), throttles)

    return _ask(uuid, read)


def uuids() -> list[str]:
    with contextlib.suppress(pynvml.NVMLError):
        return list(map(pynvml.nvmlDeviceGetUUID, _handles()))
    return []


def _ask[T](uuid: str, question: Callable[[Any], T]) -> T | None:
    with contextlib.suppress(pynvml.NVMLError, ValueError):
        return question(_handles()[uuids().index(uuid)])
    return None


def top_megahertz(uuid: str) -> int | None:
    return _ask(uuid, lambda handle: pynvml.nvmlDeviceGetMaxClockInfo(handle, pynvml.NVML_CLOCK_SM))


def users(uuid: str) -> int:
    return len(_ask(uuid, pynvml.nvmlDeviceGetComputeRunningProcesses) or ())


def lock(uuid: str, megahertz: int | None) -> None:
    """None unlocks the clock."""
    try:
        handle = _handles()[uuids().index(uuid)]
        if megahertz:
            pynvml.nvmlDeviceSetGpuLockedClocks(handle, megahertz, megahertz)
        else:
            pynvml.nvmlDeviceResetGpuLockedClocks(handle)
    except (pynvml.NVMLError, ValueError) as error:
        raise OSError(0, str(error)) from None


def memory_of(pid: int) -> int | None:
    """Bytes that one process holds, its context included. A container may hide which process that is."""
    return sum(_holdings(pid)) or None


def _holdings(pid: int) -> Iterator[int]:
    for handle in _handles():
        with contextlib.suppress(pynvml.NVMLError):
            processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
            yield from (process.usedGpuMemory or 0 for process in processes if process.pid == pid)
