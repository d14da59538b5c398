"""How a row's outputs are judged, and how labels and texts are read."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy.special import rel_entr, softmax

import abreast
from abreast.commands.model.accuracy import Criteria, check_names, judge_accuracy
from abreast.commands.model.limits import Limit, read_limit
from abreast.worker.models import calibration, output_tasks, raw_inputs, samples, user_metric
from abreast.worker.models.sources import LoadedModel
from abreast.worker.models.spec import OutputTask, Reference


def judge(expected, actual, tolerance, is_lossy=False):
    """Judge the plain values of a single batch."""
    reference = Reference([samples.pack_batch(expected)], [OutputTask("values")] * len(expected), 1, 1)
    return judge_accuracy(reference, [samples.pack_batch(actual)], Criteria(tolerance, is_lossy))


def test_a_small_relative_error_hides_no_wrong_element():
    expected = np.random.default_rng(0).normal(size=(1, 50_000)).astype("float32")
    actual = expected.copy()
    actual[0, 7] += 5
    metrics, mismatch, *_ = judge([expected], [actual], 5e-2)
    assert metrics["relative_error"]["value"] < 5e-2
    assert metrics["max_error"]["value"] == approx(5)
    assert "[0, 7]" in mismatch


@given(st.floats(1e-20, 1e10), st.floats(0, 0.2))
def test_the_error_is_relative_to_each_output(scale, error):
    large, small = (np.linspace(-1, 1, 50) * size for size in (1e12, scale))
    metrics, mismatch, *_ = judge([large, small], [large, small * (1 + error)], 0.1)
    assert metrics["relative_error"]["value"] == approx(error, abs=1e-9)
    assert bool(mismatch) == (error > 0.1) or error == approx(0.1)


@pytest.mark.parametrize("actual", [[np.full(3, np.nan)], [np.ones((1, 3))], [np.ones(3)] * 2])
def test_nan_or_other_shapes_are_wrong_and_have_no_error(actual):
    metrics, mismatch, *_ = judge([np.ones(3)], actual, 0.5)
    assert metrics == {}
    assert mismatch


def test_whole_numbers_of_a_lossy_row_are_judged_by_the_share_that_differ():
    expected, actual = [np.arange(100)], [np.arange(100).clip(4)]
    metrics, mismatch, *_ = judge(expected, actual, 0.05, is_lossy=True)
    assert metrics["relative_error"]["value"] == 0.04
    assert mismatch is None
    assert judge(expected, actual, 0.03, is_lossy=True).mismatch
    assert judge(expected, actual, 0.05).mismatch


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def reference_of(expected, name="logits", **fields):
    outputs = [samples.pack_batch([expected])]
    tasks = output_tasks.find_tasks(LoadedModel(), [name], outputs, None)
    return Reference(outputs, tasks, len(expected), len(expected))._replace(**fields)


def judge_int8(expected, actual, name="logits", require=(), **fields):
    criteria = Criteria(0.1, is_lossy=True, required=list(map(read_limit, require)))
    return judge_accuracy(reference_of(expected, name, **fields), [samples.pack_batch([actual])], criteria)


@pytest.mark.parametrize("inputs", ["real", "random"])
@pytest.mark.parametrize("name", ["logits", ""])
@pytest.mark.parametrize("shape", [(40, 50), (4, 10, 50), (2, 10, 5000)])
def test_a_common_offset_hides_no_ruined_scores(shape, name, inputs):
    expected = 3 * normal(*shape) - 100
    accuracy = judge_int8(expected, expected + 2 * normal(*shape, seed=1), name, inputs=inputs)
    assert accuracy.metrics["relative_error"]["value"] < 0.03
    assert accuracy.mismatch
    assert not accuracy.is_broken


@pytest.mark.parametrize("name", ["logits", ""])
def test_a_classifier_that_agrees_on_97_percent_matches_unless_more_is_required(name):
    expected = 2 * normal(200, 2)
    actual = np.concatenate([expected[:6, ::-1], expected[6:]])
    accuracy = judge_int8(expected, actual, name)
    assert accuracy.metrics["relative_error"]["value"] > 0.1
    assert accuracy.metrics["top1_agreement"]["value"] == 0.97
    assert accuracy.mismatch is None
    assert "top1_agreement>=0.99" in judge_int8(expected, actual, name, ["top1_agreement >= 99%"]).mismatch


@given(st.integers(0, 1000), st.integers(2, 9), st.booleans())
def test_scores_are_compared_at_every_position_but_padding(seed, classes, are_probabilities):
    expected, actual = normal(3, 5, classes, seed=seed), normal(3, 5, classes, seed=seed + 1)
    mask = np.arange(5) < np.array([[5], [1], [3]])
    divergence = rel_entr(softmax(expected, -1), softmax(actual, -1)).sum(-1)[mask].mean()
    if are_probabilities:
        expected, actual = softmax(expected, -1), softmax(actual, -1)
    metrics = judge_int8(expected, actual, masks=samples.pack_batch([mask])).metrics
    assert metrics["kl_divergence"]["value"] == approx(divergence, rel=1e-3)
    assert metrics["top1_agreement"]["value"] == approx((expected.argmax(-1) == actual.argmax(-1))[mask].mean())
    assert metrics["top1_agreement"]["calls"] == 9


def test_a_forbidden_class_must_stay_forbidden_and_an_allowed_one_allowed():
    expected = normal(30, 4)
    expected[:, 0] = -np.inf
    assert judge_int8(expected, expected).mismatch is None
    assert "top-1" in judge_int8(expected, np.nan_to_num(expected, neginf=5)).mismatch
    assert judge_int8(expected, np.roll(expected, 1, axis=1)).is_broken


def test_the_repeats_that_fill_the_last_batch_are_not_counted():
    expected = normal(4, 3)
    agreement = judge_int8(expected, expected * [[1], [1], [1], [-1]], samples=3).metrics["top1_agreement"]
    assert (agreement["value"], agreement["calls"]) == (1, 3)


def test_embeddings_are_judged_by_their_cosine_and_their_neighbors():
    expected, noise = normal(64, 32), normal(64, 32, seed=1)
    good = judge_int8(expected, 1.2 * expected + 0.02 * noise, "embedding")
    assert good.mismatch is None
    assert "top1_agreement" not in good.metrics
    assert "cosine" in judge_int8(expected, expected + noise, "embedding").mismatch
    assert "neighbor" in judge_int8(expected + 20, expected + 20 + noise, "embedding").mismatch
    assert "median row" in judge_int8(expected, 2 * expected, "embedding").mismatch


def test_values_that_were_taken_for_scores_still_keep_to_the_tolerance():
    expected = normal(50, 4) / 100
    assert "median row" in judge_int8(expected, 1.3 * expected, "").mismatch


def test_labels_limit_the_loss_of_accuracy():
    expected = normal(100, 2) / 10
    actual = np.concatenate([expected[:4, ::-1], expected[4:]])
    [labels] = samples.pack_batch([expected.argmax(1)])
    assert judge_int8(expected, actual).mismatch is None
    assert "accuracy drop is 0.04" in judge_int8(expected, actual, labels=labels).mismatch
    assert judge_int8(expected, actual, require=["accuracy>=0.96"], labels=labels).mismatch is None


@pytest.mark.parametrize(("name", "message"), [("accuracy", "Give --labels"), ("top1_agrement", "Did you mean")])
def test_a_limit_on_what_cannot_be_measured_is_an_error(name, message):
    with pytest.raises(abreast.UsageError, match=message):
        check_names(reference_of(normal(4, 3)), [Limit(name, ">=", 0.5)])


@given(st.sampled_from(["<", "<=", ">", ">="]), st.integers(-9999, 9999))
def test_a_limit_is_read_as_it_is_written(sign, thousandths):
    limit = Limit("server.x", sign, thousandths / 1000)
    assert read_limit(str(limit)) == limit


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_texts_are_read_as_editors_save_them(encoding):
    Path("a.txt").write_text("un café\n\na\u2028b\n \n", encoding, newline="\r\n")
    assert raw_inputs.read_lines("a.txt") == ["un café", "a\u2028b"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_text_in_another_encoding_is_refused(encoding):
    Path("a.txt").write_text("un café", encoding)
    with pytest.raises(abreast.UsageError, match="not UTF-8"):
        raw_inputs.read_lines("a.txt")


def test_labels_may_be_the_names_of_classes_and_must_fit_the_model():
    loaded = LoadedModel(SimpleNamespace(main_input_name="", config=SimpleNamespace(id2label={0: "BAD", 1: "GOOD"})))
    Path("a.txt").write_text("good\nBAD\n")
    assert user_metric.read_labels("a.txt", loaded, 2).tolist() == [1, 0]
    with pytest.raises(abreast.UsageError, match="2 labels, but there are 3 inputs"):
        user_metric.read_labels("a.txt", loaded, 3)
    with pytest.raises(abreast.UsageError, match="go up to 2"):
        user_metric.are_classes(np.array([1, 2]), "classes", (2, 2), is_required=True)


@pytest.mark.parametrize(
    ("machine", "flags", "is_needed"),
    [("x86_64", "avx2", True), ("x86_64", "avx2 avx_vnni", False), ("aarch64", "asimd", False)],
)
def test_weights_keep_to_7_bits_where_int8_can_overflow(monkeypatch, machine, flags, is_needed):
    monkeypatch.setattr("platform.machine", lambda: machine)
    monkeypatch.setattr(calibration.kernel, "read", lambda _: f"flags : {flags}")
    assert calibration.needs_7_bit_weights("cpu") == is_needed
    assert not calibration.needs_7_bit_weights("cuda")
