"""Goldens on suites that this project did not write, and their speed.

python benchmarks/golden_suites.py torch [--samples 8] [--device cuda]   needs expecttest
python benchmarks/golden_suites.py onnx
python benchmarks/golden_suites.py speed
"""

import argparse
import os
import subprocess
import sys
import tempfile
import warnings
import zlib
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

import numpy as np
from common import timed

from abreast import Skip, Work
from abreast.commands.golden import actions, comparison
from abreast.commands.golden.calibration import calibrate
from abreast.commands.golden.storage import entries
from abreast.commands.golden.storage.folder import GoldenFolder
from abreast.commands.golden.storage.manifest import Owner
from abreast.results.outputs import RTOL, Tolerance, decode, differences
from abreast.worker import tensors
from abreast.worker.goldens.replay import replay
from abreast.worker.models.spec import NO_TELEMETRY
from abreast.worker.protocol import Replay, Snapshot, Tensor

PEERS = {"torch.testing.assert_close": (1.3e-6, 1e-5), "a fixed 1e-4": (1e-4, 1e-4)}
JUDGES = ("abreast golden", "abreast ab", *PEERS)


def torch_samples(most, device="cpu"):
    """Up to so many for each operator, evenly spaced, with gradients where the operator has them."""
    import torch
    from torch.testing._internal.common_methods_invocations import op_db

    for op in op_db:
        if torch.float32 in op.supported_dtypes("cpu"):
            name = f"{op.name}.{op.variant_test_name}".strip(".")
            has_gradients = op.supports_autograd and torch.float32 in op.supported_backward_dtypes("cpu")
            samples = list(op.sample_inputs(device, torch.float32, requires_grad=has_gradients))
            for place in sorted(set(np.linspace(0, len(samples) - 1, min(most, len(samples))).astype(int))):
                sample = samples[place]
                work = Work(op.op, (sample.input, *sample.args), sample.kwargs)
                yield (
                    name,
                    actions.GoldenCall(f"op_db::{name}[{place}]", Owner("pytest", "", ""), partial(replay, work)),
                )


def alarms(folder, stored, played):
    """Whether each judge objects."""
    results = played.results
    expected = entries.to_leaves(stored.results, folder.read_tensor)

    def peer(rtol, atol):
        for path, leaf in expected.items():
            own = results.get(path)
            if isinstance(leaf, Tensor) and leaf.data:
                if not isinstance(own, Tensor) or own[:2] != leaf[:2]:
                    return True
                if not np.allclose(decode(own), decode(leaf), *((rtol, atol) if leaf.dtype in RTOL else (0, 0)), True):
                    return True
        return False

    whole = {path: leaf for path, leaf in expected.items() if isinstance(leaf, Tensor) and leaf.data}
    return [
        bool(comparison.compare(stored, folder.read_tensor, played).faults),
        any(differences(Snapshot(whole, True, ()), Snapshot(results, True, ()), Tolerance())),
        *(peer(*own) for own in PEERS.values()),
    ]


def planted(path, tensor, draw):
    values = decode(tensor).reshape(tensor.shape)
    if tensor.dtype in RTOL:
        yield "1% scale", values * values.dtype.type(1.01)
    one = values.copy().ravel()
    place = draw.integers(one.size)
    one[place] = one[draw.integers(one.size)] if one.size > 1 else one[place] + one.dtype.type(1)
    yield "one wrong element", one.reshape(values.shape)
    yield "zeros", np.zeros_like(values)
    if values.ndim > 1:
        yield "swapped axes", values.swapaxes(-1, -2).reshape(values.shape)
    if path.startswith("gradient"):
        yield "missing gradient", None
        if values.ndim > 1:
            yield "summed over the wrong axis", np.broadcast_to(values.sum(-1, keepdims=True), values.shape)


def encoded(values, like):
    values = np.ascontiguousarray(values, decode(like).dtype)
    if like.dtype == "complex32":
        return values.view(values.real.dtype).astype("float16").tobytes()
    if like.dtype == "bfloat16":
        return (values.astype("float32").view("uint32") >> 16).astype("uint16").tobytes()
    return values.astype(like.dtype).tobytes()


def record_torch(folder, most):
    outcomes, faults = defaultdict(Counter), defaultdict(lambda: np.zeros(1 + len(JUDGES), int))
    for name, subject in torch_samples(most):
        try:
            verdict = actions.record(folder, subject, None, False, "")
            words = ("nondeterministic", "finite differences", "backward pass", "limit")
            outcome = next(
                (word for word in words if word in verdict.text and verdict.state == "refused"), verdict.state
            )
        except Exception as error:
            outcome = "nothing to compare" if isinstance(error, Skip) else f"raised {type(error).__name__}"
        outcomes[outcome][name] += 1
        if outcome == "recorded":
            stored, draw = folder.read(subject.id), np.random.default_rng(zlib.crc32(subject.id.encode()))
            played = subject.replay(Replay("", {}, {}))
            results = played.results
            for path, leaf in results.items():
                for kind, values in planted(path, leaf, draw) if isinstance(leaf, Tensor) and leaf.data else ():
                    if values is None or not np.array_equal(values.ravel(), decode(leaf), equal_nan=True):
                        wrong = "None" if values is None else leaf._replace(data=encoded(values, leaf))
                        faults[kind] += [1, *alarms(folder, stored, played._replace(results=results | {path: wrong}))]
    for outcome, names in outcomes.items():
        print(
            f"{outcome}: {names.total():,} samples of {len(names)} operators", *names if outcome != "recorded" else ""
        )
    print(f"| Fault | Planted | {' | '.join(JUDGES)} |")
    for kind, (count, *caught) in (faults | {"all": sum(faults.values())}).items():
        print(f"| {kind} | {count:,} | {' | '.join(f'{own / count:.1%}' for own in caught)} |")


def check_torch(folder, most, device):
    counts, checked = np.zeros(len(JUDGES), int), 0
    for _, subject in torch_samples(most, device):
        if stored := folder.read(subject.id):
            upstream = entries.to_leaves(stored.upstream, folder.read_tensor)
            played = subject.replay(Replay("", entries.to_leaves(stored.inputs, folder.read_tensor), upstream))
            counts += (own := alarms(folder, stored, played))
            checked += 1
            if own[1]:
                print("    ab:", subject.id)
            if own[0]:
                print(
                    "   ",
                    subject.id,
                    (played.mismatches or comparison.compare(stored, folder.read_tensor, played).faults)[0],
                )
    print(f"False alarms in {checked:,}:", dict(zip(JUDGES, counts.tolist(), strict=True)))


def on_torch(given):
    if given.folder:
        folder = GoldenFolder(given.folder, 2 * 10**6, 10**10)
        return check_torch(folder, given.samples, given.device) if given.check else record_torch(folder, given.samples)
    os.environ["PYTHONHASHSEED"] = "0"  # some samples are drawn from sets
    with tempfile.TemporaryDirectory() as place:
        command = [sys.executable, __file__, "torch", "--samples", str(given.samples), "--folder", place]
        subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "2"}, check=True)
        settings = [({"OMP_NUM_THREADS": "1"}, "cpu"), ({"ATEN_CPU_CAPABILITY": "default"}, "cpu")]
        for variables, device in settings + [({}, given.device)] * (given.device != "cpu"):
            print(variables or device, flush=True)
            subprocess.run([*command, "--check", "--device", device], env=os.environ | variables, check=True)
    return None


def on_onnx(_):
    """Each case's expected outputs are the golden, and ONNX Runtime's are checked against it."""
    os.environ.update(NO_TELEMETRY)
    import onnxruntime
    from onnx.backend.test.loader import load_model_tests

    onnxruntime.set_default_logger_severity(4)
    counts = Counter()
    for case in load_model_tests(kind="node"):
        given, wanted = case.data_sets[0]
        try:
            session = onnxruntime.InferenceSession(case.model.SerializeToString(), providers=["CPUExecutionProvider"])
            got = session.run(
                None, {port.name: np.asarray(own) for port, own in zip(session.get_inputs(), given, strict=True)}
            )
            pairs = [(np.asarray(a), np.asarray(b)) for a, b in zip(wanted, got, strict=True)]
            assert all(a.dtype.kind in "biuf" and b.dtype.kind in "biuf" for a, b in pairs)
        except Exception:
            counts["did not run, or has no numeric tensors"] += 1
            continue
        theirs = all(
            a.shape == b.shape and a.dtype == b.dtype and np.allclose(b, a, case.rtol, case.atol, True)
            for a, b in pairs
        )
        expected, actual = (
            {f"output[{n}]": tensors.pack(pair[side]) for n, pair in enumerate(pairs)} for side in (0, 1)
        )
        arguments = {
            str(n): tensors.pack(own)
            for n, own in enumerate(given)
            if isinstance(own, np.ndarray) and own.dtype.kind == "f"
        }
        stored = entries.to_entries(expected, calibrate(arguments, expected, None, Tolerance()), files := {})
        faults = entries.compare_results(
            stored, lambda name, files=files: entries.tensor_store.tensor_bytes(files[name]), actual
        )
        counts[f"ONNX {'passes' if theirs else 'fails'}, abreast {'fails' if faults else 'passes'}"] += 1
        if theirs == bool(faults):
            print(
                "   ",
                case.name,
                faults[0]
                if faults
                else f"abreast passes {pairs[0][0].dtype}, {abs(pairs[0][0] - pairs[0][1]).max():.2g} off",
            )
    print(dict(counts))


def speed(_):
    work = "torch.nn.functional.gelu, (torch.randn(8, 16, requires_grad=True) + n,)"
    with tempfile.TemporaryDirectory() as place:
        suite = f"@abreast.benchmark(params={{'n': range(1000)}})\ndef small(n): return abreast.Work({work})"
        tests = f"@pytest.mark.parametrize('n', range(1000))\ndef test_small(golden, n): golden(abreast.Work({work}))"
        Path(place, "bench_it.py").write_text(f"import abreast, torch\n{suite}")
        Path(place, "test_it.py").write_text(f"import abreast, pytest, torch\n{tests}")
        commands = {
            "import torch": ["-c", "import torch"],
            "abreast golden record": ["-m", "abreast", "golden", "record", "bench_it.py"],
            "abreast golden check": ["-m", "abreast", "golden", "check", "bench_it.py"],
            "pytest --golden-record": ["-m", "pytest", "-q", "--golden-record"],
            "pytest": ["-m", "pytest", "-q"],
        }
        for name, command in commands.items():
            seconds, done = timed([sys.executable, *command], place)
            assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
            print(f"| {name} | {seconds:.1f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=["torch", "onnx", "speed"])
    parser.add_argument("--samples", type=int, default=8, help="for each operator")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--folder", type=Path, help="record there, in this process")
    parser.add_argument("--check", action="store_true", help="check what --folder holds")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    {"torch": on_torch, "onnx": on_onnx, "speed": speed}[options.suite](options)
