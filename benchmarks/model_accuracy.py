"""Each lossy row's verdict from `abreast model`, beside the task's own metric, which is computed without abreast.

    python benchmarks/model_accuracy.py DATA [--task NAME] [--rows BACKEND/PRECISION,...]

abreast gets the raw inputs, no labels and its default limits. This script then runs each row's saved files by itself,
and holds the task's metric to a limit of its own. DATA holds:

    reviews.txt, sentiments.txt   sentences, and 0 or 1 for each
    images/CLASS.jpg              photos, named after their ImageNet class's number
    calibration/                  other photos
    audio/NAME.wav, NAME.txt      speech at 16 kHz, and its words
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np

import abreast
from abreast.worker.models.spec import NO_TELEMETRY

ROWS = "eager/bf16,eager/int8,onnxruntime/int8,onnxruntime/int8:weights,openvino/int8"
MAX_DROP = 0.02  # of an accuracy
MAX_PERPLEXITY_RATIO = 1.05
SEQ_LEN = 32


def tokenize(name, lines):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return dict(tokenizer(lines, padding="max_length", truncation=True, max_length=SEQ_LEN, return_tensors="np"))


def perplexity(logits, token_ids, mask):
    import torch

    targets = torch.tensor(np.where(mask, token_ids, -100))[:, 1:]
    return torch.nn.functional.cross_entropy(torch.tensor(logits)[:, :-1].transpose(1, 2), targets).exp().item()


class TextClassifier:
    """Accuracy on the sentiments."""

    name, batch_size, is_perplexity = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", 8, False

    def __init__(self, data):
        self.data, self.lines = data, (data / "reviews.txt").read_text().splitlines()
        self.options = {"inputs": data / "reviews.txt", "seq_len": SEQ_LEN}

    def score(self, run):
        return np.mean(run(tokenize(self.name, self.lines)).argmax(-1) == np.loadtxt(self.data / "sentiments.txt"))


class Embedder(TextClassifier):
    """How often the first half of a sentence finds that sentence without its first four words."""

    name = "sentence-transformers/all-MiniLM-L6-v2"

    def score(self, run):
        def embed(lines):
            tokens = tokenize(self.name, lines)
            sums = (run(tokens) * tokens["attention_mask"][..., None]).sum(1)
            return sums / np.linalg.norm(sums, axis=1, keepdims=True)

        words = [line.split() for line in self.lines]
        queries = embed([" ".join(line[: len(line) // 2]) for line in words])
        documents = embed([" ".join(line[4:]) for line in words])
        return np.mean((queries @ documents.T).argmax(1) == np.arange(len(words)))


class Generator(TextClassifier):
    """Perplexity on the first 64 sentences."""

    name, is_perplexity = "distilbert/distilgpt2", True

    def score(self, run):
        tokens = tokenize(self.name, self.lines[:64])
        return perplexity(run(tokens), tokens["input_ids"], tokens["attention_mask"])


class ImageClassifier:
    """Accuracy on the ImageNet classes."""

    name, batch_size, is_perplexity = "microsoft/resnet-50", 1, False

    def __init__(self, data):
        import transformers
        from PIL import Image

        self.options = {"inputs": data / "images", "calibration": data / "calibration"}
        files = list((data / "images").iterdir())
        processor = transformers.AutoImageProcessor.from_pretrained(self.name)
        self.pixels = np.asarray(processor([Image.open(file).convert("RGB") for file in files])["pixel_values"])
        self.labels = [int(file.stem) for file in files]

    def score(self, run):
        return np.mean(run({"pixel_values": self.pixels}).argmax(-1) == self.labels)


class Transcriber:
    """Perplexity of the true words, given the speech."""

    name, batch_size, is_perplexity = "openai/whisper-tiny", 1, True

    def __init__(self, data):
        import soundfile
        import transformers

        self.options = {"inputs": data / "audio"}
        files = sorted((data / "audio").glob("*.wav"))
        processor = transformers.AutoProcessor.from_pretrained(self.name, language="en", task="transcribe")
        texts = [f" {file.with_suffix('.txt').read_text().strip()}" for file in files]
        tokens = processor.tokenizer(texts, padding="max_length", truncation=True, max_length=SEQ_LEN)
        waves = [soundfile.read(file)[0] for file in files]
        self.inputs = {
            "input_features": processor(waves, sampling_rate=16_000, return_tensors="np")["input_features"],
            "decoder_input_ids": np.array(tokens["input_ids"]),
            "decoder_attention_mask": np.array(tokens["attention_mask"]),
        }

    def score(self, run):
        return perplexity(run(self.inputs), self.inputs["decoder_input_ids"], self.inputs["decoder_attention_mask"])


TASKS = {
    "text": TextClassifier,
    "image": ImageClassifier,
    "embedding": Embedder,
    "speech": Transcriber,
    "generation": Generator,
}


def torch_runner(name, precision):
    import torch
    import transformers
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    torch.set_num_threads(1)
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    config = transformers.AutoConfig.from_pretrained(name)
    module = getattr(transformers, config.architectures[0]).from_pretrained(name, dtype=dtype)
    if precision == "int8":
        quantize_(module, Int8DynamicActivationInt8WeightConfig())

    @torch.no_grad()
    def run(batch):
        tensors = {key: torch.tensor(x, dtype=dtype if x.dtype.kind == "f" else None) for key, x in batch.items()}
        return module(**tensors)[0].float().numpy()

    return run


def file_runner(folder):
    if (folder / "model.xml").exists():
        import openvino

        config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False}
        compiled = openvino.Core().compile_model(folder / "model.xml", "CPU", config)
        return lambda batch: compiled({port.any_name: batch[port.any_name] for port in compiled.inputs})[0]
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    return lambda batch: session.run(None, {port.name: batch[port.name] for port in session.get_inputs()})[0]


def in_batches(run, size):
    def run_all(inputs):
        starts = range(0, len(next(iter(inputs.values()))), size)
        return np.concatenate([run({key: x[start : start + size] for key, x in inputs.items()}) for start in starts])

    return run_all


def measure(task, rows, folder):
    pairs = [row.split("/") for row in rows]
    run = abreast.model(
        f"hf:{task.name}",
        backend=[backend for backend, _ in pairs],
        precision=[precision for _, precision in pairs],
        select=[f"backend={backend},precision={precision}]" for backend, precision in pairs],
        batch_size=task.batch_size,
        device="cpu",
        threads=1,
        smoke=True,
        save_artifacts=folder,
        **task.options,
    )
    before = task.score(in_batches(torch_runner(task.name, "fp32"), task.batch_size))
    for row in run.rows:
        if row["status"] != "ok":
            print(f"| {task.name} | {row['variant']} | {row['status']}: {row['reason']} | | | |", flush=True)
            continue
        backend, precision = row["variant"].split("/")
        if backend == "eager":
            runner = torch_runner(task.name, precision)
        else:
            runner = file_runner(next(folder.glob(f"*/{backend}-{precision.replace(':', '-')}-batch*")))
        after = task.score(in_batches(runner, task.batch_size))
        is_good = after <= MAX_PERPLEXITY_RATIO * before if task.is_perplexity else after >= before - MAX_DROP
        figures = [f"{name} {metric['value']:.3g}" for name, metric in row["metrics"].items() if "calls" in metric]
        cells = [task.name, row["variant"], row["outputs"], ", ".join(figures), f"{before:.4g} to {after:.4g}"]
        print(f"| {' | '.join(cells)} | {'yes' if is_good == (row['outputs'] == 'match') else 'NO'} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--task", choices=TASKS, action="append")
    parser.add_argument("--rows", default=ROWS)
    arguments = parser.parse_args()
    os.environ.update(NO_TELEMETRY)
    print("| Model | Row | Outputs | abreast's figures | The task's metric | They agree |")
    for name in arguments.task or TASKS:
        with tempfile.TemporaryDirectory() as folder:
            measure(TASKS[name](arguments.data), arguments.rows.split(","), Path(folder))


if __name__ == "__main__":
    main()
