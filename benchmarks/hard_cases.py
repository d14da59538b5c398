"""Changes that are hard to see: 5% in a two-thread torch model, and a slowdown in every 20th call.

    python benchmarks/hard_cases.py [--runs 6]

Every second run has a bursty CPU hog beside it.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from common import ab, commit, hogs

TORCH = """
import abreast, torch, lib

@abreast.benchmark(params={"change": ["none", "one more block in twenty"]})
def two_thread_model(change):
    torch.set_num_threads(2)
    block = torch.nn.TransformerEncoderLayer(128, 4, 512, batch_first=True).eval()
    x = torch.randn(1, 64, 128)

    @torch.inference_mode()
    def work():
        for _ in range(20 + lib.CHANGED * (change != "none")):
            y = block(x)
        return y

    return work
"""
RARE = """
import abreast, itertools, lib

@abreast.benchmark(params={"change": ["none", "every 20th call takes three times as long"]})
def rare(change):
    calls, numbers = itertools.count(1), list(range(200_000))

    def work():
        for _ in range(3 if lib.CHANGED and change != "none" and next(calls) % 20 == 0 else 1):
            total = sum(numbers)
        return total

    return work
"""
TRUTH = {"none": 1, "one more block in twenty": 1.05, "every 20th call takes three times as long": 1.1}


def make_repository(folder):
    (folder / "benchmarks").mkdir(parents=True)
    (folder / "benchmarks/bench_torch.py").write_text(TORCH)
    (folder / "benchmarks/bench_rare.py").write_text(RARE)
    for changed in (False, True):
        (folder / "lib.py").write_text(f"CHANGED = {changed}\n")
        commit(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=6)
    runs = parser.parse_args().runs
    print("| Case | True ratio | Ratios | Verdicts | Intervals that cover it | Seconds a run |")
    print("|---|--:|--:|---|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        make_repository(repository := Path(folder, "hard"))
        for file in ("benchmarks/bench_torch.py", "benchmarks/bench_rare.py"):
            results = []
            for run in range(runs):
                with hogs(run % 2, run):
                    results.append(ab(repository, file))
            seconds = statistics.mean(seconds for seconds, _ in results)
            for rows in zip(*(rows for _, rows in results), strict=True):
                truth, times = TRUTH[rows[0]["params"]["change"]], [row["metrics"]["time"] for row in rows]
                ratios, verdicts = sorted(time["ratio"] for time in times), [time["verdict"] for time in times]
                told = ", ".join(f"{verdicts.count(verdict)} `{verdict}`" for verdict in sorted(set(verdicts)))
                covered = sum(time["interval"][0] <= truth <= time["interval"][1] for time in times)
                print(
                    f"| {rows[0]['case']} | {truth} | {ratios[0]:.3f} to {ratios[-1]:.3f} | {told} "
                    f"| {covered} of {runs} | {seconds:.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
