"""How close `abreast load` comes to the known steady state of queueing servers, and how often it misjudges two.

    python benchmarks/load_steady_state.py [--only throughput,capacity,tails,equal] [--jobs 4] [--comparisons 50]

The servers are those of queueing_server.py. They mostly sleep, so several runs can share a core.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from common import timed

TOKENS = 4  # in a reply, so there are three gaps


class Scenario(NamedTuple):
    server: str
    options: str
    truth: float


THROUGHPUTS = {  # The truth is in requests a second.
    "No queue, 32 users": Scenario("--ttft 160 --itl 80", "--concurrency 32", 32 / 0.4),
    "One slow TTFT in 32, 32 users": Scenario(
        "--ttft 140 --itl 80 --tail-every 32 --tail-ttft 800", "--concurrency 32", 32 / (0.38 + 0.66 / 32)
    ),
    "4 slots, 10 users": Scenario("--slots 4 --ttft 50 --itl 50", "--concurrency 10", 4 / 0.2),
    "8 slots, times ±20%, 24 users": Scenario("--slots 8 --ttft 100 --itl 100 --jitter 0.2", "--concurrency 24", 20),
    "Serial prefill, 16 users": Scenario("--prefill 20 --itl 200", "--concurrency 16", 16 / 0.62),
    "Serial prefill, saturated by 48 users": Scenario("--prefill 20 --itl 200", "--concurrency 48", 1 / 0.02),
    "Slower with each request, 16 users": Scenario(
        "--ttft 100 --itl 50 --itl-per-request 10", "--concurrency 16", 16 / (0.1 + 3 * (0.05 + 16 * 0.01))
    ),
    "4 slots, 16 requests/s": Scenario("--slots 4 --ttft 50 --itl 50", "--rate 16", 16),
    "4 slots, overloaded by 30 requests/s": Scenario("--slots 4 --ttft 50 --itl 50", "--rate 30", 20),
    "No queue, 3 s replies, 10 requests/s": Scenario("--ttft 300 --itl 900", "--rate 10", 10),
}
CAPACITIES = {  # The truth is a number of users, or a rate.
    # Past 0.62 / 0.02 users, each one adds a prefill to the wait.
    "Serial prefill": Scenario("--prefill 20 --itl 200", "--slo ttft.p99<210ms --concurrency 8", 40),
    # A request waits for one more reply with every 8 users.
    "8 slots, users": Scenario("--slots 8 --ttft 50 --itl 50", "--slo ttft.p99<550ms --concurrency 8", 24),
    "Slower with each request": Scenario(
        "--ttft 100 --itl 50 --itl-per-request 5", "--slo tpot.p99<172ms --concurrency 8", 24
    ),
    "4 slots, a rate": Scenario("--slots 4 --ttft 50 --itl 50", "--slo ttft.p99<20s --rate 7", 20),
    "16 slots, times ±50%, a rate": Scenario(
        "--slots 16 --ttft 250 --itl 250 --jitter 0.5", "--slo ttft.p99<20s --rate 7", 16
    ),
    "Serial prefill, a rate": Scenario("--prefill 80 --itl 200", "--slo ttft.p99<20s --rate 7", 12.5),
}
TAILS = {  # Each pair has the same means.
    "One slow TTFT in 32": ("--ttft 160 --itl 80", "--ttft 139.35 --itl 80 --tail-every 32 --tail-ttft 800"),
    "One long gap in each reply": ("--ttft 160 --itl 80", "--ttft 160 --itl 40 --hiccup 120"),
}
EQUAL = [
    Scenario("--ttft 40 --itl 20 --jitter 0.05", "--concurrency 8", 1),
    Scenario("--slots 4 --ttft 20 --itl 10 --jitter 0.2", "--concurrency 8", 1),
    Scenario("--prefill 10 --itl 20", "--concurrency 8", 1),
    Scenario("--ttft 30 --itl 20 --tail-every 32 --tail-ttft 200", "--concurrency 8", 1),
    Scenario("--slots 4 --ttft 20 --itl 10 --jitter 0.2", "--rate 50 --requests 25", 1),
]


def load(servers, options, seed=0):
    """Start the servers, each with its own random numbers, and return the saved run."""
    program = [sys.executable, Path(__file__).with_name("queueing_server.py")]
    with contextlib.ExitStack() as cleanup:
        urls = []
        for index, flags in enumerate(servers):
            command = [*program, *flags.split(), f"--seed={2 * seed + index}"]
            server = cleanup.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
            cleanup.callback(server.kill)
            urls.append(server.stdout.readline().strip())
        arguments = f"--input-len 16 --output-len {TOKENS} --seed {seed} --format json {options}".split()
        folder = cleanup.enter_context(tempfile.TemporaryDirectory())
        _, done = timed([sys.executable, "-m", "abreast", "load", *urls, *arguments], folder)
    if done.returncode > 1:
        sys.exit(done.stderr + done.stdout[:2000])
    return json.loads(done.stdout)


def print_errors(heading, scenarios, figures):
    print(f"| Server and load | True {heading} | Measured | Error |")
    for (name, scenario), figure in zip(scenarios.items(), figures, strict=True):
        print(f"| {name} | {scenario.truth:.3g} | {figure:.3g} | {figure / scenario.truth - 1:+.1%} |", flush=True)


def throughput(pool, _):
    def measure(scenario):
        [row] = load([scenario.server], scenario.options)["rows"]
        return row["metrics"]["output_throughput"]["value"] / TOKENS

    print_errors("requests/s", THROUGHPUTS, pool.map(measure, THROUGHPUTS.values()))


def capacity(pool, _):
    def measure(scenario):
        [found] = load([scenario.server], f"--find-capacity {scenario.options}")["capacities"]
        return found["rate"] or found["concurrency"] or 0

    print_errors("capacity", CAPACITIES, pool.map(measure, CAPACITIES.values()))


def tails(pool, _):
    for name, run in zip(TAILS, pool.map(lambda pair: load(pair, "--concurrency 32"), TAILS.values()), strict=True):
        metrics = run["rows"][1]["metrics"].items()
        judged = [f"{key} {each['ratio']:.3f} {each['verdict']}" for key, each in metrics if each["verdict"]]
        print(f"{name}: {', '.join(judged)}", flush=True)


def equal(pool, comparisons):
    def verdicts(seed):
        scenario = EQUAL[seed % len(EQUAL)]
        return load(2 * [scenario.server], scenario.options, seed)["rows"][1]["verdict"]

    print(f"Verdicts on equal servers: {dict(Counter(pool.map(verdicts, range(comparisons))))}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="throughput,capacity,tails,equal")
    parser.add_argument("--jobs", type=int, default=4)
    parser.add_argument("--comparisons", type=int, default=50)
    given = parser.parse_args()
    parts = {"throughput": throughput, "capacity": capacity, "tails": tails, "equal": equal}
    with ThreadPoolExecutor(given.jobs) as pool:
        for part in given.only.split(","):
            parts[part](pool, given.comparisons)


if __name__ == "__main__":
    main()
