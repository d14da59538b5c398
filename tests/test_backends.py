"""Tiny models on the real runtimes."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import cli, write
from models import NETS, by_variant, doubler, outcomes, python

import abreast


@pytest.fixture(autouse=True)
def nets(isolated):
    write(".", {"nets.py": NETS})


def smoke(model, **options):
    return abreast.model(model, smoke=True, **options)


def test_every_backend_matches_and_is_built_once():
    run = smoke("nets.py:convolutional", batch_size=2, threads=1, device="cpu", save_artifacts="out")
    ran = ["eager", "torchscript", "compile", "aoti", "onnxruntime", "openvino", "iree"]
    assert {name[:-5]: outcome for name, outcome in outcomes(run).items()} == dict.fromkeys(
        ran, "match"
    ) | dict.fromkeys(["cudagraph", "tensorrt", "torch-tensorrt"], "unsupported"), run
    runtimes = {name: by_variant(run)[f"{name}/fp32"]["runtime"] for name in ran}
    assert {(own["device"], own["precision"], own["threads"]) for own in runtimes.values()} == {("cpu", "fp32", 1)}
    assert "--iree-llvmcpu-target-cpu=host" in runtimes["iree"]["flags"]
    assert (runtimes["compile"]["graphs"], runtimes["compile"]["cached"], run.exit_status) == (1, False, 0)

    again = smoke("nets.py:convolutional", batch_size=2, threads=1, device="cpu", backend=ran[:0:-1])
    assert [(row["outputs"], row["runtime"]["cached"]) for row in again.rows] == [("match", True)] * 6
    for file, backend in {"model.onnx": "onnxruntime", "model.pt2": "aoti"}.items():
        [saved] = Path("out").glob(f"*/{backend}-fp32-batch2/{file}")
        handed = smoke(saved, backend=backend, reference="nets.py:convolutional", batch_size=2, device="cpu")
        assert outcomes(handed) == {f"{backend}/fp32": "match"}, handed


def test_each_precision_is_read_back_and_no_cast_reaches_the_next():
    run = smoke(
        "nets.py:dense", inputs="(4,32)", backend="eager", precision="fp16,fp32,bf16,autocast,int8,tf32", device="cpu"
    )
    errors = {row["runtime"]["precision"]: row["metrics"]["relative_error"]["value"] for row in run.rows[:-1]}
    assert (list(errors), outcomes(run)["eager/tf32"]) == (["fp16", "fp32", "bf16", "autocast", "int8"], "unsupported")
    assert 0 == errors["fp32"] < errors["fp16"] < min(errors["bf16"], errors["autocast"], errors["int8"])


def test_precisions_that_come_from_the_onnx_file():
    np.savez("calibration.npz", np.random.default_rng(0).normal(size=(32, 3, 16, 16)))
    options = {"backend": "onnxruntime,openvino,iree", "precision": "fp16,int8", "calibration": "calibration.npz"}
    rows = by_variant(smoke("nets.py:convolutional", **options, device="cpu"))
    for variant in ("onnxruntime/int8", "openvino/int8", "iree/fp16"):
        row = rows[variant]
        assert (row["outputs"], row["runtime"]["precision"], row["notes"]) == ("match", variant[-4:], []), row
        assert row["metrics"]["relative_error"]["value"] > 1e-5
    assert rows["iree/int8"]["status"] == "unsupported"
    assert outcomes(
        smoke(doubler("model.onnx"), backend="iree", precision="fp16,bf16", batch_size=3, device="cpu")
    ) == {"iree/fp16": "match", "iree/bf16": "unsupported"}


def test_a_changed_model_is_built_again():
    def row(factor, extra=""):
        helper = f"import torch\nclass Net(torch.nn.Linear):\n def forward(s, x): return super().forward(x{extra})"
        write(".", {"helper.py": helper, "own.py": "import helper, torch\n\ndef make():\n net = helper.Net(4, 4)\n"})
        Path("own.py").write_text(Path("own.py").read_text() + " net.bias.data += torch.load('bias.pt')\n return net")
        python(f"import torch; torch.save(torch.tensor({factor}), 'bias.pt')")
        [found] = smoke("own.py:make", inputs="(1,4)", backend="torchscript").rows
        return found["outputs"], found["runtime"]["cached"]

    assert [row(1.0), row(2.0), row(2.0, ".clone()")] == [("match", False)] * 3


def test_keyword_inputs_and_nested_outputs():
    run = smoke("nets.py:named", backend="torchscript,onnxruntime", batch_size=3, device="cpu")
    assert set(outcomes(run).values()) == {"match"}, run


def test_random_outputs_are_unchecked():
    [row] = smoke("nets.py:noisy", inputs="(1,32)", backend="eager").rows
    assert (row["outputs"], "other outputs each time" in row["outputs_reason"]) == ("unchecked", True)


def test_torchs_files_with_torch_tensorrts_flags_and_config():
    python("""
        import nets, torch
        net, example = nets.convolutional()
        torch.jit.script(net.eval()).save("net.jit.pt")
        torch.export.save(torch.export.export(net, example), "net.pt2")
    """)
    flags = ["--model", "net.jit.pt", "--inputs=(2, 3, 16, 16)", "--batch_size", "2", "--truncate", "--iterations", "5"]
    done = cli(
        "model",
        *flags,
        "--backends",
        "torch,ort,ts_trt",
        "--report",
        "out.csv",
        "--smoke",
        "--format",
        "json",
        "--device",
        "cpu",
    )
    rows = json.loads(done.stdout)["rows"]
    assert [(row["variant"], row["outputs"]) for row in rows[:2]] == [
        ("eager/fp32", "match"),
        ("onnxruntime/fp32", "match"),
    ]
    assert (rows[2]["variant"], done.returncode, Path("out.csv").exists()) == ("torch-tensorrt:ts/fp32", 0, True)
    text = "backend:\n  - torch\ninput:\n  input0: [1, 3, 16, 16]\n  num_inputs: 1\nmodel:\n  filename: net.jit.pt\n"
    write(".", {"config/net.yml": text + "  name: net\nruntime:\n  device: 0\n  precision:\n    - half\n"})
    assert outcomes(abreast.run("config/net.yml", smoke=True)) == {"eager/fp16": "match"}
    assert outcomes(smoke("net.pt2", backend="eager,openvino", device="cpu")) == {
        "eager/fp32": "match",
        "openvino/fp32": "match",
    }


def test_a_hugging_face_model_says_what_it_takes():
    python("""
        import transformers as t
        sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
        t.BertForSequenceClassification(t.BertConfig(vocab_size=50, **sizes)).save_pretrained("tiny")
    """)
    run = smoke("hf:tiny", backend="onnxruntime", seq_len=8, device="cpu")
    assert (outcomes(run), run.rows[0]["metrics"]["top1_agreement"]["value"]) == ({"onnxruntime/fp32": "match"}, 1), run


def test_what_torch_compile_leaves_to_eager_is_told(monkeypatch):
    code = """
        import torch

        # The graphs run as they are, since Inductor would take a minute over so many.
        torch._TorchCompileInductorWrapper.__call__ = lambda self, graph, inputs, **_: graph.forward

        class Net(torch.nn.Module):
            def forward(self, x):
                for size in range(1, 12):
                    x = self.step(x, str(size))
                return x

            def step(self, x, size):
                torch._dynamo.graph_break()
                return x + int(size)
    """
    write(".", {"broken.py": code})
    [row] = smoke("broken.py:Net", inputs="(1,4)", backend="compile", device="cpu").rows
    assert ["graph breaks" in row["notes"][0], "recompile limit" in row["notes"][1]] == [True, True]
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    assert "compiled nothing" in smoke("broken.py:Net", inputs="(1,4)", backend="compile").rows[0]["reason"]


def test_a_provider_that_does_not_load_fails_its_row(monkeypatch):
    """ONNX Runtime lists its CUDA provider even where CUDA's libraries are missing, and falls back to the CPU."""
    hook = "import onnxruntime as ort\nort.get_available_providers = lambda: ['CUDAExecutionProvider']"
    write(".", {"site/sitecustomize.py": hook})
    monkeypatch.setenv("PYTHONPATH", str(Path("site").resolve()))
    [row] = smoke(doubler(), backend="onnxruntime", device="cuda").rows
    assert (row["status"], "would have run on CPUExecutionProvider" in row["reason"]) == ("failed", True)


def test_the_built_in_suite():
    run = abreast.run(
        "builtin:models", select=["neumf", "gpt2[test=decode"], set={"mode": "eager"}, device="cpu", smoke=True
    )
    assert [(row["id"].partition(",")[0], row["group"], row["status"]) for row in run.rows] == [
        ("builtin:models::gpt2[test=decode", "generation", "ok"),
        ("builtin:models::neumf[test=eval", "recommendation", "ok"),
        ("builtin:models::neumf[test=train", "recommendation", "ok"),
    ]
