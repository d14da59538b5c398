"""Random text of an exact number of tokens, made of words that are one token each wherever they stand."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from abreast.common.errors import UsageError, describe_error

COMMON_WORDS = """
the and for are but not you all any can her was one our out day get has him his how man new now old see two way who
did its let put say she too use that with have this will your from they know want been good much some time very when
come here just like long make many more only over such take than them well were what year work back call each even
find give hand high keep last left life live look most move must name need next open part play show side tell also end
set run top
"""
"""Each of these is one token in the vocabularies in common use, with or without a space in front."""

UNIQUE_WORDS = 4
"""How many words at the start of a text spell its number, so that no two texts start alike."""

_WORD = re.compile(r"[Ġ▁]?([a-z]{2,7})")  # With its space, a word fits into 8 bytes.
_MAX_WORDS = 4096
_MAX_FIRST_WORDS = 600
_MIN_FIRST_WORDS = 16  # These spell 65,536 numbers.
_CHECKED_WORDS = 1000
_CHARACTERS_PER_TOKEN = 4  # typical of English
_WORDS_PER_BATCH = 1 << 16  # This bounds the memory that making a corpus takes.


def load_tokenizer(name: str) -> Any:
    """Load a tokenizer.json, the one in a folder, or that of a model on the Hugging Face hub."""
    from tokenizers import Tokenizer

    try:
        tokenizer: Any = Tokenizer.from_file(str(_tokenizer_file(name)))
        # Many files set truncation or padding, and both would change the counts.
        if hasattr(tokenizer, "compile"):  # In tokenizers 1.0 and later, only a compiled tokenizer can encode.
            tokenizer.truncation = tokenizer.padding = None
            return tokenizer.compile()
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer
    except Exception as error:  # Both libraries raise plain exceptions.
        raise UsageError(f"Cannot load a tokenizer.json from {name}. {describe_error(error)[:200]}") from None


def _tokenizer_file(name: str) -> Path:
    path = Path(name).expanduser()
    try:
        path.stat()  # Unlike `exists`, this reports a folder that may not be read.
    except FileNotFoundError, NotADirectoryError:
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        cached = try_to_load_from_cache(name, "tokenizer.json")
        return Path(cached if isinstance(cached, str) else hf_hub_download(name, "tokenizer.json"))
    return path / "tokenizer.json" if path.is_dir() else path


class Vocabulary:
    def __init__(self, tokenizer: Any = None) -> None:
        self.tokenizer = tokenizer
        words = first_words = COMMON_WORDS.split()
        if tokenizer:
            words = self._single_token_words()
            # The first word of a text has no space in front, and must be one token that way too.
            first_words = [word for word in words[:_MAX_FIRST_WORDS] if self.count(word) == 1]
            if len(first_words) < _MIN_FIRST_WORDS or not self._gives_exact_lengths(first_words[0], words):
                raise UsageError("The tokenizer has too few whole words to make prompts from. Give --prompts FILE.")
        self._first_words = [word.encode() for word in first_words]
        self._padded_words = np.array([f" {word}" for word in words], "S8")
        self._word_sizes = np.char.str_len(self._padded_words).astype(np.uint8)

    def _single_token_words(self) -> list[str]:
        """Return the commonest words that are one token. They come first in a tokenizer's vocabulary."""
        candidates: dict[str, None] = {}
        for token_id in range(self.tokenizer.get_vocab_size()):
            if match := _WORD.fullmatch(self.tokenizer.id_to_token(token_id) or ""):
                candidates[match[1]] = None
                if len(candidates) == _MAX_WORDS:
                    break
        # A word is counted after another one, because a tokenizer may treat the start of a text differently.
        alone, *pairs = self.counts(["the", *(f"the {word}" for word in candidates)])
        return [word for word, count in zip(candidates, pairs, strict=True) if count == alone + 1]

    def _gives_exact_lengths(self, first_word: str, words: list[str]) -> bool:
        sample = [first_word, *np.random.default_rng(0).choice(words, _CHECKED_WORDS)]
        return self.count(" ".join(sample)) == len(sample)

    def count(self, text: str) -> int:
        """Return the number of tokens in a text. Without a tokenizer, this is an estimate."""
        if not self.tokenizer:
            return max(1, round(len(text) / _CHARACTERS_PER_TOKEN))
        return self.counts([text])[0]

    def counts(self, texts: Sequence[str]) -> list[int]:
        if not self.tokenizer:
            return list(map(self.count, texts))
        # Before tokenizers 1.0, `encode_batch` also works out offsets, which takes longer.
        encode = getattr(self.tokenizer, "encode_batch_fast", self.tokenizer.encode_batch)
        return list(map(len, encode(list(texts), add_special_tokens=False)))

    def corpus(self, tokens: int) -> Corpus:
        """Return random words. They do not depend on `--seed`, because a server may have cached the last run's."""
        picks = np.random.default_rng().integers(len(self._padded_words), size=tokens, dtype=np.uint16)
        offsets = np.zeros(tokens + 1, np.uint32)
        np.cumsum(self._word_sizes[picks], out=offsets[1:], dtype=np.uint32)
        batches = (picks[start : start + _WORDS_PER_BATCH] for start in range(0, tokens, _WORDS_PER_BATCH))
        words = b"".join(self._padded_words[batch].tobytes().translate(None, b"\0") for batch in batches)
        return Corpus(words, offsets, self._first_words, salt=int.from_bytes(os.urandom(8)))


class Corpus:
    """A long random text. Prompts are cut from it, so any number of them need no more memory."""

    def __init__(self, words: bytes, offsets: NDArray[np.uint32], first_words: Sequence[bytes], salt: int) -> None:
        self._words = words
        self._offsets = offsets.data  # A memoryview is faster to index than an array.
        self._first_words = first_words
        self._salt = salt

    def __reduce__(self) -> tuple[type[Corpus], tuple[object, ...]]:
        """pickle refuses a memoryview, and cloudpickle turns it into bytes, whose items would be wrong offsets."""
        return Corpus, (self._words, np.asarray(self._offsets), self._first_words, self._salt)

    def text(self, number: int, position: int, tokens: int) -> bytes:
        """Return this many tokens. The first words spell the number, and the rest come from the position."""
        code = number + self._salt
        head = []
        for _ in range(min(tokens, UNIQUE_WORDS)):
            code, digit = divmod(code, len(self._first_words))
            head.append(self._first_words[digit])
        rest = tokens - len(head)
        position %= len(self._offsets) - rest
        return b" ".join(head) + self._words[self._offsets[position] : self._offsets[position + rest]]
