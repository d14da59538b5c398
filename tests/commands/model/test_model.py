"""The workflow, on backends that need no framework."""

import json
import textwrap
from pathlib import Path

import numpy as np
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
from abreast.commands.model.accuracy import accuracy
from abreast.commands.model.matrix import matrix
from abreast.worker import tensors
from abreast.worker.models import samples
from abreast.worker.models.spec import Input


@pytest.fixture
def model(monkeypatch):
    install_backends(monkeypatch)
    return doubler()


def test_the_fastest_that_is_right_wins(model):
    arguments = ["--backend", "right,quick,wrong", "--precision", "fp32,int8", "--batch-size", "4", "--max-pairs", "40"]
    done = cli(
        "model", model, *arguments, "-k", "fp32", "-k", "quick", "-o", "run.json", "-o", "run.xlsx", "-o", "run.html"
    )
    rows, text = by_variant(abreast.open_run("run.json")), " ".join(done.stdout.split())
    assert (done.returncode, max(map(len, done.stdout.splitlines())) <= 80) == (1, True)
    assert "quick/fp32 is the fastest whose outputs match" in text and "no lossy row is recommended" in text
    quick = rows["quick/fp32"]
    assert (quick["id"], quick["verdict"]) == ("double.onnx[batch_size=4,backend=quick,precision=fp32]", "better")
    assert quick["metrics"]["items_per_s"]["value"] == approx(4 / quick["metrics"]["time"]["mean"])
    assert {"peak_memory", "build_time", "first_call_time", "max_error", "top1_agreement"} < quick["metrics"].keys()
    assert (rows["wrong/fp32"]["outputs"], rows["wrong/fp32"]["metrics"]["max_error"]["value"]) == ("differ", approx(5))
    assert len({row["runtime"]["pid"] for row in rows.values()}) == 4
    assert "WRONG" in [cell for line in openpyxl.load_workbook("run.xlsx")["Summary"].values for cell in line]


@pytest.mark.parametrize("ending", ["npz", "safetensors"])
def test_on_real_inputs_a_lossy_row_can_win_or_miss_its_tolerance(model, ending):
    samples = {"x": np.random.default_rng(0).normal(size=(6, 1000)).astype("float16")}
    np.savez("real.npz", **samples)
    safetensors.numpy.save_file(samples, "real.safetensors")
    options = {"backend": "quick", "precision": "fp32,int8", "inputs": f"real.{ending}", "batch_size": 2}
    if ending == "npz":
        run = abreast.model(model, **options)
        assert "quick/int8 is the fastest" in " ".join(repr(run).split())
    else:
        run = abreast.model(model, **options, tolerance="int8=1%", smoke=True)
        assert (outcomes(run)["quick/int8"], "too lossy" in repr(run)) == ("differ", True)
    lossy = by_variant(run)["quick/int8"]["metrics"]
    assert (lossy["relative_error"]["value"], lossy["top1_agreement"]["calls"], run.exit_status) == (
        approx(0.02, 1e-3),
        6,
        0,
    )


def test_a_row_is_what_it_is_called_or_it_is_not_measured(model):
    run = abreast.model(model, backend="crash,stuck,astray,narrow,right,eager,tensorrt", smoke=True)
    assert list(outcomes(run).values()) == ["failed", "differ", "failed", "unsupported", "match", *["unsupported"] * 2]
    assert (by_variant(run)["astray/fp32"]["reason"][:44], run.exit_status) == (
        "It was to run on cpu, but ran on cuda:0.",
        3,
    )


def test_a_batch_size_that_the_file_does_not_take(model):
    run = abreast.model(doubler("two.onnx", batch=2), backend="right", batch_size=[2, 3], smoke=True)
    assert [(row["status"], row["reason"]) for row in run.rows] == [
        ("ok", None),
        ("unsupported", "The file's input 'x' has the shape (2, 1000), not (3, 1000)."),
    ]


def test_a_missing_package_comes_with_its_command():
    python = make_venv("bare")
    run = abreast.model(doubler(), backend="onnxruntime", python=python)
    assert (run.exit_status, run.rows[0]["status"]) == (3, "unsupported")
    assert run.rows[0]["reason"] == f"It needs numpy. Install with: uv pip install --python {python.absolute()} numpy"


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
        ("model: hf:a\nprecision: fp16\nprecision: fp32", "'precision' stands twice"),
        ("model: hf:a\nbatch_size: [1, 0]", "batch size cannot be '0'"),
        ("model: hf:a\ninputs: (1,3)@fp23", "no dtype 'fp23'"),
        ("model: hf:a\ninputs: [[1, 3]]", "Give one value"),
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


def test_torch_tensorrts_config_for_an_engine():
    text = "backend: [tensorrt]\ninput: {input0: [3, 8, 8], num_inputs: 1}\ncalibration_cache: [a.cache]\nbatch: 4\n"
    text += "model: {filename: models/a.plan, name: net}\nruntime: {device: 1, precision: [fp32, half]}"
    write(".", {"config/a.yml": text, "models/a.plan": ""})
    [found], _ = config.read(Path("config/a.yml"), {})
    assert (found.model.kind, found.precision, found.device, found.batch_size) == (
        "engine",
        ["fp32", "fp16"],
        "cuda:1",
        [4],
    )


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
    done = cli("model", *arguments)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


@given(
    st.lists(
        st.tuples(st.lists(st.integers(1, 999), max_size=4), st.sampled_from(["", "fp32", "int64", "bf16"])), min_size=1
    )
)
def test_shapes_are_read_as_written(inputs):
    text = "; ".join(f"{tuple(shape)}{'@' if dtype else ''}{dtype}" for shape, dtype in inputs)
    found = matrix({"model": "hf:a", "inputs": text}, Path()).inputs
    assert [(list(one.shape), bool(one.dtype)) for one in found] == [(shape, bool(dtype)) for shape, dtype in inputs]


def judged(expected, actual, tolerance):
    return accuracy(*([[tensors.pack(array) for array in side]] for side in (expected, actual)), tolerance, False)


def test_a_good_cosine_hides_no_large_error():
    expected = np.random.default_rng(0).normal(size=(1, 50_000)).astype("float32")
    actual = expected.copy()
    actual[0, 7] += 5
    metrics, fault = judged([expected], [actual], 5e-2)
    assert (metrics["relative_error"]["value"] < 5e-2, metrics["max_error"]["value"]) == (True, approx(5))
    assert "[0, 7]" in fault


@given(st.floats(1e-20, 1e10), st.floats(0, 0.2))
def test_the_error_is_relative_to_each_output(scale, error):
    large, small = (np.linspace(-1, 1, 50) * size for size in (1e12, scale))
    metrics, fault = judged([large, small], [large, small * (1 + error)], 0.1)
    assert metrics["relative_error"]["value"] == approx(error, abs=1e-9)
    assert bool(fault) == (error > 0.1) or error == approx(0.1)


@pytest.mark.parametrize("actual", [[np.full(3, np.nan)], [np.ones((1, 3))], [np.ones(3)] * 2])
def test_what_has_no_error_to_speak_of_is_wrong(actual):
    metrics, fault = judged([np.ones(3)], actual, 0.5)
    assert (metrics, bool(fault)) == ({}, True)


def test_whole_numbers_of_a_lossy_row_are_judged_by_the_share_that_differ():
    sides = [[[tensors.pack(np.arange(100).clip(least))]] for least in (0, 4)]
    metrics, fault = accuracy(*sides, 0.05, False, is_lossy=True)
    assert (metrics["relative_error"]["value"], fault) == (0.04, None)
    assert accuracy(*sides, 0.03, False, is_lossy=True).fault and accuracy(*sides, 0.05, False).fault


def test_random_inputs_keep_their_shapes_and_hide_nothing():
    inputs = [Input("query", "float32", (1, 4)), Input("pad_mask", "bool", (8, 4))]
    query, mask = next(samples._random(inputs, None, 128).batches())
    assert (query.shape, mask.shape, mask.all()) == ((1, 4), (8, 4), False)


def test_a_files_fixed_batch_size_is_the_default(model):
    np.savez("x.npz", x=np.ones((6, 1000)))
    [row] = abreast.model(doubler("two.onnx", batch=2), backend="right", inputs="x.npz", smoke=True).rows
    assert (row["case"], row["outputs"]) == ("two.onnx[batch_size=2]", "match")


def test_a_config_says_where_artifacts_go():
    write(".", {"sub/a.yml": f"model: ../{doubler()}\nbackend: onnxruntime\nsave_artifacts: out\nsmoke: true"})
    abreast.run("sub/a.yml")
    assert list(Path("sub/out").glob("*/*/double.onnx"))


def test_the_samples_past_the_last_whole_batch_are_checked_too():
    batches = samples.InputSamples([np.arange(5)], None, 3, [True]).batches()
    assert [batch[0].tolist() for batch in batches] == [[0, 1, 2], [3, 4, 0]]
