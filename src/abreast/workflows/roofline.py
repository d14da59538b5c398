"""Tells each case that states its flops and bytes as a share of what the machine's peaks allow it."""

import contextlib
import functools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from abreast.engine import machine
from abreast.engine.contest import Contest, Lane
from abreast.engine.crew import Failed, OutOfTime
from abreast.engine.processes import ProcessCrew
from abreast.results import store
from abreast.results.row import Bound, new_metric
from abreast.results.run import Run
from abreast.worker import winners
from abreast.worker.digests import digest
from abreast.workflows.session import Session

_QUIET = 0.05  # the most of the cores' time that other processes may take while the peaks are measured


def add(session: Session, run: Run, contests: Sequence[Contest], crew: ProcessCrew) -> Run:
    """The run, saved once more."""
    peaks = functools.cache(functools.partial(_peaks, session, crew))
    for row, lane in zip(run.rows, (lane for contest in contests for lane in contest.lanes), strict=True):
        flops, size, time = lane.counts.get("flops"), lane.counts.get("bytes"), row["metrics"].get("time")
        if flops is None or not size or not time or row["outputs"] == "differ":
            continue
        if found := peaks(_device(lane), lane.dtype):
            rates = [rate for least, rate in found["bandwidths"] if least <= size] or [found["bandwidths"][0][1]]
            computing, moving = flops / found["flops"], size / rates[-1]
            row["metrics"]["share_of_bound"] = new_metric(
                "%", "higher", value=100 * max(computing, moving) / time["mean"]
            )
            row["bound"] = Bound(
                limit="compute" if computing > moving else "memory",
                dtype=lane.dtype,
                flops_per_byte=flops / size,
                flop_per_s=found["flops"],
                bytes_per_s=rates[-1],
                main_bytes_per_s=found["bandwidths"][-1][1],
            )
    return session.recorder.amend(run)


def _device(lane: Lane) -> str:
    return str(lane.runtime.get("device", "cpu")).partition(",")[0]


def _peaks(session: Session, crew: ProcessCrew, device: str, dtype: str) -> Any:
    threads = {name: value for name, value in os.environ.items() if name.endswith(("_NUM_THREADS", "VISIBLE_DEVICES"))}
    pinned = [session.settings.cpus, session.settings.threads]
    file = Path(
        session.settings.cache_dir, "peaks", f"{digest([winners.device(), threads, pinned, device, dtype])}.json"
    )
    with contextlib.suppress(OSError, ValueError):
        return json.loads(file.read_bytes())
    session.recorder.announce(f"Measuring this machine's peaks for {dtype}")
    notes = session.recorder.heading.notes
    try:
        crew.stop()
        began, busy = crew.now(), machine.busy_seconds()
        found = crew.call("abreast.worker.peaks:measure", (device, dtype))
        crew.stop()
    except Failed as failed:
        notes.append(f"There is no roofline for {dtype} on {device}: {failed.failure.reason}")
        return None
    except OutOfTime:
        return None
    others = machine.busy_seconds() - busy - found["cpu_seconds"]
    if others > _QUIET * session.recorder.heading.machine["cores"] * (crew.now() - began):
        notes.append("There is no roofline yet, since the machine was too busy for its peaks to be measured.")
        return None
    file.parent.mkdir(parents=True, exist_ok=True)
    store.write_atomically(file, json.dumps(found).encode())
    return found
