"""Each backend's latency beside a hand-written loop on its runtime, and what a second run builds.

    python benchmarks/backends.py [--backend LIST] [--processes 8] [--threads 1]

Whenever one of abreast's workers has timed a block of calls, it is paused and a process running hand_loops.py makes
as many. Both are replaced together.
"""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import abreast
from abreast.engine.process_pool import ProcessPool
from abreast.worker.models.spec import NO_TELEMETRY
from abreast.worker.protocol import TimeCalls

LOOPS = Path(__file__).with_name("hand_loops.py")


class Shadow:
    """Keeps the hand-written loop's mean for each of abreast's blocks."""

    def __init__(self, command):
        self.command, self.process, self.beside, self.means = command, None, None, {}

    def follow(self, worker, block):
        worker.pause()
        if worker is not self.beside:
            self.end()
            self.process = subprocess.Popen(self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            self.process.stdout.readline()
            self.beside = worker
        self.process.send_signal(signal.SIGCONT)
        print(calls := len(block.seconds) * block.batch, file=self.process.stdin, flush=True)
        self.means |= dict.fromkeys(block.seconds, float(self.process.stdout.readline()) / calls)
        self.process.send_signal(signal.SIGSTOP)

    def end(self):
        if self.process:
            self.process.kill()
            self.process.wait()


def ratios(shadow, processes, **options):
    """For each process, the mean of the samples that abreast counts over the loop's in the same rounds."""
    ask, found, latencies = ProcessPool.ask, [], []

    def shadowed(pool, slot, request, timeout):
        reply = ask(pool, slot, request, timeout)
        if isinstance(request, TimeCalls):
            shadow.follow(pool._workers[slot], reply)
        return reply

    ProcessPool.ask = shadowed
    try:
        while len(found) < processes:
            run = abreast.model(**options)
            latencies.append(run.rows[0]["metrics"]["time"]["mean"])
            kept, columns = {}, run.samples[0]
            for seconds, process, use in zip(columns["seconds"], columns["process"], columns["use"], strict=True):
                if use == "kept":
                    kept.setdefault(process, []).append(seconds)
            found += [sum(own) / sum(map(shadow.means.get, own)) for own in kept.values()]
    finally:
        ProcessPool.ask = ask
        shadow.end()
    return statistics.mean(latencies), found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="eager,torchscript,compile,aoti,onnxruntime,openvino,iree")
    parser.add_argument("--processes", type=int, default=8)
    parser.add_argument("--threads", type=int, default=1)
    given = parser.parse_args()
    os.environ.update(NO_TELEMETRY)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        options = {"model": f"{LOOPS}:network", "cache_dir": "cache", "threads": given.threads, "device": "cpu"}
        for turn in ("first", "second"):
            began = time.perf_counter()
            rows = abreast.model(**options, backend=given.backend, smoke=True, save_artifacts="out").rows
            built = sum(not row["runtime"]["cached"] and row["metrics"]["build_time"]["value"] > 0 for row in rows)
            print(f"The {turn} --smoke run built {built} rows and took {time.perf_counter() - began:.0f} s.")
        print("| Backend | abreast, ms | Over the loop | Standard error | Processes |")
        for backend in given.backend.split(","):
            artifacts = next(Path("out").glob(f"*/{backend}-*"), "")
            shadow = Shadow([sys.executable, LOOPS, backend, artifacts, str(given.threads)])
            latency, each = ratios(shadow, given.processes, **options, backend=backend)
            middle, error = statistics.geometric_mean(each), statistics.stdev(each) / len(each) ** 0.5
            print(f"| {backend} | {latency * 1e3:.2f} | {middle:.3f} | {error:.3f} | {len(each)} |", flush=True)


if __name__ == "__main__":
    main()
