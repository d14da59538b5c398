"""`builtin:models`: real architectures at their published sizes, built from their configs with seeded weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import abreast
from abreast.common.errors import require

require("torch", "transformers")

import torch  # noqa: E402

ACCELERATOR = torch.accelerator.current_accelerator(check_available=True)
DEVICES = ["cpu", *([ACCELERATOR.type] if ACCELERATOR else [])]
MODES = {"mode": ["eager", "compile"]}
TOKENS = 128
Batch = dict[str, Any]


class Architecture(NamedTuple):
    make: Callable[[], Any]
    inputs: Callable[[Any, int], Batch]  # for a model and a batch size
    batch_size: int = 1  # on the CPU; an accelerator gets 16 times as many


def configured(name: str, **settings: Any) -> Callable[[], Any]:
    """Without dropout or masking, which would make each call's result random."""

    def make() -> Any:
        import transformers

        kind = getattr(transformers, name)
        config = kind.config_class(**settings)
        for key, value in config.to_dict().items():
            if isinstance(value, float) and ("drop" in key or key.startswith("mask_")):
                setattr(config, key, 0.0)
        config.use_cache = False
        return kind(config)

    return make


def images(model: Any, count: int) -> Batch:
    return {"pixel_values": torch.randn(count, 3, 224, 224)}


def text(model: Any, count: int) -> Batch:
    return {"input_ids": torch.randint(model.config.vocab_size, (count, TOKENS))}


def decoded(model: Any, count: int) -> Batch:
    return {"decoder_input_ids": torch.randint(model.config.vocab_size, (count, 32))}


def layers(*sizes: int) -> Any:
    pairs = zip(sizes, sizes[1:], strict=False)  # noqa: RUF007
    return torch.nn.Sequential(*(layer for pair in pairs for layer in (torch.nn.Linear(*pair), torch.nn.ReLU())))


class DLRM(torch.nn.Module):  # type: ignore[misc]
    """Naumov et al. 2019, as for Criteo Kaggle, with 100,000 rows in each table."""

    def __init__(self) -> None:
        super().__init__()
        self.tables = torch.nn.ModuleList(torch.nn.EmbeddingBag(100_000, 16, mode="sum") for _ in range(26))
        self.bottom, self.top = layers(13, 512, 256, 64, 16), layers(16 + 27 * 26 // 2, 512, 256)
        self.score = torch.nn.Linear(256, 1)
        self.register_buffer("pairs", torch.tril_indices(27, 27, -1))

    def forward(self, dense: Any, sparse: Any) -> Any:
        bottom = self.bottom(dense)
        features = torch.stack([bottom, *(table(sparse[:, place]) for place, table in enumerate(self.tables))], 1)
        products = (features @ features.mT)[:, self.pairs[0], self.pairs[1]]
        return self.score(self.top(torch.cat([bottom, products], 1)))


class NeuMF(torch.nn.Module):  # type: ignore[misc]
    """He et al. 2017, as for MovieLens 20M."""

    def __init__(self) -> None:
        super().__init__()
        self.users, self.items = torch.nn.Embedding(138_493, 64 + 128), torch.nn.Embedding(26_744, 64 + 128)
        self.tower, self.score = layers(256, 256, 128, 64), torch.nn.Linear(128, 1)

    def forward(self, users: Any, items: Any) -> Any:
        user, item = self.users(users), self.items(items)
        tower = self.tower(torch.cat([user[:, 64:], item[:, 64:]], 1))
        return self.score(torch.cat([user[:, :64] * item[:, :64], tower], 1))


SMOLLM2 = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9}
SMOLLM2 |= {"num_key_value_heads": 3, "vocab_size": 49152, "tie_word_embeddings": True}
GROUPS = {
    "vision": {
        "resnet50": Architecture(configured("ResNetForImageClassification", num_labels=1000), images, 2),
        "mobilenet_v2": Architecture(configured("MobileNetV2ForImageClassification", num_labels=1000), images, 2),
        "convnext_tiny": Architecture(configured("ConvNextForImageClassification", num_labels=1000), images),
        "vit_base": Architecture(configured("ViTForImageClassification", num_labels=1000), images),
    },
    "text": {
        "bert_base": Architecture(configured("BertForMaskedLM"), text),
        "distilbert": Architecture(configured("DistilBertForMaskedLM"), text),
        "t5_small": Architecture(configured("T5ForConditionalGeneration"), lambda *at: text(*at) | decoded(*at)),
    },
    "speech": {
        "whisper_tiny": Architecture(
            configured("WhisperForConditionalGeneration"),
            lambda model, count: {"input_features": torch.randn(count, 80, 3000)} | decoded(model, count),
        ),
        "wav2vec2_base": Architecture(
            configured("Wav2Vec2ForCTC"), lambda _, count: {"input_values": torch.randn(count, 32_000)}
        ),
    },
    "generation": {
        "gpt2": Architecture(configured("GPT2LMHeadModel"), text),
        "llama_135m": Architecture(configured("LlamaForCausalLM", **SMOLLM2), text),
    },
    "recommendation": {
        "dlrm": Architecture(
            DLRM,
            lambda _, count: {"dense": torch.randn(count, 13), "sparse": torch.randint(100_000, (count, 26, 1))},
            256,
        ),
        "neumf": Architecture(
            NeuMF,
            lambda _, count: {"users": torch.randint(138_493, (count,)), "items": torch.randint(26_744, (count,))},
            1024,
        ),
    },
}


def scores(result: Any) -> Any:
    return result if isinstance(result, torch.Tensor) else result.logits


def evaluate(model: Any, forward: Callable[..., Any], batch: Batch, count: int) -> abreast.Work:
    model.eval()
    return abreast.Work(
        torch.no_grad()(lambda _, batch: scores(forward(**batch))), (model, batch), items=count, grad=False
    )


def train(model: Any, forward: Callable[..., Any], batch: Batch, count: int) -> abreast.Work:
    """Its output is the loss. The gradients are compared too, before the optimizer uses them."""
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-6)

    def step(_: Any, batch: Batch) -> Any:
        optimizer.zero_grad()
        logits = scores(forward(**batch)).flatten(0, -2)
        targets = torch.arange(len(logits), device=logits.device) % max(2, logits.shape[1])
        if logits.shape[1] == 1:
            loss = torch.nn.functional.binary_cross_entropy_with_logits(logits[:, 0], targets.float())
        else:
            loss = torch.nn.functional.cross_entropy(logits, targets)
        loss.backward()
        optimizer.step()
        return loss.detach()

    # Batch statistics of untrained weights magnify rounding, so that two right runs' gradients differ by a third.
    is_chaotic = any(isinstance(part, torch.nn.BatchNorm2d) for part in model.modules())
    return abreast.Work(step, (model, batch), items=count, grad=False if is_chaotic else None)


def prefill(model: Any, forward: Callable[..., Any], batch: Batch, count: int) -> abreast.Work:
    """Fills a KV cache from the prompt. Its items are tokens."""
    model.eval()
    call = torch.no_grad()(lambda _, batch: forward(**batch, use_cache=True, logits_to_keep=1).logits)
    return abreast.Work(call, (model, batch), items=count * TOKENS, grad=False)


def decode(model: Any, forward: Callable[..., Any], batch: Batch, count: int) -> abreast.Work:
    """One token after the prompt, which is then dropped from the cache so that each call does the same."""
    with torch.no_grad():
        cache = model.eval()(**batch, use_cache=True).past_key_values

    def step(_: Any, token: Any) -> Any:
        logits = forward(input_ids=token, past_key_values=cache, use_cache=True).logits
        cache.crop(-1)
        return logits

    return abreast.Work(torch.no_grad()(step), (model, batch["input_ids"][:, :1].clone()), items=count, grad=False)


def define(group: str, architecture: Architecture) -> Callable[..., abreast.Work]:
    tests = {"prefill": prefill, "decode": decode} if group == "generation" else {"eval": evaluate}
    tests["train"] = train

    @abreast.benchmark(params={"test": list(tests), "device": DEVICES}, variants=MODES, group=group, rtol=1e-2)
    def benchmark(test: str, device: str, mode: str, batch_size: int = 0) -> abreast.Work:
        if test not in tests or (device != "cpu" and torch.device(device).type not in DEVICES):
            raise abreast.Unsupported(f"There is no {test!r} on {device} for this model here.")
        count = batch_size or architecture.batch_size * (1 if device == "cpu" else 16)
        model = architecture.make()
        batch = {name: tensor.to(device) for name, tensor in architecture.inputs(model, count).items()}
        model.to(device)
        if mode == "compile":
            torch.compiler.reset()
        return tests[test](model, torch.compile(model, dynamic=False) if mode == "compile" else model, batch, count)

    return benchmark


globals().update({name: define(group, one) for group, members in GROUPS.items() for name, one in members.items()})
