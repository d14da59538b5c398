"""Holds a run's workers to some cores and a number of threads."""

import os
from collections.abc import Sequence

from abreast.common.errors import UsageError
from abreast.worker.system import kernel, processor

_THREAD_COUNT_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


def facts(cpus: Sequence[int], threads: int | None) -> dict[str, int | str]:
    """Return the machine facts that pinning changes. The thread count is left out where it equals the cores."""
    pinned: dict[str, int | str] = {}
    if cpus:
        pinned["cores"] = len(cpus)
        pinned["cpus"] = ",".join(map(str, cpus))
    elif not threads and (inherited := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        threads = int(inherited)
    if threads and threads != (len(cpus) or processor.cores()):
        pinned["threads"] = threads
    return pinned


def variables(cpus: Sequence[int], threads: int | None) -> dict[str, str | None]:
    """Return the workers' environment variables, where None removes one. A worker pins itself by ABREAST_CPUS."""
    environment: dict[str, str | None] = {}
    if thread_count := threads or len(cpus):
        environment |= dict.fromkeys(_THREAD_COUNT_VARIABLES, str(thread_count))
    if cpus:
        _check_available(cpus)
        environment |= {
            "OMP_PLACES": _openmp_places(cpus),
            "OMP_PROC_BIND": "close",
            "GOMP_CPU_AFFINITY": None,
            "KMP_AFFINITY": None,
            "ABREAST_CPUS": ",".join(map(str, cpus)),
        }
    return environment


def _check_available(cpus: Sequence[int]) -> None:
    available = processor.pinnable_cores(cpus)
    if available is None:
        raise UsageError("--cpus needs Linux. --threads works everywhere.")
    if missing := sorted(set(cpus) - available):
        raise UsageError(f"--cpus names core {missing[0]}, which is offline or outside this container.")


def _openmp_places(cpus: Sequence[int]) -> str:
    """Return one place for all the cores, such as `{2,3}`, or for isolated cores one place each, such as `{2},{3}`.

    With a place for each core, OpenMP binds the main thread to one core, and other libraries' threads inherit that.
    Isolated cores need it all the same, because the kernel does not spread threads over them.
    """
    if set(cpus) & set(kernel.isolated_cores()):
        return ",".join(f"{{{cpu}}}" for cpu in cpus)
    return "{" + ",".join(map(str, cpus)) + "}"
