"""Loops that do nothing but arithmetic or memory traffic, compiled for this processor. No real kernel beats them."""

import ctypes
import os
import platform
import shlex
import subprocess
import tempfile
from typing import Any

from abreast.worker.system import shared_libraries

_SOURCE = """
#include <stddef.h>
#if defined(__AVX512F__)
#define BYTES 64
#elif defined(__AVX__)
#define BYTES 32
#else
#define BYTES 16
#endif
/* Independent chains hide each instruction's latency. They must all fit in registers. */
#if defined(__AVX512F__) || defined(__aarch64__)
#define CHAINS 24
#else
#define CHAINS 12
#endif
#define EACH(i, count) _Pragma("GCC unroll 24") for (int i = 0; i < count; i++)
typedef float floats __attribute__((vector_size(BYTES)));
typedef unsigned words __attribute__((vector_size(BYTES), aligned(4)));
volatile float sink;

double multiply_and_add(size_t steps) {
    floats chains[CHAINS], factor = (floats){0} + 0.5f + sink * 0, sum = {0};
    EACH(i, CHAINS) chains[i] = factor + (float)i;
    for (size_t step = 0; step < steps; step++) EACH(i, CHAINS) chains[i] = chains[i] * factor + factor;
    EACH(i, CHAINS) sum += chains[i];
    EACH(i, BYTES / 4) sink += sum[i] * 0;
    return 2.0 * steps * CHAINS * (BYTES / 4);
}

double read_all(words *data, size_t bytes, size_t passes) {
    words sums[8] = {0};
    size_t count = bytes / BYTES / 8 * 8;
    for (size_t pass = 0; pass < passes; pass++) {
        for (size_t at = 0; at < count; at += 8) EACH(i, 8) sums[i] += data[at + i];
        __asm__ volatile("" ::: "memory");
    }
    EACH(i, 8) data[0] += sums[i];
    return (double)count * BYTES * passes;
}

/* It reads and writes half of the data, which moves as many bytes as reading all of it. */
double update_half(words *data, size_t bytes, size_t passes) {
    size_t count = bytes / 2 / BYTES / 8 * 8;
    for (size_t pass = 0; pass < passes; pass++) {
        for (size_t at = 0; at < count; at += 8) EACH(i, 8) data[at + i] += 1;
        __asm__ volatile("" ::: "memory");
    }
    return 2.0 * count * BYTES * passes;
}
"""
ALIGNMENT = 64  # A vector that straddles two cache lines is read at half the speed.


def compile_loops() -> Any:
    """Return the loops as a library, or None without a C compiler. Each returns its float32 FLOP or its bytes."""
    target = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    flags = ["-O2", target, "-ffp-contract=fast", "-shared", "-fPIC", "-x", "c", "-"]
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "loops.so")
        command = [*shlex.split(os.environ.get("CC") or "cc"), *flags, "-o", path]
        try:
            subprocess.run(command, input=_SOURCE, text=True, capture_output=True, check=True)
            library = shared_libraries.load(path)
        except (OSError, subprocess.CalledProcessError):
            return None
    library.multiply_and_add.argtypes = [ctypes.c_size_t]
    library.read_all.argtypes = library.update_half.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t]
    for function in (library.multiply_and_add, library.read_all, library.update_half):
        function.restype = ctypes.c_double
    return library
