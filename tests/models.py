"""Tiny models, and backends that are broken on purpose."""

import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
from helpers import pythonpath

NETS = """
    import torch
    from torch import nn

    def convolutional():
        layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        return nn.Sequential(*layers, nn.Linear(16, 10)), (torch.randn(1, 3, 16, 16),)

    def dense():
        return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 8))

    class Named(nn.Linear):
        def forward(self, x, mask, scale=1.0):
            return {"sum": (super().forward(x) * mask).sum(1) * scale, "mask": [mask > 0]}

    def named(batch_size):
        return Named(4, 4), {"mask": torch.ones(batch_size, 4), "x": torch.randn(batch_size, 4), "scale": 2.0}

    def noisy():
        net = dense()
        net.register_forward_hook(lambda _, __, output: output + torch.rand_like(output))
        return net
"""

# These backends need only numpy, so that their processes start at once.
BACKENDS = """
    import os, time
    import numpy as np
    import abreast

    class Right:
        PRECISIONS = ("fp32", "int8")
        delay = 0.004
        runtime = {}

        def answer(self, x, model):
            return 2 * x

        def load(self, model):
            def bind(arrays):
                def call():
                    time.sleep(self.delay)
                    return [self.answer(arrays[0], model)]

                return call

            return abreast.Session(bind, read_back=lambda _: self.runtime | {"pid": os.getpid()})

    class Quick(Right):
        delay = 0.001

        def answer(self, x, model):
            return 2 * x * (1.02 if model.precision == "int8" else 1)

        def load(self, model):
            self.delay = 0 if model.precision == "int8" else self.delay
            return super().load(model)

    class Wrong(Right):
        delay = 0

        def answer(self, x, model):
            return 2 * x + 5 * (np.arange(x.size).reshape(x.shape) == 0)

    class Stale(Right):
        def answer(self, x, model):
            return 2 * model.inputs[0]

    class WrongDevice(Right):
        runtime = {"device": "cuda:0"}

    class WrongPrecision(Right):
        runtime = {"precision": "bf16"}

    class Crash(Right):
        def load(self, model):
            os.abort()
"""


def install_backends(monkeypatch):
    names = ("Right", "Quick", "Wrong", "Stale", "WrongDevice", "WrongPrecision", "Crash")
    info = Path("site/abreast_test_backends-1.dist-info")
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: abreast-test-backends\nVersion: 1\n")
    entry_points = "".join(f"{name.lower()} = abreast_test_backends:{name}\n" for name in names)
    (info / "entry_points.txt").write_text(f"[abreast.backends]\n{entry_points}")
    Path("site/abreast_test_backends.py").write_text(textwrap.dedent(BACKENDS))
    monkeypatch.setenv("PYTHONPATH", pythonpath(Path("site").resolve()))


def _save_one_node(path, operator, weight, batch):
    """Save an ONNX model that applies an operator to its input and a weight, which is in a separate file."""
    import onnx
    from onnx import helper

    ports = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [batch, len(weight)])] for name in "xy"]
    weights = [onnx.numpy_helper.from_array(weight.astype("float32"), "weight")]
    graph = helper.make_graph([helper.make_node(operator, ["x", "weight"], ["y"])], "net", *ports, weights)
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    onnx.save(proto, path, save_as_external_data=True, location=f"{Path(path).name}.data", size_threshold=0)
    return path


def doubler(path="double.onnx", batch="batch", width=1000):
    """Save an ONNX model that doubles its input, and return its path."""
    return _save_one_node(path, "Mul", np.full(width, 2), batch)


def projection():
    """Save an ONNX model that multiplies its input by a matrix, and return its path."""
    return _save_one_node("projection.onnx", "MatMul", np.random.default_rng(0).normal(size=(128, 128)) / 10, "batch")


def by_variant(run):
    return {row["variant"]: row for row in run.rows}


def outcomes(run):
    return {row["variant"]: row["outputs"] if row["status"] == "ok" else row["status"] for row in run.rows}


def python(code, interpreter=sys.executable):
    subprocess.run([interpreter, "-c", textwrap.dedent(code)], check=True)
