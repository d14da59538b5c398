"""Tiny models on the real runtimes."""

import fcntl
import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import cli, make_venv, write
from models import NETS, by_variant, doubler, outcomes, python

import abreast
from abreast.worker.models import onnx_files
from abreast.worker.models.torch_compat import LAST_TORCH_WITH_TORCHSCRIPT

pytestmark = pytest.mark.full


@pytest.fixture(scope="session")
def old_torch(tmp_path_factory):
    """The interpreter of an environment with the last torch that has TorchScript, and without torchao."""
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
            python("import onnx, onnxscript, torch.onnx", interpreter)  # writes bytecode, which workers do not
            (folder / "ready").touch()
    return interpreter


@pytest.fixture(autouse=True)
def nets(isolated):
    write(".", {"nets.py": NETS})


def smoke(model, **options):
    return abreast.model(model, smoke=True, **options)


def test_every_backend_matches_and_is_built_once():
    run = smoke("nets.py:convolutional", batch_size=2, threads=1, device="cpu", save_artifacts="out")
    ran = ["eager", "compile", "aoti", "onnxruntime", "openvino", "iree"]
    assert {name[:-5]: outcome for name, outcome in outcomes(run).items()} == dict.fromkeys(
        ran, "match"
    ) | dict.fromkeys(["torchscript", "cudagraph", "tensorrt", "torch-tensorrt"], "unsupported"), run
    assert "needs torch 2.15 or older" in by_variant(run)["torchscript/fp32"]["reason"]
    runtimes = {name: by_variant(run)[f"{name}/fp32"]["runtime"] for name in ran}
    assert {(own["device"], own["precision"], own["threads"]) for own in runtimes.values()} == {("cpu", "fp32", 1)}
    assert "--iree-llvmcpu-target-cpu=host" in runtimes["iree"]["flags"]
    assert (runtimes["compile"]["graphs"], runtimes["compile"]["cached"], run.exit_status) == (1, False, 0)

    again = smoke("nets.py:convolutional", batch_size=2, threads=1, device="cpu", backend=ran[:0:-1])
    assert [(row["outputs"], row["runtime"]["cached"]) for row in again.rows] == [("match", True)] * 5
    for file, backend in {"model.onnx": "onnxruntime", "model.pt2": "aoti"}.items():
        [saved] = Path("out").glob(f"*/{backend}-fp32-batch2/{file}")
        handed = smoke(saved, backend=backend, reference="nets.py:convolutional", batch_size=2, device="cpu")
        assert outcomes(handed) == {f"{backend}/fp32": "match"}, handed


def test_torchscript_matches_and_is_built_once_on_an_older_torch(old_torch):
    options = {"batch_size": 2, "threads": 1, "device": "cpu", "backend": "torchscript", "python": old_torch}
    for is_cached in (False, True):
        [row] = smoke("nets.py:convolutional", **options).rows
        runtime = row["runtime"]
        assert (row["outputs"], runtime["cached"]) == ("match", is_cached), row
        assert (runtime["device"], runtime["precision"], runtime["threads"]) == ("cpu", "fp32", 1)


def test_a_torchscript_file_says_which_torch_it_needs(old_torch):
    python("import torch; torch.jit.script(torch.nn.ReLU()).save('net.jit.pt')", old_torch)
    with pytest.raises(abreast.UsageError, match=r"Cannot load net\.jit\.pt\. TorchScript needs torch 2\.15 or older"):
        smoke("net.jit.pt", inputs="(1,4)")


def test_without_torchao_only_torchscript_has_int8(old_torch):
    options = {"inputs": "(4,32)", "precision": "int8", "device": "cpu", "python": old_torch}
    run = smoke("nets.py:dense", backend="eager,torchscript", **options)
    assert outcomes(run) == {"eager/int8": "unsupported", "torchscript/int8": "match"}, run
    assert "It needs torchao. Install with:" in run.rows[0]["reason"]
    assert run.rows[1]["runtime"]["quantiser"] == "torch.ao"


def test_int8_checks_that_torchao_quantised_the_layers():
    code = """
        import nets, torchao.quantization

        torchao.quantization.quantize_ = lambda *args: None
        make = nets.dense
    """
    write(".", {"idle.py": code})
    [row] = smoke("idle.py:make", inputs="(4,32)", backend="eager", precision="int8", device="cpu").rows
    assert (row["status"], row["reason"]) == ("unsupported", "torchao left 2 of the model's 2 Linear layers in fp32.")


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
    assert (list(errors), outcomes(run)["eager/tf32"]) == (["fp16", "fp32", "bf16", "autocast", "int8"], "unsupported")
    assert 0 == errors["fp32"] < errors["fp16"] < min(errors["bf16"], errors["autocast"], errors["int8"])
    assert by_variant(run)["eager/int8"]["runtime"]["quantiser"].startswith("torchao ")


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


def test_a_changed_model_is_built_again(old_torch):
    def row(factor, extra=""):
        helper = f"import torch\nclass Net(torch.nn.Linear):\n def forward(s, x): return super().forward(x{extra})"
        write(".", {"helper.py": helper, "own.py": "import helper, torch\n\ndef make():\n net = helper.Net(4, 4)\n"})
        Path("own.py").write_text(
            Path("own.py").read_text() + " net.bias.data += float(open('bias').read())\n return net"
        )
        Path("bias").write_text(str(factor))
        [found] = smoke("own.py:make", inputs="(1,4)", backend="torchscript", python=old_torch).rows
        return found["outputs"], found["runtime"]["cached"]

    assert [row(1.0), row(2.0), row(2.0, ".clone()")] == [("match", False)] * 3


def test_keyword_inputs_and_nested_outputs(old_torch):
    for options in ({"backend": "torchscript", "python": old_torch}, {"backend": "onnxruntime"}):
        run = smoke("nets.py:named", **options, batch_size=3, device="cpu")
        assert set(outcomes(run).values()) == {"match"}, run


def test_random_outputs_are_unchecked():
    [row] = smoke("nets.py:noisy", inputs="(1,32)", backend="eager").rows
    assert (row["outputs"], "other outputs each time" in row["outputs_reason"]) == ("unchecked", True)


def test_torchs_files_with_torch_tensorrts_flags_and_config(old_torch):
    python("import nets, torch; torch.jit.script(nets.convolutional()[0].eval()).save('net.jit.pt')", old_torch)
    python("""
        import nets, torch
        net, example = nets.convolutional()
        torch.export.save(torch.export.export(net.eval(), example), "net.pt2")
    """)
    flags = ["--model", "net.jit.pt", "--inputs=(2, 3, 16, 16)", "--batch_size", "2", "--truncate", "--iterations", "5"]
    done = cli(
        "model",
        *flags,
        f"--python={old_torch}",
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


def test_a_file_whose_code_changes_is_built_again(old_torch):
    code = "import torch\nfor name in ('ReLU', 'Tanh'): torch.jit.script(getattr(torch.nn, name)()).save(name)"
    python(code, old_torch)
    for name in ("ReLU", "Tanh"):
        Path("net.pt").write_bytes(Path(name).read_bytes())
        run = smoke("net.pt", inputs="(1,4)", backend="torchscript", reference="ReLU", python=old_torch)
        assert (run.rows[0]["runtime"]["cached"], run.rows[0]["outputs"] == "match") == (False, name == "ReLU")


def test_an_output_that_is_all_nan_checks_nothing(odd):
    [row] = smoke("odd.py:Blank", inputs="(1,4)", backend="eager").rows
    assert (row["outputs"], "output 1 is all NaN" in row["outputs_reason"]) == ("unchecked", True)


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
    assert len(onnx_files.ports(saved).outputs) == 2


def test_an_overwritten_input_is_put_back_before_each_call(odd):
    [row] = abreast.model("odd.py:Scaling", inputs="x.npz", backend="eager").rows
    assert (row["status"], row["outputs"], "time" in row["metrics"]) == ("ok", "match", True), row["reason"]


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


def test_a_models_own_precision(odd):
    python("""
        import torch
        torch.export.save(torch.export.export(torch.nn.Linear(8, 4).half(), (torch.ones(2, 8).half(),)), "half.pt2")
    """)
    np.save("x.npy", np.ones((6, 8)))
    run = smoke("half.pt2", inputs="x.npy", backend="eager", precision="fp32,fp16")
    assert outcomes(run) == {"eager/fp32": "unsupported", "eager/fp16": "match"}, run
    assert "is in fp64" in smoke("odd.py:double", inputs="(1,8)", backend="eager").rows[0]["notes"][0]


def test_an_unused_input_and_a_bad_row_stop_nothing(odd, old_torch):
    python("import odd, torch; torch.jit.script(odd.Unused()).save('unused.pt')", old_torch)
    run = smoke("unused.pt", inputs="(2,3);(2,8)", backend="onnxruntime,openvino", device="cpu", python=old_torch)
    assert set(outcomes(run).values()) == {"match"}, run
    run = smoke("odd.py:steps", backend="compile:nothing,eager")
    assert list(outcomes(run).values()) == ["failed", "match"]


def test_a_factorys_batch_need_not_be_the_first_dimension(odd):
    run = smoke("odd.py:time_first", backend="eager", batch_size=[1, 4])
    assert [(row["params"]["batch_size"], row["outputs"]) for row in run.rows] == [(1, "match"), (4, "match")]


def test_weights_in_constants_are_among_a_files_own():
    model = onnx.load(doubler())
    weights = onnx.numpy_helper.from_array(np.ones(9), "unused")
    model.graph.node.append(onnx.helper.make_node("Constant", [], ["unused"], value=weights))
    model.graph.ClearField("initializer")
    onnx.save(model, "a.onnx", save_as_external_data=True, location="a.data", size_threshold=0, convert_attribute=True)
    assert [file.name for file in onnx_files.files("a.onnx")] == ["a.onnx", "a.data"]
