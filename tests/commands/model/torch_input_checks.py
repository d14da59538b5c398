"""Checks of the worker's steps on tiny models. test_torch_inputs.py runs this file in an empty folder."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers as hf
from PIL import Image

import abreast
from abreast.worker.backends import tasks
from abreast.worker.models import onnx_files, samples
from abreast.worker.models.spec import ModelRequest, ModelSource, PreparedRow, RowSpec

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


def inspect(name, **options):
    source = ModelSource("hf", name) if Path(name).is_dir() else ModelSource("factory", f"{__file__}:{name}")
    folder = tempfile.mkdtemp(dir=Path.cwd())
    fields = dict.fromkeys(ModelRequest._fields) | {"shapes": (), "batch_sizes": (), "device": "cpu", "threads": 1}
    info = tasks.inspect_model(
        ModelRequest(**fields | options | {"source": source, "scratch": folder, "cache": folder})
    )
    return info.cases[0]


def check_row(inspected, backend="eager", precision="fp32"):
    row = PreparedRow(inspected.case, RowSpec(backend, "", precision))
    files = tasks.build(row).files
    tasks.begin_check(row._replace(files=files))
    return files, tasks.finish_check(None)


class DecodeStep(torch.nn.Linear):
    def forward(self, x, cache):
        keys, values = cache.update(super().forward(x), x, 0)
        return (keys * values).sum((1, 2))


def decode_step():
    cache = hf.DynamicCache()
    cache.update(torch.arange(24.0).reshape(2, 1, 3, 4), torch.ones(2, 1, 3, 4), 0)
    return DecodeStep(4, 4), (torch.ones(2, 1, 1, 4), cache)


def check_a_cache_is_an_input_of_the_export_and_does_not_grow():
    inspected = inspect("decode_step", batch_sizes=(1,))
    assert inspected.inputs == "example"
    for backend in ("eager", "onnxruntime"):
        files, check = check_row(inspected, backend)
        for [actual], [expected] in zip(check.outputs, inspected.expected.outputs, strict=True):
            np.testing.assert_allclose(samples.unpack(actual), samples.unpack(expected), rtol=1e-4)
    assert [spec.shape for spec in onnx_files.input_specs(files[0])] == [(1, 1, 1, 4), (1, 1, 3, 4), (1, 1, 3, 4)]


class Widening(torch.nn.Linear):
    def forward(self, x):
        return (x.float() @ self.weight.float()).to(x.dtype)


def widening():
    return Widening(4, 4), torch.randn(2, 4)


def check_an_inner_float_is_noticed():
    inspected = inspect("widening")
    assert inspected.inputs == "random"
    with pytest.raises(abreast.Unsupported, match="100% of its work in fp32"):
        check_row(inspected, precision="bf16")


def check_made_up_tokens_keep_to_the_positions_that_the_model_has():
    hf.RobertaModel(hf.RobertaConfig(vocab_size=50, max_position_embeddings=66, **SIZES)).save_pretrained("roberta")
    assert inspect("roberta").input_shapes == "(1,64)@int64;(1,64)@int64"
    with pytest.raises(abreast.UsageError, match="at most 64 tokens"):
        inspect("roberta", seq_len=65)
    Path("a.txt").write_text("good")
    with pytest.raises(abreast.UsageError, match=r"tokenizer|processor"):
        inspect("roberta", inputs_file="a.txt")


def check_text_and_a_tokenizers_own_output():
    tokenizer = hf.BertTokenizer(vocab={word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "good"])})
    tokenizer.save_pretrained("text")
    config = hf.DistilBertConfig(vocab_size=8, dim=8, n_layers=1, n_heads=2, hidden_dim=8)
    hf.DistilBertForSequenceClassification(config).save_pretrained("text")
    Path("a.txt").write_text("good\ngood good film\n")
    np.savez("a.npz", **tokenizer(["good", "good good film"], padding=True, return_special_tokens_mask=True))
    from_text, from_tokens = (inspect("text", inputs_file=file, batch_sizes=(2,)) for file in ("a.txt", "a.npz"))
    assert samples.read_batch(from_text.case.inputs_prefix, 0)[0].tolist() == [[2, 4, 3, 0, 0], [2, 4, 4, 1, 3]]
    assert from_text.expected == from_tokens.expected
    assert from_text.expected.tasks == [("classes", False)]


def check_images():
    hf.ViTForImageClassification(hf.ViTConfig(image_size=8, patch_size=4, **SIZES)).save_pretrained("vit")
    hf.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained("vit")
    Path("photos/more").mkdir(parents=True)
    Image.new("L", (20, 30), 255).save("photos/a.PNG")
    Image.new("RGBA", (9, 9)).save("photos/more/b.png")
    Path("photos/._a.png").write_text("from macOS")
    batches = samples.read_batches(inspect("vit", inputs_file="photos").case.inputs_prefix)
    assert [(pixels.shape, pixels.mean()) for [pixels] in batches] == [((1, 3, 8, 8), 1), ((1, 3, 8, 8), -1)]
    with pytest.raises(abreast.UsageError, match="gives text, but the model takes pixel_values"):
        inspect("vit", inputs_file="a.txt")


def check_audio_is_mixed_down_and_resampled():
    convolutions = {"conv_dim": [8], "conv_stride": [50], "conv_kernel": [50], "num_conv_pos_embedding_groups": 2}
    hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**convolutions, **SIZES)).save_pretrained("speech")
    hf.Wav2Vec2FeatureExtractor().save_pretrained("speech")
    Path("clips").mkdir()
    soundfile.write("clips/a.wav", np.random.default_rng(0).uniform(-1, 1, (4410, 2)), 44_100)
    soundfile.write("clips/b.flac", np.random.default_rng(0).uniform(-1, 1, 800), 16_000)
    inspected = inspect("speech", inputs_file="clips")
    assert inspected.input_shapes == "(1,1600)@float32"
    assert inspected.expected.samples == 2


if __name__ == "__main__":
    for name, function in list(globals().items()):
        if name.startswith("check_") and function is not check_row:
            function()
