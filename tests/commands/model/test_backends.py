"""Tiny models on the real runtimes."""

import fcntl
import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import cli, make_venv, pythonpath, write
from models import NETS, by_variant, doubler, outcomes, projection, python

import abreast
from abreast.worker.models import onnx_files
from abreast.worker.models.torch_compat import LAST_TORCH_WITH_TORCHSCRIPT

pytestmark = pytest.mark.full


@pytest.fixture(scope="session")
def old_torch(tmp_path_factory):
    """Return the interpreter of an environment with the last torch that has TorchScript, and without torchao."""
    shared = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        shared = shared.parent
    folder = shared / "old-torch"
    interpreter = str(folder / "bin" / "python")
    with open(shared / "old-torch.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "ready").exists():
            shutil.rmtree(folder, ignore_errors=True)
            make_venv(
                folder, f"torch=={LAST_TORCH_WITH_TORCHSCRIPT}.*", "onnx", "onnxruntime", "onnxscript", "openvino"
            )
            # Workers write no bytecode, so each of them would compile these packages again.
            python("import onnx, onnxruntime, onnxscript, openvino, torch.onnx", interpreter)
            (folder / "ready").touch()
    return interpreter


@pytest.fixture(scope="session")
def torchscript_files(old_torch, tmp_path_factory):
    """Return a folder of TorchScript files. They are made together, since each import of torch takes seconds."""
    folder = tmp_path_factory.mktemp("torchscript")
    write(folder, {"nets.py": NETS, "odd.py": ODD})
    code = f"""
        import os, torch
        os.chdir({str(folder)!r})
        import nets, odd

        torch.jit.script(nets.convolutional()[0].eval()).save("net.jit.pt")
        torch.jit.script(odd.Unused()).save("unused.pt")
        torch.jit.script(torch.nn.ReLU()).save("relu.pt")
        torch.jit.script(torch.nn.Tanh()).save("tanh.pt")
    """
    python(code, old_torch)
    return folder


@pytest.fixture(autouse=True)
def nets(isolated, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "1")  # Otherwise each new cache compiles probes of the CPU.
    write(".", {"nets.py": NETS})


def smoke(model, **options):
    return abreast.model(model, smoke=True, **options)


def test_every_backend_matches_and_is_built_once():
    run = smoke("nets.py:convolutional", batch_size=2, threads=1, device="cpu", save_artifacts="out")
    supported = ["eager", "compile", "aoti", "onnxruntime", "openvino", "iree"]
    unsupported = ["torchscript", "cudagraph", "tensorrt", "torch-tensorrt"]
    expected = dict.fromkeys(supported, "match") | dict.fromkeys(unsupported, "unsupported")
    assert outcomes(run) == {f"{backend}/fp32": outcome for backend, outcome in expected.items()}, run
    assert "needs torch 2.15 or older" in by_variant(run)["torchscript/fp32"]["reason"]
    runtimes = {name: by_variant(run)[f"{name}/fp32"]["runtime"] for name in supported}
    assert {(runtime["device"], runtime["precision"], runtime["threads"]) for runtime in runtimes.values()} == {
        ("cpu", "fp32", 1)
    }
    assert "--iree-llvmcpu-target-cpu=host" in runtimes["iree"]["flags"]
    assert runtimes["compile"]["graphs"] == 1
    assert runtimes["compile"]["cached"] is False
    assert run.exit_status == 0

    built = ["iree", "openvino", "onnxruntime", "aoti", "compile"]
    again = smoke("nets.py:convolutional", batch_size=2, threads=1, device="cpu", backend=built)
    assert [(row["outputs"], row["runtime"]["cached"]) for row in again.rows] == [("match", True)] * 5
    for file, backend in {"model.onnx": "onnxruntime", "model.pt2": "aoti"}.items():
        [saved] = Path("out").glob(f"*/{backend}-fp32-batch2/{file}")
        from_file = smoke(saved, backend=backend, reference="nets.py:convolutional", batch_size=2, device="cpu")
        assert outcomes(from_file) == {f"{backend}/fp32": "match"}, from_file


def test_torchscript_matches_and_is_built_once_on_an_older_torch(old_torch):
    options = {"batch_size": 2, "threads": 1, "device": "cpu", "backend": "torchscript", "python": old_torch}
    for is_cached in (False, True):
        [row] = smoke("nets.py:convolutional", **options).rows
        runtime = row["runtime"]
        assert row["outputs"] == "match", row
        assert runtime["cached"] == is_cached, row
        assert runtime["device"] == "cpu"
        assert runtime["precision"] == "fp32"
        assert runtime["threads"] == 1


def test_a_torchscript_file_says_which_torch_it_needs(torchscript_files):
    with pytest.raises(abreast.UsageError, match=r"Cannot load net\.jit\.pt\. TorchScript needs torch 2\.15 or older"):
        smoke(torchscript_files / "net.jit.pt", inputs="(1,3,16,16)")


def test_without_torchao_only_torchscript_has_int8(old_torch):
    options = {"inputs": "(4,32)", "precision": "int8", "device": "cpu", "python": old_torch}
    run = smoke("nets.py:dense", backend="eager,torchscript", **options)
    assert outcomes(run) == {"eager/int8": "unsupported", "torchscript/int8": "match"}, run
    assert "torchao is not installed. Install with:" in run.rows[0]["reason"]
    assert run.rows[1]["runtime"]["quantiser"] == "torch.ao"


def test_int8_checks_that_torchao_quantised_the_layers():
    code = """
        import nets, torchao.quantization

        torchao.quantization.quantize_ = lambda *args: None
        make = nets.dense
    """
    write(".", {"idle.py": code})
    [row] = smoke("idle.py:make", inputs="(4,32)", backend="eager", precision="int8", device="cpu").rows
    assert row["status"] == "unsupported"
    assert row["reason"] == "torchao left 2 of the model's 2 Linear layers in fp32."


def test_tf32_can_be_set_and_read_whichever_flags_the_model_uses():
    python("""
        import torch
        from abreast.worker import gpu

        torch.backends.fp32_precision = "tf32"
        for enabled in (False, True, False):
            gpu.set_tf32(enabled)
            assert gpu.uses_tf32() == enabled
            assert torch.backends.cuda.matmul.allow_tf32 == enabled
            assert torch.backends.cudnn.allow_tf32 == enabled
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        assert gpu.uses_tf32()
        gpu.set_tf32(False)
        torch.backends.cudnn.allow_tf32 = True
        assert gpu.uses_tf32()
    """)


def test_each_precision_is_read_back_and_no_cast_reaches_the_next():
    run = smoke(
        "nets.py:dense", inputs="(4,32)", backend="eager", precision="fp16,fp32,bf16,autocast,int8,tf32", device="cpu"
    )
    errors = {row["runtime"]["precision"]: row["metrics"]["relative_error"]["value"] for row in run.rows[:-1]}
    assert list(errors) == ["fp16", "fp32", "bf16", "autocast", "int8"]
    assert outcomes(run)["eager/tf32"] == "unsupported"
    assert 0 == errors["fp32"] < errors["fp16"] < min(errors["bf16"], errors["autocast"], errors["int8"])
    assert by_variant(run)["eager/int8"]["runtime"]["quantiser"].startswith("torchao ")


def test_precisions_that_come_from_the_onnx_file():
    np.savez("calibration.npz", np.random.default_rng(0).normal(size=(32, 3, 16, 16)))
    options = {"backend": "onnxruntime,openvino,iree", "precision": "fp16,int8", "calibration": "calibration.npz"}
    rows = by_variant(smoke("nets.py:convolutional", **options, device="cpu"))
    for variant in ("onnxruntime/int8", "openvino/int8", "iree/fp16"):
        row = rows[variant]
        assert row["outputs"] == "match", row
        assert row["runtime"]["precision"] == variant.partition("/")[2], row
        assert row["notes"] == [], row
        assert row["metrics"]["relative_error"]["value"] > 1e-5
    assert rows["iree/int8"]["status"] == "unsupported"
    run = smoke(doubler("model.onnx"), backend="iree", precision="fp16,bf16", batch_size=3, device="cpu")
    assert outcomes(run) == {"iree/fp16": "match", "iree/bf16": "unsupported"}


def test_recipes_and_options_are_rows():
    backends = "onnxruntime,onnxruntime:intra_op_num_threads=3,onnxruntime:nothing=1"
    run = smoke(projection(), backend=backends, precision="int8:weights,int8:static", device="cpu")
    assert list(outcomes(run).values()) == ["match"] * 4 + ["failed"] * 2, run
    rows = by_variant(run)
    assert rows["onnxruntime:intra_op_num_threads=3/int8:weights"]["runtime"]["threads"] == 3
    assert rows["onnxruntime/int8:weights"]["runtime"]["quantiser"] == "ONNX Runtime, weights"
    assert rows["onnxruntime/int8:static"]["runtime"]["quantiser"].startswith("ONNX Runtime, static")


def test_a_changed_model_is_built_again(old_torch):
    factory = """
        import layers

        def make():
            net = layers.Net(4, 4)
            net.bias.data += float(open("bias").read())
            return net
    """

    def measure(bias, argument="x"):
        layers = f"""
            import torch

            class Net(torch.nn.Linear):
                def forward(self, x):
                    return super().forward({argument})
        """
        write(".", {"layers.py": layers, "factory.py": factory, "bias": str(bias)})
        [row] = smoke("factory.py:make", inputs="(1,4)", backend="torchscript", python=old_torch).rows
        return row["outputs"], row["runtime"]["cached"]

    assert measure(1.0) == ("match", False)
    assert measure(2.0) == ("match", False)
    assert measure(2.0, "x.clone()") == ("match", False)


def test_keyword_inputs_and_nested_outputs(old_torch):
    for options in ({"backend": "torchscript", "python": old_torch}, {"backend": "onnxruntime"}):
        run = smoke("nets.py:named", **options, batch_size=3, device="cpu")
        assert set(outcomes(run).values()) == {"match"}, run


def test_random_outputs_are_unchecked():
    [row] = smoke("nets.py:noisy", inputs="(1,32)", backend="eager").rows
    assert row["outputs"] == "unchecked"
    assert "other outputs each time" in row["outputs_reason"]


def test_torch_files_with_the_flags_and_config_of_torch_tensorrt(old_torch, torchscript_files):
    shutil.copy(torchscript_files / "net.jit.pt", ".")
    python("""
        import nets, torch
        net, example = nets.convolutional()
        torch.export.save(torch.export.export(net.eval(), example), "net.pt2")
    """)
    flags = ["--model", "net.jit.pt", "--inputs=(2, 3, 16, 16)", "--batch_size", "2", "--truncate", "--iterations", "5"]
    flags += ["--backends", "torch,ort,ts_trt", "--report", "out.csv"]
    process = cli("model", *flags, f"--python={old_torch}", "--smoke", "--format", "json", "--device", "cpu")
    rows = json.loads(process.stdout)["rows"]
    assert [(row["variant"], row["outputs"]) for row in rows[:2]] == [
        ("eager/fp32", "match"),
        ("onnxruntime/fp32", "match"),
    ]
    assert rows[2]["variant"] == "torch-tensorrt:ts/fp32"
    assert process.returncode == 0
    assert Path("out.csv").exists()
    text = "backend:\n  - torch\ninput:\n  input0: [1, 3, 16, 16]\n  num_inputs: 1\nmodel:\n  filename: net.jit.pt\n"
    write(".", {"config/net.yml": text + "  name: net\nruntime:\n  device: 0\n  precision:\n    - half\n"})
    assert outcomes(abreast.run("config/net.yml", smoke=True, python=old_torch)) == {"eager/fp16": "match"}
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
    assert outcomes(run) == {"onnxruntime/fp32": "match"}, run
    assert run.rows[0]["metrics"]["top1_agreement"]["value"] == 1, run


def test_what_torch_compile_leaves_to_eager_is_noted(monkeypatch):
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
    assert "graph breaks" in row["notes"][0]
    assert "recompile limit" in row["notes"][1]
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    assert "compiled nothing" in smoke("broken.py:Net", inputs="(1,4)", backend="compile").rows[0]["reason"]


def test_a_provider_that_does_not_load_fails_its_row(monkeypatch):
    """ONNX Runtime lists its CUDA provider even where CUDA's libraries are missing, and falls back to the CPU."""
    hook = "import onnxruntime as ort\nort.get_available_providers = lambda: ['CUDAExecutionProvider']"
    write(".", {"site/sitecustomize.py": hook})
    monkeypatch.setenv("PYTHONPATH", pythonpath(Path("site").resolve()))
    [row] = smoke(doubler(), backend="onnxruntime", device="cuda").rows
    assert row["status"] == "failed"
    assert "would have run on CPUExecutionProvider" in row["reason"]


def test_the_built_in_suite():
    run = abreast.run(
        "builtin:models", select=["neumf", "gpt2[test=decode"], set={"mode": "eager"}, device="cpu", smoke=True
    )
    assert [(row["id"].partition(",")[0], row["group"], row["status"]) for row in run.rows] == [
        ("builtin:models::gpt2[test=decode", "generation", "ok"),
        ("builtin:models::neumf[test=eval", "recommendation", "ok"),
        ("builtin:models::neumf[test=train", "recommendation", "ok"),
    ]


ODD = """
    import torch
    from torch import nn

    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(8, 4), nn.Linear(8, 4)

        def forward(self, a, b):
            return {"left": self.first(a), "right": self.second(b / 100)}

    class Swapped(Pair):
        def forward(self, b, a):
            return dict(reversed(super().forward(a, b).items()))

    class Unused(Pair):
        def forward(self, a, b):
            return self.second(b)

    class Box:
        def __init__(self, value):
            self._value, self.itself, self.size = value, self, value.shape[0]

    class Boxed(Pair):
        def forward(self, a, b):
            return self.first(a), Box(self.second(b))

    class Steps(nn.Module):
        def forward(self, x, steps=1):
            assert steps == 50
            return x * steps

    def steps():
        return Steps(), {"steps": 50, "x": torch.ones(2, 8)}

    class Scaling(nn.Module):
        def forward(self, x):
            assert x.abs().max() > 0.1
            x /= 255
            return x

    class Blank(nn.Module):
        def forward(self, x):
            return x, x * torch.nan

    class Recurrent(nn.Module):
        def __init__(self, kind=nn.LSTM):
            super().__init__()
            self.body, self.head = kind(8, 32, batch_first=True), nn.Linear(32, 2)

        def forward(self, x):
            return self.head(self.body(x)[0][:, -1])

    def time_first(batch_size):
        return nn.RNN(8, 4), torch.ones(50, batch_size, 8)

    def plain():
        return Recurrent(nn.RNN)

    def double():
        return nn.Linear(8, 4).double()
"""


@pytest.fixture
def odd():
    write(".", {"odd.py": ODD})
    np.savez("x.npz", x=np.random.default_rng(0).normal(size=(6, 8)))


def test_a_file_whose_code_changes_is_built_again(old_torch, torchscript_files):
    options = {"inputs": "(1,4)", "backend": "torchscript", "reference": torchscript_files / "relu.pt"}
    for file, outputs in {"relu.pt": "match", "tanh.pt": "differ"}.items():
        shutil.copy(torchscript_files / file, "net.pt")
        [row] = smoke("net.pt", **options, python=old_torch).rows
        assert row["runtime"]["cached"] is False
        assert row["outputs"] == outputs


def test_an_output_that_is_all_nan_checks_nothing(odd):
    [row] = smoke("odd.py:Blank", inputs="(1,4)", backend="eager").rows
    assert row["outputs"] == "unchecked"
    assert "output 1 is all NaN" in row["outputs_reason"]


def test_given_inputs_take_the_places_of_the_examples(odd):
    for inputs in ("x.npz", "(3,8)"):
        assert outcomes(smoke("odd.py:steps", inputs=inputs, backend="eager")) == {"eager/fp32": "match"}
    with pytest.raises(abreast.UsageError, match="other arguments would be lost"):
        smoke("odd.py:steps", inputs="(3,8);(3,8)")


def test_a_tensor_inside_an_object_is_an_output(odd, old_torch):
    for options in ({"backend": "torchscript", "python": old_torch}, {"backend": "onnxruntime"}):
        run = smoke("odd.py:Boxed", inputs="(2,8);(2,8)", **options, device="cpu", save_artifacts="out")
        assert set(outcomes(run).values()) == {"match"}, run
    [saved] = Path("out").glob("*/*/model.onnx")
    assert len(onnx_files.tensor_names(saved).outputs) == 2


def test_an_overwritten_input_is_put_back_before_each_call(odd):
    [row] = abreast.model("odd.py:Scaling", inputs="x.npz", backend="eager", max_pairs=5).rows
    assert row["status"] == "ok", row["reason"]
    assert row["outputs"] == "match", row["reason"]
    assert "time" in row["metrics"], row["reason"]


def test_inputs_and_outputs_are_paired_by_name(odd):
    python("""
        import odd, torch
        torch.manual_seed(0)
        names = {"input_names": ["b", "a"], "output_names": ["right", "left"]}
        torch.onnx.export(odd.Swapped(), (torch.ones(2, 8), torch.ones(2, 8)), "swapped.onnx", **names, dynamo=False)
    """)
    draw = np.random.default_rng(0).normal
    np.savez("ab.npz", a=draw(size=(64, 8)), b=100 * draw(size=(64, 8)))
    options = {"backend": "onnxruntime", "device": "cpu", "inputs": "ab.npz", "batch_size": 2}
    assert smoke("swapped.onnx", reference="odd.py:Pair", **options).rows[0]["outputs"] == "match"
    run = smoke("odd.py:Pair", onnx="swapped.onnx", precision="fp32,int8", calibration="ab.npz", **options)
    assert set(outcomes(run).values()) == {"match"}, run


def test_int8_covers_recurrent_layers_or_is_unsupported(odd):
    options = {"inputs": "(2,5,8)", "precision": "int8", "device": "cpu", "tolerance": 0.5}
    assert outcomes(smoke("odd.py:plain", backend="eager", **options)) == {"eager/int8": "unsupported"}
    run = smoke("odd.py:Recurrent", backend="eager,onnxruntime,openvino", **options)
    assert list(outcomes(run).values()) == ["match", "match", "unsupported"], run


def test_a_model_that_is_stored_in_another_precision(odd):
    python("""
        import torch
        torch.export.save(torch.export.export(torch.nn.Linear(8, 4).half(), (torch.ones(2, 8).half(),)), "half.pt2")
    """)
    np.save("x.npy", np.ones((6, 8)))
    run = smoke("half.pt2", inputs="x.npy", backend="eager", precision="fp32,fp16")
    assert outcomes(run) == {"eager/fp32": "unsupported", "eager/fp16": "match"}, run
    assert "is in fp64" in smoke("odd.py:double", inputs="(1,8)", backend="eager").rows[0]["notes"][0]


def test_an_unused_input_and_a_bad_row_stop_nothing(odd, old_torch, torchscript_files):
    shutil.copy(torchscript_files / "unused.pt", ".")
    run = smoke("unused.pt", inputs="(2,3);(2,8)", backend="onnxruntime,openvino", device="cpu", python=old_torch)
    assert set(outcomes(run).values()) == {"match"}, run
    run = smoke("odd.py:steps", backend="compile:nothing,eager")
    assert list(outcomes(run).values()) == ["failed", "match"]


def test_the_batch_of_a_factory_need_not_be_the_first_dimension(odd):
    run = smoke("odd.py:time_first", backend="eager", batch_size=[1, 4])
    assert [(row["params"]["batch_size"], row["outputs"]) for row in run.rows] == [(1, "match"), (4, "match")]


def test_weights_in_constants_are_among_the_files_of_a_model():
    model = onnx.load(doubler())
    weights = onnx.numpy_helper.from_array(np.ones(9), "unused")
    model.graph.node.append(onnx.helper.make_node("Constant", [], ["unused"], value=weights))
    model.graph.ClearField("initializer")
    onnx.save(model, "a.onnx", save_as_external_data=True, location="a.data", size_threshold=0, convert_attribute=True)
    assert [file.name for file in onnx_files.all_files("a.onnx")] == ["a.onnx", "a.data"]
