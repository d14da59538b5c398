"""abreast's device timers beside Triton's, and on kernels of known duration. It needs an NVIDIA GPU and Triton."""

import tempfile
from pathlib import Path

import torch
import triton.testing

import abreast

SUITE = """
import abreast, torch

@abreast.benchmark(params={"size": [256, 1024, 4096]})
def matmul(size):
    x = torch.randn(size, size, device="cuda", dtype=torch.half)
    return lambda: x @ x

@abreast.benchmark(params={"cycles": [200_000, 2_000_000]})
def spin(cycles):
    torch.ones(1, device="cuda")
    return lambda: torch.cuda._sleep(cycles)
"""
PEERS = {("events", "cold"): triton.testing.do_bench, ("graph", "warm"): triton.testing.do_bench_cudagraph}

with tempfile.TemporaryDirectory() as folder:
    (file := Path(folder, "bench_kernels.py")).write_text(SUITE)
    exec(SUITE, benchmarks := {})
    print("| Case | Timer, L2 | abreast, µs | Over Triton's | Over cycles ÷ clock |")
    for (timer, l2), peer in PEERS.items():
        for row in abreast.run(file, timer=timer, l2=l2).rows:
            ours, cycles = row["metrics"]["time"]["mean"], row["params"].get("cycles")
            with torch.cuda.stream(torch.cuda.Stream()):
                theirs = peer(benchmarks[row["case"].partition("[")[0]](**row["params"])) / 1e3
            known = f"{ours * row['runtime']['sm_clock_mhz'][1] * 1e6 / cycles:.3f}" if cycles else ""
            print(f"| {row['case']} | {timer}, {l2} | {ours * 1e6:.1f} | {ours / theirs:.3f} | {known} |")
