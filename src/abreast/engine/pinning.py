"""Holds a run's workers to some cores and a number of threads."""

import os
from collections.abc import Sequence
from typing import Any

from abreast.common.errors import UsageError
from abreast.worker.system import kernel, processor

_POOLS = ("OMP", "MKL", "OPENBLAS", "BLIS", "NUMEXPR", "NUMBA", "RAYON")


def facts(cpus: Sequence[int], threads: int | None) -> dict[str, Any]:
    found: dict[str, Any] = {"cores": len(cpus), "cpus": ",".join(map(str, cpus))} if cpus else {}
    asked = "" if cpus else os.environ.get("OMP_NUM_THREADS", "")
    threads = threads or (int(asked) if asked.isdecimal() else None)
    return found | ({"threads": threads} if threads and threads != (len(cpus) or processor.cores()) else {})


def variables(cpus: Sequence[int], threads: int | None) -> dict[str, str | None]:
    """For the workers, which pin themselves by ABREAST_CPUS. None removes a variable."""
    found: dict[str, str | None] = {}
    if count := threads or len(cpus):
        found |= dict.fromkeys([*(f"{pool}_NUM_THREADS" for pool in _POOLS), "VECLIB_MAXIMUM_THREADS"], str(count))
    if cpus:
        if (granted := processor.grantable(cpus)) is None:
            raise UsageError("--cpus needs Linux. --threads works everywhere.")
        if missing := sorted(set(cpus) - granted):
            raise UsageError(f"--cpus names core {missing[0]}, which is offline or outside this container.")
        # With a place for each core, OpenMP binds the main thread to one, and other libraries' threads inherit
        # that. So it gets one place for all, unless the cores are isolated and the kernel would not spread them.
        listed = ("},{" if set(cpus) & set(kernel.isolated()) else ",").join(map(str, cpus))
        found |= {
            "OMP_PLACES": f"{{{listed}}}",
            "OMP_PROC_BIND": "close",
            "GOMP_CPU_AFFINITY": None,
            "KMP_AFFINITY": None,
        }
        found["ABREAST_CPUS"] = ",".join(map(str, cpus))
    return found
