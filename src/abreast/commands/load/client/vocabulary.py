"""Random text of an exact number of tokens, made of words that are one token each wherever they stand."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from abreast.common.errors import UsageError, describe

COMMON = """
the and for are but not you all any can her was one our out day get has him his how man new now old see two way who
did its let put say she too use that with have this will your from they know want been good much some time very when
come here just like long make many more only over such take than them well were what year work back call each even
find give hand high keep last left life live look most move must name need next open part play show side tell also end
set run top
"""
"""One token each in the vocabularies in common use, with or without a space in front."""

_WORD = re.compile(r"[Ġ▁]?([a-z]{2,7})")
_MOST_WORDS = 4096


def load_tokenizer(name: str) -> Any:
    """From a tokenizer.json, a folder with one, or a model on the Hugging Face hub."""
    from tokenizers import Tokenizer

    path = Path(name).expanduser()
    try:
        if not path.exists():
            os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
            from huggingface_hub import hf_hub_download, try_to_load_from_cache

            cached = try_to_load_from_cache(name, "tokenizer.json")
            path = Path(cached if isinstance(cached, str) else hf_hub_download(name, "tokenizer.json"))
        tokenizer: Any = Tokenizer.from_file(str(path / "tokenizer.json" if path.is_dir() else path))
        # Many files set truncation or padding, and both would change the counts.
        if hasattr(tokenizer, "compile"):  # tokenizers 1.0 and later, where only a compiled tokenizer can encode
            tokenizer.truncation = tokenizer.padding = None
            return tokenizer.compile()
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer
    except Exception as error:  # both libraries raise plain ones
        raise UsageError(f"Cannot load a tokenizer.json from {name}. {describe(error)[:200]}") from None


class Vocabulary:
    def __init__(self, tokenizer: Any = None) -> None:
        self.tokenizer = tokenizer
        words = openers = COMMON.split()
        if tokenizer:
            words = self._single_tokens()
            openers = [word for word in words[:600] if self.count(word) == 1]
            sample = " ".join([*openers[:1], *np.random.default_rng(0).choice(words or ["none"], 1000)])
            if len(openers) < 16 or self.count(sample) != 1001:
                raise UsageError("The tokenizer has too few whole words to make prompts from. Give --prompts FILE.")
        self.openers = [word.encode() for word in openers]
        self._padded = np.array([f" {word}" for word in words], "S8")
        self._sizes = np.char.str_len(self._padded).astype(np.uint8)

    def _single_tokens(self) -> list[str]:
        """The commonest, which come first in a vocabulary."""
        found: dict[str, None] = {}
        for number in range(self.tokenizer.get_vocab_size()):
            if match := _WORD.fullmatch(self.tokenizer.id_to_token(number) or ""):
                found[match[1]] = None
                if len(found) == _MOST_WORDS:
                    break
        # A word is counted after another one, because a tokenizer may treat the start of a text differently.
        alone, *pairs = self.counts(["the", *(f"the {word}" for word in found)])
        return [word for word, count in zip(found, pairs, strict=True) if count == alone + 1]

    def count(self, text: str) -> int:
        """Without a tokenizer, an estimate."""
        if not self.tokenizer:
            return max(1, round(len(text) / 4))
        return self.counts([text])[0]

    def counts(self, texts: Sequence[str]) -> list[int]:
        if not self.tokenizer:
            return list(map(self.count, texts))
        # Before tokenizers 1.0, `encode_batch` also works out offsets, which takes longer.
        encode = getattr(self.tokenizer, "encode_batch_fast", self.tokenizer.encode_batch)
        return list(map(len, encode(list(texts), add_special_tokens=False)))

    def corpus(self, tokens: int) -> Corpus:
        """Other words each time, whatever the seed: a server may remember the last run's."""
        picks = np.random.default_rng().integers(len(self._padded), size=tokens, dtype=np.uint16)
        starts = np.zeros(tokens + 1, np.uint32)
        np.cumsum(self._sizes[picks], out=starts[1:], dtype=np.uint32)
        parts = (self._padded[picks[start : start + 2**16]] for start in range(0, tokens, 2**16))
        return Corpus(b"".join(part.tobytes().translate(None, b"\0") for part in parts), starts, self.openers)


class Corpus:
    """Prompts are cut from it, so that any number of them are ready in a bounded space."""

    def __init__(self, text: bytes, starts: Any, openers: Sequence[bytes]) -> None:
        self._text, self._starts, self._openers = text, memoryview(starts), openers
        self._salt = int.from_bytes(os.urandom(8))

    def piece(self, number: int, place: int, tokens: int) -> bytes:
        """Its first four words spell its number, so that no two pieces start alike."""
        code, head = number + self._salt, []
        for _ in range(min(tokens, 4)):
            code, digit = divmod(code, len(self._openers))
            head.append(self._openers[digit])
        rest = tokens - len(head)
        place %= len(self._starts) - rest
        return b" ".join(head) + self._text[self._starts[place] : self._starts[place + rest]]
