"""Measures this process's memory, as the kernel counts it."""

import contextlib
import gc
import os
from typing import NamedTuple

from abreast.worker import gpu
from abreast.worker.system import LINUX, layout
from abreast.worker.system.processor import read_proc_file

MAXRSS_UNIT_BYTES = 1024 if LINUX else 1
"""The unit of `ru_maxrss`."""

_NEGLIGIBLE_GROWTH_BYTES = 1 << 20  # Less garbage than this is not worth a collection.
_CLEAR_REFS = "/proc/self/clear_refs"
_RESET_PEAK = b"5"  # See proc_pid_clear_refs(5).


def yield_to_out_of_memory_killer() -> None:
    """Ask the kernel to kill this process first, so that a lack of memory loses a worker and not the run."""
    if not LINUX:
        return
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")  # the highest score


class _Usage(NamedTuple):
    """Sizes in bytes."""

    resident: int
    mapped_files: int  # the part of `resident` that is files, such as the code of libraries
    peak: int

    @property
    def data(self) -> int:
        return self.resident - self.mapped_files


def _read_usage() -> _Usage:
    status = read_proc_file("/proc/self/status")

    def size(field: bytes) -> int:
        kibibytes = status.partition(field)[2].split(maxsplit=1)[0]
        return int(kibibytes) * 1024

    return _Usage(size(b"VmRSS:"), size(b"RssFile:"), size(b"VmHWM:"))


def peak_memory() -> int | None:
    """Return the most bytes that the whole process has held, or None where that cannot be read."""
    return _read_usage().peak if LINUX else None


class PeakMemoryMeter:
    """Measures what a case's set-up keeps, plus the most that its first call adds. Library code does not count.

    Create it before the set-up, and then call its three methods in order.
    """

    _bytes_before_last_case = 0

    def __init__(self) -> None:
        self._start_bytes = _bytes_in_use(PeakMemoryMeter._bytes_before_last_case)
        PeakMemoryMeter._bytes_before_last_case = self._start_bytes
        self._setup_bytes = 0
        self.device = gpu.DeviceMemoryMeter()

    @classmethod
    def if_possible(cls) -> "PeakMemoryMeter | None":
        """Return a meter, or None if this system cannot reset a process's peak."""
        return cls() if LINUX and os.access(_CLEAR_REFS, os.W_OK) else None

    def after_setup(self) -> None:
        self.device.after_setup()
        self._setup_bytes = max(0, _bytes_in_use(self._start_bytes) - self._start_bytes)

    def before_call(self, trim: bool) -> None:
        """Reset the peak. With `trim`, first give back free pages, which the call could reuse unnoticed."""
        self.device.before_call()
        if trim:
            layout.trim()
        with open(_CLEAR_REFS, "wb", buffering=0) as file:
            file.write(_RESET_PEAK)
        self._start_bytes = _read_usage().data

    def after_call(self) -> int:
        """Return the case's peak memory in bytes."""
        usage = _read_usage()
        self.device.after_call()
        return self._setup_bytes + max(0, usage.peak - usage.mapped_files - self._start_bytes)


def _bytes_in_use(earlier_bytes: int) -> int:
    """Return the bytes of data that the process holds, without garbage. `earlier_bytes` is 0 the first time.

    With torch imported, a full collection takes 0.1 s. So one is made only if memory has grown since `earlier_bytes`.
    """
    layout.trim()
    if earlier_bytes:
        present_bytes = _read_usage().data
        if present_bytes < earlier_bytes + _NEGLIGIBLE_GROWTH_BYTES:
            return present_bytes
    gc.collect(generation=2 if earlier_bytes else 1)
    layout.trim()
    return _read_usage().data
