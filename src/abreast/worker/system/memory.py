"""This process's memory, by the kernel's account."""

import contextlib
import gc
import os
from typing import NamedTuple

from abreast.worker import gpu
from abreast.worker.system import LINUX, layout
from abreast.worker.system.processor import read

USAGE_UNIT = 1024 if LINUX else 1
"""Bytes, in `ru_maxrss`."""

_LEFTOVER = 1 << 20


def yield_to_out_of_memory_killer() -> None:
    if not LINUX:
        return
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")  # when memory runs out, lose a worker and not the run


class Memory(NamedTuple):
    resident: int
    files: int
    peak: int

    @property
    def data(self) -> int:
        return self.resident - self.files


def _memory() -> Memory:
    status = read("/proc/self/status")
    fields = (b"VmRSS:", b"RssFile:", b"VmHWM:")
    return Memory._make(int(status.partition(field)[2].split(None, 1)[0]) << 10 for field in fields)


def peak_memory() -> int | None:
    """Of the whole process."""
    return _memory().peak if LINUX else None


class PeakMemoryMeter:
    """Weighs what a case's set-up keeps plus the most that its first call adds. Library code does not count."""

    _level = 0  # what the process held before the last case

    def __init__(self) -> None:
        self._start = self._held_after(PeakMemoryMeter._level)
        PeakMemoryMeter._level = self._start.data
        self._kept = 0
        self.device = gpu.DeviceMemoryMeter()

    @classmethod
    def if_possible(cls) -> "PeakMemoryMeter | None":
        return cls() if LINUX and os.access("/proc/self/clear_refs", os.W_OK) else None

    def set_up(self) -> None:
        self.device.set_up()
        self._kept = max(0, self._held_after(self._start.data).data - self._start.data)

    def before_call(self, copied: bool) -> None:
        self.device.before_call()
        if copied:
            layout.trim()
        with open("/proc/self/clear_refs", "wb", buffering=0) as control:
            control.write(b"5")  # resets the peak
        self._start = _memory()

    def after_call(self) -> int:
        end = _memory()
        self.device.after_call()
        return self._kept + max(0, end.peak - end.files - self._start.data)

    def _held_after(self, level: int) -> Memory:
        # A full collection takes 0.1 s beside torch, so it waits until there is something to gain.
        layout.trim()
        if level and (held := _memory()).data < level + _LEFTOVER:
            return held
        gc.collect(2 if level else 1)
        layout.trim()
        return _memory()
