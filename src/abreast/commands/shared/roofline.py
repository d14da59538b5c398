"""Rates each case that states its flops and bytes against the best time that the machine's peak rates allow."""

import contextlib
import functools
import json
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from abreast.commands.shared.run import Run
from abreast.commands.shared.session import SuiteSession
from abreast.common.digests import digest
from abreast.common.errors import OutOfTime
from abreast.common.files import write_atomically
from abreast.engine import machine
from abreast.engine.comparison import Comparison, Variant
from abreast.engine.pool import WorkerFailed
from abreast.engine.process_pool import ProcessPool
from abreast.results.row import Bound, Row, add_note, new_metric
from abreast.worker import gpu, winners
from abreast.worker.peaks import Peaks

logger = logging.getLogger(__name__)

# The peaks are discarded if other processes took more than this share of the cores' time while they were measured.
_MAX_BUSY_SHARE = 0.05
_METHOD_VERSION = 2  # It is part of the cache key, so that peaks from an older method are measured again.


def add_bounds[R: Run](session: SuiteSession[R], run: Run, comparisons: Sequence[Comparison], pool: ProcessPool) -> R:
    """Add the bound to each row that has one, and return the run after saving it again."""
    peaks_of = functools.cache(functools.partial(_peaks, session, pool))
    variants = [variant for comparison in comparisons for variant in comparison.variants]
    for row, variant in zip(run.rows, variants, strict=True):
        has_counts = variant.counts.get("flops") is not None and variant.counts.get("bytes")
        if not has_counts or "time" not in row["metrics"] or row["outputs"] == "differ":
            continue
        if _is_device_unknown(variant):
            add_note(row, "no-roofline", "There is no roofline, because the work times itself and may run on the GPU.")
        elif peaks := peaks_of(_first_device(variant), variant.dtype):
            _add_bound(row, variant, peaks)
    return session.recorder.save_again(run)


def _add_bound(row: Row, variant: Variant, peaks: Peaks) -> None:
    flops, data_bytes = variant.counts["flops"], variant.counts["bytes"]
    bandwidth = _bandwidth_for(data_bytes, peaks)
    compute_seconds = flops / peaks["flops"]
    memory_seconds = data_bytes / bandwidth
    percent = 100 * max(compute_seconds, memory_seconds) / row["metrics"]["time"]["mean"]
    row["metrics"]["share_of_bound"] = new_metric("share_of_bound", value=percent)
    _, main_memory_bandwidth = peaks["bandwidths"][-1]
    row["bound"] = Bound(
        limit="compute" if compute_seconds > memory_seconds else "memory",
        dtype=variant.dtype,
        flops_per_byte=flops / data_bytes,
        flop_per_s=peaks["flops"],
        bytes_per_s=bandwidth,
        main_bytes_per_s=main_memory_bandwidth,
    )


def _bandwidth_for(data_bytes: float, peaks: Peaks) -> float:
    """Return the bandwidth at the largest measured size that the data reaches, or else at the smallest size."""
    _, bandwidth = peaks["bandwidths"][0]
    for size, bandwidth_at_size in peaks["bandwidths"]:
        if size <= data_bytes:
            bandwidth = bandwidth_at_size
    return bandwidth


def _is_device_unknown(variant: Variant) -> bool:
    """Return whether the work times itself, on no device that abreast can see, while the machine has a GPU."""
    if not variant.runtime.get("self_timed") or "device" in variant.runtime:
        return False
    return sys.platform == "darwin" or any(map(os.path.exists, gpu.DEVICE_FILES))


def _first_device(variant: Variant) -> str:
    return str(variant.runtime.get("device", "cpu")).partition(",")[0]


def _peaks(session: SuiteSession, pool: ProcessPool, device: str, dtype: str) -> Peaks | None:
    """Return the device's peaks from the cache, or else measure them. Return None if they cannot be measured."""
    settings = session.settings
    variables = {name: text for name, text in os.environ.items() if name.endswith(("_NUM_THREADS", "VISIBLE_DEVICES"))}
    key = digest([_METHOD_VERSION, winners.device(), variables, [settings.cpus, settings.threads], device, dtype])
    file = Path(settings.cache_dir, "peaks", f"{key}.json")
    with contextlib.suppress(OSError, ValueError):
        cached_peaks = cast(Peaks, json.loads(file.read_bytes()))
        logger.info("Took the peaks for %s on %s from %s.", dtype, device, file)
        return cached_peaks
    logger.info("Measuring the peaks for %s on %s, because none are cached for these cores and threads.", dtype, device)
    peaks = _measure_peaks(session, pool, device, dtype)
    if peaks:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, json.dumps(peaks).encode())
    return peaks


def _measure_peaks(session: SuiteSession, pool: ProcessPool, device: str, dtype: str) -> Peaks | None:
    session.recorder.announce(f"Measuring this machine's peaks for {dtype}")
    run = session.recorder.run
    try:
        pool.stop()
        began = pool.now()
        busy_before = machine.busy_seconds()
        peaks: Peaks = pool.call("abreast.worker.peaks:measure", (device, dtype))
        pool.stop()
    except WorkerFailed as error:
        run.add_note("no-roofline", f"There is no roofline for {dtype} on {device}: {error.failure.reason}")
        return None
    except OutOfTime:
        return None
    other_processes_seconds = machine.busy_seconds() - busy_before - peaks["cpu_seconds"]
    core_seconds = run.machine["cores"] * (pool.now() - began)
    if other_processes_seconds > _MAX_BUSY_SHARE * core_seconds:
        logger.info(
            "Discarding the peaks: other processes took %.1f of %.1f core seconds.",
            other_processes_seconds,
            core_seconds,
        )
        run.add_note(
            "too-busy-for-roofline",
            "There is no roofline yet, since the machine was too busy for its peaks to be measured.",
        )
        return None
    return peaks
