"""abreast's client beside vLLM's two, on one core, against refserver.c on another.

    python benchmarks/load_clients.py --tokenizer FOLDER [--vllm-rs PATH] [--vllm PATH] [--earlier SRC]
        [--only cost,accuracy,start,conversation]

vllm-rs is the file vllm/vllm-rs in the vllm wheel. SRC is the src folder of another version of abreast.
The clients take turns.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from common import ENVIRONMENT, build_reference, reference

SERVER_CORE, CLIENT_CORE = sorted(os.sched_getaffinity(0))[:2]
QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}


def server(ttft, itl):
    return reference("./refserver", "--ttft-ms", ttft, "--itl-ms", itl, under=["taskset", "-c", SERVER_CORE])


def run_client(command):
    """Run a client on its core, and return its use of resources."""
    command = ["taskset", "-c", str(CLIENT_CORE), *command]
    child = subprocess.Popen(command, env=ENVIRONMENT | QUIET, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, command
    return usage


def measure(client, tokenizer, streams, requests, itl=10, ttft=50, input_len=128, output_len=128):
    """Every client takes vLLM's flags and writes its result file."""
    flags = f"""--backend openai-chat --endpoint /v1/chat/completions --model ref --dataset-name random --ignore-eos
        --random-input-len {input_len} --random-output-len {output_len} --max-concurrency {streams}
        --num-prompts {requests} --disable-tqdm --save-result --result-filename result.json""".split()
    with server(ttft, itl) as url:
        began = time.monotonic()
        usage = run_client([*client, *flags, "--base-url", url, "--tokenizer", tokenizer])
        with urllib.request.urlopen(f"{url}/truth") as response:
            truth = json.load(response)
    result = json.loads(Path("result.json").read_text())
    assert result["completed"] == requests
    return result | {
        "truth": truth,
        "cpu": usage.ru_utime + usage.ru_stime,
        "megabytes": usage.ru_maxrss / 1e3,
        "first": truth["first_arrival_monotonic_s"] - began,
    }


def cost(clients, tokenizer, turns):
    """A token's cost is the CPU time that a longer run adds, over the tokens that it adds."""
    print("| Client | Burst tokens/s | CPU µs a token | With its start, on 330,000 tokens | MB at 1,024 streams |")
    figures = {name: [] for name in clients}
    for turn in range(turns):
        for name, client in clients.items():
            if turn and name == "vllm bench serve":  # it takes minutes
                continue
            burst = measure(client, tokenizer, 64, 2000 if "bench" in name else 8000, 0, 0, output_len=256)
            short, long = (measure(client, tokenizer, 256, 256 * waves) for waves in (2, 10))
            tokens = [run["truth"]["tokens"] for run in (short, long)]
            each = 1e6 * (long["cpu"] - short["cpu"]) / (tokens[1] - tokens[0])
            memory = measure(client, tokenizer, 1024, 3072)["megabytes"]
            figures[name].append((burst["output_throughput"], each, 1e6 * long["cpu"] / tokens[1], memory))
    for name, rows in figures.items():
        burst, each, whole, memory = map(statistics.median, zip(*rows, strict=True))
        print(f"| {name} | {burst:,.0f} | {each:.1f} | {whole:.1f} | {memory:.0f} |", flush=True)


def accuracy(clients, tokenizer, turns):
    print("| Client | Streams | Mean TTFT, ms off | p99 TTFT, ms off | Mean TPOT | Median ITL | p99 ITL, ms off |")
    for streams, itl, waves, tokens in ((16, 10, 7, 64), (256, 10, 3, 128), (1024, 10, 3, 128), (4096, 50, 2, 64)):
        for name, client in list(clients.items())[:2]:
            run = measure(client, tokenizer, streams, streams * waves, itl, output_len=tokens)

            def both(key, metric, run=run):
                return run[f"{key}_{metric}_ms"], run["truth"][f"{metric}_ms"][key.replace("median", "p50")]

            gaps = [f"{a - b:+.2f}" for a, b in (both("mean", "ttft"), both("p99", "ttft"), both("p99", "itl"))]
            shares = [f"{a / b - 1:+.2%}" for a, b in (both("mean", "tpot"), both("median", "itl"))]
            print(f"| {name} | {streams:,} | {' | '.join([*gaps[:2], *shares, gaps[2]])} |", flush=True)


def start(clients, tokenizer, turns):
    print("| Client | Seconds to the first request |")
    for name, client in clients.items():
        count = 1 if "bench" in name else turns
        runs = [measure(client, tokenizer, 256, 256, 0, 0, input_len=8192, output_len=1) for _ in range(count)]
        print(f"| {name} | {statistics.median(run['first'] for run in runs):.2f} |", flush=True)


def conversation(clients, tokenizer, turns):
    """Each abreast reads a file with one long conversation, and sends its first requests."""
    print("| Client | Turns | MB |")
    for count in (1000, 3000, 10_000):
        messages = [{"from": who, "value": f"Turn {n} of {who}."} for n in range(count) for who in ("human", "gpt")]
        Path("chat.json").write_text(json.dumps([{"conversations": messages}]))
        for name, client in clients.items():
            if "abreast" in name:
                with server(0, 0) as url:
                    usage = run_client([*client, url, "--prompts", "chat.json", "--requests", "10"])
                print(f"| {name} | {count:,} | {usage.ru_maxrss / 1e3:.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", required=True, type=os.path.abspath)
    parser.add_argument("--vllm-rs", type=os.path.abspath)
    parser.add_argument("--vllm", type=os.path.abspath)
    parser.add_argument("--only", default="cost,accuracy,start,conversation")
    parser.add_argument("--earlier", type=os.path.abspath)
    parser.add_argument("--turns", type=int, default=3)
    given = parser.parse_args()
    clients = {"abreast": [sys.executable, "-m", "abreast", "load"]}
    clients |= {
        name: [path, "bench", "serve"]
        for name, path in {"vllm-rs": given.vllm_rs, "vllm bench serve": given.vllm}.items()
        if path
    }
    if given.earlier:
        clients["earlier abreast"] = ["env", f"PYTHONPATH={given.earlier}", *clients["abreast"]]
    parts = {"cost": cost, "accuracy": accuracy, "start": start, "conversation": conversation}
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        build_reference(folder)
        for part in given.only.split(","):
            parts[part](clients, given.tokenizer, given.turns)


if __name__ == "__main__":
    main()
