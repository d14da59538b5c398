"""Controls this process's cores and threads, and reads the scheduler's statistics about them."""

import contextlib
import ctypes
import os
import resource
import threading
import time
from collections.abc import Iterable
from typing import NamedTuple

from abreast.worker.system import LINUX

_PROC_FILE_BYTES = 8192  # The files that are read here are shorter than this.
_IDLE_THREADS_SHARE = 0.02  # Other threads that use less of the wall time than this only did housekeeping.
# Losing less time than either of these is normal even on an idle machine.
_TOLERATED_LOSS_SECONDS = 2e-4
_TOLERATED_LOSS_SHARE = 0.04

_libc = ctypes.CDLL(None)


def read_proc_file(path: str) -> bytes:
    """Read a short file without Python's buffers, since this is done just before and after timed calls."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, _PROC_FILE_BYTES)
    finally:
        os.close(descriptor)


def cores() -> int:
    """Return the number of cores that this process may use."""
    if LINUX:
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def pin(cpus: Iterable[int]) -> None:
    """Restrict this thread, and those that it starts, to these cores."""
    os.sched_setaffinity(0, cpus)


def pinnable_cores(cpus: Iterable[int]) -> set[int] | None:
    """Return this process's cores, and those of `cpus` that it could be pinned to. Return None except on Linux.

    It has to try them, because a process may be pinned to isolated cores although it does not start on them.
    """
    if not LINUX:
        return None
    allowed = os.sched_getaffinity(0)
    try:
        pin({*cpus, *allowed})
        return os.sched_getaffinity(0)
    finally:
        pin(allowed)


def move_to_core(cpu: int | None) -> int | None:
    """Move this thread to the core that the other sides used, if one is given, and return the core that it is on.

    Other threads are moved off that core. They have all just been woken at once, and two that share a core and spin
    for each other take twenty times as long. No thread stays pinned, so the work may still use all its cores.
    """
    if not LINUX:
        return None
    current = int(_libc.sched_getcpu())
    allowed = os.sched_getaffinity(0)
    if cpu is not None and cpu != current and cpu in allowed:
        os.sched_setaffinity(0, {cpu})
        os.sched_setaffinity(0, allowed)
        current = cpu
    for thread in _thread_ids() - {threading.get_native_id()}:
        with contextlib.suppress(OSError):  # The thread has ended.
            affinity = os.sched_getaffinity(thread)
            if current in affinity and len(affinity) > 1:
                os.sched_setaffinity(thread, affinity - {current})
                os.sched_setaffinity(thread, affinity)
    return current


def _thread_ids() -> set[int]:
    return set(map(int, os.listdir("/proc/self/task")))


def thread_names() -> list[str]:
    if not LINUX:
        return []
    return [read_proc_file(f"/proc/self/task/{thread}/comm").decode() for thread in _thread_ids()]


class Activity(NamedTuple):
    """The scheduler's totals for this process, in seconds. The difference of two describes the time between them."""

    wall: float
    thread_cpu: float  # of the calling thread
    other_threads_cpu: float
    waiting: float  # ready to run but without a core, summed over all threads
    sleeps: int  # the number of times that the calling thread gave up its core
    children_cpu: float

    def since(self, start: "Activity") -> "Activity":
        return Activity._make(now - then for now, then in zip(self, start, strict=True))

    @property
    def is_one_busy_thread(self) -> bool:
        """Whether one thread computed throughout, so that its CPU time is the wall time on an idle machine."""
        return LINUX and self.sleeps == 0 and self.other_threads_cpu < _IDLE_THREADS_SHARE * self.wall

    @property
    def is_disturbed(self) -> bool:
        """Whether threads waited while another program had a core.

        Waiting for each other, or for child processes, is the work's own cost and does not count.
        """
        core_count = cores() if LINUX else 1
        unused_core_seconds = core_count * self.wall - self.thread_cpu - self.other_threads_cpu
        lost_seconds = min(self.waiting - self.children_cpu, unused_core_seconds)
        return lost_seconds > max(_TOLERATED_LOSS_SECONDS, _TOLERATED_LOSS_SHARE * self.wall)


def activity() -> Activity:
    if not LINUX:
        return Activity(time.perf_counter(), time.thread_time(), 0.0, 0.0, 0, 0.0)
    this_thread = threading.get_native_id()
    other_threads_cpu = 0.0
    waiting = 0.0
    for thread in _thread_ids():
        with contextlib.suppress(OSError):  # The thread has ended, or the kernel keeps no such statistics.
            if thread != this_thread:
                other_threads_cpu += time.clock_gettime(_cpu_clock_id(thread))
            waiting_ns = read_proc_file(f"/proc/self/task/{thread}/schedstat").split()[1]
            waiting += int(waiting_ns) / 1e9
    sleeps = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    children_cpu = children.ru_utime + children.ru_stime
    return Activity(time.perf_counter(), time.thread_time(), other_threads_cpu, waiting, sleeps, children_cpu)


def _cpu_clock_id(thread: int) -> int:
    """Return the id of a thread's CPU clock, as the kernel's `MAKE_THREAD_CPUCLOCK(thread, CPUCLOCK_SCHED)` does."""
    return ~thread << 3 | 6
