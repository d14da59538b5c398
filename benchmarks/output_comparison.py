"""False alarms and speed of the comparison of outputs.

python benchmarks/output_comparison.py attention [--seeds 3]   needs transformers, and downloads nothing
python benchmarks/output_comparison.py speed
"""

import argparse
import copy
import itertools
import random
import tempfile
import timeit
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

from abreast import Work
from abreast.commands.golden import actions
from abreast.commands.golden.storage.folder import GoldenFolder
from abreast.commands.golden.storage.manifest import Owner
from abreast.results.outputs import Tolerance, differences
from abreast.worker import trees
from abreast.worker.goldens.replay import replay

SIZES = {"vocab_size": 128, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = {"intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 16}
MODELS = {"llama": DECODER, "qwen3": DECODER, "gemma": DECODER, "gpt2": {}, "bert": {"intermediate_size": 128}}


def tiny_model(name, dtype, has_outlier):
    """Return a model with random weights. An outlier is one channel of the embeddings, 800 times the others."""
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(name, **SIZES, **MODELS[name], bos_token_id=1, eos_token_id=2)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    if has_outlier:
        embeddings = model.get_input_embeddings().weight
        with torch.no_grad():
            embeddings[:, 7] += 800 * embeddings.std()
    return model.to(dtype)


def forward(model, tokens):
    return model(tokens, output_hidden_states=True)


def attention(options):
    """Eager attention is the baseline or the golden, and SDPA is compared with it."""
    import torch

    torch.set_num_threads(1)
    alarms = Counter()
    dtypes = (torch.float32, torch.bfloat16)
    cases = list(itertools.product(MODELS, dtypes, (False, True), range(options.seeds)))
    for name, dtype, has_outlier, seed in cases:
        torch.manual_seed(seed)
        eager = tiny_model(name, dtype, has_outlier).requires_grad_(False)
        sdpa = copy.deepcopy(eager)
        sdpa.set_attn_implementation("sdpa")
        tokens = torch.randint(SIZES["vocab_size"], (2, 24))
        snapshots = [trees.snapshot({"output": forward(model, tokens)}) for model in (eager, sdpa)]
        faults = {"ab": [*snapshots[0].opaque, *differences(*snapshots, Tolerance())]}
        with tempfile.TemporaryDirectory() as place:
            folder = GoldenFolder(Path(place), 10**8, 10**8)
            calls = [
                actions.GoldenCall("it::it", Owner("pytest", "", ""), partial(replay, Work(forward, (model, tokens))))
                for model in (eager, sdpa)
            ]
            outcomes = [actions.record(folder, calls[0], None, False, ""), actions.check(folder, calls[1])]
        faults["golden"] = [outcome.text for outcome in outcomes if outcome.state not in ("recorded", "matches")]
        for judge, found in faults.items():
            alarms[judge] += bool(found)
            if found:
                print(f"    {judge}: {name}, {dtype}, {has_outlier=}, {seed=}: {found[0]}")
    print(f"False alarms in {len(cases)}:", dict(alarms))


def speed(_):
    draw = random.Random(0)
    rows = [(draw.random(), draw.random()) for _ in range(10_000)]
    others = {
        "equal": copy.deepcopy(rows),
        "all rounded differently": [(x * (1 + 1e-15), y * (1 - 1e-15)) for x, y in rows],
        "one differs": [*rows[:-1], (0.5, 0.5)],
    }
    expected = trees.snapshot({"output": rows})
    jobs = {"capture": partial(trees.snapshot, {"output": rows})}
    for name, other in others.items():
        actual = trees.snapshot({"output": other})
        jobs[name] = lambda actual=actual: list(differences(expected, actual, Tolerance()))
    for name, job in jobs.items():
        print(f"| {name} | {min(timeit.repeat(job, number=1, repeat=5)) * 1e3:.1f} ms |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=["attention", "speed"])
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    {"attention": attention, "speed": speed}[arguments.suite](arguments)
