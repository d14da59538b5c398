"""`builtin:models`: real architectures at their published sizes, built from their configs with seeded weights."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import abreast
from abreast.common.errors import require

require("torch", "transformers")

import torch  # noqa: E402

ACCELERATOR = torch.accelerator.current_accelerator(check_available=True)
DEVICES = ["cpu", ACCELERATOR.type] if ACCELERATOR else ["cpu"]
MODES = {"mode": ["eager", "compile"]}
TOKENS = 128
DECODER_TOKENS = 32
ACCELERATOR_BATCH_FACTOR = 16  # A batch that suits a CPU would leave most of an accelerator idle.
Batch = dict[str, Any]


class Architecture(NamedTuple):
    make: Callable[[], Any]
    inputs: Callable[[Any, int], Batch]  # for a model and a batch size
    batch_size: int = 1  # on the CPU


def from_config(name: str, **settings: Any) -> Callable[[], Any]:
    """Return a factory for this class of transformers, without the dropout and masking that make results random."""

    def make() -> Any:
        import transformers

        model_class = getattr(transformers, name)
        config = model_class.config_class(**settings)
        for key, value in config.to_dict().items():
            if isinstance(value, float) and ("drop" in key or key.startswith("mask_")):
                setattr(config, key, 0.0)
        config.use_cache = False
        return model_class(config)

    return make


def image_inputs(model: Any, batch_size: int) -> Batch:
    return {"pixel_values": torch.randn(batch_size, 3, 224, 224)}


def text_inputs(model: Any, batch_size: int) -> Batch:
    return {"input_ids": torch.randint(model.config.vocab_size, (batch_size, TOKENS))}


def decoder_inputs(model: Any, batch_size: int) -> Batch:
    return {"decoder_input_ids": torch.randint(model.config.vocab_size, (batch_size, DECODER_TOKENS))}


def text_to_text_inputs(model: Any, batch_size: int) -> Batch:
    return text_inputs(model, batch_size) | decoder_inputs(model, batch_size)


def mlp(*widths: int) -> Any:
    layers = []
    for in_features, out_features in pairwise(widths):
        layers += [torch.nn.Linear(in_features, out_features), torch.nn.ReLU()]
    return torch.nn.Sequential(*layers)


class DLRM(torch.nn.Module):  # type: ignore[misc]
    """The model of Naumov et al. 2019, sized for Criteo Kaggle's 13 dense and 26 sparse features.

    Each table has 100,000 rows.
    """

    def __init__(self) -> None:
        super().__init__()
        self.tables = torch.nn.ModuleList(torch.nn.EmbeddingBag(100_000, 16, mode="sum") for _ in range(26))
        self.bottom = mlp(13, 512, 256, 64, 16)
        self.top = mlp(16 + 27 * 26 // 2, 512, 256)  # the bottom's output, and a product for each pair of features
        self.score = torch.nn.Linear(256, 1)
        self.register_buffer("pairs", torch.tril_indices(27, 27, -1))

    def forward(self, dense: Any, sparse: Any) -> Any:
        bottom = self.bottom(dense)
        features = torch.stack([bottom, *(table(sparse[:, index]) for index, table in enumerate(self.tables))], 1)
        products = (features @ features.mT)[:, self.pairs[0], self.pairs[1]]
        return self.score(self.top(torch.cat([bottom, products], 1)))


class NeuMF(torch.nn.Module):  # type: ignore[misc]
    """The model of He et al. 2017, sized for the users and items of MovieLens 20M."""

    def __init__(self) -> None:
        super().__init__()
        # Each embedding has 64 columns for the matrix factorisation, and 128 for the tower.
        self.users = torch.nn.Embedding(138_493, 64 + 128)
        self.items = torch.nn.Embedding(26_744, 64 + 128)
        self.tower = mlp(256, 256, 128, 64)
        self.score = torch.nn.Linear(128, 1)

    def forward(self, users: Any, items: Any) -> Any:
        user, item = self.users(users), self.items(items)
        tower = self.tower(torch.cat([user[:, 64:], item[:, 64:]], 1))
        return self.score(torch.cat([user[:, :64] * item[:, :64], tower], 1))


SMOLLM2 = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9}
SMOLLM2 |= {"num_key_value_heads": 3, "vocab_size": 49152, "tie_word_embeddings": True}
GROUPS = {
    "vision": {
        "resnet50": Architecture(from_config("ResNetForImageClassification", num_labels=1000), image_inputs, 2),
        "mobilenet_v2": Architecture(
            from_config("MobileNetV2ForImageClassification", num_labels=1000), image_inputs, 2
        ),
        "convnext_tiny": Architecture(from_config("ConvNextForImageClassification", num_labels=1000), image_inputs),
        "vit_base": Architecture(from_config("ViTForImageClassification", num_labels=1000), image_inputs),
    },
    "text": {
        "bert_base": Architecture(from_config("BertForMaskedLM"), text_inputs),
        "distilbert": Architecture(from_config("DistilBertForMaskedLM"), text_inputs),
        "t5_small": Architecture(from_config("T5ForConditionalGeneration"), text_to_text_inputs),
    },
    "speech": {
        "whisper_tiny": Architecture(
            from_config("WhisperForConditionalGeneration"),
            lambda model, batch_size: (
                {"input_features": torch.randn(batch_size, 80, 3000)} | decoder_inputs(model, batch_size)
            ),
        ),
        "wav2vec2_base": Architecture(
            from_config("Wav2Vec2ForCTC"), lambda _, batch_size: {"input_values": torch.randn(batch_size, 32_000)}
        ),
    },
    "generation": {
        "gpt2": Architecture(from_config("GPT2LMHeadModel"), text_inputs),
        "llama_135m": Architecture(from_config("LlamaForCausalLM", **SMOLLM2), text_inputs),
    },
    "recommendation": {
        "dlrm": Architecture(
            DLRM,
            lambda _, batch_size: {
                "dense": torch.randn(batch_size, 13),
                "sparse": torch.randint(100_000, (batch_size, 26, 1)),
            },
            256,
        ),
        "neumf": Architecture(
            NeuMF,
            lambda _, batch_size: {
                "users": torch.randint(138_493, (batch_size,)),
                "items": torch.randint(26_744, (batch_size,)),
            },
            1024,
        ),
    },
}


def scores(result: Any) -> Any:
    return result if isinstance(result, torch.Tensor) else result.logits


def evaluate(model: Any, forward: Callable[..., Any], batch: Batch, batch_size: int) -> abreast.Work:
    model.eval()
    return abreast.Work(
        torch.no_grad()(lambda _, batch: scores(forward(**batch))), (model, batch), items=batch_size, grad=False
    )


def train(model: Any, forward: Callable[..., Any], batch: Batch, batch_size: int) -> abreast.Work:
    """Return a training step. Its loss is compared, and so are the gradients before the optimizer uses them."""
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
    has_batch_norm = any(isinstance(layer, torch.nn.BatchNorm2d) for layer in model.modules())
    return abreast.Work(step, (model, batch), items=batch_size, grad=False if has_batch_norm else None)


def prefill(model: Any, forward: Callable[..., Any], batch: Batch, batch_size: int) -> abreast.Work:
    """Return the work of filling a KV cache from the prompt. Its items are tokens."""
    model.eval()
    call = torch.no_grad()(lambda _, batch: forward(**batch, use_cache=True, logits_to_keep=1).logits)
    return abreast.Work(call, (model, batch), items=batch_size * TOKENS, grad=False)


def decode(model: Any, forward: Callable[..., Any], batch: Batch, batch_size: int) -> abreast.Work:
    """Return the work of decoding one token, which is then dropped from the cache so that each call does the same."""
    with torch.no_grad():
        cache = model.eval()(**batch, use_cache=True).past_key_values

    def step(_: Any, token: Any) -> Any:
        logits = forward(input_ids=token, past_key_values=cache, use_cache=True).logits
        cache.crop(-1)
        return logits

    return abreast.Work(torch.no_grad()(step), (model, batch["input_ids"][:, :1].clone()), items=batch_size, grad=False)


def make_benchmark(group: str, architecture: Architecture) -> Callable[..., abreast.Work]:
    tests = {"prefill": prefill, "decode": decode} if group == "generation" else {"eval": evaluate}
    tests["train"] = train

    @abreast.benchmark(params={"test": list(tests), "device": DEVICES}, variants=MODES, group=group, rtol=1e-2)
    def benchmark(test: str, device: str, mode: str, batch_size: int = 0) -> abreast.Work:
        if test not in tests or (device != "cpu" and torch.device(device).type not in DEVICES):
            raise abreast.Unsupported(f"There is no {test!r} on {device} for this model here.")
        batch_size = batch_size or architecture.batch_size * (1 if device == "cpu" else ACCELERATOR_BATCH_FACTOR)
        model = architecture.make()
        batch = {name: tensor.to(device) for name, tensor in architecture.inputs(model, batch_size).items()}
        model.to(device)
        forward = model
        if mode == "compile":
            torch.compiler.reset()
            forward = torch.compile(model, dynamic=False)
        return tests[test](model, forward, batch, batch_size)

    return benchmark


globals().update(
    {
        name: make_benchmark(group, architecture)
        for group, members in GROUPS.items()
        for name, architecture in members.items()
    }
)
