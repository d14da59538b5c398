"""The check of replies and the reason for the knee, on real llama.cpp servers on loopback.

    python benchmarks/load_diagnosis.py LLAMA_SERVER F16.gguf Q4.gguf [--only replies,slots,embeddings,parsing]

The two files hold one small chat model, such as SmolLM2-135M-Instruct, in 16 and in 4 bits.
"""

import argparse
import contextlib
import os
import shlex
import statistics
import sys
import tempfile
import timeit

import abreast
from abreast.commands.load import prometheus
from abreast.results.row import metric_value

SLOTS = 4
WRONG_TEMPLATE = "--chat-template gemma --no-jinja"


def launch(arguments, model, flags=""):
    common = f"--alias model --host 127.0.0.1 --port {{port}} -c 4096 -np {SLOTS} -t 1 --metrics"
    return f"{shlex.join([arguments.server, '-m', model])} {common} {flags}"


def replies(arguments):
    """Yield whether f16 matches itself, the 4-bit model gets a figure, and a wrong chat template is caught."""
    commands = {
        "f16": launch(arguments, arguments.f16),
        "f16-again": launch(arguments, arguments.f16),
        "4-bit": launch(arguments, arguments.q4),
        "wrong-template": launch(arguments, arguments.f16, WRONG_TEMPLATE),
    }
    run = abreast.load(launch=commands, lengths="8:8", concurrency=1, requests=4)
    print(run)
    _, again, quantised, wrong = run.rows
    yield "f16 matches itself", again["outputs"] == "match"
    has_figure = 0 < metric_value(quantised, "reply_agreement") < 1
    yield "the 4-bit model gets an agreement figure, and is no fault", has_figure and quantised.get("lossy", False)
    yield "the wrong chat template is caught", wrong["outputs"] == "differ" and not wrong.get("lossy")
    yield "the run fails", run.exit_status == 1


def slots(arguments):
    commands = {"f16": launch(arguments, arguments.f16)}
    run = abreast.load(launch=commands, lengths="8:8", concurrency=2 * SLOTS, requests="1x")
    print(run)
    closing = run.report().closing
    yield "the slots are named as the limit", "slots are the limit" in closing and f"at most {SLOTS} " in closing


def embeddings(arguments):
    commands = {"f16": launch(arguments, arguments.f16, "--embeddings --pooling mean")}
    run = abreast.load(launch=commands, endpoint="embeddings", input_len=16, concurrency=2, requests=6)
    print(run)
    yield "embeddings run", run.exit_status == 0 and metric_value(run.rows[0], "request_throughput") > 0


def parsing(_):
    """Yield whether one reading of a page as long as vLLM's holds the client's interpreter only briefly."""
    labels = 'engine="0",model_name="meta-llama/Llama-3.1-8B-Instruct"'
    buckets = [f'vllm:time_to_first_token_seconds_bucket{{le="{bound}",{labels}}} 1234.0' for bound in range(1000)]
    page = "\n".join([*buckets, f"vllm:num_requests_waiting{{{labels}}} 3.0"])
    seconds = statistics.median(timeit.repeat(lambda: prometheus.parse(page), number=1, repeat=200))
    yield f"{len(page) // 1000} kB of metrics are parsed within a millisecond: {seconds * 1e3:.2f} ms", seconds < 1e-3


def main():
    checks = {check.__name__: check for check in (replies, slots, embeddings, parsing)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("server", "f16", "q4"):
        parser.add_argument(name, type=os.path.abspath)
    parser.add_argument("--only", default=",".join(checks))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        results = [result for name in arguments.only.split(",") for result in checks[name](arguments)]
    for claim, holds in results:
        print("yes" if holds else "NO ", claim)
    return not all(holds for _, holds in results)


if __name__ == "__main__":
    sys.exit(main())
