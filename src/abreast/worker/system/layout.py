"""Lays memory out alike on every side, and differently in each pair of processes and each set-up.

Where a buffer starts within a cache line can move a kernel's time by 20%. Left alone, that place would depend on
small things such as the length of a side's path, and would favour one side in every process. A different random place
for each side would be fair but noisy. So the place is random, and the sides share the seed.
"""

import contextlib
import ctypes
import mmap
import random
from collections.abc import Iterator

from abreast.worker.system import LINUX

_PAGE_BYTES = 4096
_MALLOC_ALIGNMENT = 16
_MALLOC_HEADER_BYTES = 8
_VARIABLE_OVERHEAD_BYTES = 10  # An environment variable also takes "=", a closing zero and a pointer.

_MAX_LIBRARY_SHIFT_PAGES = 1 << 14
_HEAP_SHIFT_BYTES = (1 << 20, 1 << 24)
_LARGE_BLOCK_BYTES = 31 << 20  # Just under the 32 MiB that glibc's threshold for mmap can grow to.

_SMALL_OBJECT_SIZES = range(8, 480, 16)  # One for each size class of Python's own allocator.
_MEDIUM_OBJECTS = 8
_MEDIUM_SIZE_EXPONENTS = (9, 14)  # From 512 bytes to 16 KiB, which Python takes from malloc.
_HOLE_SIZES = (1 << 20, 1 << 16, 1 << 13, 1 << 11)  # Free blocks of these sizes are filled, the largest first.
_MAX_FILLER_BLOCKS = 5000  # This bounds the time that a fragmented heap takes.
_MAX_PADDING_PAGES = 16

# Arguments of personality(2).
_ADDR_NO_RANDOMIZE = 0x40000
_QUERY_PERSONALITY = 0xFFFFFFFF

_reserved_mappings: list[mmap.mmap] = []


class _MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo`, whose last field is the free space at the top of the heap."""

    _fields_ = (("others", ctypes.c_int * 9), ("top_size", ctypes.c_int))


_libc = ctypes.CDLL(None)
_GLIBC = LINUX and hasattr(_libc, "gnu_get_libc_version")
if _GLIBC:
    _libc.mallinfo.restype = _MallocInfo
    _libc.malloc.restype = _libc.sbrk.restype = ctypes.c_size_t
    _libc.malloc.argtypes = _libc.free.argtypes = _libc.sbrk.argtypes = [ctypes.c_size_t]


@contextlib.contextmanager
def fixed_addresses() -> Iterator[None]:
    """Turn the kernel's random addresses off for the processes that this thread starts, where that is allowed."""
    personality = _libc.personality(_QUERY_PERSONALITY) if _GLIBC else -1
    if personality < 0:
        yield
        return
    _libc.personality(personality | _ADDR_NO_RANDOMIZE)
    try:
        yield
    finally:
        _libc.personality(personality)


def stack_padding(seed: int, variables: dict[str, str]) -> str:
    """Return the value of one more environment variable, so that where the stack starts depends on the seed alone."""
    used_bytes = sum(len(name) + len(value) + _VARIABLE_OVERHEAD_BYTES for name, value in variables.items())
    offset = random.Random(seed).randrange(_PAGE_BYTES)
    return "." * ((offset - used_bytes) % _PAGE_BYTES)


def shift_addresses(seed: int) -> None:
    """Shift a new worker's libraries and heap by seeded amounts, in place of the kernel's random ones."""
    rng = random.Random(seed)
    shift_bytes = rng.randrange(1, _MAX_LIBRARY_SHIFT_PAGES) * _PAGE_BYTES
    _reserved_mappings.append(mmap.mmap(-1, shift_bytes, mmap.MAP_PRIVATE, prot=0))
    if not _GLIBC:
        return
    # We do not shift the processes that the work starts, so they need the kernel's random addresses again.
    _libc.personality(_libc.personality(_QUERY_PERSONALITY) & ~_ADDR_NO_RANDOMIZE)
    # glibc stops giving large blocks back to the kernel once it has freed one. A case that frees such a block would
    # speed up every case after it, so start in the state that any long program reaches.
    _libc.free(_libc.malloc(_LARGE_BLOCK_BYTES))
    _libc.malloc(rng.randrange(*_HEAP_SHIFT_BYTES))


def trim() -> None:
    """Give free pages back to the kernel, so that resident memory is memory in use."""
    if _GLIBC:
        _libc.malloc_trim(0)


class HeapPadding:
    """Blocks of seeded sizes, which are held during one set-up so that its buffers start at seeded places."""

    def __init__(self, seed: int) -> None:
        self._rng = random.Random(seed)
        self._blocks: list[int] = []
        sizes = [size for size in _SMALL_OBJECT_SIZES for _ in range(self._rng.getrandbits(3))]
        sizes += [int(2 ** self._rng.uniform(*_MEDIUM_SIZE_EXPONENTS)) for _ in range(_MEDIUM_OBJECTS)]
        self._objects = list(map(bytes, sizes))

    def realign(self) -> None:
        """Make the next large blocks come from the top of the heap, at a seeded offset within a page."""
        offset = self._rng.randrange(0, _PAGE_BYTES, _MALLOC_ALIGNMENT)
        pages = self._rng.randrange(1, _MAX_PADDING_PAGES)
        if not _GLIBC:
            return
        top = _libc.sbrk(0) - _libc.mallinfo().top_size
        for size in _HOLE_SIZES:
            while (block := _libc.malloc(size)) < top and len(self._blocks) < _MAX_FILLER_BLOCKS:
                self._blocks.append(block)
            _libc.free(block)
        self._blocks.append(_libc.malloc(pages * _PAGE_BYTES + (offset - top) % _PAGE_BYTES - _MALLOC_HEADER_BYTES))

    def release(self) -> None:
        while self._blocks:
            _libc.free(self._blocks.pop())
