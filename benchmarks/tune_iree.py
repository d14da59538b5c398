"""Sixty trials of the default strategy on the IREE matmul against 600 random ones, and whether the speed-up holds.

python benchmarks/tune_iree.py [--random 600] [--seeds 3]
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import abreast

AGAIN = """
import abreast, bench_iree
CONFIGS = {configs}
@abreast.benchmark(variants={{"found": list(CONFIGS)}})
def again(found):
    return bench_iree.tiled_matmul(512, **CONFIGS[found])
"""


def search(folder, name, **options):
    began = time.monotonic()
    run = abreast.tune(folder / "bench_iree.py", fresh=True, setup_timeout=5, **options)
    [knobs] = run.best.values()
    timing = next(row["metrics"]["time"] for row in run.rows if row["knobs"] == knobs)
    failed = sum(trial["value"] is None for trial in run.searches[0]["trials"])
    print(f"{name}: {time.monotonic() - began:.0f} s, {failed} failed, {knobs}, {told(timing)}", flush=True)
    return knobs


def told(timing):
    ends = " to ".join(f"{1 / end:.2f}" for end in reversed(timing["interval"] or []))
    return f"{timing['mean'] * 1e3:.2f} ms, {1 / (timing['ratio'] or 1):.2f}× ({ends})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--random", type=int, default=600)
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as place:
        folder = Path(place)
        shutil.copy(Path(__file__).parents[1] / "examples/kernels/bench_iree.py", folder)
        found = {"default": {}}
        found |= {f"seed {n}": search(folder, f"seed {n}", trials=60, seed=n) for n in range(given.seeds)}
        found["random"] = search(folder, "random", trials=given.random, strategy="random", seed=99)
        (folder / "bench_again.py").write_text(AGAIN.format(configs=found))
        print("In an independent run, against the default:")
        for row in abreast.run(folder / "bench_again.py").rows:
            print(f"  {row['variant']}: {told(row['metrics']['time'])}")
