"""A sweep with default flags against `transformers serve`, on a tiny model made here."""

import shlex
import sys
from pathlib import Path

import pytest
import servers
from models import python

import abreast

pytestmark = pytest.mark.full


def test_transformers_serve(monkeypatch):
    Path("tiny").mkdir()
    servers.make_tokenizer("tokenizer.json", "bytes")
    python("""
        import tokenizers, transformers as t
        trained = tokenizers.Tokenizer.from_file("tokenizer.json")
        trained.decoder = tokenizers.decoders.ByteLevel()
        trained.no_truncation()
        trained.no_padding()
        tokenizer = t.PreTrainedTokenizerFast(tokenizer_object=trained, eos_token="<end>")
        tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
        tokenizer.save_pretrained("tiny")
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = t.LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **sizes)
        t.LlamaForCausalLM(config).save_pretrained("tiny")
    """)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(Path("home").resolve()))
    serve = shlex.join([str(Path(sys.executable).with_name("transformers")), "serve", str(Path("tiny").resolve())])
    run = abreast.load(
        launch={"tiny": serve + " --host 127.0.0.1 --port {port} --device cpu"}, lengths="40:12", concurrency=[1, 2]
    )
    figures = [
        [row["metrics"][name]["value"] for name in ("completed", "input_tokens", "output_tokens")]
        for row in run.rows
        if row["status"] == "ok"
    ]
    assert figures == [[10, 40, 12], [20, 40, 12]], run
    assert run.exit_status == 0, run
