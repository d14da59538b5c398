"""The time that masking credentials takes on a large run, beside the time to write its JSON without masking.

python benchmarks/redaction.py [--rows 10000] [--samples 100]
"""

import argparse
import time

import msgspec

from abreast.commands.run.result import SuiteRun
from abreast.commands.saved.readers.common import new_samples, summarize
from abreast.common.redaction import redact
from abreast.results.masking import masked_run
from abreast.results.row import new_metric, new_row


def show(step, function):
    started = time.process_time()
    function()
    print(f"| {step} | {time.process_time() - started:.3f} s |")


def large_run(rows, samples, value):
    seconds = [1 + number / 1000 for number in range(samples)]
    time_metric = summarize(seconds)
    run = SuiteRun(started="", ending="complete")
    for number in range(rows):
        name = f"bench.py::case[n={number},source={value}]"
        metrics = {"time": dict(time_metric), "peak_memory": new_metric("peak_memory", value=1e6)}
        run.rows.append(new_row(name, metrics, params={"n": number, "source": value}))
        run.samples.append(new_samples(seconds) | {"id": name})
    return run


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--samples", type=int, default=100)
    given = parser.parse_args()
    clean = large_run(given.rows, given.samples, "disk")
    secret = large_run(given.rows, given.samples, "postgres://me:made-up@db")
    show("Writing the JSON", lambda: msgspec.json.encode(clean))
    show("Masking, with no credential", lambda: masked_run(clean))
    show("Masking, with one in every id", lambda: masked_run(secret))
    for unit in ("a", "key=", "://a:", "token ", "--api-key a ", "password='"):
        show(f"100 kB of `{unit}`", lambda unit=unit: redact("key " + unit * (100_000 // len(unit))))
