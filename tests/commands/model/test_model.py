"""`abreast model` on backends that need no framework: its options, configs, accuracy and report."""

import json
import logging
import textwrap
from pathlib import Path

import numpy as np
import onnx
import openpyxl
import pytest
import safetensors.numpy
from helpers import cli, make_venv, write
from hypothesis import given
from hypothesis import strategies as st
from models import by_variant, doubler, install_backends, outcomes
from pytest import approx

import abreast
from abreast.commands.model import config
from abreast.commands.model.matrix import read_matrix
from abreast.commands.model.result import ModelRun
from abreast.results.row import new_metric, new_row
from abreast.worker.models import samples
from abreast.worker.models.artifacts import ArtifactCache
from abreast.worker.models.spec import TensorSpec


@pytest.fixture
def model(monkeypatch):
    install_backends(monkeypatch)
    return doubler()


@pytest.mark.full
def test_the_fastest_that_is_right_wins(model):
    arguments = ["--backend", "right,quick,wrong", "--precision", "fp32,int8", "--batch-size", "4", "--max-pairs", "40"]
    process = cli(
        "model", model, *arguments, "-k", "fp32", "-k", "quick", "-o", "run.json", "-o", "run.xlsx", "-o", "run.html"
    )
    rows = by_variant(abreast.open_run("run.json"))
    text = " ".join(process.stdout.split())
    assert process.returncode == 1
    assert max(map(len, process.stdout.splitlines())) <= 80
    assert "quick/fp32 is the fastest whose outputs match" in text
    assert "no lossy row is recommended" in text
    quick = rows["quick/fp32"]
    assert quick["id"] == "double.onnx[batch_size=4,backend=quick,precision=fp32]"
    assert quick["verdict"] == "better"
    assert quick["metrics"]["items_per_s"]["value"] == approx(4 / quick["metrics"]["time"]["mean"])
    assert {"peak_memory", "build_time", "first_call_time", "max_error", "top1_agreement"} < quick["metrics"].keys()
    assert rows["wrong/fp32"]["outputs"] == "differ"
    assert rows["wrong/fp32"]["metrics"]["max_error"]["value"] == approx(5)
    assert len({row["runtime"]["pid"] for row in rows.values()}) == 4
    assert "WRONG" in [cell for line in openpyxl.load_workbook("run.xlsx")["Summary"].values for cell in line]


@pytest.mark.full
@pytest.mark.parametrize("ending", ["npz", "safetensors"])
def test_on_real_inputs_a_lossy_row_can_win_or_miss_its_tolerance(model, ending):
    arrays = {"x": np.random.default_rng(0).normal(size=(6, 1000)).astype("float16")}
    np.savez("real.npz", **arrays)
    safetensors.numpy.save_file(arrays, "real.safetensors")
    options = {"backend": "quick", "precision": "fp32,int8", "inputs": f"real.{ending}", "batch_size": 2}
    if ending == "npz":
        run = abreast.model(model, **options)
        assert "quick/int8 is the fastest" in " ".join(repr(run).split())
    else:
        run = abreast.model(model, **options, tolerance="int8=1%", smoke=True)
        assert outcomes(run)["quick/int8"] == "differ"
        assert "too lossy" in repr(run)
    lossy = by_variant(run)["quick/int8"]["metrics"]
    assert lossy["relative_error"]["value"] == approx(0.02, 1e-3)
    assert lossy["top1_agreement"]["calls"] == 6
    assert run.exit_status == 0


@pytest.mark.full
def test_a_row_is_measured_only_if_it_runs_as_its_label_says(model):
    run = abreast.model(model, backend="crash,stale,wrongdevice,wrongprecision,right,eager,tensorrt", smoke=True)
    assert list(outcomes(run).values()) == ["failed", "differ", "failed", "unsupported", "match", *["unsupported"] * 2]
    assert by_variant(run)["wrongdevice/fp32"]["reason"] == "The backend was asked for cpu, but ran on cuda:0."
    assert run.exit_status == 3


@pytest.mark.full
def test_a_batch_size_that_the_file_does_not_take(model):
    run = abreast.model(doubler("two.onnx", batch=2), backend="right", batch_size=[2, 3], smoke=True)
    assert [(row["status"], row["reason"]) for row in run.rows] == [
        ("ok", None),
        ("unsupported", "The file's input 'x' has the shape (2, 1000), not (3, 1000)."),
    ]


@pytest.mark.full
def test_a_missing_package_comes_with_its_command():
    python = make_venv("bare")
    run = abreast.model(doubler(), backend="onnxruntime", python=python)
    assert run.exit_status == 3
    assert run.rows[0]["status"] == "unsupported"
    assert (
        run.rows[0]["reason"]
        == f"numpy is not installed. Install with: uv pip install --python {python.absolute()} numpy"
    )


@pytest.mark.full
def test_a_config_of_several_models(model):
    Path("sub folder").mkdir()
    doubler("sub folder/other.onnx", width=8)
    yaml = """
        smoke: true
        backend: [right, quick]
        models:
          - ../double.onnx
          - {model: other.onnx, name: small, batch-size: [1, 2], backend: right}
    """
    toml = 'smoke = true\nbackend = "right,quick"\n[[models]]\nmodel = "../double.onnx"\n[[models]]\n'
    toml += 'model = "other.onnx"\nname = "small"\nbatch_size = [1, 2]\nbackend = ["right"]\n'
    Path("sub folder/a.yaml").write_text(textwrap.dedent(yaml), encoding="utf-8-sig", newline="\r\n")
    Path("sub folder/a.toml").write_text(toml)
    for name in ("a.yaml", "a.toml"):
        rows = json.loads(cli("run", f"sub folder/{name}", "--format", "json").stdout)["rows"]
        assert [(row["case"], row["outputs"]) for row in rows] == [
            *[("double.onnx[batch_size=1]", "match")] * 2,
            ("small[batch_size=1]", "match"),
            ("small[batch_size=2]", "match"),
        ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: hf:a\nbacknd: eager", "no key 'backnd'. Did you mean 'backend'"),
        ("models: [{model: 'hf:a', precison: fp16}]", "Model 1 has no key 'precison'. Did you mean 'precision'"),
        ("model: hf:a\nprecision: fp61", "no precision 'fp61'"),
        ("model: hf:a\nprecision: fp16\nprecision: fp32", "'precision' appears twice"),
        ("model: hf:a\nbatch_size: [1, 0]", "batch size cannot be '0'"),
        ("model: hf:a\ninputs: (1,3)@fp23", "no dtype 'fp23'"),
        ("model: hf:a\ninputs: [[1, 3]]", "Give one value"),
        ("model: hf:a\nseq_len: 0", "seq_len cannot be 0. Give a whole number from 1 to"),
        ("model: hf:a\nthreads: true", "threads cannot be True. Give a whole number from 1 to"),
        ("model: hf:a\nrandom_weights: maybe", "random_weights cannot be 'maybe'. Give true or false"),
        ("model: hf:a\nprecision: fp16:static", "Only int8 has recipes"),
        ("model: hf:a\nprecision: int8:statik", "Did you mean 'static'"),
        ("model: hf:a\nrequire: top1_agreement=0.9", "require cannot be"),
        ("model: hf:a\nrequire: accuracy>=nan", "require cannot be"),
        ("model: hf:a\nmetric: score", "Write file.py:function"),
        ("model: hf:a\ntask: regression", "Choose from: classes"),
        ("model: hf:a\ninputs: gone.txt", "There is no file gone.txt"),
        ("model: gone.onnx", "There is no model gone.onnx"),
        ("model: !!python/object/apply:print [1]", "could not determine a constructor"),
        ("model: {filename: a.pt}\ninput: {input0: [1], num_input: 1}", "Did you mean 'num_inputs'"),
        ("model: hf:a\ninput: x.npz", "Did you mean 'inputs'"),
        ("backend: eager", "Give either"),
        ("", "must be a table"),
        ("[" * 5000, "nested too deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_a_config_is_checked_strictly(text, message):
    Path("a.yml").write_text(text)
    with pytest.raises(abreast.UsageError, match=f"^a.yml.*{message}"):
        abreast.run("a.yml")


def test_a_torch_tensorrt_config_for_an_engine():
    text = "backend: [tensorrt]\ninput: {input0: [3, 8, 8], num_inputs: 1}\ncalibration_cache: [a.cache]\nbatch: 4\n"
    text += "model: {filename: models/a.plan, name: net}\nruntime: {device: 1, precision: [fp32, half]}"
    write(".", {"config/a.yml": text, "models/a.plan": ""})
    [matrix] = config.read_config(Path("config/a.yml"), {}).matrices
    assert matrix.source.kind == "engine"
    assert matrix.precisions == ["fp32", "fp16"]
    assert matrix.device == "cuda:1"
    assert matrix.batch_sizes == [4]


@pytest.mark.full
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["double.onnx", "--backend", "onxruntime"], "Did you mean 'onnxruntime'"),
        (["double.onnx", "--inputs", "other.npz"], "holds a, b, but the model takes x"),
        (["double.onnx", "--inputs", "objects.npz"], "holds Python objects"),
        (["double.onnx", "--save-artifacts", "other.npz/out"], "Cannot write"),
        (["cut.onnx"], "not a whole ONNX file"),
        (["alone/double.onnx"], "double.onnx.data, which is not beside it"),
        (["other.npz"], "load it in a function"),
    ],
)
def test_bad_input_names_its_cause(arguments, message):
    whole = Path(doubler()).read_bytes()
    Path("cut.onnx").write_bytes(whole[:50])
    Path("alone").mkdir()
    Path("alone/double.onnx").write_bytes(whole)
    np.savez("other.npz", a=np.ones(1), b=np.ones(1))
    np.savez("objects.npz", x=np.array([{}]))
    process = cli("model", *arguments)
    assert process.returncode == 2, process.stderr
    assert message in process.stderr, process.stderr


@given(
    st.lists(
        st.tuples(st.lists(st.integers(1, 999), max_size=4), st.sampled_from(["", "fp32", "int64", "bf16"])), min_size=1
    )
)
def test_shapes_are_read_as_written(inputs):
    text = "; ".join(f"{tuple(shape)}{'@' if dtype else ''}{dtype}" for shape, dtype in inputs)
    specs = read_matrix({"model": "hf:a", "inputs": text}, Path()).inputs
    assert [list(spec.shape) for spec in specs] == [shape for shape, _ in inputs]
    assert [bool(spec.dtype) for spec in specs] == [bool(dtype) for _, dtype in inputs]


def test_random_inputs_keep_their_shapes_and_hide_nothing():
    inputs = [TensorSpec("query", "float32", (1, 4)), TensorSpec("pad_mask", "bool", (8, 4))]
    query, mask = samples.draw_random(inputs, None, 128).first_batch()
    assert query.shape == (1, 4)
    assert mask.shape == (8, 4)
    assert not mask.all()


@pytest.mark.full
def test_a_files_fixed_batch_size_is_the_default(model):
    np.savez("x.npz", x=np.ones((6, 1000)))
    [row] = abreast.model(doubler("two.onnx", batch=2), backend="right", inputs="x.npz", smoke=True).rows
    assert row["case"] == "two.onnx[batch_size=2]"
    assert row["outputs"] == "match"


@pytest.mark.full
def test_each_length_and_number_of_threads_is_a_case():
    ports = [[onnx.helper.make_tensor_value_info(name, onnx.TensorProto.INT64, ["batch", "length"])] for name in "xy"]
    graph = onnx.helper.make_graph([onnx.helper.make_node("Neg", ["x"], ["y"])], "net", *ports)
    onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)], ir_version=9), "a.onnx")
    run = abreast.model("a.onnx", backend="onnxruntime", seq_len="4,8", threads=[1, 2], smoke=True, select="len=8")
    assert [(row["case"], row["runtime"]["input_shapes"], row["runtime"]["threads"]) for row in run.rows] == [
        ("a.onnx[batch_size=1,seq_len=8,threads=1]", "(1,8)@int64", 1),
        ("a.onnx[batch_size=1,seq_len=8,threads=2]", "(1,8)@int64", 2),
    ]
    with pytest.raises(abreast.UsageError, match="--seq-len does not change the inputs"):
        abreast.model(doubler(), seq_len=[4, 8])


@pytest.mark.full
def test_a_config_says_where_artifacts_go():
    write(".", {"sub/a.yml": f"model: ../{doubler()}\nbackend: onnxruntime\nsave_artifacts: out\nsmoke: true"})
    abreast.run("sub/a.yml")
    assert list(Path("sub/out").glob("*/*/double.onnx"))


def test_the_samples_past_the_last_whole_batch_are_checked_too():
    batches = samples.InputSamples([np.arange(5)], None, 3, [True]).batches()
    assert [batch[0].tolist() for batch in batches] == [[0, 1, 2], [3, 4, 0]]


def timed_row(variant, ratio, outputs="match", **fields):
    """Return a row whose time is `ratio` times the baseline's, give or take 5%."""
    time = new_metric("time", mean=ratio * 1e-3)
    if ratio != 1:
        time.update(ratio=ratio, interval=[ratio * 0.95, ratio * 1.05], verdict="better")
    return new_row("net", {"time": time}, variant=variant, baseline=ratio == 1, outputs=outputs, **fields)


def closing_sentence(*rows):
    return ModelRun(started="", ending="complete", rows=list(rows)).report().closing


def test_the_winner_is_known_to_be_right_and_is_named_with_its_ties():
    sentence = closing_sentence(
        timed_row("base", 1),
        timed_row("wrong", 0.1, "differ"),
        timed_row("unchecked", 0.2, "unchecked"),
        timed_row("lossy", 0.3, lossy=True, runtime={"inputs": "random"}),
        timed_row("close", 0.52),
        timed_row("best", 0.5),
    )
    assert sentence.startswith("net: best is the fastest whose outputs match")
    assert "2.0 times as fast as base; it cannot be told from close." in sentence


@pytest.mark.parametrize(("samples", "winner"), [(1, "base"), (50, "lossy")])
def test_a_lossy_row_wins_on_an_example_only_if_that_has_several_samples(samples, winner):
    runtime = {"inputs": "example", "samples": samples, "available_samples": samples, "input_shapes": "(1,4)@float32"}
    rows = [timed_row("base", 1, runtime=runtime), timed_row("lossy", 0.3, lossy=True, runtime=runtime)]
    report = ModelRun(started="", ending="complete", rows=rows).report()
    assert report.closing.startswith(f"net: {winner} is the fastest")
    assert f"judged on the model's example ({samples} sample" in report.notes[0]


def test_the_chart_draws_accuracy_against_speed_and_marks_rejected_rows():
    rows = [timed_row("base", 1), timed_row("good", 0.5), timed_row("ruined", 0.1, "differ", lossy=True)]
    for row, agreement in zip(rows, [1, 0.97, 0.56], strict=True):
        row["metrics"]["top1_agreement"] = new_metric("top1_agreement", value=agreement, calls=1)
    report = ModelRun(started="", ending="complete", rows=rows).report()
    chart = report.charts(report)[0]
    assert {
        series.name: [(point.label, point.y, point.tone) for point in series.points] for series in chart.series
    } == {
        "fastest that matches": [("good", 0.97, "good")],
        "matches": [("base", 1, "plain")],
        "too lossy": [("ruined", 0.56, "unsure")],
    }


@pytest.mark.full
def test_labels_and_the_users_metric_set_the_verdict(model):
    x = np.random.default_rng(0).normal(size=(5, 1000))
    metric = """
        def gain(outputs, reference, inputs, labels):
            assert len(outputs) == len(inputs) == len(labels) == 5
            return (outputs / reference).mean()
    """
    write(".", {"labels.txt": "\n".join(map(str, [*x.argmax(1)[:4], 0])), "mine.py": metric})
    options = {"backend": "quick", "precision": "fp32,int8", "inputs": {"x": x}, "batch_size": 2, "smoke": True}
    run = abreast.model(model, **options, labels="labels.txt", metric="mine.py:gain", require="gain<1.01")
    exact, lossy = run.rows
    assert exact["outputs"] == "match"
    assert lossy["outputs_reason"] == "The gain is 1.02, and the limit is gain<1.01."
    assert lossy["metrics"]["accuracy"]["value"] == 0.8
    assert lossy["runtime"]["input_shapes"] == "(2,1000)@float32"
    assert "judged on real inputs (5 samples)" in " ".join(repr(run).split())
    assert run.exit_status == 0


def test_no_row_wins_if_none_was_checked():
    assert closing_sentence(timed_row("base", 1, "unchecked")) == "net: no row is known to be right."


def test_an_unknown_keyword_gets_a_suggestion():
    with pytest.raises(abreast.UsageError, match="Did you mean 'backend'"):
        abreast.model("hf:a", backends="eager")


@pytest.mark.full
def test_run_passes_its_settings_on_with_a_config(model):
    write(".", {"a.yml": f"model: {model}\nbackend: [right, quick]\nmetadata: {{source: config}}"})
    run = abreast.run("a.yml", smoke=True, select="quick", metadata={"source": "call"}, device="cpu", build=False)
    assert outcomes(run) == {"quick/fp32": "match"}
    assert run.metadata == {"source": "call"}


def test_the_cache_says_why_it_builds():
    def miss_reason(case, key, build=lambda folder: None):
        cache = ArtifactCache(Path("model", case))
        return cache.used[cache.get("onnx", build, key)].miss_reason

    assert "none is cached" in miss_reason("a", "fp32")
    assert miss_reason("a", "fp32") is None
    assert "other options" in miss_reason("a", "fp16")
    assert "other weights, code or input shapes" in miss_reason("b", "fp32")
    with pytest.raises(ZeroDivisionError):
        miss_reason("b", "fp16", lambda folder: 1 / 0)
    assert "did not finish" in miss_reason("b", "fp16")


@pytest.mark.full
def test_the_log_gives_each_decision_and_its_reason(caplog):
    caplog.set_level(logging.INFO, "abreast")
    options = {"backend": "onnxruntime,eager", "precision": "int8", "device": "cpu", "smoke": True}
    file = doubler("logged.onnx", width=8)
    for _ in range(2):
        abreast.model(file, **options)
    assert "logged.onnx[batch_size=1]: the device is cpu, because it was asked for." in caplog.text
    assert "the inputs are random, in the shapes that the model gives: (1,8)@float32." in caplog.text
    assert "eager/int8: unsupported. The backend needs a PyTorch model" in caplog.text
    assert "onnxruntime/int8: built onnx-int8, because none is cached" in caplog.text
    assert "onnxruntime/int8: took onnx-int8 from the cache" in caplog.text
