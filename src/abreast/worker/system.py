"""What Linux tells a process about itself, and lets it do. Elsewhere these readings are absent."""

import contextlib
import ctypes
import gc
import os
import resource
import sys
import threading
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from abreast.worker import gpu, layout

LINUX = sys.platform == "linux"
_libc = ctypes.CDLL(None)
_LEFTOVER = 1 << 20


def _read(path: str) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 8192)
    finally:
        os.close(descriptor)


def yield_to_out_of_memory_killer() -> None:
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")  # when memory runs out, lose a worker and not the run


def cores() -> int:
    """That this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _texts(folder: str, pattern: str) -> str:
    from pathlib import Path

    with contextlib.suppress(OSError):
        return "".join(file.read_text() for file in sorted(Path(folder).glob(pattern)))
    return ""


def _fields(text: str, name: str) -> list[str]:
    return [line.partition(":")[2].strip() for line in text.splitlines() if line.partition(":")[0].strip() == name]


def cpu_name() -> str:
    """Arm gives a part's number in place of a name."""
    text, machine = _texts("/proc", "cpuinfo"), os.uname().machine
    return [*_fields(text, "model name"), *(f"{machine} {part}" for part in _fields(text, "CPU part")), machine][0]


def device() -> dict[str, Any]:
    """What a tuned kernel depends on."""
    gpus = _fields(_texts("/proc/driver/nvidia", "gpus/*/information"), "Model")
    return {
        "cpu": cpu_name(),
        "cores": cores(),
        "gpus": sorted({*gpus, *_texts("/sys/class/drm", "card?/device/device").split()}),
        "visible": os.environ.get("CUDA_VISIBLE_DEVICES") if len(set(gpus)) > 1 else None,
        "driver": _texts("/sys/module/nvidia", "version").strip(),
    }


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
    return [_read(f"/proc/self/task/{thread}/comm").decode() for thread in _threads()] if LINUX else []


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
            waiting += int(_read(f"/proc/self/task/{thread}/schedstat").split()[1]) / 1e9
    sleeps = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    children = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    return Activity(time.perf_counter(), time.thread_time(), others, waiting, sleeps, children)


class Memory(NamedTuple):
    resident: int
    files: int
    peak: int

    @property
    def data(self) -> int:
        return self.resident - self.files


def _memory() -> Memory:
    status = _read("/proc/self/status")
    fields = (b"VmRSS:", b"RssFile:", b"VmHWM:")
    return Memory._make(int(status.partition(field)[2].split(None, 1)[0]) << 10 for field in fields)


def peak_memory() -> int | None:
    """Of the whole process."""
    return _memory().peak if LINUX else None


class Scale:
    """Weighs what a case's set-up keeps plus the most that its first call adds. Library code does not count."""

    _level = 0  # what the process held before the last case

    def __init__(self) -> None:
        self._start = self._held_after(Scale._level)
        Scale._level = self._start.data
        self._kept = 0
        self.device = gpu.Scale()

    @classmethod
    def if_possible(cls) -> "Scale | None":
        return cls() if os.access("/proc/self/clear_refs", os.W_OK) else None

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
