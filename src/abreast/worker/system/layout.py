"""Lays memory out alike on every side, and differently in each pair of processes and each set-up.

Where a buffer starts within a cache line can move a kernel's time by 20%. Left alone, that would follow from
things as slight as the length of a side's path, and favour one side in every process. Made random, it would be
fair but noisy. So it is drawn at random, and the sides share the draw.
"""

import contextlib
import ctypes
import mmap
import random
from collections.abc import Iterator

from abreast.worker.system import LINUX

_HOLES = (1 << 20, 1 << 16, 1 << 13, 1 << 11)  # free blocks down to this size are filled
_MAX_PLUGS = 5000
_PAGE, _GRAIN = 4096, 16
_FIXED_ADDRESSES, _QUERY = 0x40000, 0xFFFFFFFF  # for personality(2)
_held: list[object] = []


class _Statistics(ctypes.Structure):
    _fields_ = (("others", ctypes.c_int * 9), ("top_size", ctypes.c_int))


_libc = ctypes.CDLL(None)
_GLIBC = LINUX and hasattr(_libc, "gnu_get_libc_version")
if _GLIBC:
    _libc.mallinfo.restype = _Statistics
    _libc.malloc.restype = _libc.sbrk.restype = ctypes.c_size_t
    _libc.malloc.argtypes = _libc.free.argtypes = _libc.sbrk.argtypes = [ctypes.c_size_t]


@contextlib.contextmanager
def fixed_addresses() -> Iterator[None]:
    """Processes that this thread starts get no random addresses from the kernel, where it allows that."""
    before = _libc.personality(_QUERY) if _GLIBC else -1
    if before >= 0:
        _libc.personality(before | _FIXED_ADDRESSES)
    try:
        yield
    finally:
        if before >= 0:
            _libc.personality(before)


def stack_padding(seed: int, variables: dict[str, str]) -> str:
    """The value of one more variable, which starts the stack at a drawn place whatever the others' length."""
    used = sum(len(name) + len(value) + 10 for name, value in variables.items())
    return "." * ((random.Random(seed).randrange(_PAGE) - used) % _PAGE)


def begin(seed: int) -> None:
    """In a new worker: shift its libraries and heap by drawn amounts, as the kernel would have by its own."""
    draw = random.Random(seed)
    _held.append(mmap.mmap(-1, draw.randrange(1, 1 << 14) * _PAGE, mmap.MAP_PRIVATE, prot=0))
    if _GLIBC:
        _libc.personality(_libc.personality(_QUERY) & ~_FIXED_ADDRESSES)  # the work's own children are not shifted
        # glibc stops giving large blocks back to the kernel once it has freed one. A case that frees such a
        # block would speed up every case after it, so start as any long program ends up.
        _libc.free(_libc.malloc(31 << 20))
        _libc.malloc(draw.randrange(1 << 20, 1 << 24))


def trim() -> None:
    """Give free pages back, so that resident memory is memory in use."""
    if _GLIBC:
        _libc.malloc_trim(0)


class Heap:
    """Padding that is held for the length of one set-up."""

    def __init__(self, seed: int) -> None:
        self._draw = random.Random(seed)
        self._plugs: list[int] = []
        sizes = [size for size in range(8, 480, 16) for _ in range(self._draw.getrandbits(3))]
        self._padding = list(map(bytes, sizes + [int(2 ** self._draw.uniform(9, 14)) for _ in range(8)]))

    def level(self) -> None:
        """Make the next large blocks come from the top of the heap, at a drawn place within a page."""
        offset, pages = self._draw.randrange(0, _PAGE, _GRAIN), self._draw.randrange(1, 16)
        if not _GLIBC:
            return
        top = _libc.sbrk(0) - _libc.mallinfo().top_size
        for size in _HOLES:
            while (block := _libc.malloc(size)) < top and len(self._plugs) < _MAX_PLUGS:
                self._plugs.append(block)
            _libc.free(block)
        self._plugs.append(_libc.malloc(pages * _PAGE + (offset - top) % _PAGE - 8))

    def release(self) -> None:
        while self._plugs:
            _libc.free(self._plugs.pop())
