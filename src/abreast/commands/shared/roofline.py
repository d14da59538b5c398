"""Tells each case that states its flops and bytes as a share of what the machine's peaks allow it."""

import contextlib
import functools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from abreast.commands.shared.run import Run
from abreast.commands.shared.session import SuiteSession
from abreast.common.digests import digest
from abreast.common.errors import OutOfTime
from abreast.common.files import write_atomically
from abreast.engine import machine
from abreast.engine.comparison import Comparison, Variant
from abreast.engine.pool import WorkerFailed
from abreast.engine.process_pool import ProcessPool
from abreast.results.row import Bound, new_metric
from abreast.worker import winners

_QUIET = 0.05  # the most of the cores' time that other processes may take while the peaks are measured


def add[R: Run](session: SuiteSession[R], run: Run, comparisons: Sequence[Comparison], pool: ProcessPool) -> R:
    """The run, saved once more."""
    peaks = functools.cache(functools.partial(_peaks, session, pool))
    for row, variant in zip(
        run.rows, (variant for comparison in comparisons for variant in comparison.variants), strict=True
    ):
        flops, size, time = variant.counts.get("flops"), variant.counts.get("bytes"), row["metrics"].get("time")
        if flops is None or not size or not time or row["outputs"] == "differ":
            continue
        if found := peaks(_device(variant), variant.dtype):
            rates = [rate for least, rate in found["bandwidths"] if least <= size] or [found["bandwidths"][0][1]]
            computing, moving = flops / found["flops"], size / rates[-1]
            row["metrics"]["share_of_bound"] = new_metric(
                "share_of_bound", value=100 * max(computing, moving) / time["mean"]
            )
            row["bound"] = Bound(
                limit="compute" if computing > moving else "memory",
                dtype=variant.dtype,
                flops_per_byte=flops / size,
                flop_per_s=found["flops"],
                bytes_per_s=rates[-1],
                main_bytes_per_s=found["bandwidths"][-1][1],
            )
    return session.recorder.save_again(run)


def _device(variant: Variant) -> str:
    return str(variant.runtime.get("device", "cpu")).partition(",")[0]


def _peaks(session: SuiteSession, pool: ProcessPool, device: str, dtype: str) -> Any:
    threads = {name: value for name, value in os.environ.items() if name.endswith(("_NUM_THREADS", "VISIBLE_DEVICES"))}
    pinned = [session.settings.cpus, session.settings.threads]
    file = Path(
        session.settings.cache_dir, "peaks", f"{digest([winners.device(), threads, pinned, device, dtype])}.json"
    )
    with contextlib.suppress(OSError, ValueError):
        return json.loads(file.read_bytes())
    session.recorder.announce(f"Measuring this machine's peaks for {dtype}")
    notes = session.recorder.run.notes
    try:
        pool.stop()
        began, busy = pool.now(), machine.busy_seconds()
        found = pool.call("abreast.worker.peaks:measure", (device, dtype))
        pool.stop()
    except WorkerFailed as failed:
        notes.append(f"There is no roofline for {dtype} on {device}: {failed.failure.reason}")
        return None
    except OutOfTime:
        return None
    others = machine.busy_seconds() - busy - found["cpu_seconds"]
    if others > _QUIET * session.recorder.run.machine["cores"] * (pool.now() - began):
        notes.append("There is no roofline yet, since the machine was too busy for its peaks to be measured.")
        return None
    file.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(file, json.dumps(found).encode())
    return found
