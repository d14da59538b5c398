"""This process's cores and threads, and the scheduler's account of them."""

import contextlib
import ctypes
import os
import resource
import threading
import time
from collections.abc import Iterable
from typing import NamedTuple

from abreast.worker.system import LINUX

_libc = ctypes.CDLL(None)


def read(path: str) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 8192)
    finally:
        os.close(descriptor)


def cores() -> int:
    """That this process may use."""
    return len(os.sched_getaffinity(0)) if LINUX else os.cpu_count() or 1


def pin(cpus: Iterable[int]) -> None:
    """This thread, and those that it starts."""
    os.sched_setaffinity(0, cpus)


def grantable(cpus: Iterable[int]) -> set[int] | None:
    """Those that a process could be pinned to. Isolated cores are among them, though it does not start on those."""
    if not LINUX:
        return None
    before = os.sched_getaffinity(0)
    try:
        pin({*cpus, *before})
        return os.sched_getaffinity(0)
    finally:
        pin(before)


def settle_on(cpu: int | None) -> int | None:
    """Start on the core that the other sides used, if any, without narrowing the cores that the work may take.

    Other threads are moved off it: they have all just been woken at once, and two that share a core and spin
    for each other take twenty times as long. Returns the core.
    """
    if not LINUX:
        return None
    here = int(_libc.sched_getcpu())
    allowed = os.sched_getaffinity(0)
    if cpu is not None and cpu != here and cpu in allowed:
        os.sched_setaffinity(0, {cpu})
        os.sched_setaffinity(0, allowed)
        here = cpu
    for thread in _threads() - {threading.get_native_id()}:
        with contextlib.suppress(OSError):  # it has ended
            if here in (theirs := os.sched_getaffinity(thread)) and len(theirs) > 1:
                os.sched_setaffinity(thread, theirs - {here})
                os.sched_setaffinity(thread, theirs)
    return here


def _threads() -> set[int]:
    return set(map(int, os.listdir("/proc/self/task")))


def thread_names() -> list[str]:
    return [read(f"/proc/self/task/{thread}/comm").decode() for thread in _threads()] if LINUX else []


class Activity(NamedTuple):
    """The scheduler's account of this process. The difference of two describes the time between them."""

    wall: float
    own_cpu: float
    other_threads_cpu: float
    waiting: float  # ready to run but without a core, summed over threads
    sleeps: int  # times that this thread gave its core up
    children_cpu: float

    def since(self, start: "Activity") -> "Activity":
        return Activity._make(now - then for now, then in zip(self, start, strict=True))

    @property
    def alone(self) -> bool:
        """One thread computed throughout, so its CPU time is what the wall clock reads on an idle machine."""
        return LINUX and self.sleeps == 0 and self.other_threads_cpu < 0.02 * self.wall

    @property
    def disturbed(self) -> bool:
        """Threads waited while a core was not ours. Waiting for each other, or for children, is the work's own cost."""
        cores = len(os.sched_getaffinity(0)) if LINUX else 1
        lost = min(self.waiting - self.children_cpu, cores * self.wall - self.own_cpu - self.other_threads_cpu)
        return lost > max(2e-4, 0.04 * self.wall)


def activity() -> Activity:
    if not LINUX:
        return Activity(time.perf_counter(), time.thread_time(), 0.0, 0.0, 0, 0.0)
    me, others, waiting = threading.get_native_id(), 0.0, 0.0
    for thread in _threads():
        with contextlib.suppress(OSError):  # the thread has ended, or the kernel keeps no such account
            if thread != me:
                others += time.clock_gettime(~thread << 3 | 6)  # the id of a thread's CPU clock
            waiting += int(read(f"/proc/self/task/{thread}/schedstat").split()[1]) / 1e9
    sleeps = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    children = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    return Activity(time.perf_counter(), time.thread_time(), others, waiting, sleeps, children)
